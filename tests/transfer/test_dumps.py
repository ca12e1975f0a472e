"""`import` on dumps in the form of PyTorch's Flight Recorder."""

import gzip
import json
import os
import pickle

import pytest

# Two tensor groups, and the two data groups that cross them.
GROUPS = {"1": [0, 1], "2": [2, 3], "3": [0, 2], "4": [1, 3]}
FORMS = {
    "pickle": pickle.dumps,
    "json": lambda dump: json.dumps(dump).encode(),
    "indented, with a BOM": lambda dump: json.dumps(dump, indent=2).encode("utf-8-sig"),
    "gzip": lambda dump: gzip.compress(pickle.dumps(dump)),
}


def dump_of(rank, waits_in):
    own = [name for name, ranks in GROUPS.items() if rank in ranks]
    calls = [(name, seq, "completed") for seq in (1, 2, 3) for name in own]
    calls += [(waits_in, 4, "scheduled")] if waits_in else []
    entries = [
        {
            "process_group": (name, "undefined"),
            "collective_seq_id": seq,
            "profiling_name": "nccl:all_reduce",
            "state": state,
            "retired": state == "completed",
            "time_created_ns": 1_700_000_000 * 10**9 + seq,
        }
        for name, seq, state in calls
    ]
    config = {name: {"name": name, "desc": "undefined", "ranks": str(GROUPS[name])} for name in own}
    return {"version": "2.4", "pg_config": config, "entries": entries}


def write(folder, waits, form=pickle.dumps):
    folder.mkdir()
    for rank, waits_in in enumerate(waits):
        (folder / f"trace_rank_{rank}").write_bytes(form(dump_of(rank, waits_in)))
    return folder


def blamed(cli, folder):
    found = [each for each in cli("stuck", folder, "--json")["diagnoses"] if each["severity"] != "info"]
    return [(each["code"], culprit["rank"]) for each in found for culprit in each["culprits"]]


@pytest.mark.parametrize("form", FORMS)
def test_only_the_rank_that_waits_for_nobody_is_blamed(tmp_path, folder, cli, form):
    dumps = write(tmp_path / "dumps", ["3", "4", "2", None], FORMS[form])
    assert cli("import", dumps, "--output-dir", folder, "--json")["dumps"] == {"read": 4, "added": 4}
    assert blamed(cli, folder) == [("rank_never_arrived", 3)]


def test_a_job_that_was_not_stuck_has_no_culprit_and_a_second_import_adds_nothing(tmp_path, folder, cli):
    dumps = write(tmp_path / "dumps", [None] * 4)
    cli("import", dumps, "--output-dir", folder)
    assert cli("import", *dumps.iterdir(), "--output-dir", folder, "--json")["dumps"]["added"] == 0
    assert blamed(cli, folder) == []


def test_a_rank_that_left_no_dump_is_named(tmp_path, folder, cli):
    dumps = write(tmp_path / "dumps", ["3", "4", "2"])
    cli("import", dumps, "--output-dir", folder)
    assert [rank for _, rank in blamed(cli, folder)] == [3]


def test_code_in_a_pickle_is_refused_and_not_run(tmp_path, folder, cli):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "trace_0").write_bytes(pickle.dumps({"version": MakesAFolder()}))
    assert "names the code posix.mkdir" in cli("import", tmp_path / "trace_0", "--output-dir", folder, code=2)
    assert not (tmp_path / "ran").exists() and not list(folder.glob("*.jsonl"))


@pytest.mark.parametrize("form", FORMS)
def test_a_dump_that_is_cut_short_is_refused_by_name_and_nothing_is_added(tmp_path, folder, cli, form):
    dumps = write(tmp_path / "dumps", ["3", "4", "2", None], FORMS[form])
    os.truncate(dumps / "trace_rank_2", (dumps / "trace_rank_2").stat().st_size - 20)
    assert "trace_rank_2 is not a whole" in cli("import", dumps, "--output-dir", folder, code=2)
    assert not list(folder.glob("*.jsonl"))


def test_a_name_without_a_rank_is_refused(tmp_path, folder, cli):
    (tmp_path / "dump").write_bytes(pickle.dumps(dump_of(0, None)))
    assert "must end in its rank" in cli("import", tmp_path / "dump", "--output-dir", folder, code=2)
