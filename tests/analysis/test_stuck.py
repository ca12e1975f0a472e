import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import otel_rl_trace as rl
from otel_rl_trace.analysis import Run
from support.common import XTUNER_FILES, State, eventually, records
from support.common import script as run_python
from support.scripted import Script, grpo_step


@pytest.fixture
def job(folder):
    """Step 0 has run. Step 1 begins at 400 s, and it is now 1000 s."""
    script = Script(folder)
    script.driver, script.worker = script.process(), script.process("Engine", host="node2")
    grpo_step(script.driver, script.worker, 0, 10)
    return script


def in_the_engine(job, worker=None):
    return lambda uid, rollout: (worker or job.worker).span(
        "engine", 400.1, None, job.driver.span("request", 400, None, rollout)
    )


def culprits(script):
    return [row for row in script.open().stuck()["stuck"] if row["blamed"]]


@pytest.mark.slow
def test_one_of_64_by_8_never_returns(job, cli):
    job.driver.step(1, 400)
    grpo_step(job.driver, job.worker, 1, 400, groups=64, special=in_the_engine(job))
    result = cli("stuck", job.write(), "--json", "--fail-after", 500, code=1)
    first, *others = result["stuck"]
    assert (first["rollout"], first["stage"], first["verdict"]) == ("t:10511", "engine", "slow but alive")
    assert (first["actor"], first["host"], first["pid"], first["usual_s"]) == ("Engine", "node2", 1001, 10)
    assert first["age_s"] == pytest.approx(600, abs=30) and first["times_usual"] == first["age_s"] / 10
    assert [(row["verdict"], row["blamed"], row["waits_for"]) for row in others] == [
        ("waiting for its group", False, "t:10511")
    ] * 7
    assert len(result["findings"]) == 1 and "t:10511" in cli("report", job.folder).splitlines()[0]
    cli("stuck", job.folder, "--fail-after", 900)


def test_a_hang_in_a_tool(job):
    def hang(uid, rollout):
        job.worker.span("engine", 400.1, 410, job.driver.span("request", 400, 410, rollout))
        job.driver.span("tool", 410, None, rollout)

    grpo_step(job.driver, job.worker, 1, 400, special=hang)
    (row,) = culprits(job)
    assert (row["stage"], row["usual_s"], row["queued_for"]) == ("tool", 2, None)


def test_a_hang_in_a_ray_queue(job):
    grpo_step(
        job.driver,
        job.worker,
        1,
        400,
        special=lambda uid, rollout: job.driver.span("request", 400, None, rollout),
    )
    (row,) = culprits(job)
    assert (row["stage"], row["queued_for"]) == ("request", "engine") and "Ray queue" in row["evidence"]


def test_a_hang_in_a_refit(job):
    job.driver.span("sync", 400, None, job.driver.step(1, 399))
    job.worker.refit(1, 400, 403, rank=0, step=1, stages=[("wire_transfer", 400, 402)])
    job.process("Engine", host="node3").refit(1, 400, rank=1, step=1, stages=[("wire_transfer", 400, None)])
    (row,) = culprits(job)
    assert (row["what"], row["stage"], row["host"]) == ("refit 1 rank 1", "refit.wire_transfer", "node3")


def test_a_hang_in_a_phase_of_the_step(job):
    job.driver.span("optimizer", 420, None, job.driver.step(1, 399))
    grpo_step(job.driver, job.worker, 1, 400)
    assert [(row["what"], row["stage"]) for row in culprits(job)] == [("step 1", "optimizer")]


def test_a_sample_that_never_began_is_blamed_and_not_its_finished_siblings(job):
    for uid in range(1, 5):
        outer = job.driver.span("group", 400, uid=-uid, call=77)
        if uid > 1:
            job.worker.span("engine", 400, 410, outer)
    assert [row["rollout"] for row in culprits(job)] == ["t:-1"]


def test_a_long_rollout_between_two_turns_does_not_trip_the_watchdog(job, cli):
    job.worker.span("engine", 990, 999, job.driver.span("rollout", 100, uid=-1))
    cli("stuck", job.write(), "--fail-after", 300)


def test_a_synchronous_call_that_freezes_a_real_loop_is_named(configure, folder):
    configure(heartbeat_interval_s=0.1)

    def blocked():
        rows = Run.open(folder).stuck()["stuck"] if records(folder, "heartbeat") else []
        return [row for row in rows if row["verdict"] == "event loop blocked"]

    def blocking_tool():
        with ThreadPoolExecutor() as watcher:
            answer = watcher.submit(eventually, blocked)
            while not answer.done():
                time.sleep(0.5)
        return answer.result()

    async def main():
        async with rl.trace_span(State(), "tool"):
            return blocking_tool()

    (row,) = asyncio.run(main())
    assert row["stage"] == "tool" and "blocking_tool" in row["evidence"]


@pytest.mark.parametrize(("caller_ends", "blamed"), [(401, False), (None, True), (400.15, True)])
@pytest.mark.slow
def test_a_span_whose_end_went_with_a_killed_buffer_is_not_blamed_once_its_caller_has_returned(
    job, caller_ends, blamed
):
    killed = job.process("Engine", until=400.2, actor_id="a")
    job.process("Engine", since=405, actor_id="a")
    outer = killed.span("generate", 400.1, None, job.driver.span("request", 400, caller_ends, uid=-1))
    killed.span("engine", 400.1, None, outer)
    assert [(row["stage"], row["lost"], row["blamed"]) for row in job.open().stuck()["stuck"]] == [
        ("engine", True, blamed)
    ]


@pytest.mark.slow
def test_an_actor_that_falls_silent_is_dead_or_frozen_and_trips_the_watchdog(job, cli):
    grpo_step(job.driver, job.worker, 1, 400, special=in_the_engine(job, job.process("Engine", until=405)))
    (row,) = culprits(job)
    assert (row["verdict"], row["lost"], row["certain"]) == ("process dead", True, False)
    assert "cannot tell" in row["evidence"] and Run.open(job.folder).report()["totals"]["lost"] == 1
    cli("stuck", job.folder, "--fail-after", 60, code=1)


def test_one_late_heartbeat_is_too_soon_to_tell(job):
    grpo_step(job.driver, job.worker, 1, 400, special=in_the_engine(job, job.process("Engine", until=968)))
    assert [(row["verdict"], row["lost"]) for row in culprits(job)] == [("slow or dead", False)]


@pytest.mark.slow
def test_a_real_killed_process_is_known_to_be_dead(configure, folder):
    configure(heartbeat_interval_s=0.1)
    rl.trace_event(State(1), "the driver lives")
    run_python("import os, otel_rl_trace as rl\nwith rl.trace_span({'uid': 2}, 'x'): os._exit(0)")
    (row,) = eventually(lambda: [row for row in Run.open(folder).stuck()["stuck"] if row["lost"]])
    assert (row["verdict"], row["certain"]) == ("process dead", True)


@pytest.mark.parametrize("sequel", ["retried", "left_behind"])
def test_a_lost_rollout_that_the_run_got_over_does_not_trip_the_watchdog(job, cli, sequel):
    job.process("Engine", until=405, actor_id="a").span("engine", 400, uid=-1, step=1)
    if sequel == "retried":
        job.process("Engine", since=410, actor_id="a").span("engine", 420, 430, uid=-1, step=1)
    else:
        grpo_step(job.driver, job.worker, 2, 500)
    (row,) = cli("stuck", job.write(), "--json", "--fail-after", 60)["stuck"]
    assert row["lost"] and row[sequel] and not row["blamed"]


def test_spans_of_an_earlier_launch_are_lost_and_the_launches_join(folder, cli):
    script = Script(folder)
    script.process(until=200).span("engine", 100, uid=1, step=5)
    script.launch = "second"
    script.process(since=300).span("engine", 310, 320, uid=1, step=5)
    (row,) = cli("stuck", script.write(), "--json", "--fail-after", 1)["stuck"]
    assert row["verdict"] == "lost in an earlier launch"
    report = cli("report", folder, "--json")
    assert (report["rollouts"], report["totals"]["completed"], report["runs"]) == (
        1,
        1,
        [{"run": "run", "launches": 2}],
    )
    assert [attempt["outcome"] for attempt in cli("show", "t:1", folder, "--json")["attempts"]] == [
        "lost",
        "ok",
    ]


def test_a_span_11_hours_old_with_no_baseline(folder):
    script = Script(folder, length_s=11 * 3600)
    script.process().span("engine", 0, uid=1)
    result = script.open().stuck()
    assert (result["stuck"][0]["usual_s"], result["stuck"][0]["overdue"]) == (None, True)
    assert "11.0 h so far" in result["findings"][0] and "Too few spans" in result["findings"][0]


def test_in_a_run_that_ended_ages_count_to_its_end(folder, cli):
    script = Script(folder)
    script.process(until=130, closes=True)
    script.process("Engine", until=128).span("engine", 100, uid=1)
    result = cli("stuck", script.write(), "--json", "--fail-after", 60)
    assert (result["run"]["state"], result["stuck"][0]["age_s"]) == ("ended", 30)


@pytest.mark.parametrize(("error_s", "verdict"), [(129.5, "process dead"), (130.2, "running")])
def test_an_actor_that_ray_ends_with_the_job_did_not_die_of_itself(folder, error_s, verdict):
    script = Script(folder)
    script.process(until=130, closes=True)
    request = script.process("Router", until=131).span(
        "request", 99, error_s, uid=1, error="ActorDiedError: x"
    )
    script.process("Engine", until=129).span("engine", 100, None, request)
    assert [row["verdict"] for row in culprits(script)] == [verdict]


def test_data_that_stops_arriving_trips_the_watchdog(folder, cli):
    script = Script(folder)
    script.process(until=400).span("engine", 100, 110, uid=1)
    assert "no data for 10." in cli("stuck", script.write(), "--fail-after", 500, code=1)
    cli("stuck", folder, "--fail-after", 900)


def test_xtuners_files_name_the_two_culprits_and_say_what_they_cannot_tell(cli):
    result = cli("stuck", XTUNER_FILES, "--json")
    blamed = {row["stage"]: row["verdict"] for row in result["stuck"] if row["blamed"]}
    assert blamed == dict.fromkeys(["xtuner.rollout_engine.generate", "xtuner.judger.judge"], "slow or dead")
    assert result["counts"]["waiting"] == 6 and "no heartbeats" in json.dumps(result["run"])
