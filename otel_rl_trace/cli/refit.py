"""`refit`."""

from otel_rl_trace.analysis.questions.refits import refit_report
from otel_rl_trace.analysis.results.phrases import joined, labelled, percent, seconds, size, whole
from otel_rl_trace.analysis.results.refits import RefitVersion
from otel_rl_trace.cli.options import DEFAULT_LOCATION, AsJson, Full, Limit, Location, RunId, Steps, opened
from otel_rl_trace.cli.output import (
    Column,
    left_out,
    percentile_columns,
    print_diagnoses,
    print_notes,
    print_table,
)
from otel_rl_trace.cli.shortening import print_answer

_RATE = Column("GB/s", "wire_gb_per_s", "{:.2f}".format, "the median rate of a rank's transfer")
_CYCLE = "a cycle is one rank's try at loading one version"


def refit(
    path: Location = DEFAULT_LOCATION,
    limit: Limit = 30,
    run: RunId = None,
    steps: Steps = None,
    as_json: AsJson = False,
    full: Full = False,
) -> None:
    """Which rank and which stage cost each weight refit its time."""
    with opened(path, run, steps) as found:
        result = refit_report(found.model)
    if as_json or full:
        return print_answer(result, full=full)
    print_diagnoses(result.diagnoses)
    if result.versions:
        columns = [
            Column("version", "version"),
            Column("backend", "backend"),
            Column("ranks", "ranks", whole),
            Column(
                "start", "cold_warm", means="cold for a first transfer, which also sets up; warm after that"
            ),
            Column("slowest", "slowest_s", seconds, "the time of the slowest rank"),
            Column("who", _slowest, means="that rank, if it is clearly slower than the others"),
            Column("slow in", "slowest_stage"),
            Column("bytes", lambda version: version.bytes or None, size),
            _RATE,
            Column(
                "attributed", "attributed_share", percent, "the share of the time that is in a named stage"
            ),
        ]
        if any(map(_trouble, result.versions)):
            columns.append(Column("cycles", _trouble, means=_CYCLE))
        if any(version.phases for version in result.versions):
            columns.append(Column("phases", _phases))
        print_table("Versions", columns, result.versions[-limit:])
    if result.stages:
        columns = [
            Column("backend", "backend"),
            Column("start", "cold_warm"),
            Column("stage", "stage"),
            Column("cycles", "cycles", whole, _CYCLE),
            *percentile_columns("cycles"),
            _RATE._replace(means=""),
        ]
        print_table("Stages of a refit", columns, result.stages)
    print_notes(result.notes + left_out(result.versions, limit))


def _trouble(version: RefitVersion) -> str | None:
    trouble = {"failed": version.failed, "dropped": version.dropped, "open": version.open}
    return ", ".join(f"{count} {what}" for what, count in trouble.items() if count) or None


def _slowest(version: RefitVersion) -> str | None:
    where = version.slowest_host or labelled("pid", version.slowest_pid)
    return joined(", ", labelled("rank", version.slowest_rank), where) or None


def _phases(version: RefitVersion) -> str | None:
    return ", ".join(f"{phase} {seconds(took_s)}" for phase, took_s in version.phases.items()) or None
