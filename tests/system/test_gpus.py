import pytest

from otel_rl_trace.analysis import Run
from support.common import script


def test_the_driver_records_its_clusters_gpus_and_leaves_no_thread_behind(folder):
    code = f"""
        import threading, time
        import otel_rl_trace as rl
        from otel_rl_trace.demo.cluster import private_ray

        rl.configure_trace(rl.TraceConfig(enabled=True, output_dir={str(folder)!r}, min_free_mb=0))
        with private_ray(num_cpus=0, num_gpus=6):  # Ray takes the number on trust
            with rl.trace_step(0):
                time.sleep(0.1)
        print(sum("gpus" in thread.name for thread in threading.enumerate()))
    """
    done = script(code)
    assert done.stdout == "0\n" and "otel-rl-trace:" not in done.stderr
    with Run.open(folder) as run:
        budget = run.steps()["budget"]
    assert (budget["gpus"], budget["gpu_hours"]) == (6, pytest.approx(6 * budget["wall_s"] / 3600))
