"""One OTLP request over gRPC."""

import os
import re
from contextlib import suppress
from typing import Protocol
from urllib.parse import urlsplit

from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from requests.utils import should_bypass_proxies

from otel_rl_exporters.guard import warn_once
from otel_rl_exporters.otlp import variables
from otel_rl_exporters.otlp.answer import Answer, acceptance
from otel_rl_exporters.otlp.destination import Destination
from otel_rl_exporters.otlp.grpc_call import CODES, Http2Caller, Result

_RETRYABLE = {"ABORTED", "CANCELLED", "DATA_LOSS", "DEADLINE_EXCEEDED", "OUT_OF_RANGE", "UNAVAILABLE"}
_RETRYABLE_VARIABLE = "OTEL_PYTHON_EXPORTER_OTLP_GRPC_RETRYABLE_ERROR_CODES"
_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]+)?")
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_TLS_VARIABLES = ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "GRPC_SSL_CIPHER_SUITES")


class _Caller(Protocol):
    def call(self, body: bytes, timeout_s: float) -> Result: ...

    def after_fork(self) -> None: ...


class GrpcTransport:
    def __init__(self, destination: Destination) -> None:
        self._caller = _caller(destination)
        self._retryable = _retryable_codes()

    def post(self, body: bytes, timeout_s: float) -> Answer:
        result = self._caller.call(body, timeout_s)
        if result.code == "OK":
            partial = ExportTraceServiceResponse.FromString(result.reply).partial_success
            return acceptance(partial.rejected_spans, partial.error_message)
        pause_s = _retry_delay_s(result.trailers)
        can_recover = result.code == "RESOURCE_EXHAUSTED" and pause_s is not None
        retryable = result.code in self._retryable or can_recover
        return Answer(
            False, f"gRPC {result.code}", result.details, retryable=retryable, pause_s=pause_s or 0.0
        )

    def after_fork(self) -> None:
        self._caller.after_fork()


def _caller(destination: Destination) -> _Caller:
    target = _target(destination.address)
    is_secure = _is_secure(destination.address)
    headers = _checked(destination.all_headers())
    provided = variables.provided_credentials("GRPC") if is_secure else None
    has_own_tls = provided is not None or (is_secure and any(map(os.getenv, _TLS_VARIABLES)))
    if _HOST_AND_PORT.fullmatch(target) and not has_own_tls and not _is_behind_proxy(target):
        return Http2Caller(target, is_secure, headers)
    from otel_rl_exporters.otlp.grpc_library import LibraryCaller

    return LibraryCaller(target, is_secure, headers, provided)


def _is_behind_proxy(target: str) -> bool:
    if not any(map(os.getenv, _PROXY_VARIABLES)):
        return False
    return not should_bypass_proxies(f"http://{target}", os.getenv("no_grpc_proxy"))  # noqa: SIM112


def _retry_delay_s(trailers: dict[str, bytes]) -> float | None:
    """The server's `RetryInfo`, which is in its status or, from some servers, in a trailer of its own."""
    with suppress(DecodeError):
        details = Status.FromString(trailers.get("grpc-status-details-bin", b"")).details
        found = [detail.value for detail in details if detail.Is(RetryInfo.DESCRIPTOR)]
        data = next(iter(found), trailers.get("google.rpc.retryinfo-bin"))
        if data is not None:
            delay = RetryInfo.FromString(data).retry_delay
            return float(delay.seconds + delay.nanos / 1e9)
    return None


def _target(address: str) -> str:
    """`host:port` for a URL. gRPC's own forms, such as `unix:///path`, stay as they are."""
    url = urlsplit(address)
    if url.netloc and (url.scheme in ("http", "https") or not url.path.strip("/")):
        return url.netloc
    return address


def _is_secure(address: str) -> bool:
    scheme = address.lower().partition("://")[0]
    if scheme in ("http", "https"):
        return scheme == "https"
    return variables.choice("INSECURE", ("true", "false")) != "true"


def _checked(headers: dict[str, str]) -> dict[str, str]:
    """Checked here, since the libraries would print the value."""
    for name, value in headers.items():
        if not (re.fullmatch(r"[0-9a-z_.-]+", name) and re.fullmatch(r"[ -~]*", value)):
            raise ValueError(f"the header {name} has a character that gRPC does not allow")
    return headers


def _retryable_codes() -> set[str]:
    codes = {code.strip().upper() for code in os.getenv(_RETRYABLE_VARIABLE, "").split(",")} - {""}
    if not codes <= set(CODES):
        warn_once(f"{_RETRYABLE_VARIABLE} is ignored: it must be names of gRPC status codes.")
        return _RETRYABLE
    return codes or _RETRYABLE
