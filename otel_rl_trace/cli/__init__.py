"""The `otel-rl-trace` command."""

import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from otel_rl_trace.analysis import InputError
from otel_rl_trace.analysis.errors import is_interrupted_query
from otel_rl_trace.analysis.results.phrases import printable
from otel_rl_trace.cli import (
    cluster,
    compact,
    demo,
    refit,
    report,
    run,
    ship,
    steps,
    stuck,
    transfer,
    view,
    watch,
    whatif,
)
from otel_rl_trace.tracing.resource import version

BAD_INPUT = 2
_INTERRUPTED = 130
# Typer does not export this class, and which package it comes from depends on the version.
_UsageError: type[Exception] = typer.BadParameter.__mro__[1]

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
_COMMANDS: list[Callable[..., None]] = [
    demo.demo,
    report.report,
    stuck.stuck,
    steps.steps,
    whatif.whatif,
    refit.refit,
    stuck.show,
    report.compare,
    report.sql,
    view.view,
    watch.watch,
    ship.ship,
    compact.compact,
    transfer.export,
    cluster.collect,
    cluster.doctor,
    transfer.import_,
    run.run,
]
for command in _COMMANDS:
    app.command(command.__name__.rstrip("_"))(command)


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Trace reinforcement-learning jobs on Ray, and say what is stuck and why."""
    if show_version or context.invoked_subcommand is None:
        print(version() if show_version else context.get_help())
        raise typer.Exit


def main(arguments: list[str] | None = None) -> int:
    """Run one command and return its exit code. Bad input is one line on standard error."""
    try:
        return int(app(arguments, prog_name="otel-rl-trace", standalone_mode=False) or 0)
    except (InputError, _UsageError) as error:
        message = getattr(error, "format_message", error.__str__)()
        print(f"otel-rl-trace: {printable(message)}", file=sys.stderr)
        return BAD_INPUT
    except (KeyboardInterrupt, typer.Abort):
        return _INTERRUPTED
    except RuntimeError as error:
        if not is_interrupted_query(error):
            raise
        return _INTERRUPTED
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
