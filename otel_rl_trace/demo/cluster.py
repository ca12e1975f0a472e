"""A Ray cluster that belongs to this process and talks to loopback alone."""

import logging
import os
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from otel_rl_trace.config.environment import Exported

_LONGEST_TEMP_PATH = 24  # Ray's socket paths must fit 107 bytes


def loopback_environment(home: Path) -> dict[str, str]:
    """Without these Ray reports usage, asks cloud metadata services and probes a public address."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # or workers would lose `pip install --user` with HOME
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled:",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }


def short_temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    parent = tempfile.gettempdir()
    if len(parent) > _LONGEST_TEMP_PATH:
        parent = "/tmp"
    return tempfile.TemporaryDirectory(prefix="ray", dir=parent, ignore_cleanup_errors=True)


@contextmanager
def private_ray(**options: Any) -> Iterator[None]:
    """Start a cluster, and end it and remove its files afterwards. Keywords go to `ray.init`."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray reads its network settings at import, so start the private cluster first")
    with short_temporary_folder() as folder:
        exported = Exported(loopback_environment(Path(folder)))
        try:
            import ray

            defaults = {
                "address": "local",
                "num_cpus": 2,
                "num_gpus": 0,
                "resources": {"TPU": 0},
                "object_store_memory": 200 * 2**20,
                "include_dashboard": False,
                "dashboard_host": "127.0.0.1",
                "logging_level": logging.ERROR,
                "_node_ip_address": "127.0.0.1",
                "_temp_dir": os.path.join(folder, "t"),
            }
            try:
                ray.init(**defaults | options)
                yield
            finally:
                ray.shutdown()
        finally:
            exported.undo()
