"""How far the trace itself can be trusted."""

from dataclasses import asdict
from datetime import datetime

from otel_rl_trace.analysis.database import Row
from otel_rl_trace.analysis.frame import Frame
from otel_rl_trace.analysis.words import counted, seconds, size

_SKEW_FLOOR_S = 0.005
_DROPS = {
    "disk": "could not be written to the disk",
    "buffer": "did not fit the write buffer",
    "closed": "came after the trace was closed",
}


def health(frame: Frame, *, clocks: bool = True) -> Row:
    db, state = frame.db, frame.liveness.state
    skipped, problems = frame.source.skipped()
    drops = db.rows(
        """SELECT key, sum(try_cast(value AS BIGINT)) AS count
        FROM chosen_writers, json_each(counts, '$.dropped') GROUP BY key HAVING count > 0 ORDER BY key"""
    )
    found = {
        "writers": db.value("SELECT count(*) FROM chosen_writers WHERE writer IS NOT NULL"),
        "has_heartbeats": state != "unknown",
        "dropped": {row["key"]: row["count"] for row in drops},
        "removed": db.row(
            """SELECT coalesce(sum(number(counts, 'removed/shards')), 0)::BIGINT AS shards,
                coalesce(sum(number(counts, 'removed/bytes')), 0)::BIGINT AS bytes FROM chosen_writers"""
        ),
        "pauses": _pauses(frame),
        "skipped_lines": skipped,
        "problems": [asdict(problem) for problem in problems],
        "duplicate_lines": db.value("SELECT count(*) FROM lines WHERE state = 'duplicate'"),
        "clock_skew": _clock_skew(frame) if clocks else [],
    }
    return found | {"notes": _notes(found, bool(db.value("SELECT 1 FROM activity WHERE writer IS NULL")))}


def _pauses(frame: Frame) -> list[Row]:
    """Each time that tracing was paused: from when the first process stopped until the last went on."""
    own = frame.db.rows(
        """SELECT at_s AS start_s, resumed_s AS end_s, last_s FROM (
            SELECT kind, at_s, last_s, lead(at_s) OVER (PARTITION BY writer ORDER BY seq) AS resumed_s
            FROM records JOIN chosen_writers USING (writer) WHERE kind IN ('pause', 'resume')
        ) WHERE kind = 'pause' ORDER BY at_s"""
    )
    pauses: list[Row] = []
    for pause in own:
        end_s, resumed = pause["end_s"] or pause["last_s"], pause["end_s"] is not None
        if not pauses or pause["start_s"] > pauses[-1]["end_s"] + 1:
            pauses.append({"start_s": pause["start_s"], "end_s": end_s, "resumed": resumed})
        pauses[-1].update(end_s=max(end_s, pauses[-1]["end_s"]), resumed=resumed or pauses[-1]["resumed"])
    return pauses


def _clock_skew(frame: Frame) -> list[Row]:
    """A call cannot begin before its caller does, nor end after. Where most do, the clocks differ."""
    if frame.db.value("SELECT count(DISTINCT host) FROM chosen_writers") < 2:
        return []
    return frame.need("children").rows(
        f"""SELECT host, against, calls,
            CASE WHEN early_s > late_s THEN -early_s ELSE late_s END AS at_least_s
        FROM (
            SELECT callee.host, timed.host AS against, count(*) AS calls,
                median(start_s - first_start_s) AS early_s, median(last_end_s - end_s) AS late_s
            FROM timed JOIN writers callee ON first_writer = hash(callee.writer)
            WHERE callee.host <> timed.host AND last_end_s - first_start_s <= duration_s GROUP BY ALL
        ) WHERE greatest(early_s, late_s) > {_SKEW_FLOOR_S} ORDER BY abs(at_least_s) DESC LIMIT 20"""
    )


def _notes(found: Row, from_xtuner: bool) -> list[str]:
    notes = []
    for cause, count in found["dropped"].items():
        if cause == "otlp":
            notes.append(
                f"{counted(count, 'span')} did not reach the collector; `ship` can send them from the files."
            )
        else:
            fate = _DROPS.get(cause, f"were dropped ({cause})")
            notes.append(f"{counted(count, 'event')} {fate}, so figures may be off.")
    if (removed := found["removed"])["shards"]:
        notes.append(
            f"The disk budget removed the oldest {counted(removed['shards'], 'shard')} "
            f"({size(removed['bytes'])})."
        )
    for pause in found["pauses"][-3:]:
        began = datetime.fromtimestamp(pause["start_s"]).isoformat(" ", "seconds")
        length = (
            f"for {seconds(pause['end_s'] - pause['start_s'])}"
            if pause["resumed"]
            else "and has not been resumed"
        )
        notes.append(f"Tracing was paused at {began} {length}; spans begun then are missing.")
    if found["problems"]:
        first = found["problems"][0]
        where = first["file"] + ("" if first["line"] is None else f":{first['line']}")
        notes.append(f"Skipped {counted(found['skipped_lines'], 'line')}, first {where} ({first['reason']}).")
    for skew in found["clock_skew"][:3]:
        way = "ahead of" if skew["at_least_s"] > 0 else "behind"
        notes.append(
            f"The clock of {skew['host']} is at least {seconds(abs(skew['at_least_s']))} {way} "
            f"{skew['against']}'s."
        )
    if from_xtuner:
        notes.append(
            "XTuner's files have no span ids, heartbeats, hosts, attributes or refits. Nesting and groups "
            "are inferred, and a cancelled span looks open."
        )
    return notes
