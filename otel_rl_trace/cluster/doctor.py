"""Checks that tracing would work on every node, and says how to fix what would not."""

import ipaddress
import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from otel_rl_exporters.jsonl.shards import default_floor_bytes
from otel_rl_exporters.otlp import variables
from otel_rl_exporters.otlp.destination import Destination, find_destination
from otel_rl_trace.analysis.results import Data
from otel_rl_trace.cluster import probes
from otel_rl_trace.cluster.nodes import Node, Unreachable
from otel_rl_trace.config import environment
from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.integrations.installed import Framework
from otel_rl_trace.tracing.resource import version

_Call = Callable[..., Any]


class Setting(Struct):
    """One setting, as this environment gives it."""

    setting: str  # its name in `TraceConfig`
    value: object  # its value, with secrets hidden
    source: str  # the environment variable that sets it, or `default`


class Fault(Struct):
    """Something that would keep tracing from working, and what to do about it."""

    finding: str  # what is wrong, as a sentence
    mend: str  # how to fix it


class Checkup(Struct):
    """Whether tracing would work, on each node."""

    config: list[Setting]  # the settings that this environment gives
    functions: list[Data]  # the `name`, `stage`, `state` and `detail` of each function that is to be traced
    # each `node`, with what could be learned of it: `version`, `free_mb`, `disk_mb`, `shared`, `file_system`,
    # `network_disk` and `bucket_driver`; or the messages `unreachable`, `import_error`, `folder_error` and
    # `collector_error`
    nodes: list[Data]
    problems: list[Fault]  # what would keep tracing from working; with any, the command exits 1
    notes: list[str]  # sentences on what is good to know, and no problem
    frameworks: list[Framework] = []  # each framework that can be traced, those on this host first


def examine(config: TraceConfig, functions: list[Data], cluster: list[Node] | None) -> Checkup:
    """Check each live node of the cluster, or with none this host alone."""
    destination = None
    if config.otlp_enabled:
        destination = find_destination(config.otlp_endpoint, config.otlp_protocol, config.plain_headers())
    callers: dict[str, _Call] = {socket.gethostname(): lambda function, *args: function(*args)}
    if cluster is not None:
        callers = {str(node): node.call for node in cluster if node.alive}
    folder = str(config.output_dir) if config.output_dir else None
    nodes = _inspect_nodes(callers, folder, destination)

    problems = list(_config_faults(config, destination, len(nodes)))
    for node in nodes:
        problems += _node_faults(node, config, destination)
    for function in functions:
        if function["state"] == "not found":
            finding = f"{function['name']} was not found. {function['detail']}"
            problems.append(Fault(finding, "Correct its name."))
        elif function["state"] == "does not match":
            finding = f"{function['name']} would not be traced in full: {function['detail']}"
            problems.append(Fault(finding, "Use a version that the integration is written for."))
    notes = []
    if any(node.get("shared") is False for node in nodes):
        notes.append(
            f"The nodes do not share {folder}. Bring their files together with `otel-rl-trace collect`."
        )
    if kinds := sorted({node["file_system"] for node in nodes if node.get("network_disk")}):
        notes.append(
            f"{folder} is on a network disk ({', '.join(kinds)}), so the default write mode, `auto`, "
            "writes in the background."
        )
    return Checkup(list(_settings(config, destination)), functions, nodes, problems, notes)


def _settings(config: TraceConfig, destination: Destination | None) -> Iterator[Setting]:
    """Each with where its value came from, and with no secret."""
    for field in TraceConfig.model_fields:
        value = getattr(config, field)
        if field == "otlp_headers" and value:
            value = ", ".join(f"{name}=***" for name in value)
        elif field == "otlp_endpoint" and value:
            value = Destination(value, "grpc").address
        yield Setting(field, value, environment.source_of(field))
    if destination is not None:
        source = next((name for name, _ in variables.given("ENDPOINT")), "default")
        if config.otlp_endpoint:
            source = environment.source_of("otlp_endpoint")
        yield Setting("(OTLP goes to)", str(destination), source)


def _inspect_nodes(
    callers: dict[str, _Call], folder: str | None, destination: Destination | None
) -> list[Data]:
    """Each node leaves a marker in the folder. One that then sees all the markers shares it."""
    markers = {name: f".doctor-{os.urandom(6).hex()}" for name in callers}
    plain = destination and (destination.endpoint, destination.protocol, dict(destination.headers))

    def inspect(name: str) -> Data:
        try:
            return {"node": name, **callers[name](probes.inspect, folder, markers[name], plain)}
        except Unreachable as error:
            return {"node": name, "unreachable": str(error)}

    with ThreadPoolExecutor(16) as pool:
        nodes = list(pool.map(inspect, callers))
    writable = {node["node"]: node for node in nodes if "free_mb" in node}
    for name, node in writable.items():
        with suppress(Unreachable):
            seen = callers[name](probes.sizes, folder)
            node["shared"] = all(markers[other] in seen for other in writable)
    for name in writable:
        with suppress(Unreachable):
            callers[name](probes.remove, folder, markers[name])
    return nodes


def _config_faults(config: TraceConfig, destination: Destination | None, nodes: int) -> Iterator[Fault]:
    if not config.enabled:
        yield Fault(
            "Tracing is off in this environment.",
            "Start the job with `otel-rl-trace run`, set OTEL_RL_TRACE_ENABLED=1, or call configure_trace. "
            "OTEL_SDK_DISABLED must not be true.",
        )
    elif config.output_dir is None and destination is None:
        yield Fault(
            "Spans would stay in memory, since no folder or collector is set.",
            "Set OTEL_RL_TRACE_OUTPUT_DIR or OTEL_EXPORTER_OTLP_ENDPOINT.",
        )
    if nodes > 1 and destination is not None and _is_loopback(destination.endpoint):
        yield Fault(
            f"The collector's address is loopback, which on each of {nodes} nodes means that node itself.",
            "Use an address that all nodes can reach, unless each runs its own collector.",
        )


def _node_faults(node: Data, config: TraceConfig, destination: Destination | None) -> Iterator[Fault]:
    name = node["node"]
    if error := node.get("unreachable"):
        yield Fault(f"{name} cannot run a task: {error}", "Look at it in `ray status`.")
    if error := node.get("import_error"):
        mend = "Install it in that node's image, or in the runtime env."
        yield Fault(f"{name} cannot import otel_rl_trace: {error}", mend)
    if error := node.get("folder_error"):
        mend = "Mount that folder there, or choose another."
        yield Fault(f"{name} cannot write to {config.output_dir}: {error}", mend)
    if driver := node.get("bucket_driver"):
        yield Fault(
            f"On {name}, {config.output_dir} is a bucket mounted by {driver}, which shows a file only once "
            "it is closed. `stuck` could not follow the job, and a killed process's trace may be lost.",
            "Write to a local or NFS folder, and copy that to the bucket.",
        )
    if error := node.get("collector_error"):
        mend = "Start the collector, or check its port, protocol and headers."
        yield Fault(f"{name} cannot send spans to {destination}: {error}", mend)
    if node.get("version", version()) != version():
        finding = f"{name} has otel-rl-trace {node['version']}, not {version()}."
        yield Fault(finding, "Install one version everywhere.")
    if disk_mb := node.get("disk_mb"):
        floor_mb = config.min_free_mb
        if floor_mb is None:
            floor_mb = default_floor_bytes(disk_mb << 20) >> 20
        if node["free_mb"] < floor_mb:
            finding = f"{name} has only {node['free_mb']} MiB free."
            yield Fault(finding, "Free some space, or lower min_free_mb.")


def _is_loopback(endpoint: str) -> bool:
    host = ""
    with suppress(ValueError):
        host = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}").hostname or ""
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost"
