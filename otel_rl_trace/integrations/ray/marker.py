"""The first of the two hidden arguments that carry a parent. It reaches a worker as the string `KEY`.

Unpickling it readies the worker to take the two off again, whether or not the worker has this package.
It never changes, so a process serializes it once and unpickles it once.
"""

from collections.abc import Callable
from typing import Any

from otel_rl_trace.integrations.ray.private import OBJECT_HEADER_BYTES, RECOVER_ARGS

KEY = "__otel_rl_trace_parent__"
WITHOUT_SHORTCUT = "remote calls inside a span are slower"
_RECEIVER_MODULE = f"{__package__}.parent"
_SMALLEST_BYTES = 1024  # less is the string itself, sent by someone else

_serialized: list[Any] = []
_known: dict[int, bytes] = {}  # by length, which differs between installs


class _Marker:
    def __reduce__(self) -> Any:
        # Nested, so that it is pickled by value. It may use only the standard library and its arguments.
        def prepare(key: str, signature_module: str, recover_name: str, receiver_module: str) -> str:
            import os
            import sys

            signature: Any = sys.modules[signature_module]
            switches = {os.getenv("OTEL_RL_TRACE_ENABLED", "0"), os.getenv("XTUNER_TRACE_ENABLED", "0")}
            if "otel_rl_trace" in sys.modules or (key not in vars(signature) and switches != {"0"}):
                try:
                    if __import__(receiver_module, fromlist=["receive"]).receive():
                        setattr(signature, key, "receiving")
                except Exception as error:
                    if interruptions := sys.modules.get("otel_rl_exporters.interruptions"):
                        interruptions.raise_interruption(error)
            if key not in vars(signature):
                recover = getattr(signature, recover_name)

                def stripped(flat: "Any") -> "Any":
                    has_pair = (
                        type(flat) is list and len(flat) > 1 and type(flat[-2]) is str and flat[-2] == key
                    )
                    return flat[:-2] if has_pair else flat

                def recover_args(*args: "Any", **kwargs: "Any") -> "Any":
                    keywords = {name: stripped(value) for name, value in kwargs.items()}
                    return recover(*map(stripped, args), **keywords)

                setattr(signature, recover_name, recover_args)
                setattr(signature, key, "stripping")
            return key

        return prepare, (KEY, *RECOVER_ARGS.name.split(":"), _RECEIVER_MODULE)


MARKER = _Marker()


def serialize_once(original: Callable[..., Any], context: Any, /, value: Any, *rest: Any, **more: Any) -> Any:
    """Wraps Ray's serializer."""
    if value is not MARKER:
        return original(context, value, *rest, **more)
    if not _serialized:
        _serialized.append(original(context, value, *rest, **more))
    return _serialized[0]


def unpickle_once(original: Callable[..., Any], context: Any, /, data: Any, *rest: Any, **more: Any) -> Any:
    """Wraps Ray's deserializer."""
    if data is not None and len(data) in _known and bytes(data)[OBJECT_HEADER_BYTES:] == _known[len(data)]:
        return KEY
    value = original(context, data, *rest, **more)
    if type(value) is str and value == KEY and len(data) > _SMALLEST_BYTES:
        _known[len(data)] = bytes(data)[OBJECT_HEADER_BYTES:]
    return value
