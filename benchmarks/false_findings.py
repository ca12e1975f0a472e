"""How often `report` warns of, or blames a worker in, a generated run in which nothing is wrong.

python benchmarks/false_findings.py [FIRST_SEED] [RUNS]

Each seed gives a run of another shape. It exits 1 if 1 run in 100, or more, has a false finding.
"""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.generated import false_findings, healthy_run


def main(first=0, runs=300):
    codes = Counter()
    wrong = 0
    for seed in range(first, first + runs):
        with tempfile.TemporaryDirectory() as folder, healthy_run(Path(folder), random.Random(seed)) as run:
            found = false_findings(run.report())
        for finding in found:
            print(f"seed {seed}: {finding['code']}: {finding['text']}", flush=True)
        codes.update(finding["code"] for finding in found)
        wrong += bool(found)
        print(f"{wrong} of {seed - first + 1}", end="\r", file=sys.stderr, flush=True)
    print(f"Healthy runs with a false finding: {wrong} of {runs}", dict(codes) or "")
    return int(wrong >= runs / 100)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
