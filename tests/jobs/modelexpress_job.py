"""A refit as ModelExpress's client does it: staged, paused, then applied."""

import logging
import sys

order, folder = sys.argv[1:]


def configure():
    import otel_rl_trace as rl

    rl.configure_trace(rl.TraceConfig(enabled=True, output_dir=folder, min_free_mb=0))


def refit():
    from modelexpress.refit import timing
    from modelexpress_rl import timing as cycles

    if order == "after":
        configure()
    logging.basicConfig(level="INFO", stream=sys.stdout)
    cycle = cycles.start_cycle(version_id="v1", rank=3)
    with cycles.active(cycle):
        with timing.refit_span("control_discovery"):
            pass
        timing.add_refit_duration("wire_transfer", 0.001)
    with cycles.active(cycle), timing.refit_span("installation"):
        pass
    for _ in range(2):
        cycles.emit(cycle, logging.getLogger("mx"))


if order == "before":
    configure()
if order == "worker":
    import ray

    variables = {
        "OTEL_RL_TRACE_ENABLED": "1",
        "OTEL_RL_TRACE_OUTPUT_DIR": folder,
        "OTEL_RL_TRACE_MIN_FREE_MB": "0",
    }
    ray.init(runtime_env={"env_vars": variables, "py_executable": sys.executable})
    ray.get(ray.remote(refit).remote())
else:
    refit()
