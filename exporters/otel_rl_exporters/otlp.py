"""Builds the official OTLP exporter, and keeps it from logging secrets or using the global `random`."""

import logging
import os
import random
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote, urlsplit

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from otel_rl_exporters.guard import warn_once
from otel_rl_exporters.values import clean_error, describe_error

Protocol = Literal["grpc", "http/protobuf"]

HEADER_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "OTEL_EXPORTER_OTLP_HEADERS")
_GRPC_PORT, _HTTP_PORT = 4317, 4318
_PACKAGES = ("opentelemetry.exporter.", "opentelemetry.util.re")


@dataclass(frozen=True)
class Destination:
    endpoint: str = field(repr=False)
    protocol: Protocol
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        # A URL's user part and query can hold a token.
        return re.sub(r"(?<=//)[^/]*@|\?.*", "", self.endpoint) + f" ({self.protocol})"


def find_destination(
    endpoint: str | None = None, protocol: Protocol | None = None, headers: Mapping[str, str] | None = None
) -> Destination | None:
    """Where OTLP goes: the arguments, then the standard variables. None when it is not asked for."""
    exporters = {name.strip().lower() for name in os.getenv("OTEL_TRACES_EXPORTER", "").split(",")} - {""}
    wants_otlp = any(name.startswith("otlp") for name in exporters)
    if not endpoint and exporters and not wants_otlp:
        return None
    exact = None if endpoint else os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "").strip()
    url = endpoint or exact or os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT", "").strip()
    if not url and not wants_otlp:
        return None
    if protocol is None:
        protocol = _protocol_from_environment()
    if protocol is None:
        grpc = re.search(rf":{_GRPC_PORT}/?$", url) or "otlp_proto_grpc" in exporters
        protocol = "grpc" if grpc else "http/protobuf"
    url = url or f"http://localhost:{_GRPC_PORT if protocol == 'grpc' else _HTTP_PORT}"
    if protocol != "grpc":
        url = url if "://" in url else f"http://{url}"
        if not exact and not url.endswith("/v1/traces"):
            url = url.rstrip("/") + "/v1/traces"
    return Destination(url, protocol, dict(headers or {}))


def _protocol_from_environment() -> Protocol | None:
    for variable in ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"):
        value = os.getenv(variable, "").strip().lower()
        if value == "grpc":
            return "grpc"
        if value == "http/protobuf":
            return "http/protobuf"
        if value:
            warn_once(f"{variable}={value!r} is ignored: it must be grpc or http/protobuf.")
    return None


class OtlpClient:
    """The official exporter for one destination."""

    def __init__(self, destination: Destination, timeout_s: float | None = None) -> None:
        self.destination = destination
        self._secrets = _secrets(destination)
        with _capture.lines() as complaints:
            self._exporter = _official_exporter(destination, timeout_s)
        if any("header" in line.lower() for line in complaints):
            warn_once("OTEL_EXPORTER_OTLP_HEADERS has an entry that is not name=value; it is ignored.")
        elif complaints:
            warn_once(f"the OTLP exporter says: {self._redacted(complaints[0])}")

    def send(self, spans: Sequence[ReadableSpan]) -> str | None:
        """Send one batch, with the exporter's own retries. Returns why it failed, or None."""
        with _capture.lines() as complaints:
            try:
                if self._exporter.export(spans) is SpanExportResult.SUCCESS:
                    return None
            except Exception as error:
                complaints.insert(0, describe_error(error))
        return self._redacted(complaints[0]) if complaints else "no reason given"

    def close(self) -> None:
        with _capture.lines():
            self._exporter.shutdown()

    def _redacted(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return clean_error(text)


def _official_exporter(destination: Destination, timeout_s: float | None) -> SpanExporter:
    exporter: type[SpanExporter]
    if destination.protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as exporter
    else:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as exporter
    _capture.install()
    _give_exporters_their_own_random()
    headers = {name.lower(): value for name, value in destination.headers.items()}
    return exporter(endpoint=destination.endpoint, headers=headers or None, timeout=timeout_s)  # type: ignore[call-arg]


def _give_exporters_their_own_random() -> None:
    """They draw retry jitter from the global generator, which would shift a seeded job's numbers."""
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGES) and vars(module).get("random") is random:
            vars(module)["random"] = random.Random()


def _secrets(destination: Destination) -> list[str]:
    found = list(destination.headers.values())
    for variable in HEADER_VARIABLES:
        for entry in os.getenv(variable, "").split(","):
            value = entry.partition("=")[2].strip()
            found += [value, unquote(value)]
    try:
        url = urlsplit(destination.endpoint)
        found += [url.password or url.username or "", url.query]
    except ValueError:
        found.append(destination.endpoint)
    found += [repr(secret)[1:-1] for secret in found]
    return sorted({secret for secret in found if secret}, key=len, reverse=True)


class _Capture(logging.Filter):
    """Takes the exporters' log lines out of the log, but only those that our calls cause."""

    def __init__(self) -> None:
        super().__init__()
        self._local = threading.local()

    def install(self) -> None:
        for name in list(logging.root.manager.loggerDict):
            if name.startswith(_PACKAGES):
                logging.getLogger(name).addFilter(self)

    @contextmanager
    def lines(self) -> Iterator[list[str]]:
        self._local.lines = []
        try:
            yield self._local.lines
        finally:
            self._local.lines = None

    def filter(self, record: logging.LogRecord) -> bool:
        lines = getattr(self._local, "lines", None)
        if lines is not None and record.levelno >= logging.WARNING:
            lines.append(record.getMessage())
        return lines is None


_capture = _Capture()
