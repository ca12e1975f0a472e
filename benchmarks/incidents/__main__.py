"""Runs the incidents and prints both scores. Exits 1 below 95 % of culprits named, or on a false alarm."""

import argparse
import sys
import tempfile
from fnmatch import fnmatch

from .incident import all_incidents
from .runner import run_all

_LEAST_NAMED = 0.95


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.incidents", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="patterns such as 'ranks.*'")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--command", help="only those that ask this command")
    parser.add_argument("--only", choices=["quick", "light", "heavy"], help="heavy ones need Ray or torch")
    parser.add_argument("--at-once", type=int, default=4, help="how many light ones run side by side")
    parser.add_argument("--keep", metavar="FOLDER", help="leave each trace and answer in this new folder")
    parser.add_argument("--headlines", action="store_true", help="print each first diagnosis")
    options = parser.parse_args()
    incidents = [each for each in all_incidents() if _is_wanted(each, options)]
    if not incidents:
        parser.error("no incident matches")
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        for outcome in run_all(incidents, options.seeds, options.keep or scratch, options.at_once):
            outcomes.append(outcome)
            verdict = "ok" if outcome.problem is None else f"WRONG: {outcome.problem}"
            print(f"{outcome.incident.name:48} seed {outcome.seed:<5} {verdict}", flush=True)
            if options.headlines and outcome.headline:
                print(f"    {outcome.headline}")
    return _print_scores(outcomes)


def _is_wanted(incident, options):
    kinds = {None: True, "quick": incident.quick, "light": not incident.heavy, "heavy": incident.heavy}
    is_named = any(fnmatch(incident.name, pattern) for pattern in options.names)
    return is_named and kinds[options.only] and options.command in (None, incident.command)


def _print_scores(outcomes):
    faults = [outcome for outcome in outcomes if not outcome.incident.is_healthy]
    healthy = [outcome for outcome in outcomes if outcome.incident.is_healthy]
    named = sum(outcome.problem is None for outcome in faults)
    quiet = sum(outcome.problem is None for outcome in healthy)
    answers = sum(outcome.answers for outcome in healthy)
    print(f"\nPlanted faults whose culprit the first diagnosis names: {named} of {len(faults)}")
    print(f"Healthy runs with no alarm: {quiet} of {len(healthy)}, in {answers} answers")
    return int(named < _LEAST_NAMED * len(faults) or quiet < len(healthy))


if __name__ == "__main__":
    sys.exit(main())
