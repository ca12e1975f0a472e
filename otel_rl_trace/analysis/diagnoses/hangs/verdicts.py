"""What can be said of one open item by itself."""

from collections.abc import Callable
from typing import NamedTuple

from otel_rl_trace.analysis.results.phrases import joined, rollout_name, seconds, stage_name
from otel_rl_trace.analysis.results.stuck import OpenItem
from otel_rl_trace.analysis.tables.locations import FROZEN_LIVES
from otel_rl_trace.analysis.tables.process_states import lives
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once

UNDECIDED = ("unknown", "late", "silent", "mute")


def _life(model: TraceModel, item: OpenItem) -> str:
    life = lives(model).get(item.writer or "")
    if life is None or item.life == "unknown":
        return "With no heartbeats, the files cannot tell slow from dead."
    if life.life != item.life:  # only the failed call to it says so
        return joined(", ", "Ray told the caller that its process died", life.growth) + "."
    if item.life == "silent":
        silence = joined(", ", f"No heartbeat for {seconds(item.unheard_s or 0)}", life.growth)
        return (
            f"{silence}; the files cannot tell a dead process from one that is frozen holding the GIL "
            "or cannot write."
        )
    return life.evidence


def to_decide(model: TraceModel, item: OpenItem) -> str | None:
    """What would settle how its process stands, where the files cannot."""
    life = lives(model).get(item.writer or "")
    if life is None or item.life not in UNDECIDED:
        return None
    return life.to_decide


def sign_of_death(model: TraceModel, item: OpenItem) -> str:
    """Why its process is taken for dead, to follow the process's name and a colon."""
    why = _life(model, item).replace("Its process", "it").replace("its process", "it")
    return why if why.startswith("Ray") else why[0].lower() + why[1:]


def fate_of(item: OpenItem) -> str:
    """What else is known of work that died with its process."""
    if item.with_job and item.overdue:
        return "It was overdue before the whole job stopped."
    if item.retried:
        return "It was retried."
    return "The run went on without it." if item.left_behind and item.life != "earlier launch" else ""


def _explain_death(model: TraceModel, item: OpenItem) -> str:
    parts = [_life(model, item), fate_of(item)]
    return joined(" ", *(reversed(parts) if item.with_job and item.overdue else parts))


def _explain_blocked_loop(model: TraceModel, item: OpenItem) -> str:
    stack = f", at {' < '.join(item.blocked_at[:3])}" if item.blocked_at else ""
    return f"Its event loop has been blocked for {seconds(item.blocked_s or 0)}{stack}."


@once
def _is_on_ray(model: TraceModel) -> bool:
    return bool(model.db.value("SELECT count(ray_role) FROM selected_writers"))


def _explain_slowness(model: TraceModel, item: OpenItem) -> str:
    said = []
    if item.queued_for is not None:
        where = "in a Ray queue, or for its actor" if _is_on_ray(model) else "for the process that runs it"
        said.append(f"Its call to {stage_name(item.queued_for)} has not begun: it is waiting {where}.")
    elif item.after_stage is not None:
        idle = seconds(item.idle_s)
        said.append(
            f"Nothing has been traced inside it since {stage_name(item.after_stage)} ended {idle} before."
        )
    said.append(_life(model, item))
    if item.usual_s is None:
        said.append("Too few spans of this stage and task have ended to say what is usual.")
    return " ".join(said)


class Verdict(NamedTuple):
    label: str
    applies: Callable[[OpenItem], bool]
    explain: Callable[[TraceModel, OpenItem], str]


DEAD = Verdict(
    "process dead", lambda item: item.lost and not (item.with_job and item.waits_for), _explain_death
)
BLOCKED = Verdict(
    "event loop blocked", lambda item: bool(item.blocked_s and item.rollout), _explain_blocked_loop
)
WAITING = Verdict(
    "waiting for its group",
    lambda item: item.waits_for is not None,
    lambda model, item: f"Its own work is done; it waits for {rollout_name(item.waits_for)}.",
)
SLOW = Verdict("slow but alive", lambda item: item.overdue, _explain_slowness)
RUNNING = Verdict("running", lambda item: True, _explain_slowness)
# The first that applies counts.
VERDICTS = [
    Verdict("lost in an earlier launch", lambda item: item.life == "earlier launch", _explain_death),
    DEAD,
    Verdict(
        "idle", lambda item: item.is_idle, lambda *_: "It waits for work, and the run goes on without it."
    ),
    BLOCKED,
    WAITING,
    Verdict("process frozen", lambda item: item.life in FROZEN_LIVES, _life),
    Verdict("slow or dead", lambda item: item.life in UNDECIDED, _explain_slowness),
    SLOW,
    RUNNING,
]


def verdict_on(item: OpenItem) -> Verdict:
    return next(verdict for verdict in VERDICTS if verdict.applies(item))
