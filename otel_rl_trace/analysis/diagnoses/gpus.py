"""A GPU that runs out of memory, is throttled, has failed, or idles."""

import re
from collections.abc import Iterator

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.hangs.gpu_memory import OUT_OF_MEMORY, shortage
from otel_rl_trace.analysis.diagnoses.hangs.wording import capitalised, described
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit, Finding
from otel_rl_trace.analysis.results.phrases import (
    count_of,
    hours,
    joined,
    labelled,
    listed,
    percent,
    stage_name,
)
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables import gpus
from otel_rl_trace.analysis.tables.endings import endings
from otel_rl_trace.analysis.tables.locations import processes
from otel_rl_trace.analysis.tables.producers import origin_of
from otel_rl_trace.analysis.tables.trace_model import TraceModel

GPU_FAILED = declare(
    "gpu_failed",
    "crash",
    meaning="A GPU had an uncorrected memory error, fell off the bus, or reported an NVIDIA driver error "
    "(Xid) that programs do not cause. The first two are critical.",
    example="GPU 2 on node1 had 1 uncorrected memory error and reported the driver error Xid 48. It is used "
    "by rank 2 (node1, pid 1002).",
    advice="Leave that node out, and start again from a checkpoint. Its kernel log says more.",
)
GPU_OUT_OF_MEMORY = declare(
    "gpu_out_of_memory",
    "memory",
    meaning="torch ran out of GPU memory, and the job went on. The finding says who held the memory and "
    "whether that grew over the steps; the advice depends on that. If the process died, "
    "`process_dead` says the same.",
    example="Trainer (node1, pid 1000) ran out of GPU memory in train.backward of step 11. It asked for 2.1 "
    "GB, with 1.1 GB of 85.0 GB free. It held 83.8 GB. The memory that it keeps between phases grew "
    "from 25.8 GB to 64.4 GB over steps 1 to 10.",
    advice="Find the tensors that are kept from step to step, such as a loss that is logged with its graph.",
)
GPU_THROTTLED = declare(
    "gpu_throttled",
    "slow",
    meaning="Heat or a hardware slowdown held a GPU's clock down for a quarter of its work or more. A power "
    "cap that slows all GPUs alike is normal.",
    example="GPU 2 on node1 is throttled by heat: for 100% of its work it ran at 900 MHz, against 1,900.",
    advice="Have that GPU's cooling and power looked at, and leave its node out until then.",
)
IDLE_GPUS = declare(
    "idle_gpus",
    "time",
    meaning="No kernel ran for 25% or more of the measured GPU-hours. The finding names the phases with most "
    "idle time. It is always info.",
    example="The GPUs were idle for 0.111 of 0.221 GPU-hours (50%): 0.100 in wait_for_rollouts and 0.011 in "
    "checkpoint.",
    advice="Overlap those phases with other work, or give them fewer GPUs.",
)

# A program's own bad access gives these, and so does ending it. The others are the GPU's.
_XIDS_OF_PROGRAMS = {13, 31, 43, 45, 68}


def out_of_memory(model: TraceModel) -> Iterator[Finding]:
    """Where the job caught that. One that ended a process is told with its death."""
    ((count, span, end_s),) = model.db.tuples(
        """SELECT count(DISTINCT (writer, train_step)), arg_min(span, end_s), min(end_s) FROM selected_spans
        WHERE outcome = 'error' AND regexp_matches(error, $pattern)""",
        pattern=OUT_OF_MEMORY,
    )
    if span is None or any(re.search(OUT_OF_MEMORY, each.error or "") for each in endings(model)):
        return
    first = origin_of(model, span)
    process = processes(model).get(first.writer)
    name = capitalised(described(process, first.rank)) if process else "A process"
    found = shortage(model, first.writer, first.error or "", end_s)
    where = joined(" of ", stage_name(first.stage), labelled("step", first.train_step))
    again = f"It happened {count_of(count - 1, 'more time')}." * (count > 1)
    culprit = Culprit(stage=first.stage, step=first.train_step, rank=first.rank)
    culprit.host, culprit.pid = (process.host, process.pid) if process else (None, None)
    yield Finding(
        code=GPU_OUT_OF_MEMORY.name,
        severity="warning",
        impact="run",
        text=joined(" ", f"{name} ran out of GPU memory in {where}.", found.text, again),
        advice=found.advice,
        evidence={"count": count},
        culprits=[culprit],
        since_s=end_s,
    )


def slowdown_of(model: TraceModel, host: str | None, pid: int | None) -> gpus.Throttled | None:
    """Of that process's GPU."""
    for each in gpus.throttled(model):
        if any(
            (processes(model)[writer].host, processes(model)[writer].pid) == (host, pid)
            for writer in each.writers
        ):
            return each
    return None


def throttling(gpu: gpus.Throttled) -> str:
    heat = f", at up to {gpu.celsius:.0f} °C" if gpu.celsius and "heat" in gpu.reasons else ""
    return (
        f"GPU {gpu.number} on {gpu.host} is throttled by {listed(gpu.reasons)}{heat}: for "
        f"{percent(gpu.share)} "
        f"of its work it ran at {gpu.clock_mhz:,.0f} MHz, against {gpu.usual_mhz:,.0f}."
    )


def throttled_gpus(model: TraceModel) -> Iterator[Finding]:
    if found := gpus.throttled(model):
        others = f" So {'is' if len(found) == 2 else 'are'} {count_of(len(found) - 1, 'other')}." * (
            len(found) > 1
        )
        yield Finding(
            code=GPU_THROTTLED.name,
            severity="warning",
            text=throttling(found[0]) + others,
            advice=GPU_THROTTLED.advice,
            evidence={"gpus": [{"host": each.host, "index": each.number} for each in found[:MOST_NAMED]]},
            culprits=_users(model, [writer for each in found for writer in each.writers]),
            since_s=min(each.since_s for each in found),
        )


def failed_gpus(model: TraceModel) -> Iterator[Finding]:
    for fault in gpus.faults(model):
        xids = sorted(set(fault.xids) - _XIDS_OF_PROGRAMS)
        signs = ["has fallen off the bus"] * fault.is_lost
        signs += [f"had {count_of(round(fault.ecc_errors), 'uncorrected memory error')}"] * (
            fault.ecc_errors > 0
        )
        signs += [f"reported the driver error Xid {listed(list(map(str, xids)))}"] * bool(xids)
        if signs:
            users = listed([described(processes(model)[writer]) for writer in sorted(fault.writers)])
            yield Finding(
                code=GPU_FAILED.name,
                severity="critical" if fault.is_lost or fault.ecc_errors else "warning",
                text=f"GPU {fault.number} on {fault.host} {listed(signs)}. It is used by {users}.",
                advice=GPU_FAILED.advice,
                evidence={
                    "index": fault.number,
                    "xids": xids,
                    "ecc_errors": fault.ecc_errors,
                    "at_s": fault.at_s,
                },
                culprits=_users(model, fault.writers),
                since_s=fault.at_s,
            )


def _users(model: TraceModel, writers: list[str]) -> list[Culprit]:
    users = [processes(model)[writer] for writer in sorted(writers)[:MOST_NAMED]]
    return [Culprit(rank=each.rank, host=each.host, pid=each.pid) for each in users]


def idle_gpus(model: TraceModel) -> Iterator[Finding]:
    loads = gpus.gpu_loads(model)
    idle, total = sum(each.idle_hours for each in loads), sum(each.hours for each in loads)
    if not total or idle < thresholds.WASTEFUL_SHARE * total:
        return
    phases = gpus.idle_hours_by_phase(model)
    most = [f"{hours(its)} in {name}" for name, its in phases[:3] if its >= thresholds.NOTABLE_SHARE * idle]
    where = f": {listed(most)}" if most else ""
    yield Finding(
        code=IDLE_GPUS.name,
        severity="info",
        text=f"The GPUs were idle for {hours(idle)} of {hours(total)} GPU-hours "
        f"({percent(idle / total)})"
        f"{where}.",
        advice=IDLE_GPUS.advice,
        evidence={"idle_hours": idle, "hours": total, "by_phase": dict(phases[:MOST_NAMED])},
    )
