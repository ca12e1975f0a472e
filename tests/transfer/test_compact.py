"""`compact`, and every command on what it makes."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import time

import duckdb
import pytest

import otel_rl_trace as rl
from otel_rl_trace.analysis import Run
from otel_rl_trace.analysis.ingest import following
from otel_rl_trace.transfer.archive import compact, parquet
from support.cluster import unshare
from support.common import DATA, XTUNER_FILES, eventually, script
from support.programs import running
from support.scripted import Script, grpo_step

pytestmark = pytest.mark.slow
SPANS = "FROM spans ORDER BY ALL"
COMMAND = [sys.executable, "-m", "otel_rl_trace"]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.jsonl")}


def restored(cli, archive, folder):
    cli("export", archive, "--format", "jsonl", "-o", folder)
    return contents(folder)


def long_run(folder, steps=12, **options):
    """It has ended, and a sample of step 2 never did."""
    made = Script(folder, length_s=5000, **options)
    driver = made.process(until=steps * 20, closes=True)
    worker = made.process("Engine", until=steps * 20)
    for step in range(steps):
        hang = (lambda uid, rollout: worker.span("engine", 41, None, rollout)) if step == 2 else None
        driver.step(step, step * 20, step * 20 + 19)
        grpo_step(driver, worker, step, step * 20, special=hang)
    return made.write()


def lasting(answer):
    """Without the place that was read, how long ago the run was, and the last digits of sums."""
    text = re.sub(
        r'"/tmp[^"]*"|/tmp\S*|[\d.]+ (h|min)\b', "", json.dumps(answer).replace('"/tmp', '"", "/tmp')
    )
    text = re.sub(r'"(silence_s|unheard_s)": [\d.e]+', "", text)
    return re.sub(r"\d+\.\d+(e-?\d+)?", lambda number: f"{float(number[0]):.5f}", text)


@pytest.mark.parametrize("source", [DATA / "released" / "shards", XTUNER_FILES], ids=["ours", "xtuner's"])
def test_every_command_answers_alike_on_an_archive_and_on_a_mix(source, folder, cli, tmp_path):
    shutil.copytree(source, folder)
    archive, mix = tmp_path / "archive", tmp_path / "mix"
    assert cli("compact", folder, "--to", archive, "--json")["shards"] == len(contents(folder))
    shutil.copytree(archive, mix)
    for number, shard in enumerate(sorted(folder.glob("*.jsonl"))[1:]):
        shutil.copy(shard, mix)
        if number % 2:
            next(mix.glob(f"{shard.name}.*")).unlink()
    rollout = cli("sql", folder, "SELECT min(rollout) AS id FROM spans", "--json")[0]["id"]
    for question in (["report"], ["stuck"], ["steps"], ["refit"], ["show", rollout], ["sql", SPANS]):
        answers = [lasting(cli(*question, place, "--json")) for place in (folder, archive, mix)]
        assert answers[1] == answers[0] == answers[2], question
    assert restored(cli, archive, tmp_path / "back") == contents(folder)


def test_odd_and_damaged_lines_come_back_as_they_were_and_are_reported_alike(folder, cli, tmp_path):
    shard = max(long_run(folder, steps=2).iterdir(), key=lambda file: file.stat().st_size)
    good = shard.read_bytes().splitlines(keepends=True)
    newer = json.loads(good[1]) | {"new": {"a": [1e-7, "\u00e9"]}, "train_step": "0"}
    newer["otel"]["future"] = 2**70
    damaged = [b'{"trace_id":"t:1","st\n', b"\x00\xff\n", b"x" * (9 << 20) + b"\n"]
    odd = [b"\xef\xbb\xbf" + good[0], json.dumps(newer).encode() + b"\r\n", b" \n", *damaged]
    shard.write_bytes(b"".join([*odd, *good[2:], good[0][:40]]))
    (folder / "producer_trace_empty_000000.jsonl").touch()
    (folder / "producer_trace_blank_000000.jsonl").write_bytes(good[2] + b"  ")
    before = contents(folder)
    health = cli("report", folder, "--json")["health"]
    cli("compact", folder, "--to", tmp_path / "archive", "--remove", "--all")
    assert contents(folder) == {} and restored(cli, folder, tmp_path / "back") == before
    after = cli("report", tmp_path / "archive", "--json")["health"]
    assert lasting(after) == lasting(health) and after["skipped_lines"] == 4
    cli("export", tmp_path / "archive", "--format", "jsonl", "-o", tmp_path / "all.jsonl")
    assert newer in map(json.loads, (tmp_path / "all.jsonl").read_bytes().splitlines())
    assert (tmp_path / "all.jsonl.damaged").read_bytes() == b"".join([*damaged, good[0][:40], b"\n"])


def test_it_is_ten_times_smaller_and_smaller_than_gzip(folder, cli, tmp_path, configure):
    configure(write_mode="buffered")
    for uid in range(5000):
        with rl.trace_span(
            {"uid": hash((uid, 1)) ** 2, "task_name": "math"}, "rollout", train_step=uid // 512
        ):
            for stage in ("generate", "judge"):
                with rl.trace_span(None, stage) as span:
                    span.set(output_tokens=uid % 977)
    for length_s in (0, 3e-6, 1.2e-5, 1e-4):
        with rl.trace_span({"uid": "\u00e9\n"}, "odd", elapsed_s=length_s, text='"\u00e9'):
            pass
    rl.close_trace()
    done = cli("compact", folder, "--to", tmp_path / "archive", "--json")
    zipped = sum(len(gzip.compress(data)) for data in contents(folder).values())
    assert done["bytes"] > 10 * done["archive_bytes"] and done["archive_bytes"] < zipped
    assert (
        duckdb.sql(f"SELECT original FROM '{tmp_path}/archive/*.parquet' WHERE original NOT NULL").fetchall()
        == []
    )


def test_a_live_writers_last_shards_wait_and_a_killed_ones_do_not(folder, cli):
    code = "import otel_rl_trace as rl; rl.trace_event({'uid': 1}, 'x'); print(flush=True); input()"
    env = os.environ | {"OTEL_RL_TRACE_ENABLED": "1", "OTEL_RL_TRACE_OUTPUT_DIR": str(folder)}
    with running([sys.executable, "-c", code], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        eventually(lambda: len(contents(folder)) == 2)
        assert "2 may still grow" in cli("compact", folder, "--to", folder, "--remove")
    assert cli("compact", folder, "--to", folder, "--remove", "--json")["removed"] == 2
    assert cli("report", folder, "--json")["rollouts"] == 1


def test_a_shard_that_grows_or_is_begun_again_after_all_loses_and_doubles_nothing(folder, cli):
    shard = max(long_run(folder, steps=2).iterdir(), key=lambda file: file.stat().st_size)
    expected = cli("sql", folder, SPANS, "--json")
    lines = shard.read_bytes().splitlines(keepends=True)
    for part, flags in ((lines[:50], []), (lines[:99], ["--remove"]), (lines[99:], [])):
        shard.write_bytes(b"".join(part))
        cli("compact", folder, "--to", folder, *flags)
    assert cli("sql", folder, SPANS, "--json") == expected
    assert cli("report", folder, "--json")["health"]["duplicate_lines"] == 0


def test_a_reader_that_follows_goes_on_in_the_archive(folder, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(following, "FOLLOWED_ROWS", 0)
    whole = contents(long_run(tmp_path / "whole"))
    folder.mkdir()
    for name, data in whole.items():
        (folder / name).write_bytes(data[: len(data) // 2])
    with Run.open(folder) as run, Run.open(tmp_path / "whole") as expected:
        for name, data in whole.items():
            (folder / name).write_bytes(data)
        cli("compact", folder, "--to", folder / "archive", "--remove")
        run.refresh()
        assert run.sql(SPANS) == expected.sql(SPANS) and run.report()["health"]["duplicate_lines"] == 0
        run.refresh(forget=True)
        assert run.model.source.summary.skips_history and run.stuck()["counts"] == expected.stuck()["counts"]
        with Run.open(folder, steps=3) as step:
            assert step.steps()["steps"][0]["rollouts"] == 16


def test_a_large_archive_answers_small_questions_from_a_few_lines(folder, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(compact, "SUMMARISED_FROM_LINES", 0)
    long_run(folder, steps=30)
    cli("compact", folder, "--to", tmp_path / "archive")
    moved = (tmp_path / "archive").rename(tmp_path / "moved [1]")
    with Run.open(folder) as whole, Run.open(folder, steps=9) as step:
        trace_id = whole.show("t:50003")["trace_id"]
        questions = [
            ({"recent": True}, lambda run: [row["rollout"] for row in run.stuck()["stuck"]], whole),
            ({"steps": 9}, lambda run: run.steps()["steps"], step),
            ({"about": "50003"}, lambda run: run.show("50003"), whole),
            ({"about": trace_id}, lambda run: run.show(trace_id), whole),
            ({"about": "20015"}, lambda run: run.show("20015"), whole),
        ]
        for options, ask, expected in questions:
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
            with Run.open(moved, **options) as run:
                assert lasting(ask(run)) == lasting(ask(expected))
                assert run.model.source.loader.rows < whole.model.source.loader.rows / 5
    for wanted in ("5000", "777"):
        assert set(cli("show", wanted, moved, code=2).split()[:4]) == set(
            cli("show", wanted, folder, code=2).split()[:4]
        )


def test_stuck_on_one_run_skips_its_history_and_the_other_runs(folder, monkeypatch):
    monkeypatch.setattr("otel_rl_trace.analysis.ingest.summaries.WORTH_SAVING_BYTES", 0)
    long_run(folder, steps=20, run="one")
    long_run(folder, steps=30, run="two")
    with Run.open(folder, run="one", recent=True) as first, Run.open(folder, run="one", recent=True) as again:
        assert again.stuck()["counts"] == first.stuck()["counts"]
        assert again.model.source.loader.rows < first.model.source.loader.rows / 8


@pytest.mark.parametrize(
    ("damage", "reason"), [("cut", "not a whole Parquet file"), ("newer", "archive version 2")]
)
def test_an_archived_shard_that_cannot_be_read_is_named_and_made_again(folder, cli, tmp_path, damage, reason):
    archive = tmp_path / "archive"
    before = contents(long_run(folder, steps=2))
    cli("compact", folder, "--to", archive)
    file = max(archive.iterdir(), key=lambda file: file.stat().st_size)
    if damage == "cut":
        file.write_bytes(file.read_bytes()[:-9])
    else:
        duckdb.sql(f"COPY (SELECT 1) TO '{file}' (KV_METADATA {{otel_rl_trace_archive: '2'}})")
    report = cli("report", archive, "--json")
    assert reason in report["health"]["problems"][0]["reason"] and report["rollouts"] == 32
    assert reason in cli("export", archive, "--format", "jsonl", "-o", tmp_path / "all.jsonl", code=2)
    assert cli("compact", folder, "--to", archive, "--remove", "--json")["shards"] == 1
    assert restored(cli, archive, tmp_path / "back") == before


def test_nothing_is_removed_unless_it_reads_back_the_same(folder, cli, tmp_path, monkeypatch):
    before = contents(long_run(folder, steps=1))
    monkeypatch.setattr(parquet.Converter, "lines_of", lambda self, shard: iter([b"{}\n"]))
    assert "could not be read back" in cli(
        "compact", folder, "--to", tmp_path / "archive", "--remove", code=1
    )
    assert contents(folder) == before


def test_kills_and_two_compactors_at_once_lose_and_double_nothing(folder, cli, tmp_path):
    for run in range(6):
        long_run(folder, steps=2, run=str(run))
    before = contents(folder)
    expected = cli("sql", folder, "SELECT count(*) FROM events", "--json")
    command = [*COMMAND, "compact", folder, "--to", tmp_path / "archive", "--remove"]
    for delay_s in (0, 0.03, 0.07):
        left = len(contents(folder))
        with running(command, env=os.environ | {"TMPDIR": str(tmp_path)}):
            eventually(lambda left=left: len(list(folder.glob("*.jsonl"))) < left)
            time.sleep(delay_s)
        assert cli("sql", folder, "SELECT count(*) FROM events", "--json") == expected
    assert contents(folder)
    with running(command) as one, running(command) as other:
        assert (one.wait(), other.wait()) == (0, 0)
    assert contents(folder) == {} and restored(cli, folder, tmp_path / "back") == before


def test_a_full_disk_costs_nothing(folder, cli, tmp_path):
    before = contents(long_run(folder))
    (tmp_path / "small").mkdir()
    steps = 'mount -t tmpfs -o size=32k none small && "$@" --to small --remove'
    steps += "; code=$?; cp -a small kept; exit $code"
    command = [*unshare(), "sh", "-c", steps, "sh", *COMMAND, "compact", folder]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "No space left" in done.stderr
    shutil.copytree(tmp_path / "kept", tmp_path / "small", dirs_exist_ok=True)
    assert restored(cli, folder, tmp_path / "back") == before and not list(tmp_path.glob("kept/.compacting*"))


def test_follow_keeps_up_with_a_job_that_rotates_and_ends_with_it(folder, cli, tmp_path):
    job = """
        import glob, sys, time, otel_rl_trace as rl
        rl.configure_trace(rl.TraceConfig(enabled=True, output_dir=sys.argv[1], min_free_mb=0))
        rl.get_tracer().pipeline.writer.series[0].shard_bytes = 20_000
        for uid in range(300):
            rl.trace_event({"uid": uid}, "x")
        while len(glob.glob(sys.argv[1] + "/producer*.jsonl")) > 1:
            time.sleep(0.1)
        rl.trace_event({"uid": 300}, "x")
    """
    quick = "from otel_rl_trace.cli import compact, main; compact.FOLLOW_INTERVAL_S = 0.2; exit(main())"
    command = [
        sys.executable,
        "-c",
        quick,
        "compact",
        folder,
        "--to",
        tmp_path / "archive",
        "--remove",
        "--follow",
    ]
    with running(command) as compactor:
        script(job, folder)
        assert compactor.wait(60) == 0
    assert contents(folder) == {} and cli("report", tmp_path / "archive", "--json")["rollouts"] == 301


def test_a_folder_whose_archive_has_gone_says_so(folder, cli, tmp_path):
    cli("compact", long_run(folder, steps=1), "--to", tmp_path / "archive", "--remove")
    shutil.rmtree(tmp_path / "archive")
    assert "some shards were moved to an archive" in cli("report", folder, code=2)


@pytest.mark.parametrize(
    "url", ["s3://AKIA:s3cr3t@bucket/run", "s3://AKIA:s3cr3t/x@bucket/run", "gs://bucket/run?token=s3cr3t"]
)
def test_a_url_with_credentials_is_refused_without_showing_them(
    folder, cli, url, monkeypatch, warnings_given
):
    for arguments in (
        ["report", url],
        ["compact", folder, "--to", url],
        ["run", "--archive-url", url, "--", "true"],
    ):
        said = cli(*arguments, code=2)
        assert "password or a query" in said and "s3cr3t" not in said
    monkeypatch.setenv("OTEL_RL_TRACE_ARCHIVE_URL", url)
    rl.configure_trace(rl.TraceConfig(enabled=True))
    assert "is ignored" in warnings_given()[0] and "s3cr3t" not in "".join(warnings_given())
