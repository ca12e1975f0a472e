"""One OTLP request over gRPC."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from otel_rl_exporters.guard import warn_once
from otel_rl_exporters.otlp import variables
from otel_rl_exporters.otlp.answer import USER_AGENT, Answer, acceptance
from otel_rl_exporters.otlp.destination import Destination

_METHOD = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
_RETRYABLE = {"ABORTED", "CANCELLED", "DATA_LOSS", "DEADLINE_EXCEEDED", "OUT_OF_RANGE", "UNAVAILABLE"}
_RETRYABLE_VARIABLE = "OTEL_PYTHON_EXPORTER_OTLP_GRPC_RETRYABLE_ERROR_CODES"
_COMPRESSIONS = {
    "none": grpc.Compression.NoCompression,
    "gzip": grpc.Compression.Gzip,
    "deflate": grpc.Compression.Deflate,
}
# With a pool of its own, a new channel does not inherit the last one's wait before reconnecting.
_OPTIONS = [("grpc.primary_user_agent", USER_AGENT), ("grpc.use_local_subchannel_pool", 1)]


class GrpcTransport:
    def __init__(self, destination: Destination) -> None:
        self._target = _target(destination.address)
        self._metadata = _metadata(destination.all_headers())
        self._compression = _COMPRESSIONS[variables.compression()]
        self._retryable = _retryable_codes()
        self._credentials = _credentials() if _is_secure(destination.address) else None
        self._forked = False

    def post(self, body: bytes, timeout_s: float) -> Answer:
        if self._forked:
            advice = "use http/protobuf, or start children with spawn"
            return Answer(False, "gRPC is not safe after fork", advice)
        # A lasting channel would also put gRPC's own backoff, of up to two minutes, on top of ours.
        with self._open() as channel:
            try:
                reply = channel.unary_unary(_METHOD)(body, timeout=timeout_s, metadata=self._metadata)
            except grpc.RpcError as error:
                return self._refusal(error)
        partial = ExportTraceServiceResponse.FromString(reply).partial_success
        return acceptance(partial.rejected_spans, partial.error_message)

    def after_fork(self) -> None:
        self._forked = True

    def _open(self) -> Any:
        if self._credentials is None:
            return grpc.insecure_channel(self._target, _OPTIONS, self._compression)
        return grpc.secure_channel(self._target, self._credentials, _OPTIONS, self._compression)

    def _refusal(self, error: Any) -> Answer:
        code = error.code().name
        pause_s = _retry_delay_s(dict(error.trailing_metadata() or ()))
        can_recover = code == "RESOURCE_EXHAUSTED" and pause_s is not None
        return Answer(
            False,
            f"gRPC {code}",
            error.details() or "",
            retryable=code in self._retryable or can_recover,
            pause_s=pause_s or 0.0,
        )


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


def _credentials() -> Any:
    provided = variables.provided_credentials("GRPC")
    if provided is None:
        authority = _file("CERTIFICATE")
        client = _file("CLIENT_CERTIFICATE")
        # Always a whole pair or none: some versions of gRPC abort the process over half of one.
        key = client and (_file("CLIENT_KEY") or client)
        return grpc.ssl_channel_credentials(authority, key or None, client or None)
    if not isinstance(provided, grpc.ChannelCredentials):
        raise TypeError(f"the credential provider gave {type(provided).__name__}, not ChannelCredentials")
    return provided


def _file(option: str) -> bytes | None:
    path = variables.text(option)
    if path is None:
        return None
    return Path(path).read_bytes()


def _metadata(headers: dict[str, str]) -> list[tuple[str, str | bytes]]:
    found: list[tuple[str, str | bytes]] = []
    for name, value in headers.items():
        # Checked here, since gRPC would print the value.
        if not (re.fullmatch(r"[0-9a-z_.-]+", name) and re.fullmatch(r"[ -~]*", value)):
            raise ValueError(f"the header {name} has a character that gRPC does not allow")
        found.append((name, value.encode() if name.endswith("-bin") else value))
    return found


def _retryable_codes() -> set[str]:
    codes = {code.strip().upper() for code in os.getenv(_RETRYABLE_VARIABLE, "").split(",")} - {""}
    if not codes <= grpc.StatusCode.__members__.keys():
        warn_once(f"{_RETRYABLE_VARIABLE} is ignored: it must be names of gRPC status codes.")
        return _RETRYABLE
    return codes or _RETRYABLE
