"""One gRPC call through grpcio, for settings that only it understands."""

from pathlib import Path
from typing import Any

import grpc

from otel_rl_exporters.otlp import variables
from otel_rl_exporters.otlp.answer import USER_AGENT
from otel_rl_exporters.otlp.grpc_call import METHODS, Result

_COMPRESSIONS = {
    "none": grpc.Compression.NoCompression,
    "gzip": grpc.Compression.Gzip,
    "deflate": grpc.Compression.Deflate,
}
# gRPC's own wait before it connects again, of up to two minutes, would come on top of ours.
_OPTIONS = [("grpc.primary_user_agent", USER_AGENT), ("grpc.max_reconnect_backoff_ms", 1000)]


class LibraryCaller:
    """Its channel is never closed: grpcio can crash if the process forks while the last one goes."""

    def __init__(self, target: str, is_secure: bool, headers: dict[str, str], provided: object) -> None:
        self._target = target
        self._method = METHODS[variables.signal.get()]
        self._credentials = _credentials(provided) if is_secure else None
        self._compression = _COMPRESSIONS[variables.compression()]
        self._metadata = [
            (key, text.encode() if key.endswith("-bin") else text) for key, text in headers.items()
        ]
        self._channel: Any = None
        self._forked = False

    def call(self, body: bytes, timeout_s: float) -> Result:
        if self._forked:
            advice = "grpcio is not safe after fork; use http/protobuf, or start children with spawn"
            return Result("FAILED_PRECONDITION", advice)
        self._channel = self._channel or self._open()
        try:
            reply = self._channel.unary_unary(self._method)(body, timeout=timeout_s, metadata=self._metadata)
        except grpc.RpcError as error:
            trailers = dict(error.trailing_metadata() or ())
            return Result(error.code().name, error.details() or "", trailers=trailers)
        return Result("OK", reply=reply)

    def after_fork(self) -> None:
        self._forked = True

    def _open(self) -> Any:
        if self._credentials is None:
            return grpc.insecure_channel(self._target, _OPTIONS, self._compression)
        return grpc.secure_channel(self._target, self._credentials, _OPTIONS, self._compression)


def _credentials(provided: object) -> Any:
    if provided is None:
        client = _file("CLIENT_CERTIFICATE")
        # Always a whole pair or none: some versions of gRPC abort the process over half of one.
        key = client and (_file("CLIENT_KEY") or client)
        return grpc.ssl_channel_credentials(_file("CERTIFICATE"), key or None, client or None)
    if not isinstance(provided, grpc.ChannelCredentials):
        raise TypeError(f"the credential provider gave {type(provided).__name__}, not ChannelCredentials")
    return provided


def _file(option: str) -> bytes | None:
    path = variables.text(option)
    if path is None:
        return None
    return Path(path).read_bytes()
