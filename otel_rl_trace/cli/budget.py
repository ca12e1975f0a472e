"""Prints the time budget, for `steps` and `report`."""

from otel_rl_trace.analysis.results.budget import PARTS, PAUSES, Budget, RunBudget
from otel_rl_trace.analysis.results.phrases import count_of, hours, joined, percent, seconds, whole
from otel_rl_trace.cli.output import Column, print_table, say

_VISIBLE_SHARE = 0.0005
_VISIBLE_PAUSE = 0.05
_VISIBLE_WAIT = 0.5  # for a core, which on a busy host any process does
_BAR_WIDTH = 30
_LEVELS = " .:-=+*#"  # in ASCII, for any terminal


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
    columns.append(Column("", lambda part: "#" * round(_BAR_WIDTH * budget.parts[part] / budget.wall_s)))
    print_table(title, columns, visible_parts(budget))
    for kind, paused_s in budget.pauses.items():
        if paused_s >= (_VISIBLE_PAUSE if kind == "gc" else _VISIBLE_WAIT) * budget.wall_s:
            say(f"Within that, one process stood still for {seconds(paused_s)} {PAUSES[kind]}.")
    if rates := _rates(budget):
        say(f"{rates[0].upper()}{rates[1:]}.")
    if budget.peak_concurrency:
        top = max(point.rollouts for point in budget.concurrency) or 1
        levels = (_LEVELS[round((len(_LEVELS) - 1) * point.rollouts / top)] for point in budget.concurrency)
        say(
            f"Rollouts in flight, {budget.mean_concurrency:,.1f} on average and "
            f"{whole(budget.peak_concurrency)} at most: |{''.join(levels)}|"
        )


def _rates(budget: Budget) -> str:
    idle = {"generators": budget.generator_idle_share, "trainers": budget.trainer_idle_share}
    return joined(
        "; ",
        None if budget.tokens_per_s is None else f"{whole(budget.tokens_per_s)} output tokens a second",
        *(f"{who} idle {percent(share)}" for who, share in idle.items() if share is not None),
    )
