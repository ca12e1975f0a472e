"""`run`: starts a command with tracing turned on."""

import os
import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from otel_rl_trace.analysis import InputError
from otel_rl_trace.cli import tree
from otel_rl_trace.cli.beside import Beside
from otel_rl_trace.cli.failure import Failure
from otel_rl_trace.cli.options import DEFAULT_FOLDER, amount, writable_folder
from otel_rl_trace.cli.progress import Progress
from otel_rl_trace.cli.supervisor import Supervisor
from otel_rl_trace.cli.watch import Commands, EvidenceDir, MetricsHost, MetricsPort, Webhooks
from otel_rl_trace.config import environment, folders, notices
from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.integrations.functions.settings import from_file
from otel_rl_trace.tracing import ids, slurm
from otel_rl_trace.tracing.uploads import Uploads
from otel_rl_trace.transfer.archive.places import place_at
from otel_rl_trace.watch.options import STUCK, Options


def run(
    command: Annotated[list[str], typer.Argument(help="What to run, after --.")],
    output_dir: Annotated[Path | None, typer.Option(help="Where traces go. [default: traces]")] = None,
    functions: Annotated[
        list[str] | None, typer.Option(help="Trace these: package.module:Class.method=stage,...")
    ] = None,
    functions_file: Annotated[Path | None, typer.Option(help="A TOML file of functions to trace.")] = None,
    run_id: Annotated[str | None, typer.Option(help="Give a restarted job the same one.")] = None,
    otlp_endpoint: Annotated[str | None, typer.Option(help="Send spans here too.")] = None,
    archive_url: Annotated[
        str | None, typer.Option(help="Have each node upload its files here, such as s3://bucket/run.")
    ] = None,
    transcripts: Annotated[
        bool, typer.Option("--transcripts", help="Keep the text of the rollouts that are worth reading.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Print alerts in the job's log. The options below imply it.")
    ] = False,
    fail_after: Annotated[
        float | None,
        amount(f"Save the evidence, end a job that is stuck for this many seconds, and exit {STUCK}."),
    ] = None,
    webhooks: Webhooks = None,
    commands: Commands = None,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
    evidence_dir: EvidenceDir = None,
) -> None:
    """Run a command with tracing on, in it and in its Ray workers."""
    given = {
        "functions": ",".join(functions or ()) or None,
        "functions_file": functions_file or environment.read("functions_file"),
        "run_id": environment.read("run_id") if run_id is None else run_id,
        "launch_id": environment.read("launch_id"),
        "otlp_endpoint": otlp_endpoint,
        "transcripts": transcripts or None,
        "archive_url": archive_url or environment.read("archive_url"),
        "configure_workers": environment.read("configure_workers") is not False,
    }
    config = _checked({field: value for field, value in given.items() if value is not None})
    folder = writable_folder(Path(output_dir or _folder_from_variables() or DEFAULT_FOLDER))
    if config.archive_url is not None:
        place_at(config.archive_url)  # says now if a package is missing
    _name_the_launch(config, folder)
    token = notices.token_for_run()

    options = Options(
        location=str(folder),
        run=config.run_id,
        launch=config.launch_id,
        began_s=time.time(),
        webhooks=webhooks or [],
        commands=commands or [],
        metrics_host=metrics_host,
        metrics_port=metrics_port,
        fail_after_s=fail_after,
        evidence_dir=evidence_dir and str(folders.lasting(evidence_dir)),
    )
    if os.getenv("OTEL_METRICS_EXPORTER", "").strip().lower() != "none":
        options.otlp_endpoint = otlp_endpoint or environment.read("otlp_endpoint")
    is_watched = watch or webhooks or commands or evidence_dir or fail_after or metrics_port is not None

    watcher = Beside(options) if is_watched else None
    if watcher is not None:
        watcher.check_port()
    if fail_after is not None:
        tree.adopt_orphans()

    supervisor = Supervisor(
        Progress(folder, config.run_id, token),
        watcher,
        agreed_ids=partial(notices.noted_ids, folder, token),
        finish=partial(_upload_the_rest, config, folder),
        failure=Failure(folder, str(config.run_id), str(config.launch_id), command[0]),
    )
    raise typer.Exit(supervisor.run(command, _variables(config, folder, token)))


def _name_the_launch(config: TraceConfig, folder: Path) -> None:
    """Fill in the ids that the user has not given."""
    if slurm.is_in_job():
        run_id, launch_id = slurm.ids_for_task(folder, config.run_id)
    else:
        run_id, launch_id = ids.new_run_id(), ids.new_launch_id()
    config.run_id = config.run_id or run_id
    config.launch_id = config.launch_id or launch_id


def _upload_the_rest(config: TraceConfig, folder: Path) -> None:
    """A job that was killed has not asked for that."""
    if config.archive_url is not None:
        Uploads(folder, environment.resolve(config)).finish()


def _variables(config: TraceConfig, folder: Path, token: str) -> dict[str, str]:
    """The command's whole environment."""
    settings = {field: getattr(config, field) for field in config.model_fields_set}
    settings |= {"enabled": 1, "output_dir": folder}
    variables = dict(os.environ)
    for field, value in settings.items():
        variables[environment.PREFIX + field.upper()] = str(value)
    # The command is a job of its own, and its first Python process will say that it is the root.
    variables[notices.JOB] = token
    variables.pop(notices.ROOT, None)
    return variables


def _folder_from_variables() -> str | None:
    """As it is written, so that a bad one is refused like a bad flag, where `environment` would ignore it."""
    for name in (environment.PREFIX + "OUTPUT_DIR", environment.TRACE_ENV_OUTPUT_DIR):
        if text := os.getenv(name, "").strip():
            return text.replace(environment.DOLLAR, "$")
    return None


def _checked(settings: dict[str, Any]) -> TraceConfig:
    try:
        config = TraceConfig(**settings)
        if config.functions_file is not None:
            from_file(config.functions_file)
    except ValidationError as error:
        first = error.errors()[0]
        option = str(first["loc"][0]).replace("_", "-")
        raise InputError(f"--{option}: {first['msg'].removeprefix('Value error, ')}") from None
    except ValueError as error:
        raise InputError(str(error)) from None
    return config
