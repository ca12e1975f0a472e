"""Engines whose requests and samples are worked out exactly, each fault beside its healthy twin."""

import heapq
import random

import pytest

from support.scripted import Script

pytestmark = pytest.mark.slow

ADDRESS = "10.0.0.7:8000"


class Job:
    """Steps of 24 rollouts. An engine serves first come, first served, and is sampled each second."""

    def __init__(self, folder, until=None):
        self.script = Script(folder)
        self.driver = self.script.process(until=until, closes=until is not None)
        self.sampler = self.script.process(until=until, closes=until is not None)
        self.sampler.lines[0].otel.data["attrs"]["rl.sampler"] = True
        self.served = {}
        self.now = 0.25
        self.random = random.Random(1)

    def call(self, root, start, free, *, address=ADDRESS, prompt=100, cached=None, prefill=0.5, **more):
        begun = max(start, heapq.heappop(free))
        end = begun + prefill + self.random.uniform(2, 4)
        heapq.heappush(free, end)
        sent = begun if more.pop("is_held", False) else start
        self.served.setdefault(address, []).append((sent, begun, end))
        host, port = address.split(":")
        attrs = {"server.address": host, "server.port": int(port), "rl.engine.kind": "vllm"}
        attrs |= {"gen_ai.usage.input_tokens": prompt, "gen_ai.usage.output_tokens": 50}
        if cached is not None:
            attrs |= {
                "gen_ai.usage.cache_read.input_tokens": cached,
                "gen_ai.latency.time_in_model_prefill": prefill,
            }
        end = min(end, start + more.pop("limit_s", 1e9))
        self.driver.span("generate", start, end, root, attrs=attrs, **more)
        return end

    def steps(self, rollout, slots=99, count=4):
        for step in range(count):
            free = [0] * slots
            roots = [
                self.driver.span("rollout", self.now, self.now, uid=step * 24 + n, step=step)
                for n in range(24)
            ]
            lines = self.driver.lines[-47::2]
            ends = [rollout(root, self.now, free) for root in roots]
            for line, end in zip(lines, ends, strict=True):
                line.timestamp_s, line.elapsed_s = self.script.zero + end, end - self.now
            self.driver.step(step, self.now, max(ends) + 1)
            self.now = max(ends) + 1
        return self

    def sample(self, kv=0.01, until=None, change=lambda at, sample: sample):
        for address, served in self.served.items():
            for at in range(1, int(until or self.now) + 1):
                running = sum(begun <= at < end for _, begun, end in served)
                done = [each for each in served if each[2] <= at]
                sample = {
                    "address": address,
                    "kind": "vllm",
                    "running": running,
                    "waiting": sum(sent <= at < begun for sent, begun, _ in served),
                    "kv_usage": kv * running,
                    "kv_tokens": 1792,
                    "preemptions": 0,
                    "finished": len(done),
                    "queue_s": sum(begun - sent for sent, begun, _ in done),
                    "progress": sum(max(min(end, at) - begun, 0) for _, begun, end in served),
                }
                self.sampler.record(at, "engine", **change(at, sample))
        return self

    def warnings(self, question="report"):
        with self.script.open() as run:
            self.answer = getattr(run, question)()
            self.whatif = run.whatif(concurrency=("generate", 24)) if question == "report" else None
        return [each for each in self.answer["diagnoses"] if each["severity"] != "info"]


@pytest.fixture
def job(folder):
    return Job(folder, until=400)


def test_an_engine_with_room_for_all_is_left_alone(job):
    assert job.steps(job.call).sample().warnings() == []
    assert job.answer["engines"][0]["limit"] is None


@pytest.mark.parametrize("beside_errors", [False, True])
def test_too_few_slots(job, beside_errors):
    def rollout(root, start, free):
        end = job.call(root, start, free)
        if beside_errors:
            job.driver.span("tool", end, end + 0.01, root, error="OSError: no sandbox")
        return end + 0.01

    found = {each["code"]: each for each in job.steps(rollout, slots=6).sample().warnings()}
    assert (
        set(found) - {"rollouts_unfinished", "errors_began", "commonest_error"} == {"engine_queue"}
        and (len(found) > 1) == beside_errors
    )
    assert found["engine_queue"]["text"].startswith(
        f"The vLLM engine at {ADDRESS} has 6 slots for requests, while up to 24 want to run."
    )
    assert found["engine_queue"]["advice"] == "Raise --max-num-seqs."
    waited_s = sum(begun - sent for sent, begun, _ in job.served[ADDRESS])
    assert job.answer["engines"][0]["queue_s"] == pytest.approx(waited_s)
    assert job.answer["budget"]["parts"]["queued"] > job.answer["budget"]["parts"]["generating"]
    assert job.whatif["predicted_s"] == pytest.approx(5.5, rel=0.1)


def test_slots_that_are_often_counted_just_as_they_have_emptied(job):
    job.steps(job.call, slots=6).sample(change=lambda at, sample: sample | ({"running": 1} if at % 3 else {}))
    assert "has 6 slots" in job.warnings()[0]["text"]


def test_a_full_cache_is_no_setting_of_six(job):
    (found,) = job.steps(job.call, slots=6).sample(kv=0.15).warnings()
    assert (
        found["text"].startswith("The KV cache of 1,792 tokens")
        and "--gpu-memory-utilization" in found["advice"]
    )
    assert not job.whatif["supported"]


def test_a_pool_of_connections_is_the_clients_limit(job):
    job.steps(lambda *call: job.call(*call, is_held=True), slots=6)
    (found,) = job.sample().warnings()
    assert (found["code"], found["evidence"]["limit"]) == ("client_limit", 6)


@pytest.mark.parametrize("is_for_a_sync", [False, True])
def test_preemptions_count_unless_a_weight_sync_made_them(job, is_for_a_sync):
    job.steps(job.call)
    if is_for_a_sync:
        job.driver.refit(1, 2.2, 2.4, step=0)
    job.sample(kv=0.04, change=lambda at, sample: sample | {"preemptions": 24 * (at > 2)})
    found = job.warnings()
    assert [each["code"] for each in found] == ["engine_preempts"] * (not is_for_a_sync)
    assert is_for_a_sync or "preempted 24 times in 96 requests" in found[0]["text"]


@pytest.mark.parametrize(
    ("hits", "moves", "words"),
    [(True, False, None), (False, True, "go to different engines"), (False, False, "start of the prompt")],
)
def test_the_prefix_cache(job, hits, moves, words):
    def rollout(root, start, free):
        for turn in range(3):
            where = {"address": f"10.0.0.{turn * moves}:8000", "cached": 1000 * turn * hits}
            start = job.call(
                root, start + 0.001, [0], prompt=1000 * (turn + 1), prefill=1 + turn * (not hits), **where
            )
        return start

    found = job.steps(rollout).warnings()
    assert [each["code"] for each in found] == ["prefix_cache_missed"] * bool(words)
    assert not words or (words in found[0]["text"] and found[0]["seconds"] == pytest.approx(12, rel=0.1))


def test_an_engine_that_idles_while_another_has_a_queue(job):
    def rollout(root, start, free):
        is_spared = root.uid % 24 == 0
        return job.call(
            root, start, [0] if is_spared else free, address="10.0.0.8:8000" if is_spared else ADDRESS
        )

    (found,) = job.steps(rollout, slots=4).sample().warnings()
    assert found["text"].startswith(
        f"Requests are spread unevenly: the vLLM engine at {ADDRESS} gets 92 and queues them, while the vLLM "
        "engine at 10.0.0.8:8000 gets 4."
    )


@pytest.mark.parametrize("answered", [3, 0])
def test_requests_that_the_client_sends_again_in_silence(job, answered):
    def rollout(root, start, free):
        if root.uid % 4:
            return job.call(root, start, free)
        attrs = {"server.address": "10.0.0.7", "server.port": 8000, "rl.engine.sent": 3}
        job.driver.span("generate", start, start + 12, root, attrs=attrs | {"rl.engine.requests": answered})
        return start + 12

    found = job.steps(rollout).warnings()
    assert [each["code"] for each in found if each["code"] != "stalled_calls"] == ["hidden_retries"] * (
        not answered
    )
    assert answered or "72 requests of 24 calls got no answer, at about 4.00 s a try" in found[0]["text"]


@pytest.mark.parametrize("is_aborted", [False, True])
def test_an_engine_that_decodes_for_callers_that_have_gone(job, is_aborted):
    def rollout(root, start, free):
        if root.uid % 3 == 0 and root.step:
            job.call(root, start, free, prefill=0 if is_aborted else 12, limit_s=4, outcome="cancelled")
        return job.call(root, start, free)

    codes = [each["code"] for each in job.steps(rollout).sample().warnings()]
    assert ("orphaned_calls" in codes) != is_aborted


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        ({}, "engine_frozen", "computed nothing"),
        ({"asleep": True}, "engine_frozen", "is asleep"),
        ({"error": "timeout"}, "engine_frozen", "even for its metrics"),
        ({"error": "refused"}, "engine_dead", "nothing listens"),
        (None, "slow_but_alive", "is working"),
    ],
)
def test_calls_that_are_overdue_say_how_their_engine_stands(folder, change, code, words):
    job = Job(folder)
    job.steps(job.call)
    job.driver.span("generate", job.now, uid=999, step=4)
    job.sample(
        until=1000,
        change=lambda at, sample: (
            sample | (({"progress": at} if change is None else change) if at > job.now else {})
        ),
    )
    (found,) = job.warnings("stuck")
    assert found["code"] == code and words in found["text"] and ADDRESS in found["text"]


@pytest.mark.parametrize("calls_fail", [False, True])
def test_an_engine_that_is_gone_is_dead_only_if_it_is_missed(job, calls_fail):
    job.steps(job.call)
    for uid in range(900, 900 + 24 * calls_fail):
        attrs = {"server.address": "10.0.0.7", "server.port": 8000}
        job.driver.span("generate", 50, 50.1, uid=uid, step=4, attrs=attrs, error="ConnectError: refused")
    job.sample(
        until=60, change=lambda at, sample: {"address": ADDRESS, "error": "refused"} if at > 48 else sample
    )
    assert [each["code"] for each in job.warnings()] == ["engine_dead"] * calls_fail
