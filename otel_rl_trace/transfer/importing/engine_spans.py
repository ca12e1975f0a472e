"""Finds the rollout of each span that an engine made below one of ours."""

import json
from typing import Any, NamedTuple

from otel_rl_exporters.format import attributes as names
from otel_rl_trace.analysis.ingest.database import Queries
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.transfer.importing.otlp_json import OtlpFiles

Key = tuple[str, str]  # a trace's id and a span's

_FIELDS = ("task_name", "uid", "group_id", "train_step", "model_step")
_PARENTS = """SELECT hex_trace(trace), hex_id(span), run, launch, role_of(name, attrs), task, uid ->> '$',
        grp, train_step, model_step
    FROM all_spans WHERE rollout NOT NULL AND span IN (SELECT unnest(from_json($spans, '["UBIGINT"]')))"""


class Home(NamedTuple):
    """What such a span takes from ours."""

    resource: dict[str, Any]
    attrs: dict[str, Any]


def homes(folder: Queries, files: OtlpFiles) -> dict[Key, Home]:
    """Ours may be in the folder, or in the same files."""
    theirs = [
        span for resource, span in files.spans if names.LAUNCH_ID not in resource and span.parent_span_id
    ]
    below = grouped(theirs, lambda span: (span.trace_id, span.parent_span_id))
    parents: dict[Key, Home] = {}
    wanted = json.dumps([int(span, 16) for _, span in below])
    for trace, span_id, run, launch, role, *values in folder.tuples(_PARENTS, spans=wanted) if below else ():
        attrs = {names.ROLLOUT_FIELDS[field]: value for field, value in zip(_FIELDS, values, strict=True)}
        parents[trace, span_id] = _home(
            {names.RUN_ID: run, names.LAUNCH_ID: launch}, attrs | {names.ROLE: role}
        )
    for resource, span in files.spans:
        if (
            names.LAUNCH_ID in resource
            and (span.trace_id, span.span_id) in below
            and names.ROLLOUT_UID in span.attrs()
        ):
            parents[span.trace_id, span.span_id] = _home(resource, span.attrs())
    found: dict[Key, Home] = {}
    reached = list(parents.items())
    for key, home in reached:
        for span in below.pop(key, []):
            found[span.trace_id, span.span_id] = home
            reached.append(((span.trace_id, span.span_id), home))
    return found


def _home(resource: dict[str, Any], attrs: dict[str, Any]) -> Home:
    kept = [names.ROLE, *map(names.ROLLOUT_FIELDS.__getitem__, _FIELDS)]
    return Home(
        {key: resource.get(key) for key in (names.RUN_ID, names.LAUNCH_ID)},
        {key: attrs[key] for key in kept if attrs.get(key) is not None},
    )
