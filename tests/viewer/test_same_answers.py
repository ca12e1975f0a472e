"""The viewer and the commands, asked about the same runs and scopes."""

import shutil
from contextlib import closing

import pytest

from otel_rl_trace.analysis import Run
from otel_rl_trace.viewer.settings import Settings
from otel_rl_trace.viewer.views import Views
from support.common import DATA
from support.runs import restarted_run

pytestmark = pytest.mark.slow


def alike(value):
    """Sums are made in parallel, so their last digits vary."""
    if isinstance(value, dict):
        return {key: alike(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(alike, value))
    return pytest.approx(value, abs=1e-6) if isinstance(value, float) else value


def said(answer):
    return [(each["code"], each["severity"], each["culprits"]) for each in answer["diagnoses"]]


def without(rows, key):
    return [{name: value for name, value in row.items() if name != key} for row in rows]


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    folder = shutil.copytree(DATA / "released" / "shards", tmp_path_factory.mktemp("same") / "traces")
    with closing(Views(Settings(str(restarted_run(folder, run="restarted"))))) as views:
        yield folder, views


@pytest.mark.parametrize(
    ("run", "scope"),
    [("run", "all"), ("run", "1"), ("restarted", "all"), ("restarted", "latest"), ("restarted", "3")],
)
def test_each_view_gives_its_commands_answer(two_runs, run, scope):
    folder, views = two_runs
    view = {name: views.get(name, scope, "", run)["view"] for name in ("now", "steps", "hotspots", "refit")}
    step = view["steps"]["step"]["step"]
    with Run.open(folder, run=run) as whole, Run.open(folder, run=run, steps=step) as one:
        # The latest step's totals are its own, and its diagnoses are the run's.
        counted = whole if scope == "all" else one
        diagnosed = whole if scope in ("all", "latest") else one
        report, stuck, tables = diagnosed.report(), whole.stuck(), counted.report()
        assert view["now"]["counts"] == stuck["counts"] and view["now"]["totals"] == tables["totals"]
        assert [row["span_id"] for row in view["now"]["open"]] == [row["span_id"] for row in stuck["stuck"]]
        others = [each for each in said(report) if each not in said(diagnosed.stuck())]
        assert sorted(said(view["now"]), key=str) == sorted(said(stuck) + others, key=str)
        assert without(view["hotspots"]["stages"], "bins") == alike(report["stages"])
        assert view["hotspots"]["errors"] == report["errors"]
        assert (view["hotspots"]["workers"], view["hotspots"]["waste"]) == tuple(
            alike([report["workers"], report["waste"]])
        )
        steps = whole.steps()["steps"]
        assert view["steps"]["findings"] == diagnosed.steps()["findings"]
        columns = [[row["launch"], row["step"], row["duration_s"]] for row in view["steps"]["steps"]]
        assert columns == alike([[row["launch"], row["step"], row["duration_s"]] for row in steps])
        assert view["steps"]["step"] == alike([row for row in steps if row["step"] == step][-1])
        refits = diagnosed.refits()
        assert without(view["refit"]["versions"], "key") == alike(refits["versions"])
        assert view["refit"]["findings"] == refits["findings"]
        straggler = view["steps"]["step"]["straggler"]["rollout"]
        assert views.get("rollout", scope, straggler, run)["view"]["rollout"] == alike(whole.show(straggler))
