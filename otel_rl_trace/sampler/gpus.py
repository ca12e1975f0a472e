"""This node's GPUs, through NVML. It makes no CUDA context, and so takes no memory on them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml as nvml

from otel_rl_exporters.format.samples import GpuSample

_REASONS = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
_MAX_EVENTS = 64


class Gpus:
    """With no driver, it has none."""

    def __init__(self) -> None:
        self._handles: dict[int, Any] = {}
        self._events = None
        with suppress(nvml.NVMLError):
            nvml.nvmlInit()
            for index in range(nvml.nvmlDeviceGetCount()):
                with suppress(nvml.NVMLError):  # it is another job's
                    self._handles[index] = nvml.nvmlDeviceGetHandleByIndex(index)
            self._events = nvml.nvmlEventSetCreate()
        self._uuids = {index: _ask(nvml.nvmlDeviceGetUUID, each) for index, each in self._handles.items()}
        for handle in self._handles.values() if self._events else ():
            _ask(nvml.nvmlDeviceRegisterEvents, handle, nvml.nvmlEventTypeXidCriticalError, self._events)

    def samples(self) -> list[GpuSample]:
        found = {index: self._sample(index, handle) for index, handle in self._handles.items()}
        for _ in range(_MAX_EVENTS if self._events else 0):
            if (event := _ask(nvml.nvmlEventSetWait, self._events, 0)) is None:
                break
            if (sample := found.get(_ask(nvml.nvmlDeviceGetIndex, event.device))) is not None:
                sample.xids = [*sample.xids, event.eventData]
        return list(found.values())

    def _sample(self, index: int, handle: Any) -> GpuSample:
        sample = GpuSample(index, self._uuids[index])
        try:
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            sample.used_bytes, sample.total_bytes = memory.used, memory.total
        except nvml.NVMLError as error:
            sample.is_lost = error.value == nvml.NVML_ERROR_GPU_IS_LOST
        if (use := _ask(nvml.nvmlDeviceGetUtilizationRates, handle)) is not None:
            sample.busy = use.gpu / 100
        processes = _ask(nvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
        sample.processes = {each.pid: each.usedGpuMemory for each in processes}
        sample.clock_mhz = _ask(nvml.nvmlDeviceGetClockInfo, handle, nvml.NVML_CLOCK_SM)
        sample.max_clock_mhz = _ask(nvml.nvmlDeviceGetMaxClockInfo, handle, nvml.NVML_CLOCK_SM)
        sample.celsius = _ask(nvml.nvmlDeviceGetTemperature, handle, nvml.NVML_TEMPERATURE_GPU)
        reasons = _ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) or 0
        sample.throttled = sorted({name for bit, name in _REASONS.items() if reasons & bit})
        kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        sample.ecc_errors = _ask(nvml.nvmlDeviceGetTotalEccErrors, handle, *kind) or 0
        return sample


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    """None for what this GPU or driver cannot say, as under MIG."""
    with suppress(nvml.NVMLError):
        return function(*arguments)
    return None
