"""The bytes of a weight sync, counted as TRL walks the parameters. Only it knows what is merged."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any
from weakref import WeakKeyDictionary

from otel_rl_exporters.guard import Guard

_walked: "WeakKeyDictionary[Any, int]" = WeakKeyDictionary()
_guard = Guard("counting a refit's bytes")


def counted(original: Callable[..., Any], vllm: Any, /) -> Iterator[Any]:
    """A first sync walks them twice, so the latest walk counts."""
    total = 0
    with closing(original(vllm)) as parameters:
        for named in parameters:
            with _guard:
                _walked[vllm] = total = total + named[1].numel() * named[1].element_size()
            yield named


def bytes_sent(vllm: Any, /) -> int | None:
    return _walked.pop(vllm, None)
