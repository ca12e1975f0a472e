"""`whatif`."""

from collections.abc import Callable
from typing import Annotated, TypeVar

import typer

from otel_rl_trace.analysis import InputError
from otel_rl_trace.analysis.questions import whatif as question
from otel_rl_trace.analysis.results.phrases import count_of, hours, percent, seconds, whole
from otel_rl_trace.analysis.results.whatif import SCOPE_WORDS, Prediction
from otel_rl_trace.cli.options import (
    DEFAULT_LOCATION,
    AsJson,
    Full,
    Gpus,
    Limit,
    Location,
    RunId,
    Steps,
    opened,
)
from otel_rl_trace.cli.output import Column, left_out, print_notes, print_table, say
from otel_rl_trace.cli.shortening import print_answer

T = TypeVar("T")


def whatif(
    path: Location = DEFAULT_LOCATION,
    faster: Annotated[str | None, typer.Option(metavar="STAGE=K", help="A stage is K times faster.")] = None,
    time_limit: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Rollouts are cut off after so long.")
    ] = None,
    drop_slowest: Annotated[
        str | None, typer.Option(metavar="SHARE", help="Steps go on without their slowest, as 0.05 or 5%.")
    ] = None,
    concurrency: Annotated[
        str | None, typer.Option(metavar="[STAGE=]N", help="N calls of the limited stage run at once.")
    ] = None,
    overlap: Annotated[
        bool, typer.Option("--overlap", help="Training runs beside the next rollouts.")
    ] = False,
    limit: Limit = 10,
    run: RunId = None,
    steps: Steps = None,
    gpus: Gpus = None,
    as_json: AsJson = False,
    full: Full = False,
) -> None:
    """Replay the recorded steps under one change, and give the step time."""
    change = question.one_change(
        None
        if faster is None
        else _parsed(faster, _stage_and_factor, "--faster takes STAGE=K, as generate=2"),
        time_limit,
        None
        if drop_slowest is None
        else _parsed(drop_slowest, _share, "--drop-slowest takes a share, as 5%"),
        None if concurrency is None else _parsed(concurrency, _slots, "--concurrency takes N or STAGE=N"),
        overlap,
    )
    with opened(path, run, steps) as found:
        result = question.whatif(found.model, change, gpus)
    if as_json or full:
        return print_answer(result, full=full)
    _print(result, limit)


def _print(result: Prediction, limit: int) -> None:
    if result.recorded_s is None or result.predicted_s is None:
        say(f"This trace cannot say what a step would take with {result.change}: {result.reason}.", "bold")
        return
    gain = 1 - result.predicted_s / result.recorded_s
    say(
        f"With {result.change}, a step would take {seconds(result.predicted_s)} instead of "
        f"{seconds(result.recorded_s)}: {percent(abs(gain))} {'less' if gain >= 0 else 'more'}.",
        "bold",
    )
    if saved := result.gpu_hours_saved:
        verb = "saves" if saved > 0 else "costs"
        say(f"That {verb} {hours(abs(saved))} GPU-hours in {count_of(len(result.steps), 'step')}.")
    columns = [
        Column("step", "step", str),
        Column("recorded", "recorded_s", seconds),
        Column("predicted", "predicted_s", seconds),
    ]
    if result.cut_off_share:
        say(f"It cuts off {percent(result.cut_off_share)} of the rollouts.")
        columns.append(Column("cut off", "cut_off", whole, "rollouts that would not finish"))
    print_table("", columns, result.steps[-limit:])
    seen = [
        f"In the trace, {each.stage} {'is' if each.certain else 'seems to be'} limited to "
        f"{count_of(each.slots, 'call')} at once{SCOPE_WORDS[each.scope]}."
        for each in result.limits
    ]
    print_notes(seen + result.notes + left_out(result.steps, limit))


def _parsed(text: str, parse: Callable[[str], T], usage: str) -> T:
    try:
        return parse(text)
    except ValueError:
        raise InputError(f"{usage}, not {text!r}") from None


def _stage_and_factor(text: str) -> tuple[str, float]:
    stage, factor = text.rsplit("=", 1)
    return stage, float(factor.removesuffix("x"))


def _share(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _slots(text: str) -> int | tuple[str, int]:
    stage, equals, slots = text.rpartition("=")
    return (stage, int(slots)) if equals else int(slots)
