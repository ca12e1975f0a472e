"""Which part of a folder a question is about."""

import re
from dataclasses import dataclass

from otel_rl_trace.analysis.errors import InputError

Steps = tuple[int | None, int | None]  # first and last, both included; None for no bound


@dataclass(frozen=True)
class Selection:
    run: str | None = None
    steps: Steps | None = None
    task: str | None = None

    def in_steps(self, column: str = "train_step") -> str:
        first, last = self.steps or (None, None)
        bounds = [
            f"{column} {sign} {int(bound)}"
            for sign, bound in ((">=", first), ("<=", last))
            if bound is not None
        ]
        return " AND ".join(bounds) or "true"

    def in_run(self) -> str:
        """A run's trials are named `run/trial`, and belong to it."""
        return "true" if self.run is None else f"starts_with(run || '/', {literal(self.run + '/')})"

    def writes_run(self) -> str:
        return "true" if self.run is None else f"starts_with({literal(self.run + '/')}, run || '/')"

    def in_task(self) -> str:
        return "true" if self.task is None else f"(rollout IS NULL OR task = {literal(self.task)})"


def literal(text: str) -> str:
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
    first, last = (
        None if text is None else int(text) for text in (match[1], match[3] if match[2] else match[1])
    )
    if first is not None and last is not None and first > last:
        raise InputError(f"the steps {steps!r} run backwards")
    return first, last
