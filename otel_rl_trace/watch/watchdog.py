"""Decides that a job is stuck. A wrong yes ends a healthy job, so it asks for more than `stuck` does."""

from otel_rl_trace.analysis.model.trace_model import TraceModel
from otel_rl_trace.analysis.results.stuck import Stuck


def why_stuck(model: TraceModel, answer: Stuck, after_s: float, launch: str | None) -> str | None:
    """The reason, if `answer`, which was asked with `after_s`, means that the job gets nowhere."""
    if not answer.failures or model.liveness.state == "ended":
        return None
    db = model.need("step_windows")
    latest, cannot_write = db.tuples("SELECT arg_max(launch, last_s), bool_or(life = 'mute') FROM processes")[
        0
    ]
    # Until a restarted job has written, all that the files tell of is the launch before it.
    if cannot_write or (launch is not None and latest != launch):
        return None
    # Training may go on without a rollout that hangs, or without a worker that died.
    stepped_s = db.value("SELECT max(end_s) FROM step_windows WHERE NOT open AND trace IS NOT NULL")
    began_s = db.value("SELECT max(start_s) FROM step_windows")
    moved_on_s = max(stepped_s or 0, began_s or 0)
    heard_s = db.value("SELECT max(last_s) FROM processes")
    if heard_s + model.liveness.silence_s - moved_on_s < after_s:
        return None
    return " and ".join(answer.failures)
