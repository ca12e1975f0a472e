"""The first of the two hidden arguments that carry a parent. It reaches a worker as the string `KEY`.

Unpickling it readies the worker to take the two off again, whether or not the worker has this package.
It never changes, so a process serializes it once and unpickles it once.
"""

import sys
from collections.abc import Callable
from typing import Any

from otel_rl_trace.integrations import signatures
from otel_rl_trace.integrations.patches import Patches

KEY = "__otel_rl_trace_parent__"
SIGNATURE_MODULE = "ray._common.signature"
_RECEIVER_MODULE = f"{__package__}.parent"
_SERIALIZATION_MODULE = "ray._private.serialization"
_HEADER_BYTES = 16  # Ray's, with padding that differs from one copy to the next
_SMALLEST_BYTES = 1024  # less is the string itself, sent by someone else

_serialized: list[Any] = []
_known: dict[int, bytes] = {}  # by length, which differs between installs


class _Marker:
    def __reduce__(self) -> Any:
        # Nested, so that it is pickled by value. It may use only the standard library and its arguments.
        def prepare(key: str, signature_module: str, receiver_module: str) -> str:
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
                recover = signature.recover_args

                def stripped(flat: "Any") -> "Any":
                    has_pair = (
                        type(flat) is list and len(flat) > 1 and type(flat[-2]) is str and flat[-2] == key
                    )
                    return flat[:-2] if has_pair else flat

                def recover_args(*args: "Any", **kwargs: "Any") -> "Any":
                    keywords = {name: stripped(value) for name, value in kwargs.items()}
                    return recover(*map(stripped, args), **keywords)

                signature.recover_args = recover_args
                setattr(signature, key, "stripping")
            return key

        return prepare, (KEY, SIGNATURE_MODULE, _RECEIVER_MODULE)


MARKER = _Marker()


def serialize_once(patches: Patches) -> None:
    _shortcut(patches, "serialize", "self, value", _serialize)


def unpickle_once(patches: Patches) -> None:
    _shortcut(patches, "_deserialize_object", "self, data, metadata, ...", _deserialize)


def _shortcut(patches: Patches, method: str, parameters: str, wrapper: Callable[..., Any]) -> None:
    name = f"{_SERIALIZATION_MODULE}:SerializationContext.{method}"
    if (missing := signatures.first_missing([(name, parameters)])) is None:
        patches.wrap(sys.modules[_SERIALIZATION_MODULE].SerializationContext, method, wrapper)
    else:
        signatures.warn_of_mismatch("Ray", missing, "remote calls inside a span are slower")


def _serialize(original: Callable[..., Any], context: Any, /, value: Any, *rest: Any, **more: Any) -> Any:
    if value is not MARKER:
        return original(context, value, *rest, **more)
    if not _serialized:
        _serialized.append(original(context, value, *rest, **more))
    return _serialized[0]


def _deserialize(original: Callable[..., Any], context: Any, /, data: Any, *rest: Any, **more: Any) -> Any:
    if data is not None and len(data) in _known and bytes(data)[_HEADER_BYTES:] == _known[len(data)]:
        return KEY
    value = original(context, data, *rest, **more)
    if type(value) is str and value == KEY and len(data) > _SMALLEST_BYTES:
        _known[len(data)] = bytes(data)[_HEADER_BYTES:]
    return value
