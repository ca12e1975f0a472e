"""Against the real ModelExpress 0.7.0, in an environment of its own."""

import pytest

from otel_rl_trace.analysis import Run
from support.common import ROOT, ends, name_of, python, script, tracing_on
from support.programs import environment_python

JOBS = ROOT / "tests" / "jobs"
SPANS = ["refit.control_discovery", "refit.wire_transfer", "refit.installation", "refit.cycle"]


def test_the_same_calls_on_the_same_clock_give_the_same_record_and_spans(folder):
    python(JOBS / "modelexpress_parity.py", folder, executable=environment_python("modelexpress"))
    by_cycle = Run.open(folder).sql(
        """SELECT cycle.attrs ->> 'rl.refit.version' AS seed,
            list_sort(list((stage.name, stage.outcome, stage.attrs::VARCHAR))) AS stages
        FROM spans cycle LEFT JOIN spans stage ON stage.parent_id = cycle.span_id
        WHERE cycle.name = 'refit.cycle' GROUP BY seed, cycle.span_id ORDER BY seed"""
    )
    assert len(by_cycle) == 1000 and by_cycle[::2] == by_cycle[1::2]
    assert sum(len(cycle["stages"]) for cycle in by_cycle) > 3000


@pytest.mark.parametrize("order", ["before", "after", "never", "before and by variable"])
def test_a_modelexpress_job_is_traced_once_however_it_meets_us(folder, order):
    env = tracing_on(folder) if order in ("never", "before and by variable") else {}
    arguments = (JOBS / "modelexpress_job.py", order.split()[0], folder)
    done = python(*arguments, env=env, executable=environment_python("modelexpress"))
    assert [name_of(line) for line in ends(folder)] == SPANS
    assert "rl.refit.paused_s" in ends(folder)[-1]["otel"]["attrs"]
    assert done.stdout.count('MX_REFIT_TIMING {"backend":"rl_generator","version":"v1","rank":3') == 1


@pytest.mark.thorough
def test_a_ray_worker_that_never_imports_us_is_traced(cluster, folder):
    cluster.run("modelexpress_job.py", "worker", folder, executable=environment_python("modelexpress"))
    assert [name_of(line) for line in ends(folder)] == SPANS


@pytest.mark.parametrize(("switch", "loaded"), [("", []), ("0", []), ("1", ["otel_rl_trace_startup"])])
def test_the_start_up_line_loads_next_to_nothing(switch, loaded):
    code = (
        "import sys; print([name for name in sys.modules if name.startswith(('otel_rl', 'opentelemetry'))])"
    )
    assert script(code, env={"OTEL_RL_TRACE_ENABLED": switch}).stdout.strip() == str(loaded)
