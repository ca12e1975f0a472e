"""With no path to a cause, work is not its victim; and a cause began no later than the wait for it."""

import random

import pytest

from support.scripted import Script

pytestmark = pytest.mark.slow


@pytest.fixture
def script(folder):
    """It is now 1000 s."""
    return Script(folder)


def warned(answer, *keys):
    """The code of each warning, with these keys of its first culprit."""
    found = [each for each in answer["diagnoses"] if each["severity"] != "info"]
    return sorted((each["code"], *(each["culprits"][0].get(key) for key in keys)) for each in found)


def history(process, task, *stages, count=20):
    """Rollouts that spent a second in each stage."""
    for uid in range(count):
        rollout = process.span("rollout", 10, 10 + len(stages), uid=uid, task=task)
        for number, stage in enumerate(stages):
            process.span(stage, 10 + number, 11 + number, rollout)


def hang(process, task, uid, stage, since):
    return process.span(stage, since, None, process.span("rollout", since, uid=uid, task=task))


def at_a_lock(process, *spans):
    frames = [
        {"file": "threading.py", "line": 1, "function": "acquire", "user": False},
        {"file": "/job/agent.py", "line": 7, "function": "work", "user": True},
    ]
    process.record(999, "stack", id="7", frames=frames)
    process.record(999, "seen", stacks={"7": [span.span for span in spans]})


class TestUnrelatedHangs:
    @pytest.mark.parametrize("stage", ["sandbox", "acquire"])
    @pytest.mark.parametrize("judge_since", [700, 900])
    @pytest.mark.parametrize("in_one_process", [False, True])
    def test_neither_waits_for_the_other(self, script, stage, judge_since, in_one_process):
        first = script.process("Agent")
        second = first if in_one_process else script.process("Judge")
        history(first, "code", stage, "tool")
        history(second, "math", "judge")
        at_a_lock(first, hang(first, "code", "x", stage, 800))
        hang(second, "math", "y", "judge", judge_since)
        answer = script.open().stuck()
        assert warned(answer, "rollout") == [("slow_but_alive", "code:x"), ("slow_but_alive", "math:y")]
        assert answer["counts"]["waiting"] == 0

    @pytest.mark.parametrize("stage", ["sandbox", "acquire"])
    @pytest.mark.parametrize("dies_at_work", [False, True])
    def test_a_killed_worker_does_not_claim_anothers_hang(self, script, stage, dies_at_work):
        living = script.process("Agent")
        killed = script.process("Judge", until=790)
        history(living, "code", stage)
        history(killed, "math", "judge")
        at_a_lock(living, hang(living, "code", "x", stage, 800))
        if dies_at_work:
            hang(killed, "math", "y", "judge", 789)
        expected = [("process_dead", 1001)] * dies_at_work + [("slow_but_alive", 1000)]
        assert warned(script.open().stuck(), "pid") == expected

    def test_a_phase_that_never_waited_for_rollouts_is_not_excused_by_one_that_hangs(self, script):
        driver = script.process()
        history(driver, "t", "tool")
        for step in range(4):
            driver.span("upload", 100 + step, 101 + step, driver.step(step, 100 + step, 101 + step))
        hang(driver, "t", "x", "tool", 700)
        driver.span("upload", 800, None, driver.step(4, 800))
        assert warned(script.open().stuck(), "stage") == [
            ("slow_but_alive", "tool"),
            ("slow_but_alive", "upload"),
        ]

    def test_a_dead_rank_is_named_while_a_rollout_of_its_step_hangs(self, script):
        script.process("Learner", until=810).step(4, 800)
        agent = script.process("Agent")
        history(agent, "t", "tool")
        agent.span("tool", 805, uid="x", step=4)
        assert warned(script.open().stuck(), "pid") == [("process_dead", 1000), ("slow_but_alive", 1001)]


class TestAQueue:
    @staticmethod
    def queue(script, holder_since):
        process = script.process()
        history(process, "t", "acquire", "tool")
        for uid in "ab":
            hang(process, "t", uid, "acquire", 800)
        hang(process, "t", "x", "tool", holder_since)
        return script.open().stuck()

    def test_it_probably_waits_for_what_hung_before_it(self, script):
        answer = self.queue(script, 799)
        assert warned(answer, "rollout") == [("slow_but_alive", "t:x")]
        victim = answer["stuck"][1]
        assert (victim["certain"], victim["wait"]) == (False, "lock or pool")
        assert victim["evidence"] == "It probably waits for rollout t:x in tool."

    def test_it_does_not_wait_for_what_began_when_it_was_late_already(self, script):
        answer = self.queue(script, 900)
        assert warned(answer, "stage") == [("slow_but_alive", "acquire"), ("slow_but_alive", "tool")]

    @pytest.mark.parametrize(("served_since", "expected"), [(700, []), (900, [("slow_but_alive", "t:a")])])
    def test_it_is_not_idle_while_those_ahead_of_it_are_served(self, script, served_since, expected):
        process = script.process()
        history(process, "t", "acquire", count=200)
        hang(process, "t", "a", "acquire", 800)
        process.span("acquire", served_since, 999.5, uid="other")
        assert warned(script.open().stuck(), "rollout") == expected


class TestAStallThatHasEnded:
    @staticmethod
    def is_overdue(script, stalls):
        """Calls take 1 s, and one has now taken 170."""
        process = script.process()
        history(process, "t", "judge", count=200)
        for number, (start, end) in enumerate(stalls):
            process.span("judge", start, end, uid=f"stall{number}")
        hang(process, "t", "x", "judge", 830)
        return warned(script.open().stuck(), "rollout") == [("slow_but_alive", "t:x")]

    @pytest.mark.parametrize(
        "stalls", [[(100, 700)], [(100, 300), (400, 600)], [(100 + number, 700) for number in range(16)]]
    )
    def test_it_does_not_hide_the_next(self, script, stalls):
        assert self.is_overdue(script, stalls)

    def test_nor_does_one_of_an_earlier_run(self, script):
        script.run = "earlier"
        script.process(until=620, closes=True).span("judge", 10, 610, uid="stall")
        script.run, script.launch = "run", "second"
        assert self.is_overdue(script, [])

    def test_long_calls_that_keep_coming_are_the_stages_habit(self, script):
        assert not self.is_overdue(script, [(100, 300), (310, 510), (520, 720)])


class TestACallOverAList:
    @staticmethod
    def call(script):
        """The spans of one open call for eight rollouts."""
        trainer = script.process()
        for step in range(5):
            start, end = (800, None) if step == 4 else (10 * step, 10 * step + 1)
            uids = range(8 * step, 8 * step + 8)
            spans = [trainer.span("generate", start, end, uid=uid, step=step, call=step + 1) for uid in uids]
        return spans

    def test_the_call_is_named_and_none_of_its_rollouts(self, script):
        self.call(script)
        (finding,) = script.open().stuck()["diagnoses"]
        assert finding["text"].startswith("The call for 8 rollouts of step 4 is stuck in generate")
        assert finding["culprits"] == [{"stage": "generate", "host": "node1", "pid": 1000, "step": 4}]

    def test_a_failure_inside_it_explains_all_of_them(self, script):
        first, *_ = self.call(script)
        script.process("Engine", until=801).span("engine", 800, 801, first, error="ValueError: too long")
        answer = script.open().stuck()
        assert warned(answer, "stage", "pid", "rollout") == [("wait_cannot_end", "engine", 1001, None)]
        assert answer["findings"][0].startswith(
            "The call for 8 rollouts of step 4 failed in engine: ValueError"
        )
        assert [row["blamed"] for row in answer["stuck"]] == [False] * 8

    def test_a_hang_inside_it_does_too(self, script):
        first, *_ = self.call(script)
        engine = script.process("Engine")
        for uid in range(5):
            engine.span("engine", uid, uid + 1, uid=-uid - 1)
        engine.span("engine", 800, None, first)
        answer = script.open().stuck()
        assert warned(answer, "stage", "pid") == [("slow_but_alive", "engine", 1001)]
        assert answer["counts"]["waiting"] == 7


class TestHandOvers:
    @staticmethod
    def phase(process, name, since, **more):
        """It has taken a second four times, and is now open."""
        for number in range(5):
            start, end = (since, None) if number == 4 else (100 + 10 * number, 101 + 10 * number)
            where = {"subject": "step", "step": number} | more
            process.span(name, start, end, key=f"{name}{number}", **where)

    @pytest.mark.parametrize("has_a_second_fault", [False, True])
    def test_a_producer_that_runs_and_makes_nothing(self, script, has_a_second_fault):
        self.phase(script.process(), "wait_for_batch", 800)
        history(script.process("Collector"), "t", "generate")
        expected = [("wait_cannot_end", 1001)]
        if has_a_second_fault:
            script.process("Saver", until=850).span("upload", 849, subject="other", key="upload")
            expected.insert(0, ("process_dead", 1002))
        answer = script.open().stuck()
        assert warned(answer, "pid") == expected
        assert "has stopped making rollouts" in answer["findings"][-1]

    def test_a_producer_that_rests_while_the_trainer_is_not_late_is_no_fault(self, script):
        self.phase(script.process(), "wait_for_batch", 999)
        history(script.process("Collector"), "t", "generate")
        assert warned(script.open().stuck()) == []

    def test_a_sync_and_its_receiver_that_wait_for_each_other(self, script):
        self.phase(script.process(), "broadcast_weights", 800)
        receiver = script.process("Orchestrator")
        receiver.span("load_weights", 100, 101, subject="other", key="load")
        self.phase(receiver, "wait_for_version", 801, subject="other", step=None)
        (finding,) = script.open().stuck()["diagnoses"]
        assert finding["text"].startswith(
            "Probably a deadlock: step 4 in broadcast_weights and wait_for_version"
        )
        assert [culprit["pid"] for culprit in finding["culprits"]] == [1000, 1001]

    def test_a_call_to_resume_that_queues_behind_the_requests_that_are_paused(self, script):
        trainer = script.process()
        engine = script.process("Engine")
        history(engine, "t", "generate")
        for version in range(4):
            start = 100 + version
            resume = trainer.span("refit.resume", start, start + 1, subject="refit", key=version)
            engine.span("server.resume", start, start + 1, resume)
        trainer.span("refit.resume", 801, subject="refit", key=4)
        for uid in "ab":
            hang(engine, "t", uid, "generate", 800)
        answer = script.open().stuck()
        assert warned(answer, "stage") == [("circular_wait", "refit.resume")]
        assert "server.resume cannot begin behind them" in answer["findings"][0]

    def test_ranks_outside_any_step_are_not_hidden_by_anothers_rollout(self, script):
        for rank in range(3):
            more = {"subject": "other", "step": None, "attrs": {"rl.worker.rank": rank}}
            process = script.process("Critic")
            for number in range(4 if rank == 1 else 5):
                start, end = (800, None) if number == 4 else (100 + number, 101 + number)
                process.span("critic.update", start, end, key=f"{rank}{number}", **more)
        agent = script.process("Agent")
        history(agent, "t", "tool")
        hang(agent, "t", "x", "tool", 801)
        assert warned(script.open().stuck(), "pid") == [
            ("rank_never_arrived", 1001),
            ("slow_but_alive", 1003),
        ]


NAMES = {
    "queue": ["acquire", "pool.wait", "slot_queue"],
    "tool": ["tool", "sandbox.exec", "call_tool"],
    "reward": ["judge", "verify", "score"],
    "training": ["update", "optimizer", "backward"],
}


def plant_a_held_pool(script, names, chance):
    process = script.process("Agent")
    history(process, "pool", names["queue"], names["tool"])
    since = chance.uniform(500, 900)
    hang(process, "pool", "x", names["tool"], since)
    for uid in range(chance.randint(1, 5)):
        hang(process, "pool", f"waits{uid}", names["queue"], since + chance.uniform(0, 20))
    return process


def plant_a_death(script, names, chance):
    since = chance.uniform(500, 900)
    process = script.process("Judge", until=since + 1)
    history(process, "death", names["reward"])
    hang(process, "death", "x", names["reward"], since)
    return process


def plant_a_missing_rank(script, names, chance):
    ranks = [script.process("Learner") for _ in range(chance.randint(3, 5))]
    missing = chance.choice(ranks)
    for rank, process in enumerate(ranks):
        for step in range(4 if process is missing else 5):
            start = 400 + 100 * step
            more = {"step": step, "subject": "step", "key": step, "attrs": {"rl.worker.rank": rank}}
            process.span(names["training"], start, start + 2 if step < 4 else None, **more)
    return missing


@pytest.mark.parametrize("seed", range(6))
def test_names_clocks_and_bystanders_change_no_culprit(tmp_path, seed):
    def blamed_and_planted(name, *, variant=0, shift_s=0, has_bystander=False):
        chance = random.Random(seed)
        script = Script(tmp_path / name)
        script.zero += shift_s
        names = {role: choices[variant] for role, choices in NAMES.items()}
        faults = chance.sample([plant_a_held_pool, plant_a_death, plant_a_missing_rank], 2)
        planted = sorted(plant(script, names, chance).pid for plant in faults)
        if has_bystander:
            bystander = script.process("Other", host="node9")
            history(bystander, "other", *names.values())
            hang(bystander, "other", "fresh", names["tool"], 999.8)
        return warned(script.open().stuck(), "pid", "rollout", "rank"), planted

    blamed, planted = blamed_and_planted("plain")
    assert sorted(pid for _, pid, *_ in blamed) == planted
    assert blamed_and_planted("renamed", variant=1 + seed % 2)[0] == blamed
    assert blamed_and_planted("shifted", shift_s=3600 * (seed + 1))[0] == blamed
    assert blamed_and_planted("crowded", has_bystander=True)[0] == blamed
