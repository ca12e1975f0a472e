"""Jobs, rollouts and calls that did not come through."""

import math
from collections.abc import Iterator
from itertools import groupby, pairwise
from statistics import fmean
from typing import NamedTuple

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.graph.costs import share_s
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit, Finding, Impact
from otel_rl_trace.analysis.results.phrases import brief, count_of, labelled, listed, stage_name
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.stats.changes import MIN_POINTS, best_split, change_in
from otel_rl_trace.analysis.stats.peers import binomial_tail
from otel_rl_trace.analysis.tables.calls import WorkerKey, grouped
from otel_rl_trace.analysis.tables.jobs import train_attempts, trials
from otel_rl_trace.analysis.tables.rollouts import totals
from otel_rl_trace.analysis.tables.stages import errors, workers_of
from otel_rl_trace.analysis.tables.trace_model import TraceModel

ERRORS_BEGAN = declare(
    "errors_began",
    "crash",
    meaning="The calls of a stage fail, even if the job catches the errors: for 5 or more rollouts in a row, "
    "or five times as often as before. One task or one worker is enough. A rollout that tried again "
    "and succeeded does not count.",
    example="Every call of generate has failed since step 7, 28 in a row. The usual error is "
    "ConnectionError: engine is down. 28 of those rollouts still got the reward 0, which says "
    "nothing about the model.",
    advice="Fix this error: check the service that it calls, its quota and the data. Until then, leave such "
    "rollouts out of training.",
)
COMMONEST_ERROR = declare(
    "commonest_error",
    "crash",
    meaning="The error that was raised most often. It is only info if no rollout failed of an error, or if "
    "another finding explains it.",
    example="The most common error is in judge (2 times): KeyError: answer",
    advice="Look at its first case with `show`, or at all of them with `sql`.",
)
ROLLOUTS_UNFINISHED = declare(
    "rollouts_unfinished",
    "crash",
    meaning="Some rollouts failed, were cancelled or aborted, or were lost with their process. It is a "
    "warning if any failed or were lost, unless another finding explains it.",
    example="Of 10 rollouts: 2 failed.",
    advice="Open a failed rollout with `show`; the table of errors names some. `stuck` lists the lost ones.",
)
TRIALS_FAILED = declare(
    "trials_failed",
    "crash",
    meaning="Ray Tune trials ended with an error.",
    example="1 of 1 trials failed, first a: RuntimeError: NaN",
    advice="The whole traceback is in Ray's logs for that trial or attempt.",
)
TRAIN_ATTEMPTS_FAILED = declare(
    "train_attempts_failed",
    "crash",
    meaning="Attempts of a Ray Train run ended with an error.",
    example="1 of 1 Train attempts failed: RuntimeError: NCCL",
    advice="The whole traceback is in Ray's logs for that trial or attempt.",
)


class _Attempt(NamedTuple):
    """What one rollout, or one other caller, got from a stage in the end."""

    unit: int
    step: int | None
    task: str | None
    batch: int  # those with the same one may fail together, as they have one prompt or one call
    writer: str | None
    rank: int | None
    failed: bool
    calls: list[int]
    span: int
    reward: float | None
    start_s: float

    @property
    def worker(self) -> WorkerKey:
        return self.writer, self.rank


class _Outage(NamedTuple):
    """A stretch of attempts, in order, of which all or many failed."""

    before: list[_Attempt]
    during: list[_Attempt]
    is_over: bool = False


def failed_jobs(model: TraceModel) -> Iterator[Finding]:
    """Tune trials and Train attempts that ended in an error."""
    kinds = (
        (TRIALS_FAILED.name, "trials", trials(model)),
        (TRAIN_ATTEMPTS_FAILED.name, "Train attempts", train_attempts(model)),
    )
    for code, noun, jobs in kinds:
        if failed := [job for job in jobs if job.error]:
            first = failed[0]
            which = labelled(", first", first.name)
            yield Finding(
                code=code,
                severity="warning",
                impact="run",
                text=f"{len(failed)} of {len(jobs)} {noun} failed{which}: {brief(first.error)}",
                advice=TRIALS_FAILED.advice,
                evidence={"failed": len(failed), "of": len(jobs), "first": first},
            )


def unfinished_rollouts(model: TraceModel) -> Iterator[Finding]:
    """Rollouts that ended without completing. Aborting and cancelling them is often meant."""
    counts = totals(model)
    states = [state for state in ("failed", "cancelled", "aborted", "lost") if counts[state]]
    if not states:
        return
    parts = ", ".join(f"{counts[state]:,} {state}" for state in states)
    yield Finding(
        code=ROLLOUTS_UNFINISHED.name,
        severity="warning" if counts["failed"] or counts["lost"] else "info",
        impact=_impact_of_failures(model),
        text=f"Of {count_of(sum(counts.values()), 'rollout')}: {parts}.",
        advice=ROLLOUTS_UNFINISHED.advice,
        evidence=dict(counts),
    )


def commonest_error(model: TraceModel) -> Iterator[Finding]:
    """The error that arose most often. One that the rollouts got over is no warning."""
    error = next((error for error in errors(model) if error.outcome == "error"), None)
    if error is None:
        return
    in_rollout = error.example is not None
    count = count_of(error.count, "time")
    yield Finding(
        code=COMMONEST_ERROR.name,
        severity="info" if in_rollout and not totals(model)["failed"] else "warning",
        impact=_impact_of_failures(model) if in_rollout else "run",
        text=f"The most common error is in {stage_name(error.stage)} ({count}): {brief(error.message)}",
        advice=COMMONEST_ERROR.advice,
        evidence={"error": error},
        # A caller that is told of a death did not cause it.
        culprits=[] if error.reports_death else [Culprit(stage=error.stage)],
    )


def _impact_of_failures(model: TraceModel) -> Impact:
    """A few failed rollouts among many do not ruin a run."""
    counts = totals(model)
    are_many = counts["failed"] + counts["lost"] >= thresholds.NOTABLE_RUN_SHARE * sum(counts.values())
    return "run" if are_many else "time"


def failing_calls(model: TraceModel) -> Iterator[Finding]:
    """Stages whose calls fail always, or from some point on, and are not put right by trying again."""
    if not errors(model):
        return
    stages = model.need("attempts").column(
        "SELECT stage FROM attempts WHERE failed GROUP BY stage HAVING count(*) >= $least ORDER BY stage",
        least=thresholds.MIN_SAMPLES,
    )
    for stage in stages:
        attempts = model.db.fetch(
            _Attempt,
            "SELECT * EXCLUDE (stage) FROM attempts WHERE stage = $stage ORDER BY start_s, span",
            stage=stage,
        )
        risk = thresholds.RISK / len(stages)
        streaks = [_streak(part, attempts, risk / count) for part, count in _parts(attempts)]
        outages = filter(None, [*streaks, _rise(attempts, risk)])
        if outage := max(outages, key=lambda each: len(_failed(each.during)), default=None):
            yield _outage_finding(model, stage, outage, attempts)


def _parts(attempts: list[_Attempt]) -> Iterator[tuple[list[_Attempt], int]]:
    """All attempts, then each task's and each worker's, with the number of such parts."""
    yield attempts, 1
    for parts in (grouped(attempts, lambda each: each.task), grouped(attempts, lambda each: each.worker)):
        if len(parts) > 1:
            yield from ((part, len(parts)) for part in parts.values())


def _streak(part: list[_Attempt], attempts: list[_Attempt], risk: float) -> _Outage | None:
    """The longest row of failures in `part`, if the rate of the stage's other attempts cannot explain it."""
    rows = [list(row) for failed, row in groupby(part, key=lambda each: each.failed) if failed]
    row = max(reversed(rows), key=len, default=[])
    if len(row) < thresholds.MIN_SAMPLES:
        return None
    outage = _Outage(part[: part.index(row[0])], row, is_over=row[-1] is not part[-1])
    if len(row) == len(attempts):
        return outage
    if _batches(row) == 1 < _batches(attempts):
        return None  # one bad prompt
    if outage.is_over and len(row) < thresholds.NOTABLE_RUN_SHARE * len(attempts):
        return None
    in_row = {each.span for each in row}
    others = [each for each in _failed(attempts) if each.span not in in_row]
    rate = (len(others) + 1) / (len(attempts) - len(row) + 2)
    # Where failures come by the batch, a batch is one try.
    tries = round(len(row) * _batches(others) / len(others)) if others else len(row)
    places = len(part) if outage.is_over else 1
    return outage if binomial_tail(tries, tries, rate) * places < risk else None


def _rise(attempts: list[_Attempt], risk: float) -> _Outage | None:
    """The attempts from where the share of batches with a failure rose, and stayed up."""
    batches = list(grouped(attempts, lambda each: each.batch).values())
    hits = [float(any(each.failed for each in batch)) for batch in batches]
    count = min(len(hits), 4 * MIN_POINTS)
    edges = [len(hits) * index // count for index in range(count + 1)]
    shares = [fmean(hits[start:end]) for start, end in pairwise(edges)]
    # On this scale a share of n has a deviation of 0.5 / sqrt(n), whatever its size.
    noise = 0.5 * math.sqrt(count / len(hits))
    if not change_in(shares, risk, scale=lambda share: math.asin(math.sqrt(share)), min_noise=noise):
        return None
    split = attempts.index(batches[best_split(hits, 1)][0])
    before, during = attempts[:split], attempts[split:]
    has_risen = len(_failed(during)) / len(during) >= thresholds.ERROR_RATIO * len(_failed(before)) / split
    return _Outage(before, during) if has_risen else None


def _failed(attempts: list[_Attempt]) -> list[_Attempt]:
    return [each for each in attempts if each.failed]


def _batches(attempts: list[_Attempt]) -> int:
    return len({each.batch for each in attempts})


def _calls(attempts: list[_Attempt]) -> int:
    return len({call for each in attempts for call in each.calls})


def _outage_finding(model: TraceModel, stage: str, outage: _Outage, attempts: list[_Attempt]) -> Finding:
    failed = _failed(outage.during)
    step = failed[0].step
    ((message, reports_death),) = model.db.tuples(
        """SELECT arg_min(error, end_s), bool_or(reports_death(error)) FROM selected_spans
        WHERE span IN (SELECT unnest($spans::UBIGINT[]))
        GROUP BY error_kind(error) ORDER BY count(*) DESC, 1 LIMIT 1""",
        spans=[each.span for each in failed],
    )
    # A task or a worker is named only if its peers went on meanwhile.
    meanwhile = attempts[attempts.index(failed[0]) : attempts.index(failed[-1]) + 1]
    tasks = {each.task for each in failed}
    task = tasks.pop() if len(tasks) == 1 < len({each.task for each in meanwhile}) else None
    keys = grouped(failed, lambda each: each.worker)
    are_few = 2 * len(keys) <= len({each.worker for each in meanwhile})
    everyone = workers_of(model, stage)
    workers = [everyone[key] for key in keys] if are_few else []
    where = labelled(" in the task", task and f'"{task}"')
    if workers:
        where += f" on {listed([worker.name for worker in workers])}"
    text = f"{_what_failed(stage, where, outage)} The usual error is {brief(message)}"
    rewards = [each.reward for each in failed if each.reward is not None]
    if len(rewards) > 1 and len(set(rewards)) == 1:
        text = text.removesuffix(".")
        text += f". {len(rewards):,} of those rollouts still got the reward {rewards[0]:g}, "
        text += "which says nothing about the model."
    query = "SELECT end_s FROM selected_spans WHERE span = $span"
    until_s = model.db.value(query, span=failed[-1].span) if outage.is_over else None
    culprits = [worker.culprit(stage, step=step, task=task) for worker in workers[:MOST_NAMED]]
    return Finding(
        code=ERRORS_BEGAN.name,
        severity="warning",
        impact="run",
        text=text,
        advice=ERRORS_BEGAN.advice,
        seconds=share_s(model, [each.unit for each in failed]) or None,
        evidence={
            "errors": _calls(failed),
            "calls": _calls(outage.during),
            "errors_before": _calls(_failed(outage.before)),
            "calls_before": _calls(outage.before),
            "message": message,
            "scored": len(rewards),
            "is_over": outage.is_over,
        },
        # A caller that is told of a death did not cause it.
        culprits=[] if reports_death else culprits or [Culprit(stage=stage, step=step, task=task)],
        since_s=failed[0].start_s,
        until_s=until_s,
    )


def _what_failed(stage: str, where: str, outage: _Outage) -> str:
    failed = _failed(outage.during)
    count = f"{_calls(failed):,}"
    step = failed[0].step
    if len(failed) < len(outage.during):
        return (
            f"{stage_name(stage, opens=True)} began to fail{where}{labelled(' at step', step)}: {count} of "
            f"{count_of(_calls(outage.during), 'call')} since, and "
            f"{_calls(_failed(outage.before)):,} of {_calls(outage.before):,} before."
        )
    stage = stage_name(stage)
    if outage.is_over:
        when = labelled(" from step", step) + labelled(" to step", failed[-1].step)
        return f"{count} calls of {stage}{where} failed in a row{when}, and then it worked again."
    if not outage.before:
        return f"Every call of {stage}{where} has failed, {count} in a row."
    since = labelled("step", step) or f"its first {count_of(_calls(outage.before), 'call')}"
    return f"Every call of {stage}{where} has failed since {since}, {count} in a row."
