"""Asks one engine for its `/metrics`: with no credentials, proxy or redirect, in bounded time and size."""

import asyncio
import ipaddress
import socket
import time
from urllib.parse import urlsplit

from otel_rl_exporters.format.samples import EngineSample, address_of
from otel_rl_trace.sampler import figures

TIME_LIMIT_S = 5.0
MAX_BYTES = 2**23
_REST_S = 60.0  # after an answer that is no engine's metrics
_SHARED_ADDRESSES = ipaddress.ip_network("100.64.0.0/10")  # as Kubernetes gives its pods


class NotAsked(Exception):
    """Why there are no figures, though the address may be in good health."""


class Engine:
    """`is_named` says that the user gave its URL. Any other must be inside the job's own network."""

    def __init__(self, url: str, *, is_named: bool) -> None:
        self._url = urlsplit(url)
        self._port = self._url.port or (443 if self._url.scheme == "https" else 80)
        self._is_named = is_named
        self._ip: str | None = None
        self.address = address_of(self._url.hostname or "", self._port)
        self.rests_until = 0.0

    async def sample(self) -> EngineSample:
        sample = EngineSample(self.address)
        try:
            text = await asyncio.wait_for(self._metrics(), TIME_LIMIT_S)
            figures.read(text, sample)
            if sample.kind is None:
                raise NotAsked("no engine's metrics")
        except asyncio.TimeoutError:
            sample.error = "timeout"
        except OSError as error:
            sample.error = "refused" if isinstance(error, ConnectionRefusedError) else "unreachable"
        except (NotAsked, ValueError) as error:
            sample = EngineSample(self.address, error=str(error) if type(error) is NotAsked else "damaged")
            self.rests_until = time.monotonic() + _REST_S
        sample.ip = self._ip
        if sample.error is not None:
            self._ip = None  # it may come back elsewhere
        return sample

    async def _metrics(self) -> str:
        host = self._url.hostname
        if self._ip is not None:
            return await self._get(self._ip)
        found = await asyncio.get_running_loop().getaddrinfo(host, self._port, type=socket.SOCK_STREAM)
        ips = sorted({str(each[4][0]) for each in found}, key=lambda ip: ":" in ip)
        if not (self._is_named or all(map(is_private, ips))):
            raise NotAsked("not a private address")
        # We connect to what we have checked, since the name could give another next time.
        for self._ip in ips[:-1]:
            try:
                return await self._get(self._ip)
            except ConnectionRefusedError:
                continue
        self._ip = ips[-1]
        return await self._get(self._ip)

    async def _get(self, ip: str) -> str:
        """An HTTP library takes more of a core for 64 engines than we may. Version 1.0 has no chunks."""
        is_secure = self._url.scheme == "https"
        host = self._url.hostname if is_secure else None
        reader, writer = await asyncio.open_connection(ip, self._port, ssl=is_secure, server_hostname=host)
        try:
            path = self._url.path if self._url.path.endswith("/metrics") else "/metrics"
            writer.write(f"GET {path} HTTP/1.0\r\nHost: {self.address}\r\nConnection: close\r\n\r\n".encode())
            answer = await reader.readexactly(MAX_BYTES + 1)
        except asyncio.IncompleteReadError as end:
            answer = end.partial
        finally:
            writer.close()
        if not answer:
            raise ConnectionResetError
        status = answer[9:12]
        if len(answer) > MAX_BYTES:
            raise NotAsked("too large")
        if status != b"200":
            raise NotAsked(f"status {int(status)}")
        return answer.decode(errors="replace")


def is_private(ip: str) -> bool:
    """Link-local addresses are not: a cloud's metadata service has one."""
    address = ipaddress.ip_address(ip)
    address = getattr(address, "ipv4_mapped", None) or address
    return (address.is_private or address in _SHARED_ADDRESSES) and not address.is_link_local
