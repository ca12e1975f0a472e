"""What runs on the nodes. It may use the standard library alone."""

import os
import shutil
import time
from typing import Any


def clock() -> float:
    return time.time()


def sizes(folder: str) -> dict[str, int]:
    if not os.path.isdir(folder):
        return {}
    return {entry.name: entry.stat().st_size for entry in os.scandir(folder) if entry.is_file()}


def chunk(folder: str, name: str, offset: int, size: int) -> bytes:
    with open(os.path.join(folder, name), "rb") as file:
        file.seek(offset)
        return file.read(size)


def inspect(
    folder: str | None, marker: str, destination: tuple[str, str, dict[str, str]] | None
) -> dict[str, Any]:
    """What `doctor` asks of a node. It leaves `marker` in the folder, for the others to look for."""
    found: dict[str, Any] = {}
    if folder is not None:
        try:
            os.makedirs(folder, exist_ok=True)
            with open(os.path.join(folder, marker), "w") as file:
                file.write("x")
            disk = shutil.disk_usage(folder)
            found["free_mb"], found["disk_mb"] = disk.free >> 20, disk.total >> 20
        except OSError as error:
            found["folder_error"] = error.strerror
    try:
        found["version"] = __import__("otel_rl_trace.tracing.pipeline", fromlist=["version"]).version()
    except Exception as error:
        return found | {"import_error": repr(error)}
    if destination is not None:
        otlp = __import__("otel_rl_exporters.otlp", fromlist=["OtlpClient"])
        found["collector_error"] = otlp.OtlpClient(otlp.Destination(*destination), timeout_s=3).send([])
    return found


def remove(folder: str, name: str) -> None:
    if os.path.exists(path := os.path.join(folder, name)):
        os.unlink(path)
