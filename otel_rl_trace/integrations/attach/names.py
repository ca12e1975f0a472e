"""Reads the two ways to name functions: a list in one string, and a TOML file."""

import re
import sys
from pathlib import Path
from typing import Any

from otel_rl_exporters.interruptions import raise_interruption
from otel_rl_trace.config.settings import FUNCTION_NAME, split_functions
from otel_rl_trace.integrations.attach import paths
from otel_rl_trace.integrations.attach.hook import Hook
from otel_rl_trace.integrations.attach.places import suggest

_KEYS = ("name", "stage", "kind", paths.SAMPLE, *paths.FIELDS)
_PATH = re.compile(r"[^\W\d]\w*(\.[\w-]+)*")
_LARGEST_BYTES = 2**20


def from_text(text: str) -> list[Hook]:
    return [Hook(name, stage or _default_stage(name)) for name, stage in split_functions(text)]


def from_file(file: str | Path) -> list[Hook]:
    """Raises ValueError, which names the file and the cause."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        with open(file, "rb") as stream:
            data = stream.read(_LARGEST_BYTES + 1)
        if len(data) > _LARGEST_BYTES:
            raise ValueError("it is over 1 MiB, so it cannot be a list of functions")
        return _hooks(tomllib.loads(data.decode("utf-8-sig")))
    except OSError as error:
        raise_interruption(error)
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{file}: it is not UTF-8 text, as TOML must be") from None
    except (ValueError, RecursionError) as error:
        raise_interruption(error)
        raise ValueError(f"{file}: {error}") from None


def _hooks(document: dict[str, Any]) -> list[Hook]:
    tables = document.get("function")
    for key in document.keys() - {"function"}:
        raise ValueError(f"{key!r} is not known; each function goes in a [[function]] table")
    if not (isinstance(tables, list) and tables and all(isinstance(table, dict) for table in tables)):
        raise ValueError("it has no [[function]] table")
    hooks: dict[str, Hook] = {}
    for number, table in enumerate(tables, 1):
        try:
            hook = _hook(table)
            if hooks.setdefault(hook.name, hook) != hook:
                raise ValueError(f"{hook.name} is named twice")
        except ValueError as error:
            raise_interruption(error)
            raise ValueError(f"function {number}: {error}") from None
    return list(hooks.values())


def _hook(table: dict[str, Any]) -> Hook:
    for key, value in table.items():
        if key not in _KEYS:
            raise ValueError(f"{key!r} is not a key" + suggest(key.lower(), _KEYS))
        if not (isinstance(value, str) and value.strip()):
            raise ValueError(f"{key} must be a string that is not empty")
    given = {key: value.strip() for key, value in table.items()}
    name, kind = given.pop("name", ""), given.pop("kind", "span")
    if not re.fullmatch(FUNCTION_NAME, name):
        raise ValueError(f"name must be like package.module:Class.method, not {name!r}")
    if kind not in ("span", "step"):
        raise ValueError(f'kind must be "span" or "step", not {kind!r}')
    stage = given.pop("stage", None) or ("train.step" if kind == "step" else _default_stage(name))
    for key, value in given.items():
        if not _PATH.fullmatch(value):
            raise ValueError(f"{key} must be a dotted path such as request.meta.id, not {value!r}")
    fields = {key: tuple(value.split(".")) for key, value in given.items()}
    sample = fields.pop(paths.SAMPLE, None)
    if kind == "step" and (sample or "train_step" not in fields):
        raise ValueError("a step takes train_step, and no sample")
    for key in ("sample", "uid", "task_name", *(["train_step"] if kind == "step" else [])):
        if given.get(key, "").partition(".")[0] == paths.RESULT:
            raise ValueError(f"{key} is needed when the call starts, so it cannot come from the result")
    if not given:
        return Hook(name, stage)
    roots = {path[0] for path in fields.values()} - {paths.RESULT}
    if sample is not None:
        roots = roots - {paths.SAMPLE} | {sample[0]}
    return Hook(name, stage, paths.Paths(name, sample, fields, kind == "step"), tuple(sorted(roots)))


def _default_stage(name: str) -> str:
    return name.partition(":")[2]
