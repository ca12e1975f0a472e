"""Whether a process that makes no spans is at work all the same."""

import re

from otel_rl_trace.analysis.results.phrases import percent, size
from otel_rl_trace.analysis.results.stacks import Stack
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.trace_model import TraceModel
from otel_rl_trace.analysis.tables.waits import recorded_waits

# A span with such a name would be given time too.
_SAVING = re.compile(r"(?i)checkpoint|ckpt|(^|_)(save|upload|push_to|eval|evaluate|validate)($|_)")


def sign_of_work(model: TraceModel, writer: str, stack: Stack | None) -> str | None:
    """By its latest heartbeat, the process that it waits for, or the function that it is in."""
    ((cores, bytes_a_second),) = model.db.tuples(
        """SELECT number(counts, 'work/cpu_s') / nullif(number(counts, 'work/seconds'), 0),
            number(counts, 'work/io_bytes') / nullif(number(counts, 'work/seconds'), 0)
        FROM processes WHERE writer = $writer""",
        writer=writer,
    )
    if (bytes_a_second or 0) >= thresholds.WORKING_BYTES_A_SECOND:
        return f"it reads and writes {size(bytes_a_second)} a second"
    if (cores or 0) >= thresholds.WORKING_CPU_SHARE:
        return f"it uses {percent(cores)} of a core"
    recorded = recorded_waits(model)
    for strand in recorded.by_writer.get(writer, []):
        children = recorded.peers(strand.process.host, strand.wait) if strand.waiter.is_main else []
        if (
            strand.wait
            and strand.wait.kind == "child"
            and any(each.seen and each.seen.state == "working" for each in children)
        ):
            return "its child is running"
    saving = [frame.function for frame in (stack.frames if stack else ()) if _SAVING.search(frame.function)]
    return f"it is in {saving[0]}" if saving else None
