"""Who held a GPU's memory when it ran out, and whether that had grown."""

import re
from typing import NamedTuple

from otel_rl_trace.analysis.diagnoses.hangs.wording import capitalised, described
from otel_rl_trace.analysis.results.phrases import joined, listed, size
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.stats.changes import change_in
from otel_rl_trace.analysis.tables import gpus
from otel_rl_trace.analysis.tables.locations import processes
from otel_rl_trace.analysis.tables.trace_model import TraceModel

OUT_OF_MEMORY = "(CUDA|HIP|XPU|NPU)( [Ee]rror:)? out of memory"
_AMOUNT = r"([\d.]{1,12}) (bytes|[KMG]iB)"
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


class Shortage(NamedTuple):
    text: str  # who held what, and whether that had grown
    advice: str


def shortage(model: TraceModel, writer: str | None, error: str, at_s: float) -> Shortage:
    """From torch's message, and from what was recorded before it."""
    process = processes(model).get(writer)
    own_pid = process and process.pid
    wanted, free, total, own, unused = (
        _amount(pattern, error)
        for pattern in (
            "allocate {}",
            "of which {} is free",
            "capacity? of {}",
            "this process has {}",
            "{} is reserved",
        )
    )
    held = gpus.holders(model, writer, at_s)
    if not held or (own and own_pid not in dict(held)):  # the pids are another namespace's
        told = re.findall(rf"Process (\d{{1,9}}) has {_AMOUNT}", error)
        held = [(int(pid), float(number) * _UNITS[unit]) for pid, number, unit in told]
        held += [(own_pid, own)] if own and own_pid else []
    text = ""
    if wanted and free is not None and total:
        text = f"It asked for {size(wanted)}, with {size(free)} of {size(total)} free."
    if held:
        parts = [
            f"{_holder(model, process and process.host, own_pid, pid)} held {size(count)}"
            for pid, count in held
        ]
        text = joined(" ", text, f"{capitalised(listed(parts))}.")
    others = sum(count for pid, count in held if pid != own_pid) if own_pid in dict(held) else 0
    advice = "Use smaller micro-batches or shorter sequences in that phase, or checkpoint its activations."
    kept = gpus.kept_by_step(model, writer)[1:]  # the optimizer's state comes with the first step
    change = change_in([count for _, count in kept], thresholds.LOOSE_RISK)
    if change is not None and change.after >= thresholds.PEER_RATIO * change.before:
        growth = (
            f"grew from {size(kept[0][1])} to {size(kept[-1][1])} over steps {kept[0][0]} to {kept[-1][0]}"
        )
        text = joined(" ", text, f"The memory that it keeps between phases {growth}.")
        advice = (
            "Find the tensors that are kept from step to step, such as a loss that is logged with its graph."
        )
    else:
        text = joined(
            " ",
            text,
            "The memory that it keeps between phases had not grown."
            * (len(kept) >= 2 * thresholds.MIN_RUN_LENGTH),
        )
        if "cumem_allocator" in error:  # vLLM's, for its sleep mode
            advice = "Have the trainer free its memory before the engine wakes, or lower the engine's share."
        elif others > thresholds.WASTEFUL_SHARE * (total or sum(count for _, count in held)):
            advice = (
                "Free the other process's memory first: let an engine sleep, or lower its share of the GPU."
            )
        elif wanted and unused and unused > wanted:
            text += f" The memory is fragmented: torch had {size(unused)} free in pieces that were too small."
            advice = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    return Shortage(text, advice)


def _amount(pattern: str, error: str) -> float | None:
    found = re.search(pattern.format(_AMOUNT), error)
    return float(found[1]) * _UNITS[found[2]] if found and found[1].count(".") < 2 else None


def _holder(model: TraceModel, host: str | None, own_pid: int | None, pid: int) -> str:
    known = [each for each in processes(model).values() if (each.host, each.pid) == (host, pid)]
    return "it" if pid == own_pid else described(known[0]) if known else f"process {pid}"
