"""Checks that tracing would work on every node, and says how to mend what would not."""

import ipaddress
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from otel_rl_exporters.otlp import Destination, find_destination
from otel_rl_exporters.shards import default_floor_bytes
from otel_rl_trace.analysis.results import Data as Row
from otel_rl_trace.cluster import probes
from otel_rl_trace.cluster.nodes import Node, Unreachable
from otel_rl_trace.tracing import environment
from otel_rl_trace.tracing.config import TraceConfig
from otel_rl_trace.tracing.pipeline import version

_Call = Callable[..., Any]


def settings(config: TraceConfig) -> list[Row]:
    rows = []
    for field in TraceConfig.model_fields:
        value = getattr(config, field)
        if field == "otlp_headers" and value:
            value = ", ".join(f"{name}=***" for name in value)
        elif field == "otlp_endpoint" and value:
            value = str(Destination(value, "grpc")).removesuffix(" (grpc)")
        rows.append({"setting": field, "value": value, "source": environment.source_of(field)})
    if (destination := _destination(config)) is not None:
        standard = [
            name for name in os.environ if name.startswith("OTEL_EXPORTER_OTLP") and "ENDPOINT" in name
        ]
        source = (
            environment.source_of("otlp_endpoint")
            if config.otlp_endpoint
            else max(standard, default="default")
        )
        rows.append({"setting": "(OTLP goes to)", "value": str(destination), "source": source})
    return rows


def examine(config: TraceConfig, cluster: list[Node] | None) -> Row:
    """With no cluster, this host alone."""
    folder, destination = config.output_dir and str(config.output_dir), _destination(config)
    places: dict[str, _Call] = {socket.gethostname(): lambda function, *args: function(*args)}
    if cluster is not None:
        places = {str(node): node.call for node in cluster if node.alive}
    markers = {name: f".doctor-{os.urandom(6).hex()}" for name in places}
    plain = destination and (destination.endpoint, destination.protocol, dict(destination.headers))

    def inspect(name: str) -> Row:
        try:
            return {"node": name, **places[name](probes.inspect, folder, markers[name], plain)}
        except Unreachable as error:
            return {"node": name, "unreachable": str(error)}

    with ThreadPoolExecutor(16) as pool:
        rows = list(pool.map(inspect, places))
    writable = [row for row in rows if "free_mb" in row]
    for row in writable:
        with suppress(Unreachable):
            seen = places[row["node"]](probes.sizes, folder)
            row["shared"] = all(markers[other["node"]] in seen for other in writable)
    for row in writable:
        with suppress(Unreachable):
            places[row["node"]](probes.remove, folder, markers[row["node"]])
    problems = _config_problems(config, destination, len(rows)) + [
        p for row in rows for p in _node_problems(row, config, destination)
    ]
    notes = []
    if any(row.get("shared") is False for row in rows):
        notes.append(
            f"The nodes do not share {folder}. Bring their files together with `otel-rl-trace collect`."
        )
    return {"nodes": rows, "problems": problems, "notes": notes}


def function_problems(functions: list[Row]) -> list[Row]:
    missing = (row for row in functions if row["state"] == "not found")
    return [_problem(f"{row['name']} was not found. {row['detail']}", "Correct its name.") for row in missing]


def _destination(config: TraceConfig) -> Destination | None:
    return (
        find_destination(config.otlp_endpoint, config.otlp_protocol, config.plain_headers())
        if config.otlp_enabled
        else None
    )


def _config_problems(config: TraceConfig, destination: Destination | None, nodes: int) -> list[Row]:
    found = []
    if not config.enabled:
        found.append(
            _problem(
                "Tracing is not turned on by this environment.",
                "Set OTEL_RL_TRACE_ENABLED=1, unless your code calls configure_trace, and unset "
                "OTEL_SDK_DISABLED.",
            )
        )
    elif config.output_dir is None and destination is None:
        found.append(
            _problem(
                "Spans would stay in memory.", "Set OTEL_RL_TRACE_OUTPUT_DIR or OTEL_EXPORTER_OTLP_ENDPOINT."
            )
        )
    if nodes > 1 and destination is not None and _is_loopback(destination.endpoint):
        found.append(
            _problem(
                f"The collector's address is loopback, "
                f"which on each of {nodes} nodes means that node itself.",
                "Use an address that all nodes can reach, unless each runs its own collector.",
            )
        )
    return found


def _node_problems(row: Row, config: TraceConfig, destination: Destination | None) -> list[Row]:
    mends = {
        "unreachable": ("cannot run a task", "Look at it in `ray status`."),
        "import_error": (
            "cannot import otel_rl_trace",
            "Install it in that node's image, or in the runtime env.",
        ),
        "folder_error": (
            f"cannot write to {config.output_dir}",
            "Mount that folder there, or choose another.",
        ),
        "collector_error": (
            f"gets no answer from {destination}",
            "Start the collector, or check its port, protocol and headers.",
        ),
    }
    found = [
        _problem(f"{row['node']} {what}: {row[key]}", mend)
        for key, (what, mend) in mends.items()
        if row.get(key)
    ]
    if row.get("version", version()) != version():
        found.append(
            _problem(
                f"{row['node']} has otel-rl-trace {row['version']}, not {version()}.",
                "Install one version everywhere.",
            )
        )
    disk_mb = row.get("disk_mb", 0)
    floor_mb = default_floor_bytes(disk_mb << 20) >> 20 if config.min_free_mb is None else config.min_free_mb
    if disk_mb and row["free_mb"] < floor_mb:
        found.append(
            _problem(
                f"{row['node']} has only {row['free_mb']} MiB free.", "Free some space, or lower min_free_mb."
            )
        )
    return found


def _problem(finding: str, mend: str) -> Row:
    return {"finding": finding, "mend": mend}


def _is_loopback(endpoint: str) -> bool:
    host = ""
    with suppress(ValueError):
        host = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}").hostname or ""
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost"
