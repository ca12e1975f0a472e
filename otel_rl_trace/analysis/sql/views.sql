-- Views over `chosen` and `chosen_events`, the spans and events that the filters let through.
-- docs/analysis.md describes the first three, which users query.
CREATE OR REPLACE VIEW events AS
    SELECT run, launch, rollout, task, uid ->> '$' AS uid, name || edge AS stage, at_s AS timestamp_s, status,
        train_step, model_step, worker_rank, elapsed_s, error, actor, host, pid, attrs::JSON AS attrs
    FROM chosen_events;

CREATE OR REPLACE VIEW spans AS
    SELECT run, launch, trial, coalesce(subject, 'rollout') AS subject, rollout, task, uid ->> '$' AS uid,
        grp AS group_id, name, start_s, end_s, duration_s, coalesce(outcome, 'open') AS outcome, status, error,
        train_step, model_step, worker_rank, actor, host, pid, hex_trace(trace) AS trace_id,
        hex_id(span) AS span_id, hex_id(parent) AS parent_id, attrs::JSON AS attrs
    FROM chosen;

CREATE OR REPLACE VIEW refit_stages AS
    SELECT parent AS cycle, attr(attrs, 'rl.refit.stage') AS stage,
        sum(coalesce(number(attrs, 'rl.refit.duration_s'), duration_s)) AS duration_s,
        bool_or(outcome IN ('error', 'cancelled')) AS failed
    FROM chosen WHERE subject = 'refit' AND attr(attrs, 'rl.refit.stage') IS NOT NULL AND end_s IS NOT NULL
    GROUP BY ALL;

CREATE OR REPLACE VIEW cycles AS
    WITH found AS (
        SELECT span, trace, run, launch, attr(attrs, 'rl.refit.version') AS version,
            attr(attrs, 'rl.refit.backend') AS backend, number(attrs, 'rl.refit.rank')::BIGINT AS rank,
            -- An imported cycle did not run in the process that wrote it.
            CASE WHEN imported THEN attr(attrs, 'host.name') ELSE host END AS host,
            CASE WHEN imported THEN number(attrs, 'process.pid')::BIGINT ELSE pid END AS pid,
            coalesce(attr(attrs, 'rl.refit.cold_warm'), 'unknown') AS cold_warm, train_step, start_s, end_s,
            coalesce(number(attrs, 'rl.refit.duration_s'), duration_s) AS duration_s,
            CASE WHEN attr(attrs, 'rl.refit.dropped') = 'true' THEN 'dropped' ELSE coalesce(outcome, 'open') END
                AS outcome,
            try_cast(attr(attrs, 'rl.refit.bytes') AS BIGINT) AS bytes,
            number(attrs, 'rl.refit.wire_gb_per_s') AS wire_gb_per_s,
            number(attrs, 'rl.refit.unattributed_s') AS unattributed_s,
            number(attrs, 'rl.refit.paused_s') AS paused_s,
            coalesce(number(attrs, 'rl.refit.hidden_repeats'), 0)::BIGINT AS hidden_repeats,
            attr(attrs, 'rl.refit.time_estimated') IS NOT NULL AS time_estimated,
            attr(attrs, 'rl.refit.digest') AS digest, imported
        FROM (SELECT *, attr(attrs, 'rl.refit.imported') IS NOT NULL AS imported FROM chosen)
        WHERE subject = 'refit' AND name = 'refit.cycle'
    ), placed AS (
        -- Ranks repeat between hosts and processes. A bare log line names neither.
        SELECT *, hash(host, rank, CASE WHEN pid IS NULL AND outcome = 'ok' THEN span END, pid) AS member
        FROM found
    )
    SELECT *, row_number() OVER (PARTITION BY trace, backend, member ORDER BY start_s) AS attempt
    FROM placed LEFT JOIN (
        SELECT cycle AS span, arg_max(stage, duration_s) AS slowest_stage, max(duration_s) AS slowest_stage_s,
            map(list(stage), list(duration_s)) AS stages
        FROM refit_stages GROUP BY cycle
    ) USING (span);

CREATE OR REPLACE VIEW refits AS
    SELECT run, launch, version, backend, rank, host, pid, attempt, cold_warm, outcome, train_step, start_s,
        duration_s, unattributed_s, paused_s, bytes, wire_gb_per_s, slowest_stage, stages
    FROM cycles;

-- A sampler inside a step is both a phase and a span of each rollout that it returned. Count it once.
CREATE OR REPLACE VIEW counted AS FROM chosen WHERE rollout IS NOT NULL OR call IS NULL;
