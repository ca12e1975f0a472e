"""The settings. docs/configuration.md describes each one."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator

from otel_rl_exporters.format.redaction import Mode
from otel_rl_exporters.jsonl.folders import require_local, require_no_credentials
from otel_rl_exporters.jsonl.modes import WriteMode
from otel_rl_exporters.jsonl.output import HEARTBEAT_INTERVAL_S
from otel_rl_exporters.otlp.destination import Protocol
from otel_rl_exporters.otlp.health import EXIT_WAIT_S

TraceViewerScope = Literal["latest-produce-batch", "all"]
TRACE_VIEWER_SCOPE_LATEST_PRODUCE_BATCH: TraceViewerScope = "latest-produce-batch"
TRACE_VIEWER_SCOPE_ALL: TraceViewerScope = "all"

# These travel in environment variables, which cannot hold control characters.
_Name = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f]*$")]
_Seconds = Annotated[float, Field(gt=0, le=86400)]

_DOTTED = r"[^\W\d]\w*(\.[^\W\d]\w*)*"
FUNCTION_NAME = f"{_DOTTED}:{_DOTTED}"


def split_functions(text: str) -> list[tuple[str, str]]:
    """The name and the stage, which may be empty, of each entry of `functions`."""
    entries = [entry.partition("=") for entry in text.split(",") if entry.strip()]
    for name, equals, stage in entries:
        if not (re.fullmatch(FUNCTION_NAME, name.strip()) and re.fullmatch(r"[^=\x00-\x1f]*", stage.strip())):
            raise ValueError(f"{(name + equals + stage).strip()!r} is not like package.module:function=stage")
    return [(name.strip(), stage.strip()) for name, _, stage in entries]


def split_urls(text: str) -> list[str]:
    """The entries of `engine_urls`. One with no scheme is plain HTTP."""
    urls = [entry if "://" in entry else f"http://{entry}" for entry in text.replace(",", " ").split()]
    for url in urls:
        require_no_credentials(url)
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.username:
            raise ValueError("each must be like http://host:port, with no credentials")
    return urls


class TraceConfig(BaseModel):
    """Tracing settings. Making one never reads the environment; `configure_trace` fills in what is unset."""

    # Errors hide their input because it may be a header.
    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, hide_input_in_errors=True, defer_build=True
    )

    enabled: bool = False
    output_dir: str | Path | None = None
    max_events: int = 100_000
    max_events_per_trace: int = 256

    viewer_enabled: bool = True
    viewer_host: str = "127.0.0.1"
    viewer_port: int = Field(default=0, ge=0, le=65535)
    viewer_refresh_interval_s: _Seconds = 1.0
    viewer_scope: TraceViewerScope = TRACE_VIEWER_SCOPE_LATEST_PRODUCE_BATCH
    viewer_trace_url: Annotated[str, Field(pattern=r"^https?://[^\x00-\x20]+$")] | None = None

    run_id: _Name | None = None
    launch_id: _Name | None = None
    service_name: _Name | None = None

    error_messages: Mode = "redacted"

    write_mode: WriteMode = "auto"
    heartbeat_interval_s: _Seconds = HEARTBEAT_INTERVAL_S
    min_free_mb: int | None = Field(default=None, ge=0)
    max_disk_mb: int | None = Field(default=None, ge=1)
    archive_url: Annotated[str, Field(pattern=r"^([A-Za-z0-9]+://|/)[^\x00-\x1f]+$")] | None = None
    archive_interval_s: _Seconds = 30.0

    otlp_enabled: bool = True
    otlp_endpoint: Annotated[str, Field(pattern=r"^[^\x00-\x20]+$")] | None = None
    otlp_protocol: Protocol | None = None
    otlp_headers: dict[str, SecretStr] | None = None
    otlp_sample_ratio: float | None = Field(default=None, ge=0, le=1)
    otlp_exit_wait_s: float = Field(default=EXIT_WAIT_S, ge=0, le=86400)
    forward_otlp_headers: bool = False
    forward_to_global_provider: bool = False

    nvtx: bool | None = None

    propagate_ray: bool = True
    propagate_threads: bool = True
    collectives: bool = True
    track_exits: bool = True
    track_locks: bool = True

    sample_engines: bool = True
    engine_urls: str | None = None
    sample_gpus: bool = True

    transcripts: bool = False
    transcripts_max_mb: int = Field(default=100, ge=1)

    functions: str | None = None
    functions_file: str | Path | None = None
    configure_workers: bool | None = None

    @field_validator("functions")
    @classmethod
    def _check_functions(cls, text: str | None) -> str | None:
        split_functions(text or "")
        return text

    @field_validator("engine_urls")
    @classmethod
    def _check_engines(cls, text: str | None) -> str | None:
        split_urls(text or "")
        return text

    @field_validator("functions_file")
    @classmethod
    def _anchor_file(cls, file: str | Path | None) -> Path | None:
        # Workers may start in another folder.
        return None if file is None else Path(os.path.abspath(os.path.expanduser(file)))

    @field_validator("output_dir")
    @classmethod
    def _check_folder(cls, folder: str | Path | None) -> str | Path | None:
        if folder == "" or "\0" in str(folder):
            raise ValueError("must be a folder's path, or None for no files")
        if folder is not None:
            require_local(folder)
        return folder

    @field_validator("archive_url")
    @classmethod
    def _check_archive(cls, url: str | None) -> str | None:
        require_no_credentials(url or "")
        return url

    def plain_headers(self) -> dict[str, str]:
        """`otlp_headers` with their secret values as plain text, for sending. Do not log them."""
        return {name: value.get_secret_value() for name, value in (self.otlp_headers or {}).items()}
