"""What is late for no reason that the trace gives. Those with equal stacks are one finding."""

from otel_rl_trace.analysis.diagnoses.causes import waits, wording
from otel_rl_trace.analysis.diagnoses.causes.inquiry import Cause, Inquiry, culprit_of, grouped
from otel_rl_trace.analysis.diagnoses.causes.verdicts import UNDECIDED, to_decide, verdict_on
from otel_rl_trace.analysis.diagnoses.causes.waits import Tier
from otel_rl_trace.analysis.results.finding import Culprit
from otel_rl_trace.analysis.results.phrases import joined, seconds
from otel_rl_trace.analysis.results.stuck import OpenItem


def working(inquiry: Inquiry) -> None:
    """Work that is overdue in a stage of its own, with all that waits behind it."""
    tier = waits.tier_in(inquiry)
    workers = [item for item in inquiry.unexplained() if tier(item) is Tier.WORKING]
    behind = waits.passed_by(inquiry, workers) + waits.paused_by_a_refit(workers)
    spans_behind = {item.span_id for item in behind}
    _add(inquiry, [item for item in workers if item.overdue and item.span_id not in spans_behind])
    if behind and inquiry.causes:
        inquiry.add_victims(max(inquiry.causes, key=lambda cause: cause.stalled_s or 0), behind)
    waits.gather_victims(inquiry)
    _excuse_queues(
        inquiry, [item for item in workers if _is_at_work(item) and inquiry.cause_of(item) is None]
    )


def waiting(inquiry: Inquiry) -> None:
    """Overdue waits that nothing explains; and if all is well, what is merely the longest yet."""
    tier = waits.tier_in(inquiry)
    for cause in _add(inquiry, _odd_ones(inquiry)):
        cause.may_be_waiting = False
    waits.gather_victims(inquiry)
    for wanted in (Tier.QUEUED, Tier.BETWEEN_STAGES, Tier.OVERSEEING):
        late = [item for item in inquiry.unexplained() if item.overdue and tier(item) is wanted]
        _add(inquiry, [item for item in late if not _is_a_queued_call(item)])
        waits.gather_victims(inquiry)
    has_warning = any(cause.severity != "info" for cause in inquiry.causes)
    queued = [item for item in inquiry.unexplained() if item.overdue]
    for cause in _add(inquiry, queued):
        # A call that has not begun is held up by whatever should run it.
        cause.culprits = [Culprit(stage=stage) for stage in grouped(cause.own, lambda item: item.queued_for)]
        cause.stranded = cause.own
        if has_warning:
            cause.severity = "info"
    if not inquiry.causes:
        unusual = [item for item in inquiry.unexplained() if item.unusual and not item.lost]
        first_tier = min(map(tier, unusual), default=None)
        _add(inquiry, [item for item in unusual if tier(item) is first_tier])


def _odd_ones(inquiry: Inquiry) -> list[OpenItem]:
    """A rollout that hangs in untraced code, at a line of its own, while more stand together elsewhere."""
    tier = waits.tier_in(inquiry)
    late = [item for item in inquiry.unexplained() if item.unusual and item.rollout is not None]
    by_stack = grouped(late, inquiry.stack_of)
    alone = [items[0] for stack, items in by_stack.items() if stack is not None and len(items) == 1]
    odd = [item for item in alone if item.overdue and tier(item) is Tier.BETWEEN_STAGES]
    odd = [item for item in odd if not _is_a_queued_call(item)]
    return odd if 2 * len(odd) <= len(late) else []


def _is_a_queued_call(item: OpenItem) -> bool:
    return item.queued_for is not None and item.rollout is not None


def _is_at_work(item: OpenItem) -> bool:
    """A phase with no role may be one that is open for the whole of the job."""
    return item.rollout is not None or (item.role is not None and not item.between_stages)


def _excuse_queues(inquiry: Inquiry, workers: list[OpenItem]) -> None:
    """A queue behind work that is long, and not overdue, is not overdue either."""
    if not workers:
        return
    oldest = workers[0]
    tier = waits.tier_in(inquiry)
    late = [item for item in inquiry.unexplained() if item.overdue and item.idle_s / 2 <= oldest.idle_s]
    queued = [
        item for item in late if tier(item) is Tier.QUEUED or item.role == "queue" or _is_a_queued_call(item)
    ]
    # One rollout between stages may have hung there. Several beside the worker are waiting for a slot.
    parked = [item for item in late if tier(item) is Tier.BETWEEN_STAGES and item.writer == oldest.writer]
    if len(parked) > 1:
        queued += parked
    if queued:
        (cause,) = _add(inquiry, [oldest])
        inquiry.add_victims(cause, queued)


def _add(inquiry: Inquiry, items: list[OpenItem]) -> list[Cause]:
    alike = grouped(items, lambda item: (verdict_on(item), item.stage, inquiry.stack_of(item)))
    return [inquiry.add(_cause(inquiry, each), own=each) for each in alike.values()]


def _cause(inquiry: Inquiry, items: list[OpenItem]) -> Cause:
    first = items[0]
    verdict = verdict_on(first)
    stack = inquiry.stack_of(first)
    text = f"{wording.standing(items, verdict.label, stack)} {verdict.explain(inquiry.model, first)}"
    if not first.overdue and first.limit_s is not None and first.idle_s < first.limit_s:
        text += f" Among so many that may be chance, until it has been idle for {seconds(first.limit_s)}."
    advice = "Give the call at that line a time limit, and see what it waits for."
    if stack is None:
        advice = "Take the process's stack with `py-spy dump`, and give this stage a time limit."
    return Cause(
        code=verdict.label.replace(" ", "_"),
        severity="warning" if first.overdue else "info",
        name=joined(" in ", wording.name_of(first), first.stage),
        text=text,
        advice=joined(" ", to_decide(inquiry.model, first), advice),
        culprits=[culprit_of(item) for item in items],
        stalled_s=first.idle_s,
        certain=first.life not in UNDECIDED,
        may_be_waiting=True,
        stack=stack,
    )
