"""The page of diagnosis codes."""

import re
from pathlib import Path

from markup import table

HERE = Path(__file__).parent
PAGES_WITH_CODES = {
    "engines.md#findings": 1,
    "learning.md#findings": 1,
    "stuck.md#codes": 1,
    "analysis.md#diagnoses": 2,
    "budget.md#diagnoses": 2,
}


def diagnosis_codes():
    """Each code, with the place that explains it and that table's heading and text for it."""
    for place, column in PAGES_WITH_CODES.items():
        text = (HERE.parent / place.partition("#")[0]).read_text(encoding="utf-8")
        header, _, *rows = (
            re.search(r"^\| code \|.*?\n\n", text, re.MULTILINE | re.DOTALL)[0].strip().splitlines()
        )
        for cells in (row.strip("| ").split(" | ") for row in rows):
            for code in re.findall(r"`(\w+)`", cells[0]) if cells[0].startswith("`") else ():
                yield code, place, header.strip("| ").split(" | ")[column], cells[column]


def diagnoses():
    yield "# Diagnosis codes"
    yield "Each links to a rule. `watch` adds `job_stuck` for [`--fail-after`](../watch.md#end-a-stuck-job)."
    rows = []
    for code, place, heading, text in sorted(diagnosis_codes()):
        plain = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", text)
        rows.append([f"[`{code}`](../{place})", f"{heading.capitalize()}: {plain}"])
    yield table(["code", "in short"], rows)
