"""What kind of file system a folder is on."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from otel_rl_exporters.interruptions import ignoring

MOUNTS = Path("/proc/self/mounts")

_NETWORK_TYPES = re.compile(
    r"nfs\d?|cifs|smb.*|lustre|gpfs|ceph|beegfs|glusterfs|wekafs|panfs|pvfs2|afs|virtiofs|9p"
    r"|fuse|fuse\.(?!fuse-overlayfs).*"
)
_BUCKET_DRIVERS = ("gcsfuse", "mountpoint-s3", "s3fs", "goofys", "blobfuse", "blobfuse2", "rclone")


class Disk(NamedTuple):
    """A line of the mount table."""

    source: str = ""
    kind: str = ""

    @property
    def is_network(self) -> bool:
        return _NETWORK_TYPES.fullmatch(self.kind) is not None

    @property
    def bucket_driver(self) -> str | None:
        """The program that mounts it, if it is an object store, which shows a file only once it is closed."""
        if not self.kind.startswith("fuse"):
            return None
        names = (self.kind.removeprefix("fuse."), self.source)
        return next((name for name in names if name in _BUCKET_DRIVERS), None)


def disk_of(folder: Path, mounts: Path | None = None) -> Disk:
    """Blank where the system does not say."""
    table = []
    with ignoring(OSError):
        table = [
            line.split(" ") for line in (mounts or MOUNTS).read_text(errors="replace").split("\n") if line
        ]
        folder = Path(os.path.realpath(folder))
    disk = Disk()
    depth = -1
    for source, escaped, kind, *_ in table:
        point = Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped))
        if folder.is_relative_to(point) and len(point.parts) >= depth:
            disk = Disk(source, kind)
            depth = len(point.parts)
    return disk
