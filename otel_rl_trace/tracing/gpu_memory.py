"""torch's count of GPU memory over a phase. It waits for no device, and resets no peak of the job's."""

import sys
from functools import cache
from typing import Any

from otel_rl_exporters.format import attributes as names
from otel_rl_exporters.guard import Guard

_guard = Guard("reading torch's memory statistics")


def reading() -> dict[str, Any]:
    """Empty unless the job has begun to use a GPU."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not getattr(cuda, "_initialized", False):
        return {}
    with _guard:
        device = cuda.current_device()
        counts = cuda.memory_stats_as_nested_dict(device)
        if counts and (reserved := counts["reserved_bytes"]["all"]["current"]):
            allocated = counts["allocated_bytes"]["all"]
            return {
                names.GPU_UUID: _uuid(device),
                names.GPU_ALLOCATED: allocated["current"],
                names.GPU_RESERVED: reserved,
                names.GPU_PEAK: allocated["peak"],
            }
    return {}


def since(peak_before: int | None) -> dict[str, Any]:
    """The attributes of a phase that ends now. A peak that has not moved was not reached in it."""
    found = reading()
    if found and found[names.GPU_PEAK] == peak_before:
        del found[names.GPU_PEAK]
    return found


@cache
def _uuid(device: int) -> str:
    """As NVML writes it."""
    return f"GPU-{getattr(sys.modules['torch.cuda'].get_device_properties(device), 'uuid', device)}"
