"""Steps whose update cannot change the policy, though their rollouts have something to teach."""

from collections.abc import Iterator
from statistics import median

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.learning.context import finding, in_tasks
from otel_rl_trace.analysis.results.finding import Finding
from otel_rl_trace.analysis.results.phrases import count_of, percent, whole
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.stats.changes import MIN_POINTS
from otel_rl_trace.analysis.tables import learning
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.trace_model import TraceModel

UPDATES_DO_NOTHING = declare(
    "updates_do_nothing",
    "learning",
    meaning="For the last 6 logged steps or more, the learning rate or the gradient norm is 0, or the mean "
    "importance ratio is under 0.1.",
    example="The learning rate has been 0 since step 9, so the last 11 steps taught nothing.",
    advice="Check that the schedule advances once a step, and is as long as the run.",
)
FALSE_TRUNCATION = declare(
    "false_truncation",
    "learning",
    meaning="35% or more of a task's single-turn rollouts count as truncated, though they are far shorter "
    "than the longest.",
    example="100% of the rollouts count as truncated, though most stop before any limit: at 298 tokens, "
    "where others reach 1,360.",
    advice="Check that the trainer knows every token at which the engine stops, or it may mask those "
    "rollouts.",
)

# In the order in which one causes another: the highest value that is nothing, the words, and the advice.
_FIGURES = {
    "learning_rate": (
        0,
        "The learning rate",
        UPDATES_DO_NOTHING.advice,
    ),
    "importance_ratio": (
        thresholds.MIN_IMPORTANCE_RATIO,
        "The importance ratio, which scales the gradient,",
        "Correct by token and not by sequence, or close the gap between the sampler and the trainer.",
    ),
    "grad_norm": (
        0,
        "The gradient norm",
        "Look for a mask that hides every token, or for frozen parameters.",
    ),
}

_STEPS_WITH_SPREAD = """SELECT count(DISTINCT step) FROM (
    SELECT step FROM trained WHERE run = $run AND step >= $step
    GROUP BY step, group_key HAVING min(reward) < max(reward))"""

# Of single turns, since an episode may also be cut off for their number.
_STOPPED_SHORT = """WITH marked AS (
    SELECT *, truncated AND 4 * tokens < 3 * max(tokens) OVER (PARTITION BY run, task, step) AS is_short
    FROM trained WHERE tokens NOT NULL AND turns = 1)
SELECT run, task, min(step) FILTER (is_short), avg(truncated::INT),
    median(tokens) FILTER (truncated), max(tokens)
FROM marked GROUP BY run, task
HAVING count(*) FILTER (is_short) >= greatest($least, $share * count(*), count(*) FILTER (truncated) / 2)
ORDER BY count(*) DESC, task"""


def idle_updates(model: TraceModel) -> Iterator[Finding]:
    for run, series in grouped(learning.figures(model), lambda its: its[0].run).items():
        by_figure = {its[0].figure: its for its in series}
        for figure, (nothing, name, advice) in _FIGURES.items():
            its = by_figure.get(figure, [])
            last = its[
                max((at + 1 for at, each in enumerate(its) if not 0 <= each.value <= nothing), default=0) :
            ]
            if len(last) < MIN_POINTS:
                continue
            first = last[0]
            if (
                figure == "grad_norm"
                and model.db.value(_STEPS_WITH_SPREAD, run=run, step=first.step) < MIN_POINTS
            ):
                continue  # there was nothing to learn from
            level = f"{median(each.value for each in last):.2g}"
            yield finding(
                model,
                UPDATES_DO_NOTHING.name,
                f"{name} has been {level} since step {first.step}, so the last "
                f"{count_of(last[-1].step - first.step + 1, 'step')} taught nothing.",
                advice,
                run=run,
                step=first.step,
                stage=first.stage,
                figure=figure,
            )
            break


def false_truncation(model: TraceModel) -> Iterator[Finding]:
    """Trainers often leave truncated rollouts out of the loss."""
    rows = model.need("learning").tuples(
        _STOPPED_SHORT, least=thresholds.MIN_WASTED_ROLLOUTS, share=thresholds.WASTE_SHARES["truncated"]
    )
    for run, its in grouped(rows, lambda row: row[0]).items():
        _, _, step, share, usual, longest = its[0]
        tasks = {row[1] for row in its}
        yield finding(
            model,
            FALSE_TRUNCATION.name,
            f"{percent(share)} of the rollouts{in_tasks(model, run, tasks)} count as truncated, though most "
            f"stop before any limit: at {whole(usual)} tokens, where others reach {whole(longest)}.",
            FALSE_TRUNCATION.advice,
            run=run,
            step=step,
            tasks=tasks,
        )
