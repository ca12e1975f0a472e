"""What the rollouts have in common that did not give their slots back."""

from collections import Counter
from typing import NamedTuple

from otel_rl_trace.analysis.results.phrases import brief, stage_name
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.trace_model import TraceModel


class Trait(NamedTuple):
    words: str  # to follow "They all"
    rollouts: list[str]
    stage: str | None = None
    span: int | None = None  # the first that failed in this way


class _Ended(NamedTuple):
    rollout: str
    task: str | None
    status: str | None
    stages: list[str]
    error_kind: str | None
    error: str | None
    failed_in: str | None
    failed_span: int | None


def common_trait(model: TraceModel, writer: str, named: set[str], count: int) -> Trait | None:
    """One that all of `named` have, and few others. With none named, one that just `count` rollouts have."""
    ended = model.need("open_spans").fetch(
        _Ended,
        """SELECT rollout, any_value(task) AS task, arg_max(status, end_s) AS status,
            list(DISTINCT name) AS stages, error_kind(arg_min(error, end_s)) AS error_kind,
            arg_min(error, end_s) AS error, arg_min(name, end_s) FILTER (error NOT NULL) AS failed_in,
            arg_min(span, end_s) FILTER (error NOT NULL) AS failed_span
        FROM selected_spans WHERE writer = $writer AND rollout NOT NULL
            AND rollout NOT IN (SELECT rollout FROM open_spans WHERE rollout NOT NULL)
        GROUP BY rollout ORDER BY max(end_s)""",
        writer=writer,
    )
    stages = Counter(stage for each in ended for stage in each.stages)
    having: dict[tuple[str, ...], list[_Ended]] = {}
    for each in ended:
        traits = [("error", each.error_kind), ("status", each.status), ("task", each.task)]
        traits += [("ran" if stage in each.stages else "skipped", stage) for stage in sorted(stages)]
        for kind, value in traits:
            if value is not None:
                having.setdefault((kind, value), []).append(each)
    for (kind, value), those in sorted(having.items(), key=lambda pair: _ORDER.index(pair[0][0])):
        names = [each.rollout for each in those]
        others = len(those) - len(named)
        is_theirs = named <= set(names) and others <= (1 - thresholds.USUAL_SHARE) * (len(ended) - len(named))
        if len(those) < len(ended) and (is_theirs if named else len(those) == count):
            first = next(each for each in those if not named or each.rollout in named)
            if kind == "error":
                words = f"failed in {stage_name(first.failed_in)} with {brief(first.error).rstrip('.')}"
                return Trait(words, names, first.failed_in, first.failed_span)
            return Trait(_WORDS[kind].format(value), names)
    return None


_WORDS = {
    "status": 'ended with the status "{}"',
    "skipped": "ended without {}",
    "ran": "went through {}",
    "task": 'are in the task "{}"',
}
_ORDER = ["error", *_WORDS]
