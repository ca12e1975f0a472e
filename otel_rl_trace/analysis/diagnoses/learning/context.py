"""Where a fault of learning is confined to, and what else changed when it began."""

from collections.abc import Collection
from typing import Any

from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit, Finding
from otel_rl_trace.analysis.results.phrases import brief, joined, listed, percent, seconds, times
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables import learning
from otel_rl_trace.analysis.tables.moments import step_start_s
from otel_rl_trace.analysis.tables.trace_model import TraceModel

_STEPS_BEFORE = 10

_RESTARTED = """SELECT count(*) > 0 FROM (
    SELECT min(train_step) AS first_step, min(start_s) > min(min(start_s)) OVER () AS is_later
    FROM work WHERE run_key = $run AND train_step NOT NULL GROUP BY job
) WHERE is_later AND first_step BETWEEN $step - 1 AND $step"""

_NEW_ERROR = """SELECT arg_min(name, end_s), arg_min(error, end_s) FROM selected_spans
WHERE outcome = 'error' AND hash(run) = $run AND train_step NOT NULL GROUP BY error_kind(error)
HAVING min(train_step) BETWEEN $step - 1 AND $step ORDER BY count(*) DESC, 1 LIMIT 1"""

_QUICKER = f"""SELECT name, median(duration_s) FILTER (train_step < $step) AS before_s,
    median(duration_s) FILTER (train_step >= $step) AS after_s
FROM work WHERE run_key = $run AND role NOT NULL AND role NOT IN ('queue', 'checkpoint', 'validation')
    AND train_step BETWEEN $step - {_STEPS_BEFORE} AND $step + {_STEPS_BEFORE}
GROUP BY name HAVING before_s > {thresholds.QUICKER_RATIO} * after_s AND before_s > {thresholds.MIN_LAG_S}
ORDER BY before_s / greatest(after_s, 1e-6) DESC LIMIT 1"""

_REFITS = f"""SELECT list(DISTINCT train_step) FROM work WHERE run_key = $run
AND (subject = 'refit' OR role = 'weight_sync') AND train_step BETWEEN $step - {_STEPS_BEFORE} AND $step"""


def finding(
    model: TraceModel,
    code: str,
    text: str,
    advice: str,
    *,
    run: int,
    step: int,
    tasks: Collection[str | None] = (),
    stage: str | None = None,
    is_onset: bool = True,
    until_s: float | None = None,
    **evidence: Any,
) -> Finding:
    """`step` is where it began. If it was so from the start, nothing changed then."""
    changes = (
        _coincidences(model, run, step, code) if is_onset and step > learning.first_step(model, run) else []
    )
    named = sorted(filter(None, tasks)) if _are_some(model, run, tasks) else []
    return Finding(
        code=code,
        severity="warning",
        impact="run",
        text=joined(" ", text, f"At that step, {listed(changes)}." * bool(changes)),
        advice=advice,
        evidence={"also_changed": changes, **evidence},
        culprits=[Culprit(step=step, stage=stage, task=task) for task in named[:MOST_NAMED]]
        or [Culprit(step=step, stage=stage)],
        since_s=step_start_s(model, step, run=run),
        until_s=until_s,
    )


def in_tasks(model: TraceModel, run: int, tasks: Collection[str | None]) -> str:
    """Such as ` in the task "code"`, if there are others."""
    names = [f'"{task}"' for task in sorted(filter(None, tasks))]
    return f" in the task{'s' * (len(names) > 1)} {listed(names)}" if _are_some(model, run, tasks) else ""


def _are_some(model: TraceModel, run: int, tasks: Collection[str | None]) -> bool:
    return any(tasks) and set(tasks) < learning.tasks_of(model, run)


def _coincidences(model: TraceModel, run: int, step: int, code: str) -> list[str]:
    db = model.need("learning")
    found = ["the job was started again"] * db.value(_RESTARTED, run=run, step=step)
    for stage, error in db.tuples(_NEW_ERROR, run=run, step=step):
        found.append(f"{stage} began to fail with {brief(error).rstrip('.')}")
    for stage, before_s, after_s in db.tuples(_QUICKER, run=run, step=step):
        found.append(
            f"{stage} became {times(before_s / max(after_s, 1e-6))} as fast, from {seconds(before_s)}"
        )
    # One that comes with every step says nothing.
    refits = db.value(_REFITS, run=run, step=step) or []
    if any(each >= step - 1 for each in refits) and 2 * len(refits) <= min(step, _STEPS_BEFORE):
        found.append("new weights were loaded")
    for its in learning.samples(model):
        before, after = (
            [each for each in its if (each.step < step) == is_before] for is_before in (True, False)
        )
        if its[0].run != run or not after:
            continue
        if not before and after[0].step == step and its[0].task:
            found.append(f'the task "{its[0].task}" began')
        rise = after[0].truncated - before[-1].truncated if before and code != "truncation_jumped" else 0
        if rise >= thresholds.TRUNCATION_JUMP:
            found.append(
                f"truncation went from {percent(before[-1].truncated)} to {percent(after[0].truncated)}"
            )
    return list(dict.fromkeys(found))
