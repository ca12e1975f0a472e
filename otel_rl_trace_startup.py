"""Run by otel_rl_trace.pth as Python starts, and only when a variable turns tracing on.

It loads otel_rl_trace when the process imports a package that we attach to. It stands outside the package
so that the many Python processes of a job that import none of them pay for nothing more.
"""

import atexit
import importlib
import importlib.util
import os
import re
import sys
from contextlib import suppress
from functools import partial
from types import ModuleType

TRIGGERS = ("ray", "modelexpress.refit.timing")

_FUNCTIONS = os.getenv("OTEL_RL_TRACE_FUNCTIONS", "").strip()
_FILE = os.getenv("OTEL_RL_TRACE_FUNCTIONS_FILE", "").strip().replace("{dollar}", "$")


def _load(module: ModuleType | None = None) -> ModuleType | None:
    try:
        importlib.import_module("otel_rl_trace")
    except Exception as error:
        print(f"otel-rl-trace: cannot be loaded, so this process is not traced: {error!r}", file=sys.stderr)
    return sys.modules.get("otel_rl_trace.integrations.attach")


def _load_for(name: str, module: ModuleType) -> None:
    # We may have been loaded half way through this module, by its `import ray`.
    if (imported := getattr(_load(), "imported", None)) is not None:
        imported(name)


def _named_modules() -> set[str]:
    """Only a guess at what to wait for: the package reads the settings properly."""
    names = {entry.partition(":")[0].strip() for entry in _FUNCTIONS.split(",") if ":" in entry}
    if _FILE:
        with suppress(OSError), open(os.path.expanduser(_FILE), errors="replace", encoding="utf-8") as file:
            names.update(re.findall(r"""["']\s*([\w.]+):[\w.]+\s*["']""", file.read(2**20)))
    return names


def _explain_silence(packages: set[str]) -> None:
    """A name that is wrong from its first word triggers nothing, and would get no warning."""
    if "otel_rl_trace" in sys.modules or sys.argv[0] in ("", "-c"):
        return
    with suppress(Exception):
        script = os.path.abspath(sys.argv[0])
        specs = [None if name == "__main__" else importlib.util.find_spec(name) for name in packages]
        if (not specs or any(spec is None or spec.origin == script for spec in specs)) and (found := _load()):
            found.warn_of_missing()


with suppress(ImportError):  # as in the middle of an install
    import wrapt

    for _name in TRIGGERS:
        wrapt.register_post_import_hook(_load, _name)
    if _FUNCTIONS or _FILE:
        _modules = _named_modules()
        _packages = {_name.partition(".")[0] for _name in _modules}
        for _name in (_modules | _packages) - {"__main__"}:
            wrapt.register_post_import_hook(partial(_load_for, _name), _name)
        atexit.register(_explain_silence, _packages)
