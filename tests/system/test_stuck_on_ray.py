"""`stuck` on a real Ray Train run."""

import json

import pytest


@pytest.mark.thorough
def test_a_rank_that_stays_in_a_phase_is_listed_and_the_finished_run_gets_no_warning(
    cluster, folder, tmp_path, cli
):
    cluster.run("hung_train_rank.py", folder, tmp_path / "answer")
    listed = json.loads((tmp_path / "answer").read_text())
    assert [(row["what"], row["stage"], row["blamed"]) for row in listed] == [
        ("Train worker rank 1", "load_batch", True)
    ]
    assert [each for each in cli("report", folder, "--json")["diagnoses"] if each["severity"] != "info"] == []
