"""Checks the folder that a user names for trace files."""

import os
import re

# One slash is enough, since `Path` drops the second.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")


def require_local(folder: str | os.PathLike[str]) -> None:
    """Raise ValueError for a URL, which would otherwise become a local folder with a name like `s3:`."""
    if match := _URL.match(os.fspath(folder)):
        raise ValueError(
            f"{match[1]}:// is a URL, but trace files need a folder on a local or mounted disk. "
            "Give such a folder, and copy it to the bucket with your storage's sync tool"
        )
