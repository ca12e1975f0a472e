"""The kinds of row in a framework's table. Each says what a function means, and so what to record."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from otel_rl_exporters.format.attributes import BACKGROUND, FIGURES, VALIDATION
from otel_rl_trace.integrations.functions.hook import After, Finish, Hook, Spanned
from otel_rl_trace.integrations.functions.row import Fields
from otel_rl_trace.integrations.functions.row import Row as Row
from otel_rl_trace.integrations.functions.row import Span as Span
from otel_rl_trace.integrations.functions.row import Step as Step
from otel_rl_trace.integrations.functions.values import Reader, Value
from otel_rl_trace.integrations.parts import rollouts, scopes, steps
from otel_rl_trace.integrations.parts.blocks import Nested
from otel_rl_trace.integrations.parts.timers import Timers as Timers
from otel_rl_trace.integrations.sync import RankSync, process_rank, version_name
from otel_rl_trace.refit import refit_phase
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.handle import NO_SPAN
from otel_rl_trace.tracing.points import trace_event
from otel_rl_trace.tracing.scope import current_scope
from otel_rl_trace.tracing.span import NewTrace


@dataclass(frozen=True, kw_only=True)
class Loop(Row):
    """A train loop that has no function for a step. A `Phase` begins each, and the last one ends here."""

    around: Value = steps.Loop


@dataclass(frozen=True, kw_only=True)
class Phase(Span):
    """A part of a step. In a `Loop`, `begins` is the number of the step that it begins, if it is not open."""

    ROLE: ClassVar[str | None] = "training"
    begins: Value = None

    def _span(self, call: Reader, finish: Finish, fields: Fields) -> Block[Any]:
        if (number := call.read(self.begins)) is not None:
            steps.begin(number)
        return steps.inside(call.hook.span(self._target(call), finish, **fields))


class Wait(Phase):
    """A phase in which the trainer gets its rollouts or its data. It has no role, as the work is theirs."""

    STAGE, ROLE = "train.wait_for_rollouts", None


class Validation(Phase):
    STAGE = ROLE = "validation"


class Checkpoint(Phase):
    STAGE = ROLE = "checkpoint"


class Reward(Span):
    STAGE = ROLE = "reward"


@dataclass(frozen=True, kw_only=True)
class Metrics(Span):
    """A function that logs a step's numbers. They become an event in that step, once it returns.

    `logged` leads to a mapping, and `loss` and the rest are keys in it. Outside a step, give `train_step`.
    """

    STAGE = "metrics"
    logged: Value = None
    loss: str | None = None
    grad_norm: str | None = None
    entropy: str | None = None
    kl: str | None = None
    clip_share: str | None = None
    logprob_gap: str | None = None
    learning_rate: str | None = None
    importance_ratio: str | None = None

    def _span(self, call: Reader, finish: Finish, fields: Fields) -> Block[Any]:
        def record(result: Any) -> None:
            found = fields | self._read(call, self._schedule[2], result=result)
            step = found.pop("train_step", None)
            logged = call.read(self.logged, result=result) or {}
            figures = {name: logged.get(key) for name in FIGURES if (key := getattr(self, name))}
            if found or any(value is not None for value in figures.values()):
                if step is not None and step != scopes.current_step():
                    trace_event(NewTrace("step", str(step)), self.STAGE, train_step=step, **found, **figures)
                elif current_scope() is not None:
                    trace_event(None, self.STAGE, **found, **figures)
            finish(NO_SPAN, result)

        return steps.inside(After(record))


@dataclass(frozen=True, kw_only=True)
class Rollout(Span):
    """The root span of a completion or an episode, or of each in a batch.

    Where the framework has no ids, `group` gives a `Group`, which has them, the step and the two flags. An
    exception then sets the status, and a call with no group or inside another such rollout has no span.
    """

    STAGE = "rollout"
    group_id: Value = None
    task_name: Value = None
    status: Value = None
    staleness: Value = None
    validation: Value = None
    background: Value = None  # whether no step waits for it to end
    group: Value = None

    def _span(self, call: Reader, finish: Finish, fields: Fields) -> Block[Any] | None:
        flags = {VALIDATION: self.validation, BACKGROUND: self.background}
        fields |= {key: True for key, value in flags.items() if call.read(value)}
        if self.group is None:
            return super()._span(call, finish, fields)
        if (group := call.read(self.group)) is None:
            return None
        return rollouts.root(
            call.hook, group, lambda: self._target(call) or group.next_sample(), finish, **fields
        )


@dataclass(frozen=True, kw_only=True)
class Generate(Span):
    """A request to the engine. `input_tokens` and `output_tokens` lead to a count, or to the tokens."""

    STAGE, ROLE = "generate", "generation"
    AT_THE_END = ("reward", "staleness", "output_tokens")
    input_tokens: Value = None
    output_tokens: Value = None

    def _read(self, call: Reader, fields: Mapping[str, Value], **more: Any) -> Fields:
        found = super()._read(call, fields, **more)
        tokens = (key for key in ("input_tokens", "output_tokens") if isinstance(found.get(key), Sized))
        return found | {key: len(found[key]) for key in tokens}


@dataclass(frozen=True, kw_only=True)
class Tool(Span):
    """A tool or an environment. The model may write the `suffix`, so one that is not `known` is `unknown`."""

    STAGE = ROLE = "tool"
    known: Value = None

    def _suffix(self, call: Reader) -> Any:
        name = call.read(self.suffix)
        return name if self.known is None or name in (call.read(self.known) or ()) else "unknown"


@dataclass(frozen=True, kw_only=True)
class WeightSync(Span):
    """A whole weight sync, in the process that orders it. Its `train_step` is by default its `version`."""

    STAGE, ROLE = "refit.sync", "weight_sync"
    version: Value

    def _span(self, call: Reader, finish: Finish, fields: Fields) -> Block[Any]:
        version = call.read(self.version)
        fields.setdefault("train_step", version)
        return steps.inside(_refit_phase(call.hook, version_name(version), finish, fields))


@dataclass(frozen=True, kw_only=True)
class SyncPhase(Span):
    """A call in a sync, such as `refit.pause`. Outside one it is nothing, or if `in_steps`, `train.pause`."""

    ROLE = "weight_sync"
    in_steps: bool = False

    def _span(self, call: Reader, finish: Finish, fields: Fields) -> Block[Any] | None:
        if (version := scopes.sync_version()) is not None:
            return _refit_phase(call.hook, version, finish, fields)
        hook = replace(call.hook, stage=call.hook.stage.replace("refit.", "train."))
        return hook.span(None, finish, **fields) if self.in_steps else None


@dataclass(frozen=True, kw_only=True)
class WeightTransfer(Span):
    """One rank's part in a sync: a refit's cycle, all of which is the stage `work`."""

    STAGE = "refit.cycle"
    backend: str
    transport: Value = None  # follows the backend, after a dot
    version: Value = scopes.current_step
    rank: Value = process_rank
    work: str | Callable[..., str] = "wire_transfer"
    bytes: Value = None  # read at the end

    def values(self) -> list[Value]:
        return [*super().values(), self.work if callable(self.work) else None]

    def _span(self, call: Reader, finish: Finish, fields: Fields) -> Block[Any]:
        backend = ".".join(str(part) for part in (self.backend, call.read(self.transport)) if part)
        work = call.read(self.work) if callable(self.work) else self.work
        cycle = RankSync(work, backend, version_name(call.read(self.version)), call.read(self.rank))

        def end(result: Any) -> None:
            cycle.add_bytes(call.read(self.bytes, result=result) or 0)
            finish(NO_SPAN, result)

        return Nested(cycle, After(end))


def _refit_phase(hook: Hook, version: int | str, finish: Finish, fields: Fields) -> Spanned:
    return Spanned(refit_phase(hook.stage.removeprefix("refit."), version, **hook.keywords, **fields), finish)
