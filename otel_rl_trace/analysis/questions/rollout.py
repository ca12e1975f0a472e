"""One rollout: its spans as a tree, and its attempts."""

import math
from collections import defaultdict
from typing import Any

import msgspec

from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.questions.transcripts import transcript_of
from otel_rl_trace.analysis.results.rollout import Attempt, Match, Rollout, RolloutSpan
from otel_rl_trace.analysis.tables.trace_model import TraceModel

_MOST_SPANS = 5000
_CAUGHT = ("error", "cancelled")  # by the span around them, which can try again
_CUT_SHORT = ("error", "cancelled", "aborted", "lost", "open")
# A rollout's last attempt ends as the rollout does. The other states have the same name for both.
_OUTCOME_OF_STATE = {"completed": "ok", "failed": "error", "running": "open"}


def find(model: TraceModel, wanted: str, limit: int = 20) -> list[Match]:
    """Rollouts by id, uid or OpenTelemetry trace id; failing that, by the start of one of those.

    Case matters only between rollouts that differ in nothing else.
    """
    wanted = wanted.encode(errors="backslashreplace").decode()
    matches = model.db.fetch(
        Match,
        """SELECT rollout, run, rollout_key AS key, max(train_step) AS train_step,
            bool_or($wanted IN (lower(rollout), hex_trace(trace))
                OR ends_with(lower(rollout), ':' || $wanted)) AS exact,
            hex_trace(arg_max(trace, at_s)) AS trace_id
        FROM selected_events WHERE rollout IS NOT NULL AND (starts_with(lower(rollout), $wanted)
            OR starts_with(lower(ltrim(uid, '"')), $wanted) OR ends_with(lower(rollout), ':' || $wanted)
            OR trace = try_cast($wanted AS UUID))
            -- A start whose end was dropped or skipped is no span, and there would be nothing to show.
            AND (edge <> '.start' OR row_id IN (SELECT row_id FROM paired WHERE end_s IS NULL))
        GROUP BY ALL ORDER BY exact DESC, max(at_s) DESC LIMIT $limit""",
        wanted=wanted.lower(),
        limit=limit,
    )
    exact = [match for match in matches if match.exact]
    return [match for match in exact if f":{match.rollout}".endswith(f":{wanted}")] or exact or matches


def show(model: TraceModel, wanted: str) -> Rollout:
    """The one rollout that `find` finds. Raises if there is none, or several."""
    matches = find(model, wanted, limit=5)
    if not matches:
        raise InputError(f"no rollout matches {wanted!r}")
    if len(matches) == 1:
        found = details(model, matches[0])
        found.transcript = transcript_of(model.source.location, found.rollout, found.run, found.trace_id)
        return found
    if len({match.rollout for match in matches}) == 1:
        runs = ", ".join(str(match.run) for match in matches)
        raise InputError(f"{wanted!r} is in several runs; choose one with --run: {runs}")
    raise InputError(f"{wanted!r} matches several rollouts: {', '.join(match.rollout for match in matches)}")


def details(model: TraceModel, match: Match, limit: int = _MOST_SPANS) -> Rollout:
    """All of a rollout, in whichever steps it ran."""
    db = model.of_any_step().need("rollouts")
    columns = """name, role_of(name, s.attrs) AS role, s.status, error, s.train_step, model_step,
        s.worker_rank, s.launch, s.actor, s.host, s.pid, s.process_rank, s.attrs,
        hex_trace(s.trace) AS trace_id, hex_id(s.span) AS span,
        hex_id(coalesce("within", s.parent)) AS parent"""
    found = db.fetch(
        _span,
        f"""WITH own AS MATERIALIZED (
            SELECT {columns}, start_s, end_s, coalesce(duration_s, until_s - start_s, 0) AS duration_s,
                coalesce(outcome, CASE WHEN lost THEN 'lost' ELSE 'open' END) AS outcome
            FROM all_spans s LEFT JOIN (SELECT span, lost, until_s FROM open_spans) USING (span)
            WHERE rollout_key = $key
            UNION ALL SELECT {columns}, at_s, at_s, 0, 'point'
            FROM all_events s WHERE rollout_key = $key AND edge = ''
        ), ranked AS (
            SELECT *, row_number() OVER (ORDER BY start_s, end_s DESC NULLS FIRST) AS place,
                count(*) OVER () AS total,
                row_number() OVER (PARTITION BY outcome ORDER BY start_s DESC) <= {limit // 4}
                    AND outcome NOT IN ('ok', 'point') AS stands_out
            FROM own
        ), kept AS (
            -- Of too many, those that are open or failed stay, with the first and the last.
            FROM ranked ORDER BY stands_out DESC, least(place, total + 1 - place), place LIMIT {limit}
        )
        SELECT * EXCLUDE (place, stands_out), ending_of(outcome, status) AS ending
        FROM kept ORDER BY place""",
        key=match.key,
    )
    spans = [span for span, _ in found]
    left_out = found[0][1] - len(spans)
    (about,) = db.dicts(
        """WITH own AS MATERIALIZED (
            SELECT task, uid, grp, trial, launch, writer, at_s FROM all_events WHERE rollout_key = $key
        )
        SELECT arg_max(task, at_s) AS task, arg_max(uid, at_s) AS uid, arg_min(grp, at_s) AS "group",
            max(trial) AS trial, (SELECT state FROM rollouts WHERE rollout_key = $key) AS state,
            (SELECT CASE WHEN count(*) = 1 THEN any_value(
                attr(attrs, 'rl.train.attempt') || ' of ' || attr(attrs, 'rl.train.run.name')) END
            FROM all_spans WHERE name = 'train.attempt' AND launch IN (SELECT launch FROM own)
                AND (SELECT min(at_s) FROM own) BETWEEN start_s AND coalesce(end_s, 1e18)) AS train_attempt,
            (SELECT coalesce(list(concat_ws(':', host, attr(attrs, 'ray.nsight.report'))), []) FROM writers
            WHERE writer IN (SELECT writer FROM own)
                AND attr(attrs, 'ray.nsight.report') IS NOT NULL) AS profiles
        FROM own""",
        key=match.key,
    )
    if about["uid"] is not None:
        about["uid"] = str(msgspec.json.decode(about["uid"]))
    attempts = _attempts(spans)
    attempts[-1].outcome = _OUTCOME_OF_STATE.get(about["state"], about["state"])
    return Rollout(
        rollout=match.rollout,
        run=match.run,
        **about,
        trace_id=next((span.trace_id for span in reversed(spans) if span.trace_id), None),
        start_s=spans[0].start_s,
        duration_s=max(attempt.end_s for attempt in attempts) - spans[0].start_s,
        attempts=attempts,
        spans=_as_tree(spans),
        cut=left_out > 0,
        left_out=left_out,
    )


def _span(attrs: str | None, total: int, **columns: Any) -> tuple[RolloutSpan, int]:
    return RolloutSpan(attrs=msgspec.json.decode(attrs or "{}"), **columns), total


def _as_tree(spans: list[RolloutSpan]) -> list[RolloutSpan]:
    """Put each span after its parent, and give it its depth."""
    with_ids = [span for span in spans if span.span is not None]
    known = {span.span for span in with_ids}
    roots = []
    children = defaultdict(list)
    for span in spans:
        if span.span is None:  # one of XTuner's points, which belongs to what was open
            around = [other for other in with_ids if 0 <= span.start_s - other.start_s <= other.duration_s]
            span.parent = max(around, key=lambda other: other.start_s, default=span).span
        if span.parent in known:
            children[span.parent].append(span)
        else:
            roots.append(span)
    tree = []
    coming = roots[::-1]
    while coming:
        span = coming.pop()
        tree.append(span)
        for child in reversed(children.pop(span.span, [])):
            child.depth = span.depth + 1
            coming.append(child)
    # What is left has damaged ids that form a ring.
    return tree + [span for ring in children.values() for span in ring]


def _attempts(spans: list[RolloutSpan]) -> list[Attempt]:
    """A new attempt begins with a new launch or step, or when a stage that was cut short starts again.

    A tool that is tried again, or any stage inside a span that goes on, is a part of the same attempt.
    """
    ids = {span.span for span in spans} - {None}
    attempts: list[Attempt] = []
    cut_short_s: dict[str, float] = {}
    for span in spans:
        starts_again = cut_short_s.get(span.name, math.inf) <= span.start_s
        if not attempts or starts_again or _is_elsewhere(span, attempts[-1]):
            attempts.append(Attempt(span.launch, None, span.trace_id, span.start_s, len(attempts) + 1))
            cut_short_s.clear()
        attempt = attempts[-1]
        span.attempt = attempt.attempt
        end_s = span.start_s + span.duration_s
        attempt.end_s = max(attempt.end_s, end_s)
        if attempt.train_step is None:
            attempt.train_step = span.train_step
        if span.ending in _CUT_SHORT and span.outcome != "point":
            is_retried_within = span.role == "tool" or (span.ending in _CAUGHT and span.parent in ids)
            cut_short_s[span.name] = math.inf if span.ending == "open" or is_retried_within else end_s
            attempt.outcome = span.ending
    return attempts


def _is_elsewhere(span: RolloutSpan, attempt: Attempt) -> bool:
    steps = {span.train_step, attempt.train_step} - {None}
    return span.launch != attempt.launch or len(steps) > 1
