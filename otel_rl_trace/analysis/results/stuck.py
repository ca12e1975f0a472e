"""What is open."""

from msgspec import Struct

from otel_rl_trace.analysis.results.finding import Diagnosed, Severity
from otel_rl_trace.analysis.results.health import Liveness
from otel_rl_trace.analysis.results.stacks import Frame


class OpenItem(Struct):
    """An open rollout, refit cycle, step or phase, by its innermost span. `tables/sql/stuck.sql` makes it."""

    # `rollout`, `refit`, `step`, `trial`, `train` (a Train worker) or `other` (a call outside any step)
    kind: str
    run: str | None  # the id of the run that it is in
    rollout: str | None  # the rollout's id, as `show` takes it
    task: str | None  # the rollout's dataset or environment
    version: str | None  # the version of the weights, for a refit
    trial: str | None  # the id of the Tune trial that it is in
    rank: int | None  # the rank of the worker that has it
    train_step: int | None  # the step that it works for
    stage: str  # the name of its innermost open span
    role: str | None  # that span's kind of work, such as `generation` or `tool`
    call: str | None  # an id that all rollouts in one call over a list share
    age_s: float  # how long that span has been open
    idle_s: float  # the time since anything last happened inside it
    usual_s: float | None  # the median time of this stage and task; null if too few have ended
    longest_s: float | None  # the longest span of this stage and task that ended well, stalls aside
    limit_s: float | None  # the `idle_s` past which it is overdue; null if too few have ended to say
    stage_idle_s: float | None  # the time since a span of this stage last ended well
    times_usual: float | None  # `age_s` divided by `usual_s`
    actor: str | None  # the class of the Ray actor that runs it
    host: str | None  # the name of the machine that runs it
    pid: int | None  # the id of the process that runs it
    process_rank: int | None  # that process's rank in the job
    overdue: bool  # whether it has stood still for longer than chance explains, or can never end
    unusual: bool  # whether it is overdue, or at least longer than any before it
    blamed: bool  # whether it can be what holds the run up, and does not only wait
    explained: bool  # whether it is a step or a phase with a rollout or a refit open inside it
    is_idle: bool  # whether it is a phase that waits for work, while later steps go on without it
    lost: bool  # whether its process is dead, so that it will never end
    retried: bool  # whether it is lost, and another process has begun the same work again
    left_behind: bool  # whether the run has gone on without it
    dismissed: bool  # whether it was left open, and yet nothing went wrong in this launch
    with_job: bool  # whether its process lived until the whole job was killed
    waits_for: str | None  # the id of the rollout in its group that it waits for
    queued_for: str | None  # the stage that usually comes next, in another process, and has not begun
    after_stage: str | None  # the stage that last ended inside it
    after_failure: str | None  # the id of that stage's span, if it failed
    between_stages: bool  # whether it has, or usually has, spans inside it, and none is open
    loop: int | None  # the number of its event loop within its process
    blocked_s: float | None  # how long that loop has been blocked; null if it is not
    blocked_at: list[str] | None  # the lines of code that block it, innermost first
    trace_id: str | None  # its OpenTelemetry trace id
    span_id: str  # the id of its innermost open span, in hexadecimal
    writer: str | None  # the id that its process has in the trace files
    # how its process stands. `alive`; `frozen` or `stopped`; `late`, `silent` or `mute` (running, but not
    # writing) if heartbeats are missing; `gone`, `closed`, `restarted`, `reported` (dead, says Ray) or
    # `earlier launch`; `unknown` if the files have no heartbeats
    life: str
    unheard_s: float | None  # the time since its process last wrote a line

    @property
    def span(self) -> int:
        return int(self.span_id, 16)


class JudgedItem(OpenItem):
    """An open rollout, refit cycle, step or phase, by its innermost open span, with a verdict."""

    what: str  # its name for people, such as `rollout math:5`
    lasted_s: float  # `age_s`, but for lost work only until its process was last heard from
    verdict: str  # why it is open, in a few words, such as `process dead` or `held up`
    severity: Severity | None  # that of the finding that blames it; null if none does
    certain: bool  # false if the verdict is inferred, or the files cannot tell slow from dead
    evidence: str  # the reason for the verdict, in sentences
    held_up_by: str | None  # the cause that it waits for, in words
    wait: str | None  # how it waits, such as `lock or pool` or `collective`
    at: str | None  # the line at which it stands, in the user's code if any of that is on the stack
    stack: tuple[Frame, ...]  # its frames, innermost first; empty if no stack was taken


class OpenCounts(Struct):
    """Of all that is open, also what is not listed. One item can be in several counts."""

    open: int  # how many rollouts, refit cycles, steps and phases have begun and not ended
    lost: int  # how many of those are in a dead process
    overdue: int  # how many a warning blames for holding the run up
    waiting: int  # how many only wait for another


class OpenStage(Struct):
    """How many sit in one stage."""

    stage: str
    count: int
    oldest_s: float
    usual_s: float | None


class Stuck(Diagnosed):
    """What is open, where, and why."""

    run: Liveness  # whether the latest launch goes on
    counts: OpenCounts  # how much is open
    failures: list[str]  # why `--fail-after` gives exit code 1, in words; empty if it does not
    stuck: list[JudgedItem]  # what is open: the culprits first, and last what only waits
