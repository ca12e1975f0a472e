"""What a viewer shows, and who may see it."""

import ipaddress
import secrets
import socket

from msgspec import Struct

from otel_rl_trace.config.settings import TRACE_VIEWER_SCOPE_LATEST_PRODUCE_BATCH, TraceViewerScope


class Settings(Struct):
    """It is sent to the viewer's process as JSON."""

    path: str
    scope: TraceViewerScope = TRACE_VIEWER_SCOPE_LATEST_PRODUCE_BATCH
    refresh_interval_s: float = 1.0
    run: str | None = None
    trace_url: str | None = None
    token: str | None = None
    allowed_hosts: tuple[str, ...] = ()
    recent: bool = False  # history that was skipped is not read, whatever the scope


def listen(settings: Settings, host: str, port: int) -> tuple[socket.socket, str]:
    """Open the socket and return it with its URL. Off loopback, `settings` gets a token."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host.strip("[]"), port), family=family)
    address, port = listener.getsockname()[:2]
    bound = ipaddress.ip_address(address)
    if bound.is_loopback:
        settings.allowed_hosts += ("localhost", "127.0.0.1", "::1", address)
    else:
        settings.token = secrets.token_urlsafe(24)
    if bound.is_unspecified:
        address = socket.gethostname()
    elif bound.version == 6:
        address = f"[{address}]"
    url = f"http://{address}:{port}"
    if settings.token:
        url += f"/?token={settings.token}"
    return listener, url
