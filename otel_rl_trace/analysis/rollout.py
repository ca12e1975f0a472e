"""One rollout: its spans as a tree, and its attempts."""

from collections import defaultdict

import msgspec

from otel_rl_trace.analysis import jobs
from otel_rl_trace.analysis.database import Row
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.frame import Frame

_MOST_SPANS = 5000


def find(frame: Frame, wanted: str, limit: int = 20) -> list[Row]:
    """Rollouts by id, uid or OpenTelemetry trace id; failing that, by the start of one of those."""
    rows = frame.db.rows(
        """SELECT rollout, run, rollout_key, max(train_step) AS train_step,
            bool_or($wanted IN (rollout, hex_trace(trace)) OR ends_with(rollout, ':' || $wanted)) AS exact
        FROM chosen_events WHERE rollout IS NOT NULL AND (starts_with(rollout, $wanted)
            OR starts_with(ltrim(uid, '"'), $wanted) OR ends_with(rollout, ':' || $wanted)
            OR trace = try_cast($wanted AS UUID))
        GROUP BY ALL ORDER BY exact DESC, max(at_s) DESC LIMIT $limit""",
        wanted=wanted.encode(errors="backslashreplace").decode(),
        limit=limit,
    )
    return [row for row in rows if row["exact"]] or rows


def show(frame: Frame, wanted: str) -> Row:
    matches = find(frame, wanted, limit=6)
    if not matches:
        raise InputError(f"no rollout matches {wanted!r}")
    if len(matches) > 1:
        in_runs = len({row["rollout"] for row in matches}) == 1
        choices = ", ".join(str(row["run" if in_runs else "rollout"]) for row in matches[:5])
        raise InputError(
            f"{wanted!r} is in several runs; choose one with --run: {choices}"
            if in_runs
            else f"{wanted!r} matches several rollouts: {choices}"
        )
    return details(frame, matches[0]["rollout_key"])


def details(frame: Frame, key: int, limit: int = _MOST_SPANS) -> Row:
    now_s = frame.liveness.now_s
    columns = """rollout, task, uid, grp, name, status, error, train_step, model_step, worker_rank, launch,
        run, actor, host, pid, attrs, hex_trace(trace) AS trace_id, span,
        coalesce("within", parent) AS parent, writer"""
    spans = frame.db.rows(
        f"""SELECT s.*, p.life, p.last_s, p.now_s FROM (
            SELECT {columns}, start_s, end_s, duration_s, coalesce(outcome, 'open') AS outcome
            FROM all_spans WHERE rollout_key = $key
            UNION ALL SELECT {columns}, at_s, at_s, 0, 'point'
            FROM all_events WHERE rollout_key = $key AND edge = ''
        ) s LEFT JOIN processes p USING (writer)
        ORDER BY start_s, end_s DESC NULLS FIRST LIMIT {limit + 1}""",
        key=key,
    )
    cut, spans = len(spans) > limit, spans[:limit]
    for span in spans:
        life, heard_s, its_now_s = span.pop("life"), span.pop("last_s"), span.pop("now_s")
        if span["outcome"] == "open":
            lost = life not in (None, "alive", "late", "unknown")
            span["outcome"] = "lost" if lost else "open"
            span["duration_s"] = max((heard_s if lost else its_now_s or now_s) - span["start_s"], 0)
        span["attrs"] = msgspec.json.decode(span["attrs"] or "{}")
    attempts, last = _attempts(spans), spans[-1]
    head = {
        "rollout": last["rollout"],
        "task": last["task"],
        "uid": last["uid"] and str(msgspec.json.decode(last["uid"])),
        "group": next((span["grp"] for span in spans if span["grp"] is not None), None),
        "run": last["run"],
        "trace_id": next((span["trace_id"] for span in reversed(spans) if span["trace_id"]), None),
        "start_s": spans[0]["start_s"],
        "duration_s": max(span["start_s"] + span["duration_s"] for span in spans) - spans[0]["start_s"],
    }
    head |= jobs.surroundings(frame, key)
    tree = _as_tree(spans)
    for span in tree:
        for column in ("rollout", "task", "uid", "grp", "run", "writer", "parent"):
            del span[column]
        span["span"] = None if span["span"] is None else f"{span['span']:016x}"
    return head | {"attempts": attempts, "spans": tree, "cut": cut}


def _as_tree(spans: list[Row]) -> list[Row]:
    """Each span after its parent, with its depth."""
    known = {span["span"] for span in spans} - {None}
    children = defaultdict(list)
    for span in spans:
        if span["span"] is None:  # one of XTuner's points, which belongs to what was open
            around = (
                other
                for other in spans
                if other["span"] and 0 <= span["start_s"] - other["start_s"] <= other["duration_s"]
            )
            span["parent"] = max(around, key=lambda other: other["start_s"], default=span)["span"]
        children[span["parent"] if span["parent"] in known else None].append(span)
    tree, coming = [], [(span, 0) for span in reversed(children.pop(None, []))]
    while coming:
        span, depth = coming.pop()
        tree.append(span | {"depth": depth})
        coming += [(child, depth + 1) for child in reversed(children.pop(span["span"] or -1, []))]
    return tree + [span | {"depth": 0} for ring in children.values() for span in ring]


def _attempts(spans: list[Row]) -> list[Row]:
    """A new attempt begins with a new launch or step, or when a stage that was cut short starts again."""
    attempts: list[Row] = []
    cut_short: dict[str, float] = {}
    for span in spans:
        current = attempts[-1] if attempts else None
        steps = {span["train_step"], current and current["train_step"]} - {None}
        again = cut_short.get(span["name"], float("inf")) <= span["start_s"]
        if current is None or again or span["launch"] != current["launch"] or len(steps) > 1:
            cut_short = {}
            current = {key: span[key] for key in ("launch", "train_step", "trace_id", "start_s")}
            current |= {"attempt": len(attempts) + 1, "end_s": 0.0, "outcome": "ok"}
            attempts.append(current)
        span["attempt"] = current["attempt"]
        end_s = span["start_s"] + span["duration_s"]
        outcome = "aborted" if span["status"] == "aborted" and span["outcome"] == "ok" else span["outcome"]
        current["end_s"] = max(current["end_s"], end_s)
        if current["train_step"] is None:
            current["train_step"] = span["train_step"]
        if outcome in ("error", "cancelled", "aborted", "lost", "open"):
            cut_short[span["name"]] = float("inf") if outcome == "open" else end_s
            current["outcome"] = outcome
    return attempts
