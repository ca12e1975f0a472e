"""Which test gets each example of docs/reference/diagnoses.md. conftest.py checks that it still does."""

import re
from pathlib import Path

from otel_rl_trace.analysis.diagnoses.codes import CODES

_FIGURE_OR_ROLLOUT = re.compile(r"\b[a-z]+:[\w-]+|\d+([.,]\d+)*( (us|ms|s|min|h)\b)?")

# Each line has a code, and the test that gets its example.
_LINES = Path(__file__).with_suffix(".txt").read_text().splitlines()
SHOWN_BY = dict(line.split(" ", 1) for line in _LINES)


def wording(text, advice):
    """Without the figures and the ids of rollouts, in which an example may differ."""
    return _FIGURE_OR_ROLLOUT.sub("N", f"{text} {advice}")


def wording_of_the_example(code):
    return wording(CODES[code].example, CODES[code].advice)
