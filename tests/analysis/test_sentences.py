"""Whole sentences, from records whose times are known."""

import pytest
from code_examples import SHOWN_BY, wording, wording_of_the_example

from otel_rl_trace.analysis.diagnoses.codes import CODES
from otel_rl_trace.watch.watchdog import JOB_STUCK
from support.common import ROOT, python
from support.scripted import Script

pytestmark = pytest.mark.slow
NOW = 1000


@pytest.fixture
def script(folder):
    return Script(folder, length_s=NOW)


def first_of(script, question="stuck"):
    with script.open() as run:
        return getattr(run, question)()["diagnoses"][0]


def hung(process, stage="judge", *, uid=20, since=700, task="math"):
    """Twenty calls of 1 s, and one that is still open."""
    for number in range(20):
        process.span(stage, number, number + 1, uid=number, task=task)
    return process.span(stage, since, uid=uid, task=task)


def waiter(script, number, name, function, span=None, **more):
    frames = [{"file": "train.py", "line": 10 * number, "function": function, "user": True}]
    seen = {"id": number, "name": name, "since_s": script.zero + 700, "frames": frames, "asleep": True}
    return seen | {"spans": [span.span] if span else []} | more


def test_a_stage_called_rollout_and_a_rollout_with_no_task_read_well(script):
    hung(script.process(), "rollout", uid="5-0", task="unknown")
    found = first_of(script)
    assert found["text"].startswith(
        'Rollout 5-0 is stuck in the stage "rollout": 5.0 min so far (usually 1.00 s)'
    )
    assert found["culprits"][0]["rollout"] == "unknown:5-0"


@pytest.mark.parametrize(("since", "verdict"), [(NOW - 0.003, "running"), (700, "slow but alive")])
def test_only_overdue_work_is_called_slow(script, since, verdict):
    hung(script.process(), since=since)
    with script.open() as run:
        assert [row["verdict"] for row in run.stuck()["stuck"]] == [verdict]


@pytest.mark.parametrize(
    ("kind", "told", "advice"),
    [
        ("crash", {"error": "KeyError: 'answer'"}, "Fix this error."),
        (
            "crash",
            {"error": "RuntimeError: training failed with exit code 3"},
            "This error gives only an exit",
        ),
        ("exit", {"pid": 1000, "code": 3}, "The trace does not say why it ended."),
    ],
)
def test_an_exit_code_is_no_error_to_fix(script, kind, told, advice):
    driver = script.process(until=100, closes=True)
    driver.step(0, 10, 20)
    driver.record(90, kind, **told)
    assert first_of(script)["advice"].startswith(advice)


@pytest.mark.parametrize(
    ("tasks", "wasted", "code"),
    [
        (["math"], "filtered", "wasted_filtered"),
        (["math"], "aborted", "wasted_aborted"),
        (["math", "code"], "expired", "wasted_too_stale"),
    ],
    ids=["one task", "aborted", "two tasks"],
)
def test_waste_is_shared_among_tasks_only_if_there_are_several(script, tasks, wasted, code):
    process = script.process(closes=True)
    for uid in range(80):
        task = tasks[uid % len(tasks)]
        status = wasted if task == "math" and uid % 10 else "completed"
        process.span("generate", uid // 8, uid // 8 + 1, uid=uid, step=uid // 8, task=task, status=status)
    found = first_of(script, "report")
    assert found["code"] == code and ('"math"' in found["text"]) == (len(tasks) > 1)


@pytest.mark.parametrize(("state", "code"), [("idle", "no_answer"), ("stopped", "process_frozen")])
def test_a_server_that_does_not_answer_comes_first(script, state, code):
    process = script.process()
    wait = {"kind": "socket", "name": "127.0.0.1:9000", "pids": [77]}
    process.record(
        NOW - 1,
        "waits",
        waiters=[waiter(script, 1, "rollouts", "score", hung(process), wait=wait)],
        neighbours=[{"pid": 77, "name": "sandbox", "state": state}],
    )
    found = first_of(script)
    assert found["code"] == code and "127.0.0.1:9000" in found["text"]


def test_a_lock_that_is_held_outside_any_span(script):
    process = script.process()
    wait = {"kind": "lock", "name": "cache_lock", "held": [{"holder": 2}]}
    waiters = [waiter(script, 1, "rollouts", "score", hung(process), wait=wait)]
    process.record(NOW - 1, "waits", waiters=[*waiters, waiter(script, 2, "refresher", "refresh")])
    assert first_of(script)["code"] == "lock_held"


def test_an_actor_that_ray_cannot_place(script):
    demand = {"bundles": [{"GPU": 16}], "nodes": 1, "fits": False}
    demand |= {key: {"GPU": 8} for key in ("total", "largest", "free")}
    wait = {"kind": "ray", "name": "the actor Critic", "demand": demand}
    script.process().record(NOW - 1, "waits", waiters=[waiter(script, 1, "MainThread", "main", wait=wait)])
    assert first_of(script)["code"] == "unschedulable"


def test_a_thread_that_holds_the_exit(script):
    process = script.process()
    process.step(0, 10, 20)
    main = waiter(
        script, 1, "MainThread", "main", is_main=True, wait={"kind": "thread", "held": [{"holder": 2}]}
    )
    logger = waiter(script, 2, "logger", "drain", wait={"kind": "queue"})
    process.record(NOW - 1, "waits", waiters=[main, logger], exiting=True, inert=True)
    assert first_of(script)["code"] == "hung_at_exit"


def test_a_thread_that_died(script):
    process = script.process()
    for step in range(5):
        process.span("wait_for_batch", 10 * step, 10 * step + 1, process.step(step, 10 * step, 10 * step + 9))
    process.record(49, "crash", error="OSError: [Errno 5] Input/output error", thread="thread feeder")
    span = process.span("wait_for_batch", 50, None, process.step(5, 50))
    waits = waiter(script, 1, "MainThread", "main", span, is_main=True, wait={"kind": "queue"})
    process.record(NOW - 1, "waits", waiters=[waits])
    assert first_of(script)["code"] == "thread_dead"


@pytest.mark.parametrize("code", ["gc_pauses", "cpu_throttled", "cpu_starved"])
def test_a_process_that_pauses(script, code):
    process = script.process("Trainer", until=100, closes=True)
    for step in range(10):
        start = 10 * step
        process.span("train.update", start, start + 10, process.step(step, start, start + 10))
        pauses = {
            "gc_pauses": {"gc": [[script.zero + start + 1, 3, 2]]},
            "cpu_throttled": {"throttled_s": 8},
            "cpu_starved": {"starved_s": 9},
        }
        process.beat(start + 10, pauses=pauses[code], work={"seconds": 10})
    assert first_of(script, "report")["code"] == code


def test_the_watchdog_gives_the_cause_and_then_its_verdict(script, cli):
    hung(script.process())
    notices = cli("watch", script.write(), "--once", "--fail-after", 60, "--json", code=86, lines=True)
    cause, end = notices
    assert end["sentence"].startswith(cause["sentence"])
    assert wording(end["sentence"], end["advice"]) == wording_of_the_example(JOB_STUCK.name)


def test_a_test_gets_the_example_of_each_code():
    assert SHOWN_BY.keys() == CODES.keys() - {JOB_STUCK.name}, "add the code to code_examples.txt"
    tests = {f"tests/analysis/{test}" for test in SHOWN_BY.values()}
    files = sorted({test.partition("::")[0] for test in tests})
    assert tests <= set(python("-m", "pytest", "--collect-only", "-q", *files, cwd=ROOT).stdout.splitlines())
