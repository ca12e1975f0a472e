"""Files as they reach us: copied, edited, zipped and damaged."""

import gzip
import json
import os
import shutil
import signal

import pytest

from otel_rl_trace.analysis import Run, load_trace_jsonl
from otel_rl_trace.analysis.ingest import shards, summaries
from support.common import XTUNER_FILES, lines
from support.scripted import Script, grpo_step


def each_line(change):
    return lambda data: b"".join(
        json.dumps(change(json.loads(line))).encode() + b"\n" for line in data.splitlines()
    )


def as_strings(line):
    numbers = ("timestamp_s", "elapsed_s", "train_step", "model_step", "worker_rank")
    return line | {key: str(line[key]) for key in numbers if line.get(key) is not None}


CHANGES = {
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
    "no last newline": bytes.rstrip,
    "gzip": gzip.compress,
    "reordered keys": each_line(lambda line: dict(reversed(line.items()))),
    "missing keys": each_line(lambda line: {key: value for key, value in line.items() if value is not None}),
    "unknown keys": each_line(lambda line: line | {"new": {"a": [1]}}),
    "numbers as strings": each_line(as_strings),
}


@pytest.fixture(params=["ours", "xtuner's"])
def clean(request, folder):
    if request.param == "xtuner's":
        return shutil.copytree(XTUNER_FILES, folder)
    script = Script(folder)
    driver = script.process(until=50, closes=True)
    grpo_step(driver, script.process("Engine", until=50), 0, 0, special=lambda uid, rollout: None)
    return script.write()


def answers(path):
    with Run.open(path) as run:
        report = run.report()
        return [report[key] for key in ("events", "totals", "skipped_lines")], run.sql(
            "FROM spans ORDER BY ALL"
        )


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow
def test_harmless_changes_change_no_answer(clean, change):
    expected, events = answers(clean), load_trace_jsonl(clean)
    for file in list(clean.iterdir()):
        file.write_bytes(CHANGES[change](file.read_bytes()))
        if change == "gzip":
            file.rename(f"{file}.gz")
    assert answers(clean) == expected and load_trace_jsonl(clean) == events


@pytest.mark.slow
def test_a_shard_copied_twice_counts_once(clean):
    expected = answers(clean)
    for file in list(clean.iterdir()):
        shutil.copy(file, file.with_name(file.stem + "_copy.jsonl"))
        file.with_name(file.stem + "_early.jsonl.gz").write_bytes(
            gzip.compress(b"".join(file.open("rb").readlines()[:5]))
        )
    assert answers(clean) == expected


@pytest.mark.slow
def test_a_file_or_the_experiment_folder_above_will_do(clean):
    file = next(clean.glob("producer*"))
    assert answers(clean.parent) == answers(clean)
    assert len(load_trace_jsonl(file)) == len(file.read_bytes().splitlines())


@pytest.mark.parametrize(
    "damage",
    [
        b'{"trace_id":"t:1","stage":"x.st',
        b"\x00" * 50,
        b'{"stage":"\xff"}',
        b"[1]",
        b"{}{}",
        b'{"a":"',
        b"[" * 9999,
        b"x" * (9 << 20),
    ],
    ids=lambda damage: repr(damage[:12]),
)
@pytest.mark.slow
def test_a_damaged_line_is_counted_and_located_and_costs_no_other(clean, damage):
    events, file = load_trace_jsonl(clean), sorted(clean.glob("producer*"))[1]
    good = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join([*good[:3], b"\n", damage, b"\n", *good[3:], good[0][:40]]))
    health = Run.open(clean).report()["health"]
    assert [(p["file"], p["line"]) for p in health["problems"]] == [
        (str(file), 5),
        (str(file), len(good) + 3),
    ]
    assert health["skipped_lines"] == 2 and load_trace_jsonl(clean) == events


def test_a_gzip_file_that_is_cut_short_gives_what_it_has(clean):
    file = max(clean.iterdir(), key=lambda file: file.stat().st_size)
    file.write_bytes(gzip.compress(file.read_bytes())[:-400])
    report = Run.open(file).report()
    assert report["events"] > 10 and "gzip" in report["health"]["problems"][0]["reason"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no producer_trace_*.jsonl"),
        (b"", "are empty"),
        (b'{"prompt":"hi","response":"ho"}\n', "line 1: not a JSON object with trace_id"),
        (
            b'{"trace_id":"t:1","stage":"x","timestamp_s":1,"otel":{"v":2,"kind":"point"}}\n',
            "format version 2",
        ),
        (b"x" * (shards.MAX_LINE_BYTES + 1), "longer than 8 MiB"),
        ("{}\n".encode("utf-16"), "UTF-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_input_gets_one_line_with_the_cause(folder, cli, content, cause):
    assert "does not exist" in cli("report", folder, code=2)
    folder.mkdir()
    if content is not None:
        (folder / "producer_trace_1_000000.jsonl").write_bytes(content)
    assert cause in cli("report", folder, code=2)


@pytest.mark.slow
def test_unknown_record_kinds_are_passed_over(clean):
    expected = answers(clean)[0]
    (clean / "rl_trace_x_000000.jsonl").write_text(
        '{"timestamp_s":1,"otel":{"v":1,"kind":"future","data":{}}}\n'
    )
    assert answers(clean)[0] == expected


@pytest.mark.slow
def test_a_refresh_reads_only_what_is_new_and_waits_for_half_a_line(clean, tmp_path):
    live = tmp_path / "live"
    live.mkdir()
    whole = {file.name: file.read_bytes() for file in clean.iterdir()}
    for name, data in list(whole.items())[1:]:
        (live / name).write_bytes(data[: len(data) // 2])
    run = Run.open(live)
    for name, data in whole.items():
        (live / name).write_bytes(data)
    assert run.refresh() and not run.refresh()
    assert run.sql("FROM spans ORDER BY ALL") == answers(clean)[1]
    assert run.model.source.loader.rows == len(lines(clean)) + len(lines(clean, "rl_trace_"))


class TestSummaries:
    @pytest.fixture
    def long_run(self, folder, monkeypatch):
        """Forty steps. A sample of step 2 has hung ever since."""
        monkeypatch.setattr(summaries, "WORTH_SAVING_BYTES", 0)
        script = Script(folder)
        driver, worker = script.process(), script.process("Engine")
        for step in range(40):
            hang = (lambda uid, rollout: worker.span("engine", 41, None, rollout)) if step == 2 else None
            driver.step(step, step * 20, step * 20 + 19)
            grpo_step(driver, worker, step, step * 20, special=hang)
        return script.write()

    @staticmethod
    def verdicts(run):
        return [
            (row["rollout"], row["stage"], row["verdict"], row["usual_s"], (row["limit_s"] or 0) < 100)
            for row in run.stuck()["stuck"]
        ]

    @pytest.mark.slow
    def test_stuck_and_step_filters_skip_the_history_and_answer_alike(self, long_run):
        whole, step = Run.open(long_run), Run.open(long_run, steps=20)
        recent, step_again = Run.open(long_run, recent=True), Run.open(long_run, steps=20)
        assert self.verdicts(recent) == self.verdicts(whole) and len(self.verdicts(whole)) == 8
        assert step_again.steps() == step.steps() and step_again.stages() == step.stages()
        for run in (recent, step_again):
            assert run.model.source.loader.rows < whole.model.source.loader.rows / 7

    @pytest.mark.slow
    def test_shards_that_are_read_in_place_keep_their_order(self, long_run):
        for file in long_run.iterdir():
            os.utime(file, (1e9, 1e9))
        with Run.open(long_run) as run:
            misplaced = """SELECT count(*) FROM good_lines l JOIN line_origins o USING (row_id)
                WHERE l.writer <> o.writer"""
            assert run.model.db.value(misplaced) == 0

    @pytest.mark.slow
    def test_an_end_that_comes_after_the_summary_closes_its_span(self, long_run):
        Run.open(long_run, recent=True)
        engine = next(
            line for line in lines(long_run) if line["uid"] == 20015 and line["stage"] == "engine.start"
        )
        engine |= {"stage": "engine.end", "timestamp_s": engine["timestamp_s"] + 900, "elapsed_s": 900}
        engine["otel"] |= {"kind": "end", "outcome": "ok", "seq": 10**6}
        with next(long_run.glob(f"producer_trace_{engine['otel']['writer']}*")).open("a") as file:
            print(json.dumps(engine), file=file)
        for _ in range(2):
            assert self.verdicts(Run.open(long_run, recent=True))[0][:2] == ("t:20015", "rollout")

    @pytest.mark.parametrize("trouble", ["garbage", "unwritable", "replaced files"])
    @pytest.mark.slow
    def test_the_summary_is_disposable_and_nothing_is_written_to_the_folder(
        self, long_run, tmp_path, trouble
    ):
        before = sorted(long_run.iterdir())
        Run.open(long_run, recent=True)
        if trouble == "garbage":
            summaries.summary_file(long_run).write_text("garbage")
        elif trouble == "unwritable":
            shutil.rmtree(tmp_path / "cache"), (tmp_path / "cache").touch()
        else:
            for file in before:
                file.write_bytes(b"\n" + file.read_bytes())
        assert self.verdicts(Run.open(long_run, recent=True)) == self.verdicts(Run.open(long_run))
        assert sorted(long_run.iterdir()) == before


@pytest.mark.slow
def test_ctrl_c_during_a_query_is_ctrl_c(cli, raising):
    raising(signal.SIGALRM, KeyboardInterrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.4)
    assert cli("sql", XTUNER_FILES, "SELECT max(hash(range)) FROM range(500000000)", code=130) == ""
