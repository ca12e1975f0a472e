"""Profile one actor with Nsight Systems. Its spans become NVTX ranges. It needs `nsys` on the node.

pip install ".[nvtx]"
python examples/ray_nsight.py [FOLDER]
otel-rl-trace show gsm8k:1 [FOLDER]    # says where the profile is
"""

import sys
import time

import ray

from otel_rl_trace import TraceConfig, configure_trace, trace_function, trace_runtime_env

configure_trace(TraceConfig(enabled=True, output_dir=sys.argv[1] if len(sys.argv) > 1 else "traces"))
ray.init()


@ray.remote(runtime_env=trace_runtime_env(nsight="default"))
class Engine:
    @trace_function("engine.generate")
    def generate(self, sample):
        time.sleep(0.05)


engine = Engine.remote()
ray.get(engine.generate.remote({"task_name": "gsm8k", "uid": 1}))
