import gzip
import json
import logging
import subprocess
from datetime import datetime

import pytest

import otel_rl_trace as rl
from otel_rl_trace.refit import RefitTimingRecorder
from support.common import DATA, ends, name_of

LOG = DATA / "refit.log"
RECORD = LOG.read_text().splitlines()[0]


@pytest.fixture
def imported(cli, folder, tmp_path):
    def imported(data, code=0):
        (tmp_path / "job.log").write_bytes(data.encode() if isinstance(data, str) else data)
        return cli("import", tmp_path / "job.log", "--output-dir", folder, "--json", code=code)

    return imported


def test_the_sample_log_names_its_slow_rank(cli, folder):
    said = cli("import", LOG, "--output-dir", folder)
    assert "Read 8 records" in said and "deduplication" in said and "estimated for 4 records" in said
    cold, warm = cli("refit", folder, "--json")["versions"]
    assert (cold["version"], cold["ranks"], cold["slowest_stage"]) == ("run.a1:7", 4, "transfer_planning")
    assert (warm["version"], warm["ranks"], warm["slowest_rank"]) == ("run.a1:8", 4, 2)
    assert (warm["slowest_stage"], warm["slowest_host"]) == ("wire_transfer", "192.0.2.7")
    assert "rank 2, 192.0.2.7" in cli("refit", folder)


def test_stamps_are_kept_and_unmeasured_stages_have_no_span(cli, folder):
    cli("import", LOG, "--output-dir", folder)
    cycles = [line for line in ends(folder) if name_of(line) == "refit.cycle"]
    exact = [line["timestamp_s"] for line in cycles if "rl.refit.time_estimated" not in line["otel"]["attrs"]]
    stamps = ["12:07:01.118", "12:07:02", "12:08:01.118", "12:08:02"]
    assert sorted(exact) == pytest.approx(
        [datetime.fromisoformat(f"2026-08-20 {at}").timestamp() for at in stamps], abs=1e-3
    )
    assert len({line["otel"]["trace"] for line in ends(folder)}) == 2
    assert not {"refit.transformation", "refit.setup_registration"} & {name_of(line) for line in ends(folder)}


def test_importing_twice_adds_nothing_and_a_longer_log_only_the_rest(imported, folder):
    assert imported(RECORD)["added"] == 1
    assert imported(LOG.read_bytes())["added"] == 7
    files = sorted(folder.iterdir())
    assert imported(LOG.read_bytes())["added"] == 0 and sorted(folder.iterdir()) == files


def test_a_cycle_that_was_traced_live_is_not_imported_again(configure, imported, caplog):
    caplog.set_level("INFO")
    configure()
    cycle = RefitTimingRecorder(backend="b", version=1)
    cycle.add_duration("installation", 0.5)
    cycle.emit(logging.getLogger("x"))
    rl.close_trace()
    assert imported(caplog.text)["already_there"] == 1


def test_equal_ranks_on_two_hosts_are_two_ranks(imported, cli, folder):
    imported("".join(f"(Worker pid=7, ip=192.0.2.{host}) {RECORD}\n" * 2 for host in (1, 2)))
    assert [(v["ranks"], v["cycles"]) for v in cli("refit", folder, "--json")["versions"]] == [(2, 2)]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("}\n", "}"),
        lambda text: "".join(
            json.dumps({"log": line, "time": "2026-08-20T12:00:00Z"}) + "\n" for line in text.split("\n")
        ),
    ],
)
def test_other_forms_of_the_log_give_the_same_cycles(imported, change):
    result = imported(change(LOG.read_text()))
    assert (result["added"], result["skipped"]) == (8, 0)


def test_a_damaged_record_is_located_and_costs_no_other(imported):
    bad = [RECORD[:200], RECORD.replace("4974.219", "NaN"), 'MX_REFIT_TIMING {"version":1}']
    result = imported("\n".join([*bad, RECORD]).encode() + b"\n\xff\xfe\n")
    assert (result["added"], [problem["line"] for problem in result["problems"]]) == (1, [1, 2, 3])


def test_a_log_with_no_records_or_no_log_is_an_error(imported, cli, folder):
    assert "no MX_REFIT_TIMING records" in imported("MX_REFIT_TIMING is enabled\n", code=2)
    assert "No such file" in cli("import", "missing.log", "--output-dir", folder, code=2)


def test_a_log_is_read_once_so_it_may_be_a_pipe(cli, folder):
    logs = [DATA / "refit.log", DATA / "event_EXPORT_TRAIN_STATE.log"]
    with subprocess.Popen(["cat", *logs], stdout=subprocess.PIPE) as cat:
        piped = cli("import", f"/dev/fd/{cat.stdout.fileno()}", "--output-dir", folder, "--json")
    assert piped["read"] > 0 and piped["train"]["events"] > 0
