"""One gRPC call over `h2`, on a connection of its own.

grpcio keeps threads and descriptors for the whole process, and starts them again in every forked child. A
child that then closes its descriptors is aborted, or has its own files written to.
"""

import socket
import time
import zlib
from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import ProtocolError

from otel_rl_exporters.otlp import variables
from otel_rl_exporters.otlp.answer import USER_AGENT
from otel_rl_exporters.otlp.connections import connect, unlogged
from otel_rl_exporters.otlp.tls import Certificates

METHODS = {
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
}
CODES = (
    *("OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND", "ALREADY_EXISTS"),
    *("PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED", "OUT_OF_RANGE"),
    *("UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED"),
)
_CODE_BY_NUMBER = {str(number): code for number, code in enumerate(CODES)}
_UNAVAILABLE_STATUSES = ("429", "502", "503", "504")
_STREAM = 1
_PREFIX_BYTES = 5  # of a message: whether it is compressed, and its length
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_MOST_BYTES = 2**20


@dataclass(frozen=True)
class Result:
    code: str
    details: str = ""
    reply: bytes = b""
    trailers: dict[str, bytes] = field(default_factory=dict)  # the binary ones


class Http2Caller:
    def __init__(self, target: str, is_secure: bool, headers: dict[str, str]) -> None:
        address = urlsplit(f"//{target}")
        self._host = address.hostname or ""
        self._port = address.port or 443
        self._certificates = Certificates(protocol="h2") if is_secure else None
        self._compression = variables.compression()
        self._headers = {":method": "POST", ":scheme": "https" if is_secure else "http"}
        self._headers[":path"] = METHODS[variables.signal.get()]
        self._headers |= {":authority": headers.get("host", target), "user-agent": USER_AGENT}
        for name, value in headers.items():
            self._headers[name] = b64encode(value.encode()).decode() if name.endswith("-bin") else value
        self._headers |= {"te": "trailers", "content-type": "application/grpc"}
        if self._compression != "none":
            self._headers["grpc-encoding"] = self._compression

    def call(self, body: bytes, timeout_s: float) -> Result:
        deadline = time.monotonic() + timeout_s
        data = variables.COMPRESSORS[self._compression](body)
        message = bytes([self._compression != "none"]) + len(data).to_bytes(4, "big") + data
        headers = self._headers | {"grpc-timeout": f"{int(timeout_s) + 1}S"}
        context = self._certificates and self._certificates.context()
        try:
            with unlogged(), connect(self._host, self._port, timeout_s) as plain:
                if not context:
                    return _result(*_exchange(plain, headers, message, deadline))
                with context.wrap_socket(plain, server_hostname=self._host) as secure:
                    return _result(*_exchange(secure, headers, message, deadline))
        except TimeoutError:
            return Result("DEADLINE_EXCEEDED", "no answer came in time")
        except (OSError, ProtocolError) as error:
            return Result("UNAVAILABLE", str(error))

    def after_fork(self) -> None:
        if self._certificates is not None:
            self._certificates.forget()


def _exchange(
    opened: socket.socket, headers: dict[str, str], message: bytes, deadline: float
) -> tuple[dict[str, str], bytes]:
    """Returns the answer's headers and trailers together, and its body."""
    connection = H2Connection(H2Configuration(header_encoding="latin-1"))
    connection.initiate_connection()
    connection.send_headers(_STREAM, list(headers.items()))
    unsent = memoryview(message)
    fields: dict[str, str] = {}
    body = b""
    while time.monotonic() < deadline:
        unsent = _send_what_fits(connection, unsent)
        opened.settimeout(max(deadline - time.monotonic(), 0.001))
        opened.sendall(connection.data_to_send())
        received = opened.recv(2**16)
        if not received or received.startswith(b"HTTP/1."):
            raise ConnectionError("the server hung up, or does not speak gRPC on this port")
        for event in connection.receive_data(received):
            if isinstance(event, events.ResponseReceived | events.TrailersReceived):
                fields |= {str(name): str(value) for name, value in event.headers}
            elif isinstance(event, events.DataReceived):
                body += event.data
                connection.acknowledge_received_data(event.flow_controlled_length, _STREAM)
            elif isinstance(event, events.StreamReset | events.ConnectionTerminated):
                raise ConnectionError("the server broke off the call")
            if isinstance(event, events.StreamEnded) or len(body) > _MOST_BYTES:
                return fields, body
    raise TimeoutError


def _send_what_fits(connection: H2Connection, unsent: memoryview) -> memoryview:
    while unsent:
        size = min(connection.local_flow_control_window(_STREAM), connection.max_outbound_frame_size)
        if size <= 0:
            break
        connection.send_data(_STREAM, bytes(unsent[:size]), end_stream=size >= len(unsent))
        unsent = unsent[size:]
    return unsent


def _result(fields: dict[str, str], body: bytes) -> Result:
    if "grpc-status" not in fields:
        status = fields.get(":status")
        code = "UNAVAILABLE" if status in _UNAVAILABLE_STATUSES else "UNKNOWN"
        return Result(code, f"HTTP {status}, and not a gRPC answer")
    reply = body[_PREFIX_BYTES:]
    if body.startswith(b"\x01"):
        reply = zlib.decompress(reply, _GZIP_OR_ZLIB)
    # Padding is optional there, and too much of it does no harm.
    trailers = {name: b64decode(value + "==") for name, value in fields.items() if name.endswith("-bin")}
    code = _CODE_BY_NUMBER.get(fields["grpc-status"], "UNKNOWN")
    return Result(code, unquote(fields.get("grpc-message", "")), reply, trailers)
