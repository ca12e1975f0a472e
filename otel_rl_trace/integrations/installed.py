"""Which of the frameworks that we can trace are in this environment, and whether their rows match."""

import importlib
import sys
from contextlib import redirect_stdout

from msgspec import Struct
from packaging.specifiers import SpecifierSet

from otel_rl_trace.integrations import functions, registry
from otel_rl_trace.integrations.functions import lookup
from otel_rl_trace.integrations.table import Hook, Integration, Known


class Framework(Struct):
    """A framework that there is an integration for."""

    framework: str  # the name of its package
    version: str | None  # the one that is installed on this host
    written_for: str  # the versions that the integration supports
    hooks: int  # how many of its functions the integration wraps
    state: str  # `would attach`, `would attach what matches this version` or `not installed`


def frameworks() -> list[Framework]:
    """Each that an installed integration is for, whether it is here or not. None is imported."""
    rows: dict[str, Framework] = {}
    for entry in registry.entry_points():
        integration = registry.load(entry)
        if integration is not None and (entry.value not in rows or _exists(entry.name)):
            rows[entry.value] = _describe(integration, _exists(entry.name))
    return sorted(rows.values(), key=lambda row: (row.state == "not installed", row.framework.lower()))


def check(framework: str) -> list[dict[str, str]]:
    """Import a framework, and give the state of each of its rows. Empty if it is not one that we know."""
    hooks: list[Hook] = []
    entries = {each.value: each for each in registry.entry_points() if framework in each.name.split(".")}
    with redirect_stdout(sys.stderr):
        for entry in entries.values():
            try:  # first, as a table may depend on the version
                importlib.import_module(entry.name)
            except Exception as error:  # each row tells of this
                if isinstance(error, ModuleNotFoundError) and error.name == entry.name != framework:
                    continue  # a part that this version does not have
            if (integration := registry.load(entry)) is not None:
                needed = [each for each in integration.wrappers if each not in integration.optional]
                hooks += [*integration.hooks, *map(_hook_for, needed)]
        return [functions.check(hook) for hook in hooks]


def _hook_for(wrapped: Known) -> Hook:
    names = (name.strip() for name in wrapped.parameters.split(","))
    return Hook(wrapped.name, "", needs=tuple(filter(str.isidentifier, names)))


def _describe(integration: Integration, exists: bool) -> Framework:
    version = integration.installed_version() if exists else None
    if not exists:
        state = "not installed"
    elif version is None or SpecifierSet(integration.versions).contains(version, prereleases=True):
        state = "would attach"
    else:
        state = "would attach what matches this version"
    hooks = len(integration.hooks) + len(integration.wrappers)
    return Framework(integration.package, version, integration.versions, hooks, state)


def _exists(module: str) -> bool:
    try:
        lookup.locate(module)
    except lookup.NotFound:
        return False
    return True
