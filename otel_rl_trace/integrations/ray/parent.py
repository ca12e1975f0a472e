"""Carries the current spans across `.remote()`, as a hidden pair at the end of the flattened arguments.

The pair is a marker and the packed spans.
"""

import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from opentelemetry import context

from otel_rl_exporters.guard import Guard
from otel_rl_trace.integrations import signatures
from otel_rl_trace.integrations.patches import Patches
from otel_rl_trace.integrations.ray import marker
from otel_rl_trace.integrations.ray.job import WORKER_MODULE
from otel_rl_trace.integrations.ray.marker import KEY, MARKER, SIGNATURE_MODULE
from otel_rl_trace.tracing import propagation
from otel_rl_trace.tracing.scope import current_scope

_SENDERS = (
    ("ray.remote_function", "RemoteFunction"),
    ("ray.actor", "ActorMethod"),
    ("ray.actor", "ActorClass"),
)

_guard = Guard("carrying the parent across a Ray call")
_arrived = threading.local()
_NO_PARENT = context.Context()
# Never undone: calls with the pair can come at any time.
_receiver = Patches()


def attach(ray: ModuleType, patches: Patches) -> None:
    if not _ray_is_as_we_know_it():
        return
    patches.wrap(sys.modules[SIGNATURE_MODULE], "flatten_args", _flatten_args)
    for module, name in _SENDERS:
        patches.wrap(getattr(sys.modules[module], name), "_remote", _remote)
    marker.serialize_once(patches)


def receive() -> bool:
    """Called in a worker by the marker. False leaves it to the marker to take the pair off."""
    if not _ray_is_as_we_know_it():
        return False
    _receiver.wrap(sys.modules[WORKER_MODULE].Worker, "record_task_log_start", _before_task)
    _receiver.wrap(sys.modules[SIGNATURE_MODULE], "recover_args", _recover_args)
    marker.unpickle_once(_receiver)
    return True


def _ray_is_as_we_know_it() -> bool:
    needed = [(f"{module}:{name}._remote", "self, args, kwargs, ...") for module, name in _SENDERS]
    needed += [
        (f"{SIGNATURE_MODULE}:flatten_args", "signature_parameters, args, kwargs"),
        (f"{SIGNATURE_MODULE}:recover_args", "flattened_args"),
        (f"{WORKER_MODULE}:Worker.record_task_log_start", "self, ..."),
    ]
    if (missing := signatures.first_missing(needed)) is not None:
        consequence = "spans in a remote call are not nested under the caller's. They still share its trace"
        signatures.warn_of_mismatch("Ray", missing, consequence)
    return missing is None


class _Keywords(dict[str, Any]):
    """The call's keywords, unchanged, with the spans riding along to `flatten_args`."""

    __slots__ = ("packed",)
    packed: bytes

    def __bool__(self) -> bool:
        return True  # Ray skips `flatten_args` for a call with no arguments

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def _remote(
    original: Callable[..., Any],
    owner: Any,
    /,
    args: Any = None,
    kwargs: Any = None,
    *rest: Any,
    **options: Any,
) -> Any:
    scope = current_scope()
    if scope is not None:
        with _guard:
            if _is_python(owner):
                keywords = _Keywords(kwargs or ())
                keywords.packed = propagation.pack(scope, (*(args or ()), *keywords.values()))
                kwargs = keywords
    return original(owner, args, kwargs, *rest, **options)


def _is_python(owner: Any) -> bool:
    state = vars(owner)
    if "_method_name" in state:
        return state["_method_name"] != "__ray_terminate__" and not vars(state["_actor"]).get(
            "_ray_is_cross_language"
        )
    metadata = state.get("__ray_metadata__")
    return not (state.get("_is_cross_language") or getattr(metadata, "is_cross_language", False))


def _flatten_args(original: Callable[..., Any], signature_parameters: Any, args: Any, kwargs: Any) -> Any:
    if type(kwargs) is not _Keywords:
        return original(signature_parameters, args, kwargs)
    flat = original(signature_parameters, args, kwargs) if signature_parameters or args or len(kwargs) else ()
    return [*flat, MARKER, kwargs.packed]


def _recover_args(original: Callable[..., Any], flattened_args: Any) -> Any:
    if flattened_args and type(flattened_args[-2]) is str and flattened_args[-2] == KEY:
        _arrived.packed = flattened_args[-1]
        flattened_args = flattened_args[:-2]
    return original(flattened_args)


def _before_task(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs before every task, also one with no arguments, which must not see the last one's parent."""
    with _guard:
        state = vars(_arrived)
        if state.pop("attached", False):
            context.attach(_NO_PARENT)
        if (packed := state.pop("packed", None)) is not None:
            context.attach(propagation.unpack(packed))
            state["attached"] = True
    return original(*args, **kwargs)
