"""Reads a call's sample and fields along the dotted paths of a functions file. Nothing is evaluated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from otel_rl_trace import samples
from otel_rl_trace.config import notices
from otel_rl_trace.integrations.functions.hook import Arguments, Hook
from otel_rl_trace.samples.fields import CLEANERS
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.handle import SpanHandle

SAMPLE = "sample"
RESULT = "result"
AT_THE_END = ("reward", "staleness", "input_tokens", "output_tokens")
FIELDS = (*CLEANERS, *AT_THE_END)
Path = tuple[str, ...]

_MISSING = object()


@dataclass(frozen=True)
class Paths:
    """A hook's `around`. It is plain data, since Ray may pickle it."""

    name: str
    sample: Path | None
    fields: dict[str, Path]
    is_step: bool

    def parameters(self) -> tuple[str, ...]:
        """The function's parameters that the paths start at."""
        roots = {path[0] for path in self.fields.values()} - {RESULT}
        if self.sample is not None:
            roots.discard(SAMPLE)
            roots.add(self.sample[0])
        return tuple(sorted(roots))

    def __call__(self, hook: Hook, arguments: Arguments) -> Block[None]:
        keywords = {}
        of_each = {}
        late = {}
        for field, path in self.fields.items():
            if field in AT_THE_END or path[0] == RESULT:
                late[field] = path
            elif path[0] == SAMPLE and self.sample is not None:
                of_each[field] = path
            else:
                keywords[field] = self.follow(path, arguments)
        finish = partial(self._finish, late, arguments)
        if self.is_step:
            step = keywords.pop("train_step")
            if step is None:
                return hook.span(None, finish, **keywords)
            return hook.step(step, finish, **keywords)
        target = None
        if self.sample is not None and (found := self.follow(self.sample, arguments)) is not None:
            target = [_Seen(sample, self, of_each) for sample in samples.each(found)]
            if "uid" not in self.fields and not samples.holds_samples(found):
                samples.explain_no_rollout(next(iter(samples.each(found)), []))
        return hook.span(target, finish, **keywords)

    def follow(self, path: Path, roots: Mapping[str, Any]) -> Any:
        """The value at the end of a path. One that leads nowhere gives None, and a warning."""
        value: Any = roots
        for part in path:
            if value is None:
                break
            if (value := _step(value, part)) is _MISSING:
                notices.warn(f"{'.'.join(path)} leads nowhere in a call of {self.name}: there is no {part}.")
                return None
        return value

    def _finish(self, late: dict[str, Path], arguments: Arguments, handle: SpanHandle, result: Any) -> None:
        if not late:
            return
        for span in handle.spans:
            roots = arguments | {RESULT: result}
            if self.sample is not None:
                roots[SAMPLE] = getattr(span.sample, "_sample", None)
            SpanHandle([span]).set(**{field: self.follow(path, roots) for field, path in late.items()})


class _Seen:
    """A sample as the file describes it. Other fields are looked for under their usual names."""

    def __init__(self, sample: Any, paths: Paths, fields: dict[str, Path]) -> None:
        self._sample = sample
        self._paths = paths
        self._fields = fields

    def __getattr__(self, name: str) -> Any:
        if name in self._fields:
            return self._paths.follow(self._fields[name], {SAMPLE: self._sample})
        if (value := samples.field_of(self._sample, name, _MISSING)) is _MISSING:
            raise AttributeError(name)
        return value


samples.register_sample_type(_Seen)


def _step(value: Any, part: str) -> Any:
    if isinstance(value, Mapping) and part in value:
        return value[part]
    if part.isdecimal() and isinstance(value, Sequence):
        return value[int(part)] if int(part) < len(value) else _MISSING
    return getattr(value, part, _MISSING)
