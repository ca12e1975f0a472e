"""What a process says about itself on its spans."""

import re
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from opentelemetry.sdk.resources import OTELResourceDetector

from otel_rl_exporters.format import attributes as names
from otel_rl_exporters.format.values import Attributes, clean_attributes
from otel_rl_exporters.guard import Guard
from otel_rl_exporters.jsonl.processor import process_attributes
from otel_rl_trace.tracing import git, rank

DEFAULT_SERVICE_NAME = "otel-rl-trace"

resource_attributes: list[Callable[[], Mapping[str, Any]]] = []

_NUMBERED = re.compile(r"(\w*Process-[\d:]+)?")
_guard = Guard("describing this process")


class ProcessDescription:
    """Call it for the resource attributes. Some change, as after a fork or once Ray has named an actor."""

    def __init__(self, service_name: str | None, run_id: str, launch_id: str) -> None:
        self._fixed: dict[str, Any] = {
            names.SERVICE_NAME: DEFAULT_SERVICE_NAME,
            "telemetry.sdk.name": "opentelemetry",
            "telemetry.sdk.language": "python",
            "telemetry.distro.name": DEFAULT_SERVICE_NAME,
            "telemetry.distro.version": version(),
        }
        with _guard:
            self._fixed.update(OTELResourceDetector().detect().attributes)
        if service_name:
            self._fixed[names.SERVICE_NAME] = service_name
        self._fixed[names.RUN_ID] = run_id
        self._fixed[names.LAUNCH_ID] = launch_id

    def __call__(self) -> Attributes:
        self._fixed |= git.attributes()  # its variable is gone before the closing record
        found = self._fixed | process_attributes()
        parts: list[Callable[[], Mapping[str, Any]]] = [rank.attributes, _title]
        for more in parts + resource_attributes:
            with _guard:
                found.update(more())
        return clean_attributes(found)


def _title() -> dict[str, Any]:
    """The name of a child of `multiprocessing`, unless that only numbers it."""
    process = sys.modules.get("multiprocessing.process")
    name = str(process.current_process().name) if process and process.parent_process() else ""
    return {} if _NUMBERED.fullmatch(name) else {names.PROCESS_TITLE: name}


@lru_cache(maxsize=1)
def version() -> str:
    """This package's version."""
    from importlib import metadata  # slow to import

    try:
        return metadata.version("otel-rl-trace")
    except metadata.PackageNotFoundError:  # shipped to a worker as plain modules
        return "unknown"
