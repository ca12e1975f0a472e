"""The types of every answer. Times are in seconds, and a field's name is its key in `--json`.

The comment beside a field, or right above it, is that key's note in the reference.
"""

from typing import Any

import msgspec

Data = dict[str, Any]  # only where a result leaves the package, or in a format that is not ours


def as_data(result: msgspec.Struct) -> Data:
    """A result as plain dicts and lists, which the caller may keep and change."""
    data: Data = msgspec.to_builtins(result)
    return data
