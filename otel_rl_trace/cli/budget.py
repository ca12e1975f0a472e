"""Prints the time budget, for `steps` and `report`."""

from otel_rl_trace.analysis.results.budget import PARTS, PAUSES, Budget, RunBudget
from otel_rl_trace.analysis.results.phrases import count_of, hours, joined, percent, seconds, whole
from otel_rl_trace.cli.output import Column, print_legend, print_table, say, say_as_it_is

_VISIBLE_SHARE = 0.0005
_VISIBLE_PAUSE = 0.05
_VISIBLE_WAIT = 0.5  # for a core, which on a busy host any process does
_BAR_WIDTH = 30
_LEVELS = " .:-=+*#"  # in ASCII, for any terminal
# The parts whose names do not say it all.
_PART_MEANINGS = {
    "queued": "rollouts waited for their turn",
    "tail": "a step waited for its slowest 5% of rollouts",
    "untraced": "no traced code ran",
}


def visible_parts(budget: Budget) -> list[str]:
    """The parts that are large enough to show."""
    return [part for part, part_s in budget.parts.items() if part_s > _VISIBLE_SHARE * budget.wall_s]


def print_budget(budget: RunBudget) -> None:
    if not budget.wall_s:
        return
    columns = [
        Column("part", PARTS.get),
        Column("time", budget.parts.get, seconds),
        Column("share", lambda part: budget.parts[part] / budget.wall_s, percent),
    ]
    title = f"Time budget: {seconds(budget.wall_s)}"
    if budget.launches > 1:
        title += f" in {count_of(budget.launches, 'launch', 'launches')}"
    if budget.gpu_hours is not None and budget.gpu_hours_by_part is not None:
        title += f", {hours(budget.gpu_hours)} GPU-hours on {budget.gpus:g} GPUs"
        columns.append(Column("GPU-hours", budget.gpu_hours_by_part.get, hours))
    columns.append(Column("share as a bar", lambda part: _bar(budget.parts[part] / budget.wall_s)))
    parts = visible_parts(budget)
    legend = {PARTS[part]: _PART_MEANINGS[part] for part in parts if part in _PART_MEANINGS}
    print_table(title, columns, parts, legend)
    for kind, paused_s in budget.pauses.items():
        if paused_s >= (_VISIBLE_PAUSE if kind == "gc" else _VISIBLE_WAIT) * budget.wall_s:
            say(f"Within this time, one process stood still for {seconds(paused_s)}, {PAUSES[kind]}.")
    if rates := _rates(budget):
        say(rates)
    if budget.peak_concurrency:
        _print_concurrency(budget)


def _bar(share: float) -> str:
    return "#" * round(_BAR_WIDTH * share)


def _print_concurrency(budget: RunBudget) -> None:
    say(
        f"Rollouts running at once: {budget.mean_concurrency:,.1f} on average, "
        f"{whole(budget.peak_concurrency)} at most."
    )
    if top := max((point.rollouts for point in budget.concurrency), default=0):
        levels = (_LEVELS[round((len(_LEVELS) - 1) * point.rollouts / top)] for point in budget.concurrency)
        say_as_it_is(f"  start |{''.join(levels)}| end")
        print_legend({_LEVELS.strip(): f"from few to {top:,.1f} running at that time. A blank is about none"})


def _rates(budget: Budget) -> str:
    idle = {"Generators": budget.generator_idle_share, "Trainers": budget.trainer_idle_share}
    return joined(
        " ",
        None if budget.tokens_per_s is None else f"{whole(budget.tokens_per_s)} output tokens a second.",
        *(f"{who} idle: {percent(share)} of the time." for who, share in idle.items() if share is not None),
    )
