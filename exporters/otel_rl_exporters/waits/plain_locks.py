"""Who holds a `threading.Lock`, which keeps no owner: the thread that the source shows to be inside it.

A lock in a global is known by its identity. Any other is known by its file and its expression, since reading
a running function's locals would keep them alive.
"""

import ast
import threading
from collections.abc import Hashable, Iterable
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from otel_rl_exporters.interruptions import ignoring

_LARGEST_SOURCE_BYTES = 2**18
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class _Section(NamedTuple):
    expression: str
    line: int  # at which it is taken
    last_line: int


def awaited(frame: FrameType) -> tuple[str, Hashable] | None:
    """The expression and the key of the lock that is being taken at this line."""
    for section in reversed(_sections(frame.f_code.co_filename)):
        if section.line == frame.f_lineno:
            return section.expression, _key(frame, section.expression)
    return None


def holds(frames: Iterable[FrameType], key: Hashable, expression: str) -> bool:
    """Whether one of a thread's frames is past the taking of that lock, and not past its release."""
    name = expression.removesuffix("[...]").rpartition(".")[2]
    for frame in frames:
        code = frame.f_code
        if name not in code.co_names and not _is_local(code, name):
            continue
        for section in _sections(code.co_filename):
            is_inside = code.co_firstlineno <= section.line < (frame.f_lineno or 0) <= section.last_line
            if is_inside and _key(frame, section.expression) == key:
                return True
    return False


def _is_local(code: CodeType, name: str) -> bool:
    return name in code.co_varnames or name in code.co_freevars or name in code.co_cellvars


def _key(frame: FrameType, expression: str) -> Hashable:
    code = frame.f_code
    value = None if _is_local(code, expression) else frame.f_globals.get(expression)
    return id(value) if type(value) in _LOCKS else (code.co_filename, expression)


@lru_cache(maxsize=64)
def _sections(file: str) -> list[_Section]:
    found: list[_Section] = []
    with ignoring(OSError, SyntaxError, ValueError, RecursionError):
        path = Path(file)
        if path.stat().st_size <= _LARGEST_SOURCE_BYTES:
            _collect(ast.parse(path.read_bytes()), found)
    return found


def _collect(tree: ast.AST, found: list[_Section]) -> None:
    for node in ast.walk(tree):
        if isinstance(node, ast.With):
            for item in node.items:
                if isinstance(item.context_expr, ast.Name | ast.Attribute | ast.Subscript):
                    found.append(_Section(_text(item.context_expr), node.lineno, node.end_lineno or 0))
        elif isinstance(node, _FUNCTIONS):
            calls = [each for each in ast.walk(node) if isinstance(each, ast.Attribute)]
            for call in (each for each in calls if each.attr == "acquire"):
                lock = _text(call.value)
                ends = [each.lineno for each in calls if each.attr == "release" and _text(each.value) == lock]
                found.append(_Section(lock, call.lineno, max(ends, default=node.end_lineno or 0)))


def _text(node: ast.expr) -> str:
    """Names alone: a literal in the source may be a secret."""
    if isinstance(node, ast.Attribute):
        return f"{_text(node.value)}.{node.attr}"
    if isinstance(node, ast.Subscript):
        return f"{_text(node.value)}[...]"
    return node.id if isinstance(node, ast.Name) else "..."
