"""Who is at the other end of a socket, a pipe or a file's lock. It opens no connection, and sends nothing."""

import ipaddress
import os
import socket
import stat
import struct
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from otel_rl_exporters.format.evidence import Wait
from otel_rl_exporters.format.values import MAX_NAME_BYTES, clean_text
from otel_rl_exporters.interruptions import ignoring
from otel_rl_exporters.waits.descriptors import Scan
from otel_rl_exporters.waits.kernel import UNREADABLE, Call

_KERNEL_TIMEOUT_S = 0.25
_KEPT_S = 10.0
_KEPT_TIMES_ITS_COST = 1000
_MAX_KEPT = 256
_MAX_PEERS = 32
_LISTENING = b"0A"
_SOCK_DIAG = 4
_UNIX_REQUEST = struct.Struct("IHHIIBBHIIIII")  # a netlink header, then a `unix_diag_req`
_UNIX_PEER = struct.Struct("32xHHI")  # the reply's first attribute

Address = tuple[str, int]


class _Connection(NamedTuple):
    local: Address
    remote: Address
    listens: bool
    inode: int


class Channels:
    """A lookup reads every process's descriptors, so its answer is kept for far longer than it took."""

    def __init__(self) -> None:
        self._kept: dict[object, tuple[float, Wait]] = {}
        self._scan: Scan | None = None

    @property
    def is_scanning(self) -> bool:
        return self._scan is not None

    def end_look(self) -> None:
        if self._scan is not None and not self._scan.end_look():
            self._scan = None

    def of_call(self, pid: int, call: Call) -> Wait | None:
        """What a process waits for in a system call."""
        with ignoring(*UNREADABLE):
            if call.name == "child":
                return Wait("child", pids=[call.child] if call.child > 0 else _children(pid))
            if call.name == "flock":
                return self.of_file_lock(os.readlink(f"/proc/{pid}/fd/{call.descriptors[0][0]}"), pid)
            waits = [self.of_descriptor(pid, *each) for each in call.descriptors]
            if waits:
                pids = sorted({peer for wait in waits for peer in wait.pids})
                sure = all(wait.sure and wait.pids for wait in waits)
                return Wait(waits[0].kind, waits[0].name, call.timed, waits[0].writes, pids, sure=sure)
        return None

    def of_descriptor(self, pid: int, number: int, writes: bool) -> Wait:
        """Raises `OSError` if it has been closed."""
        link = os.readlink(f"/proc/{pid}/fd/{number}")
        return self._remembered((pid, link, writes), lambda: self._of_link(pid, link, writes))

    def of_address(self, local: Address, remote: Address) -> Wait:
        """Thousands of connections to one server are one lookup."""
        return self._remembered(remote, lambda: self._of_connection(_plain(local), _plain(remote)))

    def of_file_lock(self, path: str, pid: int) -> Wait:
        inode = f":{os.stat(path).st_ino}"
        rows = [line.split() for line in Path("/proc/locks").read_text().splitlines() if "->" not in line]
        pids = {int(row[4]) for row in rows if row[5].endswith(inode)}
        holders = sorted(each for each in pids if each > 0 and each != pid)
        return Wait("file lock", clean_text(path, MAX_NAME_BYTES), pids=holders)

    def _remembered(self, key: object, look_up: Callable[[], Wait]) -> Wait:
        now, began_s = time.monotonic(), time.thread_time()
        if key not in self._kept or self._kept[key][0] < now:
            if len(self._kept) >= _MAX_KEPT:
                self._kept.clear()
            wait = look_up()
            if not wait.sure and self._scan is not None and self._scan.goes_on:
                return wait
            self._kept[key] = now + max(_KEPT_S, _KEPT_TIMES_ITS_COST * (time.thread_time() - began_s)), wait
        return self._kept[key][1]

    def _of_link(self, pid: int, link: str, writes: bool) -> Wait:
        if link.startswith("pipe:"):
            other_way = stat.S_IRUSR if writes else stat.S_IWUSR
            return self._to(Wait("pipe", link, writes=writes), pid, [link], other_way)
        if not link.startswith("socket:"):
            return Wait("file", clean_text(link, MAX_NAME_BYTES), writes=writes)
        inode = int(link[len("socket:[") : -1])
        if peer := _unix_peer(inode):  # as under a `multiprocessing.Pipe`
            return self._to(Wait("pipe", link, writes=writes), pid, [f"socket:[{peer}]"])
        for connection in _connections(pid, b" %d " % inode):
            if connection.inode == inode and not connection.listens:
                wait = self._of_connection(connection.local, connection.remote)
                wait.writes = writes
                return wait
        return Wait("socket", writes=writes)

    def _of_connection(self, local: Address, remote: Address) -> Wait:
        host, port = remote
        wait = Wait("socket", f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        if host != local[0] and not ipaddress.ip_address(host).is_loopback:
            return wait
        rows = [row for row in _connections(os.getpid(), b":%04X " % port) if row.local[1] == port]
        # A connection that its server has yet to accept belongs to nobody.
        ends = [row for row in rows if row.remote == local and row.inode]
        ends = ends or [row for row in rows if row.listens and row.local[0] in (host, "0.0.0.0", "::")]
        return self._to(wait, None, [f"socket:[{row.inode}]" for row in ends])

    def _to(self, wait: Wait, waiter: int | None, links: Sequence[str], mode: int = 0o777) -> Wait:
        """Fill in the processes that have one of `links` open in this way."""
        pids = set()
        if self._scan is None or not all(map(self._scan.covers, links)):
            self._scan = Scan()
        for link in links:
            for pid, path in self._scan.owners(link):
                with ignoring(OSError):
                    if pid != waiter and os.lstat(path).st_mode & mode:
                        pids.add(pid)
        wait.pids = sorted(pids)[:_MAX_PEERS]
        wait.sure = (self._scan.is_whole or not links) and len(pids) <= _MAX_PEERS
        return wait


def _children(pid: int) -> list[int]:
    files = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for file in files for child in file.read_text().split()][:_MAX_PEERS]


def _unix_peer(inode: int) -> int | None:
    """The other end's inode. /proc does not have it, so the kernel is asked as `ss` asks it."""
    any_cookie = 0xFFFFFFFF
    request = (_UNIX_REQUEST.size, 20, 1, 0, 0, socket.AF_UNIX, 0, 0, any_cookie, inode, 4, *[any_cookie] * 2)
    with ignoring(*UNREADABLE), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.settimeout(_KERNEL_TIMEOUT_S)
        kernel.send(_UNIX_REQUEST.pack(*request))
        reply = kernel.recv(256)
        _, kind, peer = _UNIX_PEER.unpack_from(reply)
        is_answer = reply[4:6] == struct.pack("H", 20)
        return peer if is_answer and kind == 2 else None
    return None


def _connections(pid: int, containing: bytes) -> Iterator[_Connection]:
    for table in ("tcp", "tcp6"):
        with ignoring(OSError):
            for line in Path(f"/proc/{pid}/net/{table}").read_bytes().splitlines()[1:]:
                if containing in line:
                    row = line.split()
                    yield _Connection(_address(row[1]), _address(row[2]), row[3] == _LISTENING, int(row[9]))


def _address(text: bytes) -> Address:
    """The kernel prints it in words of the machine's byte order."""
    host, port = text.decode().split(":")
    words = (int(host[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(host), 8))
    return _plain((str(ipaddress.ip_address(b"".join(words))), int(port, 16)))


def _plain(address: Address) -> Address:
    host = ipaddress.ip_address(address[0])
    return str(getattr(host, "ipv4_mapped", None) or host), address[1]
