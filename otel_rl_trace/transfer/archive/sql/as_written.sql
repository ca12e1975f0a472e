-- A row as the line that a writer would have made of it. A row keeps its `original` only where that differs,
-- so this is a part of the archive's format, and may not change.
CREATE MACRO quoted(value) AS to_json(value)::VARCHAR;
CREATE MACRO if_known(key, value) AS ',"' || key || '":' || value::VARCHAR;
CREATE MACRO or_null(key, value) AS ',"' || key || '":' || coalesce(value::VARCHAR, 'null');
-- XTuner's writer gives a small number as DuckDB does, 1.2e-05. Ours gives 0.000012, and 3e-6.
CREATE MACRO elapsed(l) AS CASE
    WHEN l.elapsed_s >= 1e-4 OR l.otel.kind IS NULL THEN l.elapsed_s::VARCHAR
    WHEN l.elapsed_s >= 1e-5 THEN quoted(l.elapsed_s)
    ELSE replace(l.elapsed_s::VARCHAR, 'e-0', 'e-')
END;

CREATE MACRO otel_text(o) AS CASE WHEN o.kind IS NOT NULL THEN concat(
    ',"otel":{"v":', o.v, if_known('kind', quoted(o.kind)), if_known('writer', quoted(o.writer)),
    if_known('seq', o.seq), if_known('trace', quoted(o.trace)), if_known('span', quoted(o.span)),
    if_known('parent', quoted(o.parent)), if_known('within', quoted(o."within")),
    if_known('outcome', quoted(o.outcome)), if_known('subject', quoted(o.subject)),
    if_known('call', quoted(o."call")), if_known('group', quoted(o."group")), if_known('trial', quoted(o.trial)),
    if_known('loop', o.loop), if_known('thread', o.thread), if_known('unsampled', o.unsampled),
    if_known('span_kind', quoted(o.span_kind)), if_known('library', quoted(o.library)),
    if_known('links', o.links), if_known('events', o.events), if_known('raised', o.raised),
    if_known('attrs', o.attrs), if_known('data', o.data), '}'
) END;

CREATE MACRO as_written(l) AS encode(concat(
    CASE WHEN l.trace_id IS NOT NULL THEN concat(
        '{"trace_id":', quoted(l.trace_id), or_null('stage', quoted(l.stage)), or_null('timestamp_s', l.timestamp_s),
        or_null('status', quoted(l.status)), or_null('task_name', quoted(l.task_name)), or_null('uid', l.uid),
        or_null('session_uid', l.session_uid), or_null('train_step', l.train_step),
        or_null('model_step', l.model_step), or_null('producer_future_step', l.producer_future_step),
        or_null('produce_batch_id', quoted(l.produce_batch_id)), or_null('worker_rank', l.worker_rank),
        or_null('elapsed_s', elapsed(l)), or_null('error_msg', quoted(l.error_msg))
    ) ELSE concat(
        '{', '"stage":' || quoted(l.stage) || ',', '"timestamp_s":', l.timestamp_s, if_known('train_step', l.train_step),
        if_known('elapsed_s', elapsed(l)), if_known('error_msg', quoted(l.error_msg))
    ) END,
    otel_text(l.otel), '}', chr(10)));
