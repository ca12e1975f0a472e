"""Carries the current spans across `.remote()`, as a hidden pair at the end of the flattened arguments.

The pair is a marker and the packed spans. Unpickling the marker readies the worker to take the pair off
again, whether or not the worker has this package.
"""

import importlib
import inspect
import operator
import pickle
import sys
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

from opentelemetry import context

from otel_rl_exporters.guard import Guard, warn_once
from otel_rl_trace.integrations.patches import Patches
from otel_rl_trace.integrations.ray.job import WORKER_MODULE
from otel_rl_trace.tracing import propagation
from otel_rl_trace.tracing.scope import current_scope

_KEY = "__otel_rl_trace_parent__"
_SIGNATURE_MODULE = "ray._common.signature"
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
    if (missing := _missing_internal()) is not None:
        warn_once(
            f"this version of Ray has no {missing}, so spans in a remote call are not nested under the "
            "caller's. They still share its trace."
        )
        return
    patches.wrap(sys.modules[_SIGNATURE_MODULE], "flatten_args", _flatten_args)
    for module, name in _SENDERS:
        patches.wrap(getattr(sys.modules[module], name), "_remote", _remote)


def receive() -> None:
    """Called in a worker by the marker."""
    _receiver.wrap(sys.modules[WORKER_MODULE].Worker, "record_task_log_start", _before_task)
    _receiver.wrap(sys.modules[_SIGNATURE_MODULE], "recover_args", _recover_args)


def _missing_internal() -> str | None:
    needed = [(module, f"{name}._remote", ["self", "args", "kwargs"]) for module, name in _SENDERS]
    needed += [
        (_SIGNATURE_MODULE, "flatten_args", ["signature_parameters", "args", "kwargs"]),
        (_SIGNATURE_MODULE, "recover_args", ["flattened_args"]),
        (WORKER_MODULE, "Worker.record_task_log_start", ["self"]),
    ]
    for module, path, parameters in needed:
        function: Any = sys.modules.get(module)
        for part in path.split("."):
            function = getattr(function, part, None)
        if (
            not callable(function)
            or [*inspect.signature(function).parameters][: len(parameters)] != parameters
        ):
            return f"{module}.{path}({', '.join(parameters)})"
    return None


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
    flat = original(signature_parameters, args, kwargs)
    if type(kwargs) is _Keywords:
        with _guard:
            flat = [*flat, _marker(), kwargs.packed]
    return flat


def _recover_args(original: Callable[..., Any], flattened_args: Any) -> Any:
    if flattened_args and type(flattened_args[-2]) is str and flattened_args[-2] == _KEY:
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


class _Calls:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduced = function, args

    def __reduce__(self) -> Any:
        return self._reduced


@lru_cache(maxsize=1)
def _marker() -> _Calls:
    # Nested, so that it is pickled by value. It may use nothing but the standard library and its arguments.
    def prepare(key: str, signature_module: str, receiver_module: str) -> str:
        import os
        import sys

        signature: Any = sys.modules[signature_module]
        switches = {os.getenv("OTEL_RL_TRACE_ENABLED", "0"), os.getenv("XTUNER_TRACE_ENABLED", "0")}
        if receiver_module in sys.modules or (key not in vars(signature) and switches != {"0"}):
            try:
                __import__(receiver_module, fromlist=["receive"]).receive()
                setattr(signature, key, "receiving")
                setattr(signature, key + "ready", lambda: key)
            except Exception:
                pass
        if key not in vars(signature):
            recover = signature.recover_args
            signature.recover_args = lambda flat: recover(
                flat[:-2] if flat and type(flat[-2]) is str and flat[-2] == key else flat
            )
            setattr(signature, key, "stripping")
        return key

    dumps = sys.modules["ray.cloudpickle"].dumps
    first_time = partial(pickle.loads, dumps(_Calls(prepare, _KEY, _SIGNATURE_MODULE, __name__)))
    # Rebuilding `prepare` is slow, so a ready worker skips it: getattr(module, "ready", first_time)().
    step = _Calls(getattr, _Calls(importlib.import_module, _SIGNATURE_MODULE), _KEY + "ready", first_time)
    return _Calls(pickle.loads, pickle.dumps(_Calls(operator.methodcaller("__call__"), step)))
