"""`stuck` and `show`."""

from itertools import groupby
from typing import Annotated

import typer

from otel_rl_trace.analysis.diagnoses.hangs.wording import process_of
from otel_rl_trace.analysis.questions.rollout import show as show_rollout
from otel_rl_trace.analysis.questions.stuck import stuck as stuck_in
from otel_rl_trace.analysis.questions.wait_chain import wait_chain
from otel_rl_trace.analysis.results.phrases import (
    count_of,
    joined,
    labelled,
    process_name,
    rollout_name,
    seconds,
    stage_name,
    times,
)
from otel_rl_trace.analysis.results.rollout import Attempt, Rollout, RolloutSpan
from otel_rl_trace.analysis.results.stacks import Frame
from otel_rl_trace.analysis.results.stuck import JudgedItem, OpenCounts, Stuck
from otel_rl_trace.analysis.results.timeline import WaitChain
from otel_rl_trace.cli.options import (
    DEFAULT_LOCATION,
    FINDING,
    AsJson,
    Full,
    Location,
    RunId,
    Steps,
    Task,
    amount,
    opened,
    path_first,
)
from otel_rl_trace.cli.output import (
    Column,
    print_diagnoses,
    print_legend,
    print_notes,
    print_run_state,
    print_table,
    say,
    say_as_it_is,
)
from otel_rl_trace.cli.shortening import print_answer

_BAR_CELLS = 30
_DEEPEST_INDENT = 12
_MOST_FRAMES = 12
_LEAST_OF_LIBRARIES = 3


def stuck(
    path: Location = DEFAULT_LOCATION,
    fail_after: Annotated[
        float | None, amount("Exit 1 if something is stuck, or no data has come, for this many seconds.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many to list in the terminal.")] = 15,
    run: RunId = None,
    steps: Steps = None,
    task: Task = None,
    as_json: AsJson = False,
    full: Full = False,
) -> None:
    """What is open, where, and why."""
    with opened(path, run, steps, task, recent=True) as found:
        result = stuck_in(found.model, fail_after_s=fail_after, limit=None if as_json or full else limit)
    if as_json or full:
        print_answer(result, full=full)
    else:
        print_stuck(result)
    if result.failures:
        raise typer.Exit(FINDING)


def print_stuck(result: Stuck) -> None:
    counts = result.counts
    print_diagnoses(result.diagnoses)
    print_run_state(result.run, result.diagnoses)
    if counts.open:
        _print_counts(counts)
    elif all(finding.severity == "info" for finding in result.diagnoses):
        say("Nothing is open.")
    shown: dict[tuple[Frame, ...], str] = {}
    said = {finding.text for finding in result.diagnoses}
    for item in result.stuck:
        _print_item(item, said)
        _print_stack(item, shown)
    if more := counts.open - len(result.stuck):
        print_notes([f"{more:,} more are open. To list them, use --limit."])
    for failure in result.failures:
        say(f"The limit of --fail-after is passed: {failure}.", "bold red")


def _print_counts(counts: OpenCounts) -> None:
    kinds = {"overdue": counts.overdue, "only waiting for another": counts.waiting, "lost": counts.lost}
    of_each = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
    say(joined(": ", f"{counts.open:,} open (begun and not ended)", of_each) + ".")
    if sum(kinds.values()) > counts.open:
        say("  These counts overlap, and a cause that has no span of its own counts as overdue.", "dim")
    meanings = {"overdue": "it is late, and can hold up the run", "lost": "its process ended before it did"}
    print_legend({kind: meaning for kind, meaning in meanings.items() if kinds[kind]})


def _print_item(item: JudgedItem, said: set[str]) -> None:
    usual = "no usual time is known"
    if item.usual_s:
        usual = f"{times(item.lasted_s / item.usual_s)} the usual {seconds(item.usual_s)}"
    age = f"  in {stage_name(item.stage)} for {seconds(item.lasted_s)} ({usual})"
    say()
    say(f"{item.what}: {item.verdict}", "bold" if item.blamed else "")
    say(joined(" on ", age, process_of(item)))
    if item.evidence not in said:
        say(f"  {item.evidence}", "dim")


def _print_stack(item: JudgedItem, shown: dict[tuple[Frame, ...], str]) -> None:
    """Whole for what is to blame, and only once. `shown` has whose each was."""
    if item.at is None:
        return
    if item.severity is None:
        say_as_it_is(f"  at {item.at}", "dim")
    elif item.stack in shown:
        say(f"  at {item.at}, with the same stack as {shown[item.stack]}", "dim", keep=[item.at])
    else:
        shown[item.stack] = item.what
        say("  Its stack, with the latest call first:", "dim")
        _print_frames(item.stack)


def _print_frames(stack: tuple[Frame, ...]) -> None:
    """All of the user's own, and of the libraries' those that are innermost."""
    room = max(_MOST_FRAMES - sum(frame.user for frame in stack), _LEAST_OF_LIBRARIES)
    kept = [index for index, frame in enumerate(stack) if not frame.user][:room]
    for is_shown, frames in groupby(enumerate(stack), lambda each: each[1].user or each[0] in kept):
        if is_shown:
            for _, frame in frames:
                say_as_it_is(f"    {frame}", "" if frame.user else "dim")
        else:
            say(f"    {count_of(len(list(frames)), 'library frame')}, in --json", "dim")


def show(
    rollout: Annotated[
        str, typer.Argument(help="task:uid, a uid or its start, or an OpenTelemetry trace id.")
    ],
    path: Annotated[str, typer.Argument(help="A trace file or folder.")] = DEFAULT_LOCATION,
    run: RunId = None,
    steps: Steps = None,
    task: Task = None,
    as_json: AsJson = False,
    full: Full = False,
) -> None:
    """One rollout's stages over time, its trace id, any transcript, and why it is stuck if it is."""
    path, rollout = path_first(path, rollout)
    with opened(path, run, steps, task, about=rollout) as found:
        result = show_rollout(found.model, rollout)
    if as_json or full:
        return print_answer(result, full=full)
    attempts = count_of(len(result.attempts), "attempt")
    say(f"{rollout_name(result.rollout)}: {result.state}, {seconds(result.duration_s)}, {attempts}", "bold")
    say(joined(", ", f"OpenTelemetry trace id {result.trace_id}", labelled("group", result.group)))
    surroundings = [labelled("Tune trial", result.trial), labelled("Train attempt", result.train_attempt)]
    surroundings += [f"GPU profile {profile}" for profile in result.profiles]
    for line in filter(None, surroundings):
        say(line)
    if result.state in ("running", "lost"):
        # `about` has skipped the other rollouts and the heartbeats, which a diagnosis needs.
        with opened(path, result.run or run, recent=True) as found:
            if waits := wait_chain(found.model, result.rollout, result.trace_id):
                _print_why_open(waits)
    for attempt in result.attempts:
        _print_waterfall(result, attempt)
    print_legend(
        {"at": "when it began, from the attempt's start", "#": "when it ran, within the whole attempt"}
    )
    stage_of_error = {span.error: span.name for span in result.spans if span.error}
    notes = [f"{stage}: {' '.join(error.split())}" for error, stage in stage_of_error.items()]
    if result.cut:
        notes.append(f"{count_of(result.left_out, 'span')} from the middle are left out.")
    print_notes(notes)
    if result.transcript is not None:
        say()
        say(f"Transcript (why it was kept: {result.transcript.kept_as})", "bold")
        for message in result.transcript.messages:
            say(f"{message.role}:", "dim")
            for line in message.text.expandtabs(4).split("\n"):
                say_as_it_is(f"  {line}")


def _print_why_open(waits: WaitChain) -> None:
    if waits.findings:
        say()
        print_diagnoses(waits.findings)
    _print_item(waits.item, {finding.text for finding in waits.findings})
    _print_stack(waits.item, {})


def _print_waterfall(rollout: Rollout, attempt: Attempt) -> None:
    title = joined(", ", f"Attempt {attempt.attempt}", labelled("step", attempt.train_step))
    title += f": {attempt.outcome}"
    if attempt.trace_id != rollout.trace_id:
        title += f" (trace {attempt.trace_id})"
    columns = [
        Column("stage", lambda span: "  " * min(span.depth, _DEEPEST_INDENT) + span.name),
        Column("at", lambda span: span.start_s - attempt.start_s, seconds),
        Column("took", "duration_s", seconds),
        Column("timeline", lambda span: _bar(span, attempt)),
        Column("outcome", "ending"),
        Column(
            "where", lambda span: process_name(span.actor, span.host, span.pid, span.process_rank) or None
        ),
    ]
    print_table(title, columns, [span for span in rollout.spans if span.attempt == attempt.attempt])


def _bar(span: RolloutSpan, attempt: Attempt) -> str:
    cells_a_second = _BAR_CELLS / max(attempt.end_s - attempt.start_s, 1e-6)
    left = min(round((span.start_s - attempt.start_s) * cells_a_second), _BAR_CELLS - 1)
    width = max(round(span.duration_s * cells_a_second), 1)
    return ("." * left + "#" * width).ljust(_BAR_CELLS, ".")[:_BAR_CELLS]
