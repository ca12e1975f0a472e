"""How often a run that learns in an ordinary way is said not to.

python benchmarks/learning.py [FIRST_SEED] [RUNS]

It exits 1 if 1 run in 100, or more, has a false finding.
"""

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from otel_rl_trace.analysis.diagnoses import diagnose
from support.learning import CODES, healthy


def main(first=0, runs=300):
    wrong = 0
    for seed in range(first, first + runs):
        name, shape = healthy(seed)
        with tempfile.TemporaryDirectory() as folder, shape.write(Path(folder)).open() as run:
            found = [each for each in diagnose(run.model, "failures").diagnoses if each.code in CODES]
        for finding in found:
            print(f"seed {seed}, {name}: {finding.code}: {finding.text}", flush=True)
        wrong += bool(found)
    print(f"Healthy runs with a false finding: {wrong} of {runs}")
    return int(wrong >= runs / 100)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
