"""Each diagnosis names what was planted, and none warns of a healthy run."""

import random

import pytest

from otel_rl_trace.analysis import Run
from otel_rl_trace.analysis.diagnoses import DIAGNOSES, diagnose
from otel_rl_trace.analysis.results import as_data
from otel_rl_trace.viewer.settings import Settings
from otel_rl_trace.viewer.views import Views
from support.common import DATA
from support.scripted import Script, grpo_step

pytestmark = pytest.mark.slow

IMPACTS = ["run", "time", "none"]


@pytest.fixture
def job(folder):
    """Step 0 has run, and it is now 1000 s."""
    script = Script(folder)
    script.driver, script.worker = script.process(), script.process("Engine", host="node2")
    grpo_step(script.driver, script.worker, 0, 10, groups=1)
    return script


def found(job, *topics):
    """The findings by code, most important first."""
    with job.open() as run:
        findings = as_data(diagnose(run.model, *topics))["diagnoses"]
    assert len({finding["code"] for finding in findings}) == len(findings)
    return {finding["code"]: finding for finding in findings}


def gist(finding):
    return finding["severity"], finding["culprits"]


def test_a_hung_rollout_is_the_culprit_and_not_the_siblings_that_wait_for_it(job):
    grpo_step(
        job.driver,
        job.worker,
        1,
        400,
        special=lambda uid, outer: job.worker.span("engine", 400, None, outer, rank=3),
    )
    (finding,) = found(job, "open").values()
    culprit = {"rollout": "t:10015", "stage": "engine", "rank": 3, "host": "node2", "pid": 1001, "step": 1}
    assert (finding["code"], *gist(finding)) == ("slow_but_alive", "warning", [culprit])
    assert finding["seconds"] == pytest.approx(600, abs=30)


def test_calls_that_queue_behind_a_hung_one_are_victims(job):
    job.worker.span("engine", 400, None, job.driver.span("request", 400, uid=-1))
    job.driver.span("request", 399, uid=-2)
    (hung,) = job.open().stuck()["diagnoses"]
    assert (hung["severity"], [culprit["rollout"] for culprit in hung["culprits"]]) == ("warning", ["t:-1"])
    assert hung["evidence"]["victims"] == ["t:-2"] and "1 rollout probably waits for it" in hung["text"]


def test_a_dead_process_is_the_culprit_and_its_rollouts_are_victims(job):
    dead = job.process("Engine", host="node3", until=405)
    for uid in (-1, -2):
        dead.span("engine", 400, uid=uid, rank=2)
    job.worker.span("tool", 100, uid=-3)
    findings = found(job, "open", "failures")
    assert list(findings) == ["process_dead", "slow_but_alive", "rollouts_unfinished"]
    assert gist(findings["process_dead"]) == ("critical", [{"rank": 2, "host": "node3", "pid": 1002}])
    assert findings["process_dead"]["evidence"]["victims"] == ["t:-1", "t:-2"]
    assert gist(findings["rollouts_unfinished"]) == ("warning", [])


def test_a_blocked_loop_is_its_process_and_a_late_heartbeat_leaves_the_question_open(job):
    blocked = job.process("Agent", blocked=[{"loop": 1, "lag_s": 9, "at": ["tools.py:7 run"]}])
    blocked.span("tool", 990, uid=-1)
    job.process("Engine", until=968).span("engine", 400, uid=-2)
    findings = found(job, "open")
    assert gist(findings["event_loop_blocked"]) == ("warning", [{"host": "node1", "pid": 1002}])
    assert "tools.py:7" in findings["event_loop_blocked"]["text"]
    assert findings["slow_or_dead"]["culprits"][0]["rollout"] == "t:-2"


@pytest.mark.parametrize(("end", "severity"), [(None, "warning"), (400, "info")])
def test_a_silent_run_is_a_warning_if_it_left_work_open(folder, end, severity):
    script = Script(folder)
    script.process(until=400).span("engine", 399, end, uid=1)
    result = script.open().stuck()
    assert [(each["code"], each["severity"]) for each in result["diagnoses"]] == [("run_silent", severity)]
    assert result["findings"] == []


def test_failed_jobs_and_rollouts_and_the_stage_where_the_error_arose(job):
    job.driver.span("tune.trial", 1, 2, subject="trial", trial="a", error="RuntimeError: NaN")
    job.driver.span("train.attempt", 1, 2, subject="train", error="RuntimeError: NCCL")
    for uid in (-1, -2):
        outer = job.driver.span("rollout", 20, 22, uid=uid, error="KeyError: answer")
        job.driver.span("judge", 21, 22, outer, error="KeyError: answer")
    findings = found(job, "failures", "stages")
    warnings = [code for code, finding in findings.items() if finding["severity"] == "warning"]
    assert warnings == ["trials_failed", "train_attempts_failed", "commonest_error", "rollouts_unfinished"]
    assert findings["commonest_error"]["culprits"] == [{"stage": "judge"}]


def test_a_caller_that_is_told_of_a_death_is_no_culprit(job):
    job.driver.span("request", 20, 22, uid=-1, error="ActorDiedError: gone")
    assert gist(found(job, "stages")["commonest_error"]) == ("warning", [])


def test_the_heaviest_stage_and_the_worker_that_is_slow_in_it(job):
    slow = job.process("Engine", host="node3")
    for uid in range(-8, 0):
        slow.span("engine", 20, 50, uid=uid, rank=1)
    findings = found(job, "stages")
    assert gist(findings["slow_worker"]) == (
        "warning",
        [{"stage": "engine", "rank": 1, "host": "node3", "pid": 1002}],
    )
    assert gist(findings["heaviest_stage"]) == ("info", [{"stage": "engine"}])


def test_a_straggler_costs_its_step_what_was_planted(job):
    for step in (1, 2):
        for uid in range(40):
            job.worker.span("engine", 100 * step, 100 * step + 10, uid=100 * step + uid, step=step)
    job.driver.span("verifier", 210, 270, uid=239, step=2)
    findings = found(job, "steps", "budget")
    assert {code: round(finding["seconds"]) for code, finding in findings.items()} == {
        "exposed_stage": 60,
        "long_tail": 60,
        "untraced_time": 76 + 90 + 1,  # between the steps, and between step 0's spans
        "slowest_step": 70 - 14,
    }
    assert findings["exposed_stage"]["culprits"] == [{"stage": "verifier"}]
    assert findings["slowest_step"]["culprits"] == [{"rollout": "t:239", "stage": "verifier", "step": 2}]


def test_a_refit_that_aborts_rollouts_is_the_culprit_and_not_they(job):
    job.worker.refit(4, 120, 125, step=1)
    job.worker.span("engine", 100, 120.1, uid=-1, step=1, status="aborted")
    assert found(job, "steps")["aborted_by_refits"]["culprits"] == [{"step": 1, "version": "4"}]


def test_a_slow_rank_a_long_drain_and_the_rank_that_failed_first(job):
    ranks = [job.process("Engine", host=f"gpu{rank}") for rank in range(3)]
    for version, start in ((1, 100), (2, 200)):
        job.driver.span(
            "refit.drain", start - 30, start, subject="refit", key=version, attrs={"rl.refit.phase": "drain"}
        )
        for rank, process in enumerate(ranks):
            end = start + (2 + 2 * version if rank == 1 else 2)
            process.refit(version, start, end, rank=rank, stages=[("wire_transfer", start, end)])
    for rank, end in ((0, 310), (2, 301)):
        attrs = {"rl.refit.version": "3", "rl.refit.rank": rank, "rl.refit.backend": f"b{rank}"}
        ranks[rank].span(
            "refit.cycle", 300, end, subject="refit", key=3, attrs=attrs, error="OSError: disk full"
        )
    findings = found(job, "refit")
    culprit = {"stage": "wire_transfer", "rank": 1, "host": "gpu1", "pid": 1003, "version": "2"}
    assert (*gist(findings["slow_refit_rank"]), findings["slow_refit_rank"]["seconds"]) == (
        "warning",
        [culprit],
        6,
    )
    assert (*gist(findings["long_drain"]), findings["long_drain"]["seconds"]) == (
        "info",
        [{"stage": "refit.drain"}],
        60,
    )
    assert gist(findings["refit_failed"]) == (
        "warning",
        [{"rank": 2, "host": "gpu2", "pid": 1004, "version": "3"}],
    )


@pytest.mark.parametrize(("seed", "ended"), [(1, False), (2, True)])
def test_a_healthy_run_gets_no_warning(folder, seed, ended):
    """Long-tailed lengths on 16 like workers, refits that jitter, caught errors, and a few aborts."""
    chance, script = random.Random(seed), Script(folder)
    driver = script.process(closes=ended)
    workers = [script.process("Engine", host=f"gpu{rank}") for rank in range(16)]
    for step in range(4):
        start = 940 - 300 * (3 - step)
        in_progress = step == 3 and not ended
        frame = driver.step(step, start, None if in_progress else start + 59)
        for number in range(96):
            end = start + min(2 * chance.lognormvariate(0, 1), 45)
            if number == 0:
                end = None if in_progress else start + 45
            status = "aborted" if number == 1 else "completed"
            rollout = driver.span(
                "rollout", start, end and end + 1, uid=f"{step}-{number}", step=step, status=status
            )
            workers[number % 16].span("generate", start, end, rollout, rank=number % 16)
            if number == 2:
                driver.span("tool", end, end + 0.5, rollout, error="TimeoutError: retried by the agent")
        if not in_progress:
            driver.span("update", start + 47, start + 52, frame)
            for rank, worker in enumerate(workers):
                worker.refit(
                    step, start + 52, start + 52 + 2 * chance.lognormvariate(0, 0.25), rank=rank, step=step
                )
    findings = found(script, *{diagnosis.topic for diagnosis in DIAGNOSES})
    assert {code for code, finding in findings.items() if finding["severity"] != "info"} == set()
    assert "slow_worker" not in findings and "slow_refit_rank" not in findings
    # By chance a long rollout looks overdue. That is given, but only as info.
    assert ("slow_but_alive" in findings) == (not ended)


@pytest.mark.slow
def test_commands_and_views_give_the_same_findings_as_data_and_in_order(cli):
    path = DATA / "released" / "shards"
    answers = {command: cli(command, path, "--json") for command in ("report", "stuck", "steps", "refit")}
    for answer in answers.values():
        order = [
            (IMPACTS.index(each["impact"]), -(each["seconds"] or 0) * (each["impact"] == "time"))
            for each in answer["diagnoses"]
        ]
        assert order and order == sorted(order)
        assert set(answer["findings"]) <= {each["text"] for each in answer["diagnoses"]}
        for each in answer["diagnoses"]:
            assert list(each) == [
                "code",
                "severity",
                "text",
                "advice",
                "seconds",
                "evidence",
                "culprits",
                "gpu_hours",
                "impact",
                "since_s",
                "until_s",
            ]
            assert each["advice"] and each["evidence"]
    views = Views(Settings(str(path)))
    for name in ("steps", "refit"):
        assert views.get(name, "all")["view"]["findings"] == answers[name]["findings"]
    codes = [each["code"] for each in views.get("now")["view"]["diagnoses"]]
    assert len(codes) >= 6
    assert codes == [each["code"] for each in answers["report"]["diagnoses"] if each["code"] in codes]
    with Run.open(path) as run:
        assert run.refits()["diagnoses"] == answers["refit"]["diagnoses"]
