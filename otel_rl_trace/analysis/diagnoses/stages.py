"""The stage that takes most of the rollouts' time."""

from collections.abc import Iterator

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.graph.limits import limits
from otel_rl_trace.analysis.graph.loops import blockers
from otel_rl_trace.analysis.results.finding import Culprit, Finding
from otel_rl_trace.analysis.results.phrases import percent, seconds, stage_name, times
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.stages import stages
from otel_rl_trace.analysis.tables.trace_model import TraceModel

HEAVIEST_STAGE = declare(
    "heaviest_stage",
    "time",
    meaning="The stage that takes most of the rollouts' time, not counting the spans inside it. It is always "
    "info.",
    example="engine takes 69% of the rollouts' own time.",
    advice="Rollouts run side by side, so see in `steps` how much of this the steps wait for.",
)


def heaviest_stage(model: TraceModel) -> Iterator[Finding]:
    """The stage with the largest share of the rollouts' work, unless it is the only one or shares mislead."""
    working = [stage for stage in stages(model) if stage.subject == "rollout" and stage.work_s]
    if not working or blockers(model) or limits(model):
        return
    top = max(working, key=lambda stage: stage.work_s or 0)
    share = (top.work_s or 0) / sum(stage.work_s or 0 for stage in working)
    if 1 - share <= thresholds.NOTABLE_RUN_SHARE:
        return
    text = f"{stage_name(top.stage, opens=True)} takes {percent(share)} of the rollouts' own time"
    if top.max_s and top.p50_s and top.max_s / top.p50_s >= thresholds.SPIKE_RATIO:
        text += f"; its slowest took {seconds(top.max_s)}, {times(top.max_s / top.p50_s)} its median"
    yield Finding(
        code=HEAVIEST_STAGE.name,
        severity="info",
        text=f"{text}.",
        advice=HEAVIEST_STAGE.advice,
        evidence={"stage": top, "share": share},
        culprits=[Culprit(stage=top.stage)],
    )
