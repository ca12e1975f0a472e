"""`stuck` names the end of a chain of waits, and never a link of it."""

import pytest

from support.scripted import Script

pytestmark = pytest.mark.slow


@pytest.fixture
def script(folder):
    """It is now 1000 s."""
    return Script(folder)


def first_of(answer, *keys):
    """The first diagnosis: its code, its severity, and these keys of each culprit."""
    first = answer["diagnoses"][0]
    culprits = [tuple(culprit.get(key) for key in keys) for culprit in first["culprits"]]
    return first["code"], first["severity"], culprits


def is_calm(answer):
    return all(each["severity"] == "info" for each in answer["diagnoses"]) and not answer["counts"]["overdue"]


def stands_at(process, line, *spans, function="work", inside=()):
    frames = [{"file": file, "line": 1, "function": name, "user": False} for file, name in inside]
    frames.append({"file": "/job/agent.py", "line": line, "function": function, "user": True})
    process._record(999, "stack", {"id": f"{line:x}", "frames": frames})
    process._record(999, "seen", {"stacks": {f"{line:x}": [span.span for span in spans]}})


class TestRanks:
    """Steps 0 and 1 had three visits to `reduce` on each rank. Step 2 began at 900 s."""

    @staticmethod
    def ranks(script, count=4, **options):
        processes = [script.process("Learner", **options.get(f"rank{rank}", {})) for rank in range(count)]
        for step in range(2):
            for rank, process in enumerate(processes):
                TestRanks.update(process, rank, step, visits=3, ends=True)
        return processes

    @staticmethod
    def update(process, rank, step, *, visits, ends=False, waits=False):
        start = 700 + 100 * step
        end = start + 2 * visits if ends else None
        attrs = {"rl.worker.rank": rank}
        update = process.span("update", start, end, step=step, subject="step", key=step, attrs=attrs)
        for visit in range(visits + waits):
            process.span("load", start + 2 * visit, start + 2 * visit + 1, update)
            process.span(
                "reduce", start + 2 * visit + 1, start + 2 * visit + 2 if visit < visits else None, update
            )
        return update

    def others_wait(self, processes, visits, but=2):
        for rank, process in enumerate(processes):
            if rank != but:
                self.update(process, rank, 2, visits=visits, waits=True)

    def test_one_left_early(self, script, cli):
        ranks = self.ranks(script)
        self.others_wait(ranks, 2)
        self.update(ranks[2], 2, 2, visits=2, ends=True)
        answer = cli("stuck", script.write(), "--json", "--fail-after", 60, code=1)
        assert first_of(answer, "rank", "pid") == ("ranks_uneven", "critical", [(2, 1002)])
        assert "it ran reduce 2 times, not 3. Ranks 0, 1 and 3 have waited" in answer["findings"][0]
        assert [(row["blamed"], row["verdict"]) for row in answer["stuck"]] == [(False, "held up")] * 3
        assert len(answer["diagnoses"]) == answer["counts"]["overdue"] == 1

    def test_one_left_early_and_waits_in_the_next_collective(self, script):
        ranks = self.ranks(script)
        for rank, process in enumerate(ranks):
            for step in range(3 if rank == 2 else 2):
                start = 707 + 100 * step
                more = {"step": step, "subject": "step", "key": step, "attrs": {"rl.worker.rank": rank}}
                process.span("barrier", start, start + 1 if step < 2 else None, **more)
        self.others_wait(ranks, 2)
        self.update(ranks[2], 2, 2, visits=2, ends=True)
        answer = script.open().stuck()
        assert first_of(answer, "rank") == ("ranks_uneven", "critical", [(2,)])
        assert len(answer["diagnoses"]) == 1

    @pytest.mark.parametrize("count", [2, 4])
    def test_one_has_a_batch_too_many(self, script, count):
        for rank, process in enumerate(self.ranks(script, count)):
            self.update(process, rank, 2, visits=3, ends=rank != 1, waits=rank == 1)
        assert first_of(script.open().stuck(), "rank") == ("ranks_uneven", "critical", [(1,)])

    def test_one_failed(self, script):
        ranks = self.ranks(script)
        self.others_wait(ranks, 1)
        ranks[2].span(
            "load", 902, 903, self.update(ranks[2], 2, 2, visits=1, ends=True), error="OSError: disk full"
        )
        assert first_of(script.open().stuck(), "rank", "stage") == ("rank_failed", "critical", [(2, "load")])

    def test_one_hangs_in_an_earlier_stage(self, script):
        ranks = self.ranks(script)
        self.others_wait(ranks, 1)
        stands_at(ranks[2], 17, ranks[2].span("load", 902, None, self.update(ranks[2], 2, 2, visits=1)))
        answer = script.open().stuck()
        assert first_of(answer, "rank", "stage") == ("rank_never_arrived", "warning", [(2, "load")])
        assert "agent.py:17" in answer["findings"][0]
        assert [row["rank"] for row in answer["stuck"] if row["blamed"]] == [2]

    def test_of_two_ranks_the_absent_one_is_named_but_not_as_certain(self, script):
        self.others_wait(self.ranks(script, 2), 0, but=1)
        answer = script.open().stuck()
        assert first_of(answer, "rank") == ("rank_never_arrived", "warning", [(1,)])
        assert [(row["blamed"], row["certain"]) for row in answer["stuck"]] == [(False, False)]

    def test_one_died_with_nothing_open(self, script):
        self.others_wait(self.ranks(script, rank2={"until": 850}), 0)
        assert first_of(script.open().stuck(), "rank", "pid") == ("process_dead", "critical", [(2, 1002)])

    def test_one_that_hangs_where_the_others_came_through_is_itself_to_blame(self, script):
        for rank, process in enumerate(self.ranks(script)):
            self.update(process, rank, 2, visits=2 if rank == 1 else 3, ends=rank != 1, waits=rank == 1)
        assert first_of(script.open().stuck(), "rank") == ("slow_but_alive", "warning", [(1,)])

    def test_ranks_that_take_turns_do_not_wait_for_the_next(self, script):
        for rank in range(2):
            process = script.process("Engine")
            for version in range(4):
                start = 600 + 100 * version + 10 * rank
                if version < 3:
                    process.refit(version, start, start + 5, rank=rank)
                elif rank == 0:
                    process.refit(version, start, rank=rank)
        assert first_of(script.open().stuck(), "rank") == ("slow_but_alive", "warning", [(0,)])

    def test_a_first_checkpoint_on_one_rank_is_no_fault(self, script):
        ranks = self.ranks(script)
        self.others_wait(ranks, 0)
        ranks[2].span("save", 900, None, self.update(ranks[2], 2, 2, visits=0))
        answer = script.open().stuck()
        assert is_calm(answer) and first_of(answer, "rank", "stage")[2] == [(2, "save")]

    def test_a_new_stage_in_which_one_rank_waits_at_a_barrier_of_its_own_is_one(self, script):
        ranks = self.ranks(script)
        self.others_wait(ranks, 0)
        gather = ranks[2].span("gather", 900, None, self.update(ranks[2], 2, 2, visits=0))
        stands_at(ranks[2], 17, gather, inside=[("torch/distributed/distributed_c10d.py", "all_gather")])
        assert first_of(script.open().stuck(), "rank") == ("rank_never_arrived", "warning", [(2,)])

    def test_counts_of_collectives_are_followed_from_group_to_group(self, script):
        """Rank 0 waits for 1 in one group, and 1 for 2 in another. All are in the same stage."""

        def entry(group, ranks, rank, seq):
            return {"group": group, "ranks": ranks, "rank": ranks.index(rank), "seq": seq, "last": []}

        counts = [
            [entry("a", [0, 1], 0, 8)],
            [entry("a", [0, 1], 1, 7), entry("b", [1, 2], 1, 5)],
            [entry("b", [1, 2], 2, 4)],
        ]
        options = {f"rank{rank}": {"collectives": each} for rank, each in enumerate(counts)}
        self.others_wait(self.ranks(script, 3, **options), 1, but=None)
        answer = script.open().stuck()
        assert first_of(answer, "rank") == ("rank_never_arrived", "warning", [(2,)])
        assert [row["rank"] for row in answer["stuck"] if row["blamed"]] == [2]

    def in_collectives(self, script, *ops, ended=()):
        """Each rank's latest is number 9, and None is one that DDP made."""
        options = {}
        for rank, op in enumerate(ops):
            end_s = 904 if op is None or rank in ended else None
            last = {"op": op or "broadcast", "seq": 9 if op else 1, "start_s": 903, "end_s": end_s}
            entry = {"group": "0", "ranks": list(range(len(ops))), "rank": rank, "seq": 9, "last": [last]}
            options[f"rank{rank}"] = {"collectives": [entry]}
        return self.ranks(script, len(ops), **options)

    @pytest.mark.parametrize(
        ("ops", "odd"),
        [
            ([None, None, "barrier", None], [2]),
            (["all_reduce", "all_reduce", "broadcast"], [2]),
            (["barrier", "barrier", None], [2]),
            (["barrier", "all_gather"], [0, 1]),
        ],
    )
    def test_ranks_at_one_count_in_different_collectives(self, script, ops, odd):
        self.others_wait(self.in_collectives(script, *ops), 1, but=None)
        answer = script.open().stuck()
        assert first_of(answer, "rank") == ("collective_mismatch", "critical", [(rank,) for rank in odd])
        assert sorted(row["rank"] for row in answer["stuck"] if row["blamed"]) == odd

    @pytest.mark.parametrize(("op", "step"), [(None, 3), ("all_reduce", 2)])
    def test_a_mismatch_is_named_beside_a_hung_tool(self, script, op, step):
        self.others_wait(self.in_collectives(script, op, op, "barrier"), 1)
        agent = script.process()
        agents(agent)
        agent.span("tool", 800, None, agent.span("rollout", 800, uid="x", step=step))
        found = {each["code"]: each["culprits"] for each in script.open().stuck()["diagnoses"]}
        assert [each["rank"] for each in found["collective_mismatch"]] == [2]
        assert [each["rollout"] for each in found["slow_but_alive"]] == ["t:x"]

    def test_equal_counts_are_no_mismatch_while_a_rank_does_not_wait(self, script):
        """As in a pipeline, whose sends are counted too."""
        self.in_collectives(script, "barrier", "barrier", "all_reduce", ended=[2])
        assert is_calm(script.open().stuck())

    @pytest.mark.parametrize("damaged", [7, [7], [{"seq": "x"}], [{"seq": 1, "ranks": 3, "last": [None]}]])
    def test_damaged_counts_of_collectives_are_passed_over(self, script, damaged):
        self.others_wait(self.ranks(script, rank0={"collectives": damaged}), 0)
        assert first_of(script.open().stuck(), "rank")[2] == [(2,)]


def agents(process, count=20):
    """Each took a slot, and then three turns of a second."""
    for uid in range(count):
        rollout = process.span("rollout", 10, 14, uid=uid, step=0)
        process.span("acquire", 10, 11, rollout)
        for turn in range(3):
            process.span("tool", 11 + turn, 12 + turn, rollout)


def test_a_marked_main_function_is_not_overdue_while_steps_go_on_inside_it(script):
    driver = script.process()
    driver.span("main", 0, subject="other", key="main")
    for step in range(10):
        driver.step(step, 100 * step + 5, None if step == 9 else 100 * step + 104)
    assert is_calm(script.open().stuck())


class TestActivityThatIsNoProgress:
    @staticmethod
    def repeat(script, times, **more):
        process = script.process()
        agents(process)
        rollout = process.span("rollout", 1000 - times, uid="x", step=1, group=5)
        for turn in range(times):
            process.span("tool", 1000 - times + turn, 1000.5 - times + turn, rollout, **more)

    def test_an_endless_agent_trips_the_watchdog(self, script, cli):
        self.repeat(script, 90)
        answer = cli("stuck", script.write(), "--json", "--fail-after", 60, code=1)
        assert first_of(answer, "rollout") == ("endless_turns", "warning", [("t:x",)])
        assert "it has run tool 90 times (usually 3)" in answer["findings"][0]
        assert "holds up group 5 and step 1" in answer["findings"][0]

    def test_a_few_more_turns_than_usual_are_no_fault(self, script):
        self.repeat(script, 9)
        assert is_calm(script.open().stuck())

    def test_a_retry_loop_is_named_with_its_error(self, script):
        self.repeat(script, 30, error="OSError: refused")
        answer = script.open().stuck()
        assert first_of(answer, "rollout", "stage") == ("retry_loop", "warning", [("t:x", "tool")])
        assert "30 times" in answer["findings"][0] and "OSError: refused" in answer["findings"][0]


class TestWaitsThatCannotEnd:
    @staticmethod
    def wait(script, stage="wait_for_buffer"):
        driver = script.process()
        for step in range(4):
            driver.span(
                stage, 10 + 20 * step, 15 + 20 * step, driver.step(step, 10 + 20 * step, 20 + 20 * step)
            )
        driver.span(stage, 900, None, driver.step(4, 900))

    def test_the_producer_failed(self, script):
        self.wait(script)
        producer = script.process("Producer")
        agents(producer)
        producer.span("judge", 901, 902, producer.span("rollout", 901, 902, uid="x", error="E"), error="E")
        answer = script.open().stuck()
        assert first_of(answer, "rollout", "stage") == ("wait_cannot_end", "critical", [("t:x", "judge")])

    def test_the_producers_died_with_nothing_open(self, script):
        self.wait(script)
        for _ in range(2):
            agents(script.process("Producer", until=890))
        code, severity, culprits = first_of(script.open().stuck(), "pid")
        assert (code, severity, sorted(culprits)) == ("process_dead", "critical", [(1001,), (1002,)])

    def test_a_phase_that_works_is_not_blamed_on_a_failed_rollout(self, script):
        self.wait(script, "optimizer")
        script.process("Producer").span("judge", 890, 891, uid="x", error="E")
        assert first_of(script.open().stuck(), "stage") == ("slow_but_alive", "warning", [("optimizer",)])


class TestPools:
    @staticmethod
    def queue(script, since=901):
        process = script.process()
        agents(process)
        for uid in "abc":
            process.span("acquire", since, None, process.span("rollout", since, uid=uid))
        return process

    def test_one_rollout_holds_every_slot(self, script):
        process = self.queue(script)
        holder = process.span("rollout", 900, uid="x")
        for _ in range(4):
            process.span("tool", 900, None, holder)
        answer = script.open().stuck()
        assert first_of(answer, "rollout", "stage") == ("pool_held", "warning", [("t:x", "tool")])
        assert answer["diagnoses"][0]["evidence"]["victims"] == ["t:a", "t:b", "t:c"]
        assert "3 rollouts probably wait for it, in acquire." in answer["findings"][0]

    def test_the_holder_is_named_though_the_queue_is_older(self, script):
        process = self.queue(script, since=880)
        holder = process.span("rollout", 880, uid="x")
        process.span("acquire", 880, 900, holder)
        answer = script.open().stuck()
        assert first_of(answer, "rollout") == ("slow_but_alive", "warning", [("t:x",)])
        assert len(answer["diagnoses"]) == 1

    def test_a_queue_behind_a_long_task_is_no_fault(self, script):
        self.queue(script).span("tool", 900, uid="x", task="long")
        assert is_calm(script.open().stuck())


def test_equal_stacks_are_one_finding_and_are_printed_once(script, cli):
    process = script.process()
    agents(process)
    stands_at(process, 7, *(process.span("tool", 900, uid=uid) for uid in "ab"), inside=[("ssl.py", "read")])
    stands_at(process, 30, process.span("tool", 910, uid="c"), function="other")
    first, second = script.open().stuck()["diagnoses"]
    assert [culprit["rollout"] for culprit in first["culprits"]] == ["t:a", "t:b"]
    assert "at work (/job/agent.py:7)" in first["text"] and "agent.py:30" in second["text"]
    assert [frame["function"] for frame in first["evidence"]["stack"]] == ["read", "work"]
    printed = cli("stuck", script.folder)
    assert printed.count("read (ssl.py:1)") == 1 and "the same stack as rollout t:a" in printed


@pytest.mark.parametrize("inside", [[], [("asyncio/locks.py", "acquire")]])
def test_those_at_a_lock_wait_for_the_one_that_has_passed_it(script, inside):
    process = script.process()
    agents(process)
    stands_at(process, 7, *(process.span("tool", 900, uid=uid) for uid in "ab"), inside=inside)
    stands_at(process, 8, process.span("tool", 910, uid="x"))
    answer = script.open().stuck()
    assert first_of(answer, "rollout")[2] == [("t:x",)] and answer["counts"]["waiting"] == 2


def test_rollouts_in_an_engine_that_a_hung_refit_paused_are_its_victims(script):
    engine = script.process("Engine")
    for number in range(5):
        engine.span("generate", 10, 20, uid=number)
        engine.refit(number, 30 + number, 31 + number)
    for uid in "ab":
        engine.span("generate", 895, uid=uid)
    engine.refit(9, 900)
    answer = script.open().stuck()
    assert first_of(answer, "version")[2] == [("9",)] and len(answer["diagnoses"]) == 1


def test_a_death_stays_a_finding_once_its_work_was_retried(script, cli):
    memory = {"bytes": 61e9, "from_bytes": 2e9}
    script.process("Engine", until=405, actor_id="a", memory=memory).span("engine", 400, uid=1)
    script.process("Engine", since=410, actor_id="a").span("engine", 420, 430, uid=1)
    answer = cli("stuck", script.write(), "--json", "--fail-after", 1)
    assert first_of(answer, "pid") == ("process_dead", "warning", [(1000,)])
    assert "after growing from 2.0 GB to 61.0 GB" in answer["findings"][0]


@pytest.mark.parametrize("has_hung", [True, False])
def test_a_job_that_was_killed_still_shows_what_had_held_it_up(script, has_hung):
    options = {f"rank{rank}": {"until": 990 if has_hung else 902} for rank in range(4)}
    script.zero -= 7200
    job = TestRanks()
    ranks = job.ranks(script, **options)
    job.others_wait(ranks, 0)
    answer = script.open().stuck()
    expected = ("run_silent", "warning", [])
    if has_hung:
        expected = ("rank_never_arrived", "warning", [(2,)])
    assert first_of(answer, "rank") == expected and answer["counts"]["lost"] == 3
