"""Time a weight refit on two ranks, and ask which was slow.

python examples/refit.py [FOLDER]
"""

import logging
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from otel_rl_trace import TraceConfig, close_trace, configure_trace, refit, trace_stats, trace_step
from otel_rl_trace.analysis import Run

logger = logging.getLogger("refit")
WEIGHTS = bytes(2**20)


def update_weights(rank: int, version: int) -> None:
    cycle = refit.start_cycle(version_id=version, rank=rank)
    try:
        with refit.active(cycle):
            refit.set_refit_cold(version == 1)
            with refit.refit_span("wire_transfer"):
                received = bytearray(WEIGHTS)
                time.sleep(0.5 * rank)  # rank 1 stands for one with a slow link
            refit.add_refit_bytes(len(received))
            with refit.refit_span("installation") as metadata:
                metadata["tensors"] = 291
    finally:
        refit.emit(cycle, logger)


folder = sys.argv[1] if len(sys.argv) > 1 else "traces"
configure_trace(TraceConfig(enabled=True, output_dir=folder))
run_id = trace_stats()["run_id"]  # the folder may hold other runs
for step in range(2):
    with trace_step(step), ThreadPoolExecutor() as ranks:
        with refit.refit_phase("drain", version=step + 1):
            time.sleep(0.05)  # wait for the requests in flight
        list(ranks.map(update_weights, range(2), [step + 1] * 2))
close_trace()

with Run.open(folder, run=run_id) as run:
    print(*run.refits()["findings"], sep="\n")
