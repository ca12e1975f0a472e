"""Run by otel_rl_trace.pth as Python starts, and only when a variable turns tracing on.

It loads otel_rl_trace when the process imports a package that we attach to. It stands outside the package
so that the many Python processes of a job that import none of them pay for nothing more.
"""

import importlib
import sys
from contextlib import suppress
from types import ModuleType

TRIGGERS = ("ray", "modelexpress.refit.timing")


def _load(module: ModuleType) -> None:
    try:
        importlib.import_module("otel_rl_trace")
    except Exception as error:
        print(f"otel-rl-trace: cannot be loaded, so this process is not traced: {error!r}", file=sys.stderr)


with suppress(ImportError):  # as in the middle of an install
    import wrapt

    for _name in TRIGGERS:
        wrapt.register_post_import_hook(_load, _name)
