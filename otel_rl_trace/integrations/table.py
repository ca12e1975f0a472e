"""What an integration is made of. Each is data: `registry` installs it."""

import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from otel_rl_exporters.interruptions import ignoring
from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.integrations.functions.hook import Hook
from otel_rl_trace.integrations.functions.settings import function
from otel_rl_trace.integrations.patch import Wrapper
from otel_rl_trace.integrations.rows import Row, Timers
from otel_rl_trace.integrations.signatures import Known
from otel_rl_trace.tracing.held import HeldSpan

__all__ = ["HeldSpan", "Hook", "Integration", "Known", "function"]


@dataclass(frozen=True)
class Integration:
    """How one package, or one feature of it, is traced.

    Attributes:
        package: The package's name, for warnings.
        versions: The versions that it has run with, such as `>=1.2,<=1.4`. Others are tried too.
        rows: What each of its functions means. One that does not match is lost alone.
        hooks: More functions, as `function` or `Hook` gives them. The rows are added to these.
        wrappers: For what is more than a span: each function's calls go through its
            `wrapper(original, *args, **kwargs)`. If one does not match, none is installed.
        module: The module whose import loads all that `wrappers` and `needs` name.
        optional: Those of the wrappers whose function a version may lack.
        needs: More functions that the wrappers rely on.
        aliases_in: How the names of the modules begin that import a wrapped function by name.
        without: What is lost without the wrappers, to end a warning.
        wanted: Whether a config asks for this integration.
    """

    package: str
    versions: str
    hooks: Sequence[Hook] = ()
    wrappers: Mapping[Known, Wrapper] = field(default_factory=dict)
    module: str | None = None
    needs: Sequence[Known] = ()
    aliases_in: str | None = None
    without: str = "it is not traced"
    wanted: Callable[[TraceConfig], object] = lambda config: True
    optional: Sequence[Known] = ()
    rows: Sequence[Row | Timers] = ()

    def __post_init__(self) -> None:
        rows = [row for row in self.rows if isinstance(row, Row)]
        kept = {name for row in rows for name in row.keep}
        object.__setattr__(self, "hooks", [*self.hooks, *(row.hook(kept) for row in rows)])
        for row in self.rows:
            if isinstance(row, Timers):
                object.__setattr__(self, "wrappers", {**self.wrappers, row.function: row.wrapper})
                object.__setattr__(self, "module", self.module or row.function.name.partition(":")[0])
        if self.wrappers and self.module is None:
            raise ValueError("an integration with wrappers needs the module to wait for")

    @property
    def written_for(self) -> str:
        """The package and its versions, as a requirement is written."""
        return f"{self.package} {self.versions}"

    def installed_version(self) -> str | None:
        """None for a package that is run from a checkout."""
        with ignoring(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(self.package.partition("[")[0])
        return None

    def describe(self) -> str:
        """The package as it is installed."""
        return f"{self.package} {self.installed_version() or ''}".strip()
