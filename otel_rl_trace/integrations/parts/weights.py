"""A weight sync as a refit: a phase in the process that orders it, and a cycle in each rank that sends."""

from itertools import count

from otel_rl_exporters.format.attributes import PROCESS_RANK, REFIT_VERSION, ROLE
from otel_rl_trace.integrations.functions.hook import Arguments, Hook, Spanned
from otel_rl_trace.integrations.parts import steps
from otel_rl_trace.integrations.sync import RankSync
from otel_rl_trace.refit import refit_phase
from otel_rl_trace.tracing import rank
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.scope import current_scope

_unnumbered = count(1)


def sync(version: int | None, train_step: int | None) -> Block[None]:
    """The whole sync, in the open step if there is one."""
    whole = refit_phase("sync", _name_of(version), train_step=train_step, **{ROLE: "weight_sync"})
    return steps.inside(Spanned(whole))


def phase(hook: Hook, arguments: Arguments) -> Block[None]:
    """A call such as a pause of the engines. Outside a sync it records nothing."""
    scope = current_scope()
    if scope is None or scope.frame is None or scope.frame.details.origin.subject != "refit":
        return Block()
    details = scope.frame.details
    version = details.attrs.get(
        REFIT_VERSION, details.train_step
    )  # from another process, only the step comes
    return Spanned(refit_phase(hook.stage.removeprefix("refit."), str(version), **hook.keywords))


def callers_step() -> int | None:
    """The train step of the current step or sync, which Ray carries to the actors that it calls."""
    scope = current_scope()
    if scope is None or scope.frame is None:
        return None
    return scope.frame.details.train_step


def cycle(backend: str, version: int | None) -> Block[None]:
    """This rank's part. Gathering and sending alternate in one function, so all of it is `wire_transfer`."""
    return RankSync("wire_transfer", backend, _name_of(version), rank.attributes().get(PROCESS_RANK))


def _name_of(version: int | None) -> int | str:
    if version is None:
        return f"unnumbered-{next(_unnumbered)}"
    return version
