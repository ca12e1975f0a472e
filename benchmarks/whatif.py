"""How far `whatif` is off, when each change is then made in a real job.

python benchmarks/whatif.py [SEED ...]

It exits with 1 if a prediction is refused, or is more than 10% off.
"""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from contended import Job
from otel_rl_trace.analysis import Run
from otel_rl_trace.analysis.questions.whatif import one_change, whatif

WITHIN = 0.1


class Trial(NamedTuple):
    """One change: as `whatif` is asked it, and as it is made in the job."""

    asked: dict
    made: dict


class Result(NamedTuple):
    change: str
    recorded_s: float
    predicted_s: float | None
    real_s: float
    reason: str | None

    @property
    def error(self):
        return float("inf") if self.predicted_s is None else self.predicted_s / self.real_s - 1


def faster(stage, times):
    return Trial({"faster": (stage, times)}, {"faster": {stage: times}})


def time_limit(seconds):
    return Trial({"time_limit_s": seconds}, {"time_limit_s": seconds})


def drop_slowest(share):
    return Trial({"drop_slowest": share}, {"dropped_share": share})


def concurrency(stage, setting, slots):
    return Trial({"concurrency": (stage, slots)}, {setting: slots})


SCALE = 12  # makes the jobs' own CPU time small beside their sleeps, also on a busy machine
OVERLAP = Trial({"overlap": True}, {"overlap": True})

JOBS = {
    "engine slots behind a queue span": (
        Job(),
        [
            faster("engine.generate", 2),
            faster("tool", 5),
            faster("update", 3),
            time_limit(1.5 * SCALE),
            drop_slowest(0.25),
            concurrency("engine.generate", "engine_slots", 2),
            concurrency("engine.generate", "engine_slots", 24),
            concurrency("rollout", "rollout_slots", 6),
            OVERLAP,
        ],
    ),
    "engine slots hidden in the engine's span": (
        Job(queue_span=False, engines=2, engine_slots=3),
        [
            faster("engine.generate", 3),
            time_limit(2 * SCALE),
            drop_slowest(0.25),
            concurrency("engine.generate", "engine_slots", 1),
            concurrency("engine.generate", "engine_slots", 12),
            OVERLAP,
        ],
    ),
    "a semaphore before the rollouts, and engine slots": (
        Job(rollout_slots=12, engine_slots=4, turns=3, tool_s=0.3),
        [
            faster("engine.generate", 2),
            faster("tool", 4),
            time_limit(1 * SCALE),
            drop_slowest(0.25),
            concurrency("rollout", "rollout_slots", 4),
            concurrency("rollout", "rollout_slots", 32),
            concurrency("engine.generate", "engine_slots", 12),
            OVERLAP,
        ],
    ),
    "a long tail, then judges behind a semaphore": (
        Job(engine_slots=64, judge_slots=3, spread=0.9, turns=1, judge_s=0.15, update_s=2),
        [
            faster("engine.generate", 4),
            faster("judge", 3),
            time_limit(0.6 * SCALE),
            drop_slowest(0.25),
            concurrency("judge", "judge_slots", 12),
            concurrency("engine.generate", "engine_slots", 6),
            OVERLAP,
        ],
    ),
}


def step_times(jobs, folders):
    """Runs the jobs side by side, from a new process that has no threads and so can fork."""
    given = json.dumps([[asdict(job), str(folder)] for job, folder in zip(jobs, folders, strict=True)])
    command = [sys.executable, Path(__file__).with_name("contended.py"), given]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout)


def try_out(job, trials, scratch):
    """Predicts each change from one trace of the job, and runs the job with it."""
    jobs = [job, *(replace(job, **trial.made) for trial in trials)]
    folders = [Path(scratch, str(number)) for number in range(len(jobs))]
    recorded_s, *real = step_times(jobs, folders)
    with Run.open(folders[0]) as run:
        predictions = [whatif(run.model, one_change(**trial.asked)) for trial in trials]
    return [
        Result(prediction.change, recorded_s, prediction.predicted_s, real_s, prediction.reason)
        for prediction, real_s in zip(predictions, real, strict=True)
    ]


def report(name, seed):
    """Prints how one job's predictions came out, and returns their errors."""
    job, trials = JOBS[name]
    with tempfile.TemporaryDirectory() as scratch:
        results = try_out(replace(job, seed=seed, scale=SCALE), trials, scratch)
    lines = [f"{name}, seed {seed}: {results[0].recorded_s:.2f} s a step"]
    for result in results:
        predicted = result.reason or f"{result.predicted_s:.2f} s, {result.error:+.1%}"
        lines.append(f"  {result.change}: really {result.real_s:.2f} s, predicted {predicted}")
    print("\n".join(lines), flush=True)
    return [abs(result.error) for result in results]


def main(seeds):
    errors = []
    with ThreadPoolExecutor(len(JOBS)) as pool:
        for seed in seeds:
            for of_job in pool.map(report, JOBS, [seed] * len(JOBS)):
                errors += of_job
    print(f"{len(errors)} predictions: median error {median(errors):.1%}, largest {max(errors):.1%}")
    return max(errors) > WITHIN


if __name__ == "__main__":
    sys.exit(main([int(seed) for seed in sys.argv[1:]] or [0]))
