"""A pool whose slots are all held by one rollout."""

from otel_rl_trace.analysis.diagnoses.causes import waits, wording
from otel_rl_trace.analysis.diagnoses.causes.inquiry import Cause, Inquiry, culprit_of
from otel_rl_trace.analysis.model.places import Crowd, crowds
from otel_rl_trace.analysis.model.stacks import open_stacks
from otel_rl_trace.analysis.results.phrases import seconds
from otel_rl_trace.analysis.results.stuck import OpenItem


def held_pools(inquiry: Inquiry) -> None:
    """One rollout has several spans of a stage open, and those who came later get no further."""
    if not any(item.overdue and item.rollout for item in inquiry.unexplained()):
        return
    tier = waits.tier_in(inquiry)
    for crowd in crowds(inquiry.model):
        rollouts = [item for item in inquiry.unexplained() if item.rollout is not None]
        holder = next((item for item in rollouts if item.rollout == crowd.rollout), None)
        others = [item for item in rollouts if item is not holder]
        # Where the slot is taken inside the stage's span, those who wait for one are in that stage too.
        inside = [item for item in others if item.stage == crowd.stage]
        before = [
            item for item in others if item.stage != crowd.stage and tier(item) is not waits.Tier.WORKING
        ]
        has_it_alone = crowd.spans >= 2 * crowd.others and all(
            item.unusual and (item.age_s <= crowd.age_s or tier(item) is waits.Tier.QUEUED)
            for item in inside
            if item.idle_s > 1
        )
        waiters = [item for item in inside + before if item.unusual]
        if holder is not None and has_it_alone and any(item.overdue for item in waiters):
            inquiry.add(_cause(inquiry, crowd, holder, waiters), own=[holder], victims=waiters)


def _cause(inquiry: Inquiry, crowd: Crowd, holder: OpenItem, waiters: list[OpenItem]) -> Cause:
    stack = open_stacks(inquiry.model).get(crowd.span)
    culprit = culprit_of(holder)
    culprit.stage = crowd.stage
    text = (
        f"Rollout {crowd.rollout} holds the whole pool: it has {crowd.spans:,} spans of {crowd.stage} open, "
        f"the oldest for {seconds(crowd.age_s)}{wording.at(stack)}."
    )
    if holder.role == "queue":
        text += f" It waits in {holder.stage} for one more."
    return Cause(
        code="pool_held",
        severity="warning",
        name=wording.name_of(holder),
        text=text,
        advice="Limit how many slots one rollout may hold, and give each call a time limit.",
        culprits=[culprit],
        stalled_s=max(crowd.age_s, *(item.idle_s for item in waiters)),
        verdict="holds the pool",
        stack=stack,
        evidence={"held": crowd.spans},
    )
