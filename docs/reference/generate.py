"""Writes the pages of this folder from the code. `make docs` runs it."""

import importlib
import inspect
import re
import typing
from pathlib import Path

import typer
from code_page import diagnoses
from markup import table

from otel_rl_trace import TraceConfig
from otel_rl_trace.analysis.results import compare, finding, refits, report, rollout, steps, stuck, whatif
from otel_rl_trace.cli import app
from otel_rl_trace.cli.shortening import MAX_SHORTENED_BYTES, MAX_WHOLE_BYTES, Omitted
from otel_rl_trace.cluster.doctor import Checkup
from otel_rl_trace.transfer.archive.compact import Compacted
from otel_rl_trace.transfer.archive.records import Restored
from otel_rl_trace.transfer.collect import Collected
from otel_rl_trace.transfer.importing.importer import Imported
from otel_rl_trace.transfer.ship import Shipment
from otel_rl_trace.watch.metrics import METRICS
from otel_rl_trace.watch.prometheus import family_name

HERE = Path(__file__).parent
MODULES = [f"otel_rl_trace{name}" for name in ("", ".analysis", ".refit", ".testing", ".viewer")]
MODULES.append("otel_rl_exporters")
ANSWERS = {
    "report": report.Report,
    "stuck": stuck.Stuck,
    "steps": steps.StepsReport,
    "whatif": whatif.Prediction,
    "refit": refits.RefitReport,
    "show": rollout.Rollout,
    "compare": compare.Comparison,
    "ship": Shipment,
    "compact": Compacted,
    "import": Imported,
    "doctor": Checkup,
}
SHORTENED = ["report", "stuck", "steps", "whatif", "refit", "show", "compare"]


def commands():
    yield "# Commands"
    yield (
        "A command exits 0, or 1 when it has something to complain of. With `--fail-after`, `run` and "
        "`watch` exit 86 for a job that is stuck. Otherwise `run` exits as its job does.\n\n"
        "A command that cannot answer never uses those codes. It exits 2 for bad input or a machine that "
        "lacks something, such as memory or temporary space; 70 for a bug of ours; and 130 for Ctrl-C.\n\n"
        "Sentences are wrapped at `COLUMNS` if that is set, else at the terminal's width, and in a pipe or a "
        "file at 100. For whole sentences, use `--json` or set `COLUMNS` high."
    )
    for name, command in typer.main.get_command(app).commands.items():
        yield f"## {name}"
        yield inspect.cleandoc(command.help)
        yield table(["argument", "meaning", "default"], map(parameter, command.params))


def parameter(given):
    names = [name if name.startswith("-") else name.upper() for name in given.opts]
    default = "required" if given.required else ""
    if given.default is not None and given.default is not False and not given.required:
        default = f"`{given.default}`"
    return [", ".join(f"`{name}`" for name in names), given.help or "", default]


def python():
    yield "# Python API"
    yield "[Trace your own code](../api.md) shows how these fit together."
    for module in map(importlib.import_module, MODULES):
        yield f"## {module.__name__}"
        constants = []
        for name in sorted(module.__all__):
            thing = getattr(module, name)
            if inspect.isclass(thing) or inspect.isfunction(thing):
                yield from described(name, thing)
            else:
                constants.append([f"`{name}`", f"`{typing.get_args(thing) or thing!r}`"])
        if constants:
            yield "### Constants"
            yield table(["name", "value"], constants)


def described(name, thing):
    yield f"### {name}"
    if thing is TraceConfig:
        yield "Its fields are the [settings](../configuration.md)."
    elif inspect.isfunction(thing) or inspect.isfunction(vars(thing).get("__init__")):
        yield f"`{name}{signature(thing)}`"
    yield prose(thing.__doc__ or "")
    if rows := list(members(thing) if inspect.isclass(thing) else ()):
        yield table(["method or property", "what it does"], rows)


def members(kind):
    """Each public method and property that the class defines, with the first paragraph of its docstring."""
    for name in vars(kind):
        member = getattr(kind, name, None)
        is_property = isinstance(member, property)
        if not name.startswith("_") and (is_property or inspect.isroutine(member)):
            summary = " ".join((member.__doc__ or "").partition("\n\n")[0].split())
            yield [f"`{name}{'' if is_property else signature(member)}`", summary]


def signature(function):
    shown = []
    for each in inspect.signature(function).parameters.values():
        if each.name != "self":
            is_plain = each.default is each.empty or " at 0x" not in repr(each.default)
            shown.append(each.replace(annotation=each.empty, default=each.default if is_plain else ...))
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def prose(docstring):
    """A paragraph that is code goes in a block."""
    paragraphs = inspect.cleandoc(docstring).split("\n\n")
    for number, paragraph in enumerate(paragraphs):
        if re.match(r" {4}|>>>|@|with \w+\(", paragraph):
            paragraphs[number] = f"```python\n{paragraph}\n```"
    return "\n\n".join(paragraphs)


def json_keys():
    yield "# JSON keys"
    yield (
        "What `--json` prints, and what the methods of `Run` return. A key that ends in `_s` is in seconds, "
        "a moment is Unix time, and a share is from 0 to 1. What the trace does not show is null. Later "
        "releases may add keys. [The glossary](../glossary.md) explains the terms."
    )
    yield (
        f"An answer of {', '.join(f'`{name}`' for name in SHORTENED[:-1])} or `{SHORTENED[-1]}` that is over "
        f"{MAX_WHOLE_BYTES // 1000} kB is shortened to {MAX_SHORTENED_BYTES // 1000} kB. Its lists keep "
        "their most important rows, in their order, and its first key is `omitted`, a list of "
        f"{link(Omitted)}. "
        "Counts and totals are still of everything. `--full` prints all, and `Run` always returns all."
    )
    prints = {name: link(kind) for name, kind in ANSWERS.items()} | {
        "export --format jsonl": link(Restored),
        "export": "`output`, `format`, and how many `spans` it wrote, or for TensorBoard how many `steps`",
        "collect": f"`nodes`, a list of {link(Collected)}, and `unreachable`, the nodes that had a problem",
        "demo": "`run_id`, `output_dir`, `rewards` (each step's mean) and `stages`, a list of "
        + link(report.Stage),
        "sql": "a list with an object for each row, which is never shortened",
    }
    yield table(["command", "prints"], ([f"`{name}`", text] for name, text in prints.items()))
    kinds = [finding.Finding, *ANSWERS.values(), Restored, Collected, Omitted]
    for kind in kinds:
        yield f"## {kind.__name__}"
        yield prose(vars(kind).get("__doc__") or "")
        hints = typing.get_type_hints(kind)
        rows = [[f"`{key}`", type_name(hint, kinds), note(kind, key)] for key, hint in hints.items()]
        yield table(["key", "type", "note"], rows)


def link(kind):
    return f"[{kind.__name__}](#{kind.__name__.lower()})"


def type_name(hint, kinds):
    """A result that it meets for the first time is added to `kinds`."""
    origin = typing.get_origin(hint)
    if origin is None and inspect.isclass(hint) and typing.get_type_hints(hint):
        if hint not in kinds:
            kinds.append(hint)
        return link(hint)
    if origin is typing.Literal:
        return " or ".join(f"`{value}`" for value in typing.get_args(hint))
    inner = [type_name(each, kinds) for each in typing.get_args(hint) if each is not ...]
    if origin is dict:
        return f"object of {inner[1]}"
    if origin in (list, tuple):
        return f"list of {', '.join(inner)}"
    names = {str: "text", int: "integer", float: "number", bool: "boolean", Path: "text", type(None): "null"}
    return " or ".join(inner) or names.get(hint, "anything")


def note(kind, key):
    """The comment beside a field, or the lines of comment right above it."""
    base = next(each for each in kind.__mro__ if key in inspect.get_annotations(each))
    field = re.search(
        rf"^((?:    # .*\n)*)    {key}:.*?(?:  # (.*))?$", inspect.getsource(base), re.MULTILINE
    )
    return " ".join([*re.findall(r"# (.*)", field[1]), field[2] or ""]).strip()


def metrics():
    yield "# Metrics"
    yield "[`watch`](../watch.md#metrics) serves and sends these. Histograms and `rl.errors` have exemplars."
    rows = []
    for metric in METRICS:
        name = family_name(metric.name, metric.unit) + ("_total" if metric.kind == "counter" else "")
        labels = ", ".join(f"`{label}`" for label in metric.labels)
        rows.append([f"`{metric.name}`", f"`{name}`", metric.kind, labels, metric.description])
    yield table(["in OTLP", "in Prometheus", "kind", "labels", "what it is"], rows)


def pages():
    makers = {
        "commands": commands,
        "python": python,
        "json": json_keys,
        "diagnoses": diagnoses,
        "metrics": metrics,
    }
    header = "<!-- `make docs` writes this page. -->"
    return {
        f"{name}.md": "\n\n".join([header, *filter(None, make())]) + "\n" for name, make in makers.items()
    }


if __name__ == "__main__":
    for file, text in pages().items():
        (HERE / file).write_text(text, encoding="utf-8")
