"""Turns whatever users pass into values that JSON, protobuf, Jaeger and browsers all take."""

import json
import math
import operator
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from enum import Enum
from itertools import islice
from pathlib import PurePath
from typing import Any
from uuid import UUID

MAX_TEXT_BYTES = 2048  # Tempo cuts strings here
MAX_NAME_BYTES = 256
MAX_ERROR_CHARS = 500
MAX_ITEMS = 128  # attributes on a span, and items in a list
_EXACT_INTEGER = 2**53  # browsers round past this
_MAX_ID = 10**MAX_NAME_BYTES
_MIN_ID = -_MAX_ID
_PRINTABLE_TYPES = (UUID, PurePath, Decimal, date)

Scalar = str | bool | int | float
Value = Scalar | list[Any]
Attributes = dict[str, Value]


def clean_text(value: object, limit: int = MAX_TEXT_BYTES) -> str:
    """Valid Unicode of at most `limit` bytes."""
    if type(value) is not str:
        value = value._value_ if isinstance(value, Enum) else value
        value = value if type(value) is str else _scalar(value)
        value = value if isinstance(value, str) else str(value)
    if len(value) <= limit and value.isascii():
        return value
    data = value[: limit + 1].encode("utf-8", "backslashreplace")
    if len(data) <= limit:
        return data.decode()
    return data[: limit - 3].decode("utf-8", "ignore") + "..."


def clean_id(value: object) -> int | str | None:
    """An id with its type kept, or None for what cannot be one (a list, a tensor, a method)."""
    if value is None:
        return None
    if type(value) is int:
        return value if _MIN_ID < value < _MAX_ID else None
    if isinstance(value, (str, UUID)):
        return clean_text(value)
    if isinstance(value, bytes):
        return clean_text(value.hex())
    return clean_integer(value)


def clean_integer(value: object) -> int | None:
    """A step or a rank, or None if `value` is not a whole number that fits 64 bits."""
    if type(value) is not int:
        value = None if value is None else _unboxed(value)
        if (isinstance(value, float) and value.is_integer()) or (
            isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 20
        ):
            value = int(value)
        if not isinstance(value, int) or isinstance(value, bool):
            return None
        value = operator.index(value)
    return value if -(2**63) <= value < 2**63 else None


def clean_seconds(value: object) -> float | None:
    """A finite, non-negative time that still fits 64 bits as nanoseconds, or None."""
    value = _unboxed(value)
    return float(value) if isinstance(value, (int, float)) and 0 <= value < 9e9 else None


def clean_value(value: object) -> Value:
    kind = type(value)
    if kind is str:
        return clean_text(value)
    if kind is int and -_EXACT_INTEGER <= value <= _EXACT_INTEGER:  # type: ignore[operator]
        return value  # type: ignore[return-value]
    if isinstance(value, (list, tuple, set, frozenset)):
        return _sequence(list(islice(value, MAX_ITEMS)))
    if isinstance(value, dict):
        flat = {clean_text(k, MAX_NAME_BYTES): _scalar(v) for k, v in islice(value.items(), MAX_ITEMS)}
        return clean_text(json.dumps(flat, ensure_ascii=False))
    return _scalar(value)


def clean_attributes(values: Mapping[Any, Any] | None, limit: int = MAX_ITEMS) -> Attributes:
    if not values:
        return {}
    pairs = ((key, value) for key, value in values.items() if value is not None)
    return {clean_text(key, MAX_NAME_BYTES): clean_value(value) for key, value in islice(pairs, limit)}


def clean_error(text: object) -> str:
    text = clean_text(text, 4 * MAX_ERROR_CHARS + 8)
    return text if len(text) <= MAX_ERROR_CHARS else text[: MAX_ERROR_CHARS - 3] + "..."


def describe_error(error: BaseException) -> str:
    try:
        # Ray's wrapper prints a coloured traceback, which would push the message past the limit.
        text = str(
            getattr(error, "cause", error) if type(error).__name__.startswith("RayTaskError") else error
        )
    except Exception:
        text = "<unprintable>"
    return clean_error(f"{type(error).__name__}: {text}")


def _unboxed(value: object) -> object:
    """The Python value inside an enum, a NumPy scalar or a zero-dimensional CPU tensor."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, (str, int, float)):
        return value
    box: Any = value
    try:
        # `.item()` on a GPU tensor would wait for the device.
        if box.shape == () and str(getattr(box, "device", "cpu")) == "cpu":
            return box.item()
    except Exception:
        pass
    return value


def _scalar(value: object) -> Scalar:
    value = _unboxed(value)
    if isinstance(value, bool):
        return value
    if isinstance(value, str):
        return clean_text(str.__str__(value))
    if isinstance(value, int):
        number = operator.index(value)
        if abs(number) <= _EXACT_INTEGER:
            return number
        return str(number) if abs(number) < _MAX_ID else "<int>"
    if isinstance(value, float):
        # One NaN makes Jaeger answer 500 for every search that finds the trace.
        return float(value) if math.isfinite(value) else repr(float(value))
    if value is None or isinstance(value, _PRINTABLE_TYPES):
        return clean_text(str(value))
    # Never `str(value)`: that could run any code, and print a prompt or a tensor.
    return clean_text(f"<{type(value).__name__}>", MAX_NAME_BYTES)


def _sequence(items: list[Any]) -> list[Any]:
    """OpenTelemetry wants one type in a list. Its strings share one text budget."""
    scalars = [_scalar(item) for item in items]
    kinds = {type(item) for item in scalars}
    if kinds == {int, float}:
        return [float(item) for item in scalars]
    if len(kinds) <= 1 and str not in kinds:
        return scalars
    return [clean_text(item, MAX_TEXT_BYTES // len(scalars)) for item in scalars]
