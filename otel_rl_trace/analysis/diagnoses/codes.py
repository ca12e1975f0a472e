"""What each code of a finding means. A module declares its codes beside the diagnosis that gives them."""

from typing import Literal, NamedTuple

Symptom = Literal["hang", "crash", "memory", "slow", "engine", "refit", "time", "learning", "waste"]


class Code(NamedTuple):
    """One entry of docs/reference/diagnoses.md."""

    name: str
    symptom: Symptom
    meaning: str  # with its rule, in short
    example: str  # a finding's text. tests/analysis/code_examples.txt says which test gets it
    advice: str  # that finding's advice


CODES: dict[str, Code] = {}


def declare(name: str, symptom: Symptom, *, meaning: str, example: str, advice: str) -> Code:
    """Add a code to `CODES`, and return it."""
    CODES[name] = Code(name, symptom, meaning, example, advice)
    return CODES[name]
