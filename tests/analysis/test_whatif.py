"""`whatif` on steps whose times are known exactly. tests/system has the real jobs."""

import pytest

from otel_rl_trace.analysis.questions.whatif import one_change, whatif
from support.scripted import Script

pytestmark = pytest.mark.slow


def new_job(folder):
    script = Script(folder)
    script.driver = script.process(until=900, closes=True)
    script.engine = script.process("Engine", until=900)
    return script


@pytest.fixture
def job(folder):
    return new_job(folder)


def predict(run, **change):
    return whatif(run.model, one_change(**change))


@pytest.fixture(scope="module")
def queued(tmp_path_factory):
    """Two slots serve calls of 4, 6, 4, 2, 2 and 12 s. Each is judged for 1 s, and then training takes 9."""
    job = new_job(tmp_path_factory.mktemp("queued"))
    step = job.driver.step(0, 0, 32)
    for uid, (start, end) in enumerate([(0, 4), (0, 6), (4, 8), (6, 8), (8, 10), (8, 20)]):
        root = job.driver.span("rollout", 0, end + 1, uid=uid, step=0)
        job.engine.span("generate", start, end, root)
        job.driver.span("judge", end, end + 1, root)
    job.driver.span("backward", 22, 30, job.driver.span("update", 21, 30, step))
    job.engine.refit(1, 30, 32, step=0)
    with job.open() as run:
        run.folder = job.folder
        yield run


@pytest.mark.parametrize(
    ("change", "step_s"),
    [
        ({"faster": ("generate", 2)}, 10 + 1 + 11),
        ({"faster": ("rollout", 2)}, 10.5 + 11),
        ({"faster": ("judge", 0.5)}, 33),
        ({"faster": ("update", 3)}, 26),
        ({"faster": ("refit.cycle", 2)}, 31),
        ({"time_limit_s": 12}, 12 + 11),
        ({"time_limit_s": 100}, 32),
        ({"drop_slowest": 1 / 6}, 11 + 11),
        ({"concurrency": 1}, 30 + 1 + 11),
        ({"concurrency": 6}, 12 + 1 + 11),
        ({"concurrency": ("rollout", 1)}, 36 + 11),
        ({"overlap": True}, 21 + 2),
    ],
    ids=str,
)
def test_a_change_is_replayed_through_the_recorded_queue(queued, change, step_s):
    found = predict(queued, **change)
    assert (found.recorded_s, found.predicted_s) == pytest.approx((32, step_s))


def test_the_command_gives_the_step_time_the_limit_and_the_gpu_hours(queued, cli):
    found = cli("whatif", queued.folder, "--drop-slowest", "17%", "--gpus", 360, "--json")
    assert (found["predicted_s"], found["cut_off_share"], found["gpu_hours_saved"]) == (22, 1 / 6, 1)
    assert found["limits"] == [{"stage": "generate", "slots": 2, "scope": "all"}]
    said = cli("whatif", queued.folder, "--concurrency", "generate=6")
    assert "With generate limited to 6 at once, a step would take 24.0 s instead of 32.0 s: 25% less." in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give one change"),
        (["--overlap", "--time-limit", 3], "give one change"),
        (["--faster", "generate"], "--faster takes STAGE=K"),
        (["--faster", "generate=0"], "above 0"),
        (["--faster", "generat=2"], "there is no stage 'generat'; the steps have"),
        (["--time-limit", "nan"], "above 0"),
        (["--drop-slowest", 5], "between 0 and 1"),
        (["--concurrency", 2.5], "--concurrency takes N"),
    ],
)
def test_a_bad_change_is_named(queued, cli, arguments, message):
    assert message in cli("whatif", queued.folder, *arguments, code=2)


def test_rollouts_that_all_wait_for_the_last_before_they_are_judged_do_so_in_the_replay(job):
    job.driver.step(0, 0, 22)
    for uid, length in enumerate([2, 4, 6, 20]):
        job.engine.span("generate", 0, length, uid=uid, step=0)
        job.driver.span("judge", 20, 22, uid=uid, step=0)
    with job.open() as run:
        assert predict(run, faster=("generate", 4)).predicted_s == pytest.approx(7)
        assert predict(run, drop_slowest=0.25).predicted_s == pytest.approx(8)


def test_a_slot_that_is_held_over_several_spans_is_one_limit(job):
    for uid in range(6):
        start = 4 * (uid // 2)
        root = job.driver.span("rollout", 0, start + 4, uid=uid, step=0)
        job.engine.span("generate", start, start + 2, root)
        job.driver.span("tool", start + 2, start + 4, root)
    with job.open() as run:
        assert predict(run, concurrency=3).predicted_s == pytest.approx(8)
        assert predict(run, faster=("tool", 2)).predicted_s == pytest.approx(9)


def overlapping(job):
    for step in range(3):
        job.engine.span("generate", 10 * step, 10 * step + 24, uid=step, step=step)


def in_one_call(job):
    for uid in range(4):
        job.engine.span("generate", 0, 10, uid=uid, step=0, call=1)


def aborted(job):
    for uid in range(4):
        job.engine.span(
            "generate", 0, 7 + uid, uid=uid, step=0, status="aborted" if uid == 3 else "completed"
        )


def left_running(job):
    job.driver.step(0, 0, 8)
    for uid, length in enumerate([7, 8, 30]):
        job.engine.span("generate", 0, length, uid=uid, step=0)


def waiting_for_the_unseen(job):
    for uid in range(4):
        root = job.driver.span("rollout", 0, 30 + uid, uid=uid, step=0)
        job.driver.span("acquire", 0, 20 + uid, root)
        job.engine.span("generate", 20 + uid, 30 + uid, root)


def slower_under_load(job):
    for step, (count, length) in enumerate([(8, 4), (24, 9)]):
        for uid in range(count):
            attrs = {"gen_ai.usage.output_tokens": 100}
            job.engine.span(
                "generate", 20 * step, 20 * step + length, uid=f"{step}-{uid}", step=step, attrs=attrs
            )


@pytest.mark.parametrize(
    ("write", "change", "reason"),
    [
        (lambda job: job.driver.step(0, 0), {"overlap": True}, "no train step has ended"),
        (overlapping, {"faster": ("generate", 2)}, "its steps overlap"),
        (in_one_call, {"time_limit_s": 5}, "calls over lists"),
        (aborted, {"faster": ("generate", 2)}, "25% of its rollouts were aborted"),
        (left_running, {"drop_slowest": 0.1}, "go on without some of their rollouts"),
        (waiting_for_the_unseen, {"faster": ("generate", 2)}, "something that the trace does not show"),
        (slower_under_load, {"concurrency": 4}, "as long when more calls run"),
        (in_one_call, {"overlap": True}, "known to be training"),
    ],
)
def test_it_says_where_the_trace_cannot_support_a_prediction(job, write, change, reason):
    write(job)
    with job.open() as run:
        found = predict(run, **change)
    assert (found.supported, found.predicted_s) == (False, None) and reason in found.reason
