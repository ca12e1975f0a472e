"""Which part of a folder a question is about."""

import re
from dataclasses import dataclass

from otel_rl_trace.analysis.errors import InputError

Steps = tuple[int | None, int | None]  # first and last, both included; None for no bound


@dataclass(frozen=True)
class Selection:
    """The filters of a question. Its methods give them as SQL conditions."""

    run: str | None = None
    steps: Steps | None = None
    task: str | None = None

    def in_steps(self, column: str = "train_step") -> str:
        first, last = self.steps or (None, None)
        bounds = ["true"]
        if first is not None:
            bounds.append(f"{column} >= {int(first)}")
        if last is not None:
            bounds.append(f"{column} <= {int(last)}")
        return " AND ".join(bounds)

    def in_run(self) -> str:
        """A run's trials are named `run/trial`, and belong to it."""
        if self.run is None:
            return "true"
        return f"starts_with(run || '/', {_literal(self.run + '/')})"

    def writes_run(self) -> str:
        """A trial's processes name only the run that it is in."""
        if self.run is None:
            return "true"
        return f"starts_with({_literal(self.run + '/')}, run || '/')"

    def in_task(self) -> str:
        if self.task is None:
            return "true"
        return f"(rollout IS NULL OR task = {_literal(self.task)})"


def _literal(text: str) -> str:
    """A string for SQL that cannot take parameters, such as a view's."""
    return f"decode(from_hex('{text.encode(errors='backslashreplace').hex()}'))"


def parse_steps(steps: int | str | Steps | None) -> Steps | None:
    """`7`, or a range such as `"3:7"`, `"3-7"`, `"3:"` or `(3, 7)`."""
    if steps is None or isinstance(steps, tuple):
        return steps
    match = re.fullmatch(r"(\d{1,18})?(?:\s*(:|-|\.\.)\s*(\d{1,18})?)?", str(steps).strip(), re.ASCII)
    if match is None or not (match[1] or match[3]):
        raise InputError(f"{steps!r} is not a step or a range of steps such as 3:7")
    if match[2] == "-" and not match[1]:
        raise InputError(
            f"{steps!r} is ambiguous: steps are not counted from the end. "
            f"Give the step's own number, or :{match[3]} for the steps up to {match[3]}"
        )
    first = int(match[1]) if match[1] else None
    last = int(match[3]) if match[3] else None
    if not match[2]:
        return first, first
    if first is not None and last is not None and first > last:
        raise InputError(f"the steps {steps!r} run backwards")
    return first, last
