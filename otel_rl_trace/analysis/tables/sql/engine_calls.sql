-- Requests to engines. Where the engine's own span of one was imported, that stands for it.
CREATE TABLE engine_calls AS
WITH marked AS MATERIALIZED (
    SELECT *, attr(attrs, 'server.address') AS server, attr(attrs, 'server.port') AS port,
        attr(attrs, 'rl.engine.kind') AS engine_kind
    FROM selected_spans
    WHERE (contains(attrs, '"server.port"') OR contains(attrs, '"rl.engine.kind"')
        OR contains(attrs, '"gen_ai.latency.time_in_queue"')) AND role_of(name, attrs) = 'generation'
)
SELECT own.span, own.name AS stage, own.rollout, hash(own.trace, own.train_step) AS unit, own.writer,
    coalesce(caller.host, own.host) AS host, own.pid, coalesce(own.server, caller.server) AS server,
    coalesce(own.port, caller.port) AS port, coalesce(own.engine_kind, caller.engine_kind) AS kind,
    own.start_s, own.end_s, own.outcome, own.error,
    number(own.attrs, 'gen_ai.latency.time_in_queue') AS queue_s,
    number(own.attrs, 'gen_ai.latency.time_in_model_prefill') AS prefill_s,
    number(own.attrs, 'gen_ai.latency.time_in_model_decode') AS decode_s,
    coalesce(number(own.attrs, 'gen_ai.usage.input_tokens'), number(caller.attrs, 'gen_ai.usage.input_tokens'))
        AS input_tokens,
    coalesce(number(own.attrs, 'gen_ai.usage.output_tokens'), number(caller.attrs, 'gen_ai.usage.output_tokens'))
        AS output_tokens,
    number(own.attrs, 'gen_ai.usage.cache_read.input_tokens') AS cached_tokens,
    coalesce(number(own.attrs, 'rl.engine.preemptions'), 0) AS preemptions,
    greatest(number(own.attrs, 'rl.engine.requests'), 1) AS requests,
    greatest(json_array_length(own.attrs, '/gen_ai.response.finish_reasons'), 1) AS sequences,
    coalesce(number(own.attrs, 'rl.engine.sent') - coalesce(number(own.attrs, 'rl.engine.requests'), 0), 0) AS unanswered,
    coalesce(number(own.attrs, 'rl.engine.sent'), 1) AS sent
FROM marked own LEFT JOIN marked caller ON own.parent = caller.span
WHERE own.end_s NOT NULL AND own.span NOT IN (SELECT parent FROM marked WHERE parent NOT NULL);
