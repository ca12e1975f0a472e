"""How the step time changed between two selections, and which stages did it."""

import math
from statistics import fmean
from typing import NamedTuple

from otel_rl_trace.analysis.graph.costs import saved_s
from otel_rl_trace.analysis.results.compare import Commit, Comparison, StageChange
from otel_rl_trace.analysis.results.phrases import listed, seconds, stage_name, times
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.stats.peers import log_time, outliers
from otel_rl_trace.analysis.tables.trace_model import TraceModel

_STEP = "train.step"
_MOST_NAMED = 5

# The calls of a step are alike, so each step is one sample. Without steps, each eighth of the calls is.
_PROFILES = """
WITH calls AS MATERIALIZED (
    -- Quick failures would make a stage look faster.
    SELECT name, job, duration_s, own_s, is_error, of_rollout, went_well OR NOT bool_or(went_well) OVER stage
        AS counts, coalesce(train_step, -ntile(8) OVER (stage ORDER BY start_s, span)) AS sample
    FROM own_work WINDOW stage AS (PARTITION BY name)
), samples AS (
    SELECT name, list(mean_s) AS means FROM (
        SELECT name, avg(own_s) AS mean_s FROM calls WHERE counts GROUP BY name, job, sample
    ) GROUP BY name
)
SELECT name, count(*), count(*) FILTER (is_error), median(duration_s) FILTER (counts),
    quantile_cont(duration_s, 0.95) FILTER (counts), avg(own_s) FILTER (counts), sum(own_s), any_value(means),
    bool_or(of_rollout)
FROM calls JOIN samples USING (name) GROUP BY name"""


class _Profile(NamedTuple):
    """A stage's calls that have ended. The default is that of a stage with none."""

    calls: int = 0
    errors: int = 0
    p50_s: float | None = None
    p95_s: float | None = None
    mean_s: float | None = None
    total_s: float = 0
    samples: tuple[float, ...] = ()
    of_rollouts: bool = False


class _Side:
    """One of the two selections."""

    def __init__(self, model: TraceModel) -> None:
        self._model = model
        rows = model.need("own_work").tuples(_PROFILES)
        self.profiles = {name: _Profile(*rest) for name, *rest in rows}
        self.steps = model.need("step_windows").column(
            "SELECT end_s - exposed_from_s FROM step_windows WHERE NOT open"
        )

    def per_step_s(self, stage: str) -> float:
        return self.profiles.get(stage, _Profile()).total_s / len(self.steps)

    def saved_per_step_s(self, stage: str, target_s: float) -> float:
        """What a step would gain if the stage's calls took only `target_s` in it together."""
        share = 1 - target_s / self.per_step_s(stage)
        spans = self._model.db.tuples("SELECT span, own_s FROM own_work WHERE name = $stage", stage=stage)
        return saved_s(self._model, {span: share * own_s for span, own_s in spans}) / len(self.steps)


def compare(a: TraceModel, b: TraceModel) -> Comparison:
    """Judged by mean self time, so that the spans around a slower stage are not named with it."""
    before = _Side(a)
    after = _Side(b)
    names = sorted(before.profiles.keys() | after.profiles.keys())
    risk = thresholds.LOOSE_RISK / (len(names) + 1)
    stages = [
        _stage_change(name, before.profiles.get(name, _Profile()), after.profiles.get(name, _Profile()), risk)
        for name in names
    ]
    result = Comparison([], stages, commits_a=_commits(a), commits_b=_commits(b))
    if before.steps and after.steps:
        result.step_a_s = fmean(before.steps)
        result.step_b_s = fmean(after.steps)
        result.step_change = verdict(before.steps, after.steps, risk)
        _share_out(stages, before, after)
        result.findings.append(_step_sentence(result, result.step_a_s, result.step_b_s))
    stages.sort(key=_order)
    changed = [_stage_sentence(stage) for stage in stages if stage.change in ("slower", "faster")]
    result.findings += changed[:_MOST_NAMED] or ["No stage changed by more than its own noise."]
    return result


def _commits(model: TraceModel) -> list[Commit]:
    return model.db.fetch(
        Commit,
        """SELECT attr(attrs, 'vcs.ref.head.revision') AS "commit",
            attr(attrs, 'rl.git.dirty') IS NOT DISTINCT FROM 'true' AS dirty
        FROM selected_writers WHERE "commit" NOT NULL AND launch IN (
            SELECT launch FROM writers SEMI JOIN selected_events USING (writer))
        GROUP BY ALL ORDER BY min(first_s)""",
    )


def verdict(a: list[float], b: list[float], risk: float) -> str:
    """Whether the times `b` are `slower`, `faster` or the `same`, or are `too few` to say."""
    samples = {"faster": list(map(log_time, a)), "slower": list(map(log_time, b))}
    min_excess = math.log(thresholds.COMPARE_RATIO)
    are_few = min(len(a), len(b)) < thresholds.MIN_RUN_LENGTH
    for found in outliers(samples, min_excess, risk, noise=thresholds.TIME_NOISE if are_few else None):
        return found
    # A large difference that may be chance is not "the same".
    same_below = min_excess if are_few else math.log(thresholds.PEER_RATIO)
    return "same" if abs(log_time(fmean(b)) - log_time(fmean(a))) < same_below else "too few"


def _stage_change(name: str, a: _Profile, b: _Profile, risk: float) -> StageChange:
    ratio = difference_s = None
    if a.mean_s is None:
        change = "new"
    elif b.mean_s is None:
        change = "gone"
    else:
        difference_s = b.mean_s - a.mean_s
        ratio = b.mean_s / a.mean_s if a.mean_s else None
        has_enough = min(a.calls, b.calls) >= thresholds.MIN_RUN_LENGTH
        change = verdict(list(a.samples), list(b.samples), risk) if has_enough else "too few"
        # What lies between the spans inside is a small remainder, which can change by any ratio.
        if has_enough and abs(difference_s) < thresholds.NOTABLE_RUN_SHARE * min(a.p50_s or 0, b.p50_s or 0):
            change = "same"
    return StageChange(
        name,
        change,
        ratio,
        difference_s,
        a.of_rollouts or b.of_rollouts,
        *(a.calls, a.errors, a.p50_s, a.p95_s, a.mean_s),
        *(b.calls, b.errors, b.p50_s, b.p95_s, b.mean_s),
    )


def _share_out(stages: list[StageChange], a: _Side, b: _Side) -> None:
    """Give `adds_s` to the stages whose time in a step moved most, by a replay of the slower side."""
    moved = sorted(stages, key=lambda each: -abs(b.per_step_s(each.stage) - a.per_step_s(each.stage)))
    for stage in moved[: 2 * _MOST_NAMED]:
        a_s = a.per_step_s(stage.stage)
        b_s = b.per_step_s(stage.stage)
        if b_s > a_s:
            stage.adds_s = b.saved_per_step_s(stage.stage, a_s)
        elif a_s > b_s:
            stage.adds_s = -a.saved_per_step_s(stage.stage, b_s)


def _order(stage: StageChange) -> tuple[bool, bool, float, float]:
    is_same = stage.change in ("same", "too few")
    adds_s = 0 if is_same else abs(stage.adds_s or 0)
    return is_same, is_same and not stage.of_rollouts, -adds_s, -abs(stage.difference_s or 0)


def _step_sentence(result: Comparison, a_s: float, b_s: float) -> str:
    text = f"A step went from {seconds(a_s)} to {seconds(b_s)}"
    if a_s:
        text += f" ({b_s / a_s - 1:+.0%})"
    if result.step_change == "same":
        return f"{text}, which is within noise or too little to matter."
    text += (
        ", but the steps are too few or too uneven to rule out chance."
        if result.step_change == "too few"
        else "."
    )
    least_s = thresholds.NOTABLE_RUN_SHARE * abs(b_s - a_s)
    shares = [(each.adds_s, each.stage) for each in result.stages if each.adds_s]
    parts = [
        f"{_name(stage)} {'adds' if adds_s > 0 else 'saves'} {seconds(abs(adds_s))}"
        for adds_s, stage in sorted(shares, key=lambda pair: -abs(pair[0]))
        if abs(adds_s) >= least_s
    ]
    return f"{text} Of that, {listed(parts, _MOST_NAMED)}." if parts else text


def _stage_sentence(stage: StageChange) -> str:
    ratio = f" ({times(stage.ratio)})" if stage.ratio else ""
    own_time = f"from {seconds(stage.self_a_s or 0)} to {seconds(stage.self_b_s or 0)}{ratio}"
    if stage.stage == _STEP:
        return f"A step's time outside its spans went {own_time}."
    return f"{stage_name(stage.stage, opens=True)} is {stage.change}: its own time went {own_time}."


def _name(stage: str) -> str:
    return "time outside any span" if stage == _STEP else stage_name(stage)
