"""What died first, from records whose times are known."""

import signal

import pytest

from support.scripted import Script


def ranks_with_a_step(script, count=3):
    ranks = [script.process(f"Rank{rank}", until=100, closes=True) for rank in range(count)]
    for rank in ranks:
        rank.step(0, 10, 20)
    return ranks


def warnings_of(answer):
    return [each for each in answer["diagnoses"] if each["severity"] != "info"]


@pytest.mark.parametrize(
    "told",
    [
        "BrokenPipeError: [Errno 32] Broken pipe",
        "RuntimeError: Connection closed by peer [127.0.0.1]:4312",
        "HTTPError: 500 Server Error: Internal Server Error",
        "TimeoutError: no answer",
    ],
)
def test_a_process_that_tidies_up_for_long_is_still_the_first_cause(folder, told):
    script = Script(folder)
    first, second, third = ranks_with_a_step(script)
    second.record(90, "crash", error=told)
    first.record(91, "exit", pid=third.pid, signal=signal.SIGTERM, asked=True)
    first.record(95, "crash", error="KeyError: 'answer'")
    with script.open() as run:
        for answer in (run.stuck(), run.report()):
            (found,) = warnings_of(answer)
            assert [culprit["pid"] for culprit in found["culprits"]] == [first.pid]
            assert "died of KeyError" in found["text"] and len(found["evidence"]["consequences"]) == 2


def test_an_actor_that_is_not_traced_is_named_from_the_error_of_its_caller(folder):
    script = Script(folder)
    error = "ActorDiedError: It died.\n\tclass_name: Loader\n\tactor_id: 7\n\tpid: 205\n"
    error += "The actor is dead because all references to the actor were removed."
    driver = script.process(until=100, closes=True)
    driver.step(0, 10, 20)
    driver.record(90, "crash", error=error)
    with script.open() as run:
        (found,) = warnings_of(run.stuck())
    assert found["text"].startswith("The actor Loader (pid 205) died because all references")
    assert found["culprits"] == [{"pid": 205}] and "detached" in found["advice"]


def test_ctrl_c_is_no_crash(folder):
    script = Script(folder)
    first, second, _ = ranks_with_a_step(script)
    first.record(90, "crash", error="KeyboardInterrupt: ")
    second.record(91, "crash", error="EOFError: ")
    with script.open() as run:
        assert warnings_of(run.stuck()) == []


@pytest.mark.parametrize(("kill_s", "is_its_cause"), [(90, True), (30, False)])
def test_a_kill_is_for_lack_of_memory_only_if_the_count_rose_then(folder, kill_s, is_its_cause):
    script = Script(folder)
    parent, child = script.process(until=100, closes=True), script.process("Learner", until=89)
    child.step(0, 10, 20)
    parent.record(kill_s, "oom", kills=1, limit_bytes=8e9)
    parent.record(90, "exit", pid=child.pid, signal=signal.SIGKILL)
    with script.open() as run:
        (found,) = warnings_of(run.stuck())
    assert found["evidence"]["out_of_memory"] is is_its_cause


def test_a_rollout_that_a_crash_cut_short_between_stages_is_lost(folder):
    script = Script(folder)
    process = script.process(until=100, closes=True)
    for uid in range(12):
        process.span("generate", uid, uid + 1, uid=uid, step=uid // 4)
        if uid < 9:
            process.span("reward", uid + 20, uid + 21, uid=uid, step=uid // 4)
    process.record(90, "crash", error="KeyError: 'answer'")
    with script.open() as run:
        assert [run.show(uid)["state"] for uid in range(12)] == ["completed"] * 9 + ["lost"] * 3


def test_a_loop_is_not_blocked_once_the_call_that_blocked_it_has_returned(folder):
    script = Script(folder)
    process = script.process(until=990)
    fit = process.span("fit", 980, 998, process.step(0, 970, 998))
    frames = [{"file": "job.py", "line": 1, "function": "fit", "user": True}]
    process.beat(997, blocked=[{"loop": 1, "lag_s": 17, "frames": frames, "spans": [fit.span]}])
    for uid in range(4):
        process.span("generate", 999, uid=uid, step=1)
    with script.open() as run:
        assert warnings_of(run.stuck()) == []
