"""Runs incidents and judges the answers."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from otel_rl_trace.analysis import Run

from .incident import Incident, Scene, warnings_in

ROOT = Path(__file__).parents[2]
_POLL_S = 1.5
_WATCHED_S = 10.0  # at least, and for at least so many answers
_WATCHED_ANSWERS = 5
_PATIENCE_S = 30.0  # for a first warning, once a fault is ripe


class Outcome(NamedTuple):
    incident: Incident
    seed: int
    problem: str | None
    headline: str = ""
    answers: int = 1


class JobFailed(Exception):
    """The job itself went wrong, which counts against the score too."""


def run_all(incidents, seeds, folder, at_once):
    """Yield an `Outcome` for each. Jobs mostly sleep, so all but the heavy ones run side by side."""
    for heavy, workers in ((False, at_once), (True, 1)):
        with ThreadPoolExecutor(workers) as pool:
            wanted = [(each, seed) for seed in seeds for each in incidents if each.heavy == heavy]
            yield from pool.map(lambda pair: run(*pair, folder), wanted)


def run(incident, seed, folder):
    """Leaves the trace, the job's output and the last answer in a new folder inside `folder`."""
    scene = Scene(incident.name, seed, Path(folder, f"{incident.name}-{seed}").absolute())
    scene.folder.mkdir(parents=True)
    try:
        with _started(incident, scene) as job:
            if not incident.live:
                _wait_for_end(job, incident.timeout_s)
                return _judge(incident, scene, _ask(incident, scene))
            if incident.is_healthy:
                return _watch(incident, scene, job)
            return _judge(incident, scene, _first_warning(incident, scene, job))
    except JobFailed as error:
        output = (scene.folder / "output").read_text(errors="replace")
        return Outcome(incident, seed, f"the job {error}: {output[-600:]}")


@contextmanager
def _started(incident, scene):
    python = sys.executable
    if incident.environment is not None:
        python = ROOT / ".tools" / incident.environment / "bin" / "python"
    command = [python, "-m", f"{__package__}.play", incident.name, str(scene.seed), scene.folder]
    with (
        (scene.folder / "output").open("wb") as output,
        subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
        ) as job,
    ):
        try:
            yield job
        finally:
            job.stdin.close()
            if incident.heavy:
                with suppress(subprocess.TimeoutExpired):
                    job.wait(20)  # so that it can end its cluster
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def _wait_for_end(job, timeout_s):
    try:
        code = job.wait(timeout_s)
    except subprocess.TimeoutExpired:
        raise JobFailed("did not end") from None
    if code:
        raise JobFailed(f"exited with {code}")


def _first_warning(incident, scene, job):
    """The first answer that warns of anything is the one that a person would be woken by."""
    deadline = time.monotonic() + incident.timeout_s
    while not scene.truth_file.exists():
        if (job.poll() or time.monotonic() > deadline) and not scene.truth_file.exists():
            raise JobFailed("planted no fault")
        time.sleep(0.1)
    time.sleep(incident.ripe_s)
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        answer = _ask(incident, scene)
        if warnings_in(answer) or time.monotonic() > deadline:
            return answer
        time.sleep(_POLL_S)


def _watch(incident, scene, job):
    began = time.monotonic()
    answers = 0
    while job.poll() is None and time.monotonic() < began + incident.timeout_s:
        if answers >= _WATCHED_ANSWERS and time.monotonic() > began + _WATCHED_S:
            scene.enough_file.touch()
        time.sleep(_POLL_S)
        if any(shard.stat().st_size for shard in scene.traces.rglob("*.jsonl")):
            answers += 1
            outcome = _judge(incident, scene, _ask(incident, scene))
            if outcome.problem:
                return outcome._replace(answers=answers)
    _wait_for_end(job, 0)
    return _judge(incident, scene, _ask(incident, scene))._replace(answers=answers + 1)


def _ask(incident, scene):
    """What the command prints with `--json`, without the cost of starting a process for each question."""
    with Run.open(scene.traces, recent=incident.command == "stuck") as found:
        questions = {
            "stuck": lambda: found.stuck(fail_after_s=incident.fail_after_s),
            "report": found.report,
            "steps": found.steps,
            "refit": found.refits,
        }
        answer = questions[incident.command]()
    (scene.folder / "answer.json").write_text(json.dumps(answer, indent=2))
    return answer


def _judge(incident, scene, answer):
    truth = {}
    if scene.truth_file.exists():
        truth = json.loads(scene.truth_file.read_text())
    elif not incident.is_healthy:
        raise JobFailed("planted no fault")
    headline = next((found["text"] for found in answer["diagnoses"]), "")
    return Outcome(incident, scene.seed, incident.check(answer, truth), headline)
