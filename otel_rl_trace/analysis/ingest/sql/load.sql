-- From lines as `parse.sql` gives them, which is also how an archive keeps them.
-- Rows must stay in order. DuckDB makes a join of an IN with five values or more, and then they do not.
INSERT INTO lines
SELECT
    CASE
        WHEN problem = ' ' THEN 'blank'
        WHEN problem IS NOT NULL THEN 'unread'
        WHEN otel.v > $version THEN 'newer'
        WHEN timestamp_s BETWEEN 0 AND 9e9 AND (
            (stage IS NOT NULL AND (trace_id IS NOT NULL OR otel.span IS NOT NULL))
            OR (stage IS NULL AND otel.kind NOT IN ('start', 'end', 'point'))
        ) THEN 'ok'
        WHEN otel.kind = ' ' THEN 'blank'
        ELSE 'damaged'
    END,
    trace_id, stage[:-1 - strlen(edge)], edge, timestamp_s, status, task_name,
    CASE WHEN NOT contains('[{ntf', uid[1]) THEN uid END,
    CASE WHEN NOT contains('[{ntf', session_uid[1]) THEN session_uid END,
    train_step, model_step, producer_future_step, produce_batch_id, worker_rank,
    CASE WHEN elapsed_s BETWEEN 0 AND 9e9 THEN elapsed_s END, coalesce(problem, error_msg),
    otel.v, otel.kind, otel.writer, otel.seq, trace, span, try_cast('0x' || otel.parent AS UBIGINT),
    try_cast('0x' || otel."within" AS UBIGINT), otel.outcome, otel.subject,
    try_cast('0x' || otel.call AS UBIGINT), otel."group", otel.loop, otel.thread, otel.trial, otel.unsampled,
    CASE WHEN starts_with(otel.attrs, '{') THEN otel.attrs END, otel.links,
    CASE
        WHEN stage IS NULL THEN otel.data
        WHEN coalesce(otel.events::VARCHAR, otel.span_kind, otel.library, otel.raised::VARCHAR) IS NOT NULL
        THEN json_merge_patch('{}', json_object('events', otel.events::JSON,
            'span_kind', otel.span_kind, 'library', otel.library, 'raised', otel.raised::JSON))
    END,
    edge <> '' AND (span IS NULL OR trace IS NULL OR otel.kind IS NULL OR otel.kind = 'point')
FROM (
    SELECT * REPLACE (uid::VARCHAR AS uid, session_uid::VARCHAR AS session_uid),
        try_cast(otel.trace AS UUID) AS trace,
        try_cast('0x' || otel.span AS UBIGINT) AS span,
        CASE
            WHEN ends_with(stage, '.start') THEN '.start'
            WHEN ends_with(stage, '.end') THEN '.end'
            WHEN ends_with(stage, '.error') THEN '.error'
            ELSE ''
        END AS edge
    FROM ({parsed})
);
