"""One rollout in detail."""

from msgspec import Struct

from otel_rl_exporters.format.transcripts import Transcript


class Match(Struct):
    """A rollout that a search found."""

    rollout: str
    run: str | None
    key: int
    train_step: int | None
    exact: bool
    trace_id: str | None  # tells it from one of the same name in another trial


class RolloutSpan(Struct):
    """A span or a point event. One that is open or lost lasts for as long as it is known to have."""

    name: str  # the stage, such as `generate`
    # the kind of work, such as `generation` or `tool`: its `rl.role`, or else guessed from its name
    role: str | None
    status: str | None  # the status that its sample had, such as `completed` or `aborted`
    error: str | None  # the message of its error
    train_step: int | None  # the step that it worked for
    model_step: int | None  # the version of the weights that it used
    worker_rank: int | None  # the rank of the worker or engine that served it
    launch: str | None  # the id of the start of the job in which it ran
    actor: str | None  # the class of the Ray actor that ran it
    host: str | None  # the name of the machine that ran it
    pid: int | None  # the id of the process that ran it
    process_rank: int | None  # that process's rank in the job
    attrs: dict[str, object]  # its attributes, such as `rl.reward`
    trace_id: str | None  # its OpenTelemetry trace id; null in XTuner's own files
    span: str | None  # its id, in hexadecimal
    parent: str | None  # the id of the span around it
    start_s: float  # when it began
    end_s: float | None  # when it ended; null if it is open or lost
    duration_s: float  # how long it took, or has taken so far
    outcome: str  # `ok`, `error`, `cancelled`, `open`, `lost`, or `point` for a point event
    ending: str  # the outcome, or `aborted` or `failed` if it returned with such a status
    attempt: int = 1  # the number of the attempt that it is in
    depth: int = 0  # how many spans are around it


class Attempt(Struct):
    """One try at a rollout.

    Another begins in a new launch or step, or when a stage that was cut short starts again.
    """

    launch: str | None  # the id of the start of the job in which it ran
    train_step: int | None  # the step that it worked for
    trace_id: str | None  # the OpenTelemetry trace id of its first span
    start_s: float  # when its first span began
    attempt: int  # its number, from 1
    end_s: float = 0.0  # when its last span ended, or was last known to be open
    outcome: str = "ok"  # `ok`, `error`, `cancelled`, `aborted`, `lost` or `open`


class Rollout(Struct):
    """One rollout, with its attempts and its spans."""

    rollout: str  # its id, `task:uid`; with no task it is `unknown:uid`
    task: str | None  # the dataset or environment that it is from
    uid: str | None  # its sample's uid, as text
    group: str | None  # the id that it shares with the other rollouts of its prompt
    run: str | None  # the id of the run that it is in
    state: str  # `completed`, `failed`, `aborted`, `cancelled`, `running` or `lost`, as `report` counts it
    trace_id: str | None  # the OpenTelemetry trace id of its latest span
    start_s: float  # when its first span began
    duration_s: float  # from then to the end of its last attempt, with any time between attempts
    trial: str | None  # the id of the Tune trial that it ran in
    train_attempt: str | None  # the Train attempt that it ran in, such as `2 of my-run`
    profiles: list[str]  # the Nsight reports of the processes that ran it, each as `host:path`
    attempts: list[Attempt]  # its tries, the earliest first
    spans: list[RolloutSpan]  # its spans and point events, each after its parent
    cut: bool  # whether it has over 5,000 spans, so that some are left out even with `--full`
    left_out: int  # how many are left out for that reason, from the middle
    transcript: Transcript | None = None  # its text, if that was kept and its file belongs to this user
