"""`refit`."""

from otel_rl_trace.analysis.questions.refits import refit_report
from otel_rl_trace.analysis.results.phrases import joined, labelled, percent, seconds, size, whole
from otel_rl_trace.analysis.results.refits import RefitVersion
from otel_rl_trace.cli.options import DEFAULT_LOCATION, AsJson, Limit, Location, RunId, Steps, opened
from otel_rl_trace.cli.output import Column, left_out, print_diagnoses, print_json, print_notes, print_table

_RATE = Column("GB/s", "wire_gb_per_s", "{:.2f}".format)


def refit(
    path: Location = DEFAULT_LOCATION,
    limit: Limit = 30,
    run: RunId = None,
    steps: Steps = None,
    as_json: AsJson = False,
) -> None:
    """Which rank and which stage cost each weight refit its time."""
    with opened(path, run, steps) as found:
        result = refit_report(found.model)
    if as_json:
        return print_json(result)
    print_diagnoses(result.diagnoses)
    if result.versions:
        columns = [
            Column("version", "version"),
            Column("backend", "backend"),
            Column("ranks", "ranks", whole),
            Column("start", "cold_warm"),
            Column("slowest", "slowest_s", seconds),
            Column("who", _slowest),
            Column("slow in", "slowest_stage"),
            Column("bytes", lambda version: version.bytes or None, size),
            _RATE,
            Column("attributed", "attributed_share", percent),
        ]
        if any(map(_trouble, result.versions)):
            columns.append(Column("cycles", _trouble))
        if any(version.phases for version in result.versions):
            columns.append(Column("phases", _phases))
        print_table("Versions", columns, result.versions[-limit:])
        columns = [
            Column("backend", "backend"),
            Column("start", "cold_warm"),
            Column("stage", "stage"),
            Column("cycles", "cycles", whole),
            *(Column(name, f"{name}_s", seconds) for name in ("p50", "p95", "max")),
            _RATE,
        ]
        print_table("Stages, over the cycles that measured them", columns, result.stages)
    print_notes(result.notes + left_out(result.versions, limit))


def _trouble(version: RefitVersion) -> str | None:
    trouble = {"failed": version.failed, "dropped": version.dropped, "open": version.open}
    return ", ".join(f"{count} {what}" for what, count in trouble.items() if count) or None


def _slowest(version: RefitVersion) -> str | None:
    where = version.slowest_host or labelled("pid", version.slowest_pid)
    return joined(", ", labelled("rank", version.slowest_rank), where) or None


def _phases(version: RefitVersion) -> str | None:
    return ", ".join(f"{phase} {seconds(took_s)}" for phase, took_s in version.phases.items()) or None
