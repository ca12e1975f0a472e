"""Which of the frameworks that we can trace are in this environment. None of them is imported."""

from msgspec import Struct
from packaging.specifiers import SpecifierSet

from otel_rl_trace.integrations import registry
from otel_rl_trace.integrations.functions import lookup
from otel_rl_trace.integrations.table import Integration


class Framework(Struct):
    framework: str
    version: str | None
    written_for: str
    hooks: int
    state: str


def frameworks() -> list[Framework]:
    """Each that an installed integration is for, whether it is here or not."""
    rows: dict[str, Framework] = {}
    for entry in registry.entry_points():
        integration = registry.load(entry)
        if integration is not None and (entry.value not in rows or _exists(entry.name)):
            rows[entry.value] = _describe(integration, _exists(entry.name))
    return sorted(rows.values(), key=lambda row: (row.state == "not installed", row.framework.lower()))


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
