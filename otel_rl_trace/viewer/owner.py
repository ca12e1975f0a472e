"""On loopback the viewer has no token, so any user of the host may ask it. Transcripts are their owner's."""

import ipaddress
import os
import sys
from contextlib import suppress
from pathlib import Path


def is_ours(client: tuple[str, int], server_port: int) -> bool:
    """Whether this user made that connection, as a browser or an SSH tunnel of theirs does. Linux says."""
    with suppress(OSError, ValueError):
        packed = ipaddress.ip_address(client[0]).packed
        words = (int.from_bytes(packed[at : at + 4], sys.byteorder) for at in range(0, len(packed), 4))
        local = "".join(f"{word:08X}" for word in words) + f":{client[1]:04X}"
        for line in Path("/proc/net/tcp" + "6" * (len(packed) > 4)).read_text(encoding="ascii").splitlines():
            fields = line.split()
            # A socket that is closing has no owner, and is listed as root's.
            if fields[1] == local and fields[2].endswith(f":{server_port:04X}") and fields[3] == "01":
                return int(fields[7]) == os.getuid()
    return False
