"""The page of diagnosis codes, from their declarations."""

import textwrap

from markup import table

import otel_rl_trace.watch.watchdog  # noqa: F401  It declares job_stuck.
from otel_rl_trace.analysis.diagnoses.codes import CODES

HEADINGS = {
    "hang": "It hangs",
    "crash": "It crashed or has errors",
    "memory": "It ran out of memory",
    "slow": "It is slow",
    "engine": "Generation is slow",
    "refit": "Weight sync is slow",
    "time": "Where the time goes",
    "learning": "It stopped learning",
    "waste": "Rollouts are wasted",
}


def diagnoses():
    by_symptom = {symptom: [] for symptom in HEADINGS}
    for code in sorted(CODES.values()):
        by_symptom[code.symptom].append(code)
    yield "# Diagnosis codes"
    yield (
        "Every finding has one of these codes. Each entry says what it means, shows a sentence that it "
        "prints, and gives the advice for that case. The sentence and the advice vary with the evidence."
    )
    yield (
        "A finding is `critical`, `warning` or `info`. A warning becomes info if another finding explains "
        "it, or if all it does is cost less than 2% of the run's time. A refit is one transfer of new "
        "weights to the inference engines."
    )
    links = {
        symptom: ", ".join(f"[`{code.name}`](#{code.name})" for code in codes)
        for symptom, codes in by_symptom.items()
    }
    yield table(["symptom", "codes"], [[HEADINGS[symptom], links[symptom]] for symptom in links])
    for symptom, codes in by_symptom.items():
        yield f"## {HEADINGS[symptom]}"
        for code in codes:
            yield f"### `{code.name}`"
            yield code.meaning
            yield f"```text\n{textwrap.fill(code.example, 100, break_on_hyphens=False)}\n```"
            yield f"**What to do:** {code.advice}"
