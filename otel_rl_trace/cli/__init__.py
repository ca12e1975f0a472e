"""The `otel-rl-trace` command. A command's module is imported only when it is needed."""

import importlib
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from otel_rl_trace import exits
from otel_rl_trace.cli.streams import guarded_streams
from otel_rl_trace.tracing.resource import version

# Typer does not export this class, and which package it comes from depends on the version.
_UsageError: type[Exception] = typer.BadParameter.__mro__[1]

# Each command's module and function, in the order of `--help`.
_COMMANDS = {
    "demo": "demo.demo",
    "report": "report.report",
    "stuck": "stuck.stuck",
    "steps": "steps.steps",
    "whatif": "whatif.whatif",
    "refit": "refit.refit",
    "show": "stuck.show",
    "compare": "report.compare",
    "sql": "report.sql",
    "view": "view.view",
    "watch": "watch.watch",
    "ship": "ship.ship",
    "compact": "compact.compact",
    "export": "transfer.export",
    "collect": "cluster.collect",
    "doctor": "cluster.doctor",
    "import": "transfer.import_",
    "skill": "skill.skill",
    "run": "run.run",
}


def main(arguments: list[str] | None = None) -> int:
    """Run one command and return its exit code. A failure of ours never has the code of a verdict."""
    with guarded_streams() as output:
        try:
            code = _run(sys.argv[1:] if arguments is None else list(arguments))
        except SystemExit as error:
            if error.code != 1 and isinstance(error.code, int | None):  # as from a handler of SIGTERM
                raise
            code = exits.report(error)
        except BaseException as error:
            code = _report(error)
    return exits.CANNOT_ANSWER if output.was_lost and code in (0, 1) else code


def __getattr__(name: str) -> typer.Typer:
    """`app` has every command."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _app(_COMMANDS)


def _run(arguments: list[str]) -> int:
    names = [name for name in arguments[:1] if name in _COMMANDS] or _COMMANDS
    command = typer.main.get_command(_app(names))
    # Not through Typer's own `main`, which exits 1 for any broken pipe and takes EOFError for Ctrl-C.
    try:
        with command.make_context("otel-rl-trace", arguments) as context:
            command.invoke(context)
    except typer.Exit as ending:
        return ending.exit_code
    return 0


def _report(error: BaseException) -> int:
    if isinstance(error, _UsageError):
        exits.tell(error.format_message())  # type: ignore[attr-defined]
        return exits.CANNOT_ANSWER
    # Not imported here, since importing the analysis may be what has failed.
    if (errors := sys.modules.get("otel_rl_trace.analysis.errors")) is not None:
        if isinstance(error, errors.InputError):
            exits.tell(str(error))
            return exits.CANNOT_ANSWER
        if errors.is_interrupted_query(error):
            return exits.INTERRUPTED
    return exits.report(error)


def _app(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback(invoke_without_command=True)(_top)
    for name in names:
        module, function = _COMMANDS[name].split(".")
        app.command(name)(getattr(importlib.import_module(f"{__name__}.{module}"), function))
    return app


def _top(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Trace reinforcement-learning jobs on Ray, and say what is stuck and why."""
    if show_version or context.invoked_subcommand is None:
        print(version() if show_version else context.get_help())
        raise typer.Exit
