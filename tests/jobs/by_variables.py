"""A job that never configures tracing. Its variables are set on the job, as `ray job submit` would."""

import os
import sys

import ray

ray.init(runtime_env={"env_vars": {k: v for k, v in os.environ.items() if k.startswith("OTEL_")}})


@ray.remote
class Worker:
    def work(self, spans):
        import otel_rl_trace as rl

        with rl.trace_span([{"uid": uid} for uid in range(spans)], "work"):
            pass


def main():
    import otel_rl_trace as rl

    spans, ending = int(sys.argv[1]), sys.argv[2]
    workers = [Worker.remote() for _ in range(2)]
    ray.get([worker.work.remote(1) for worker in workers])
    if ending != "silent driver":
        rl.trace_event({"uid": 0}, "driver")
    ray.get([worker.work.remote(spans) for worker in workers])
    if ending == "kill":
        ray.kill(workers[0])
    if ending == "shutdown":
        ray.shutdown()
    return None if ending == "out of scope" else workers


still_alive = main()
