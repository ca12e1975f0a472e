-- Each rank's cycle of each refit, and the time of its stages.
CREATE VIEW refit_stages AS
    SELECT parent AS cycle, attr(attrs, 'rl.refit.stage') AS stage,
        sum(coalesce(number(attrs, 'rl.refit.duration_s'), duration_s)) AS duration_s,
        coalesce(sum(number(attrs, 'rl.refit.waited_s')), 0) AS waited_s,
        bool_or(outcome IN ('error', 'cancelled')) AS failed
    FROM selected_spans WHERE subject = 'refit' AND attr(attrs, 'rl.refit.stage') IS NOT NULL AND end_s IS NOT NULL
    GROUP BY ALL;

CREATE VIEW cycles AS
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
            coalesce(number(attrs, 'rl.refit.waited_s'), 0) AS waited_between_s,
            coalesce(number(attrs, 'rl.refit.hidden_repeats'), 0)::BIGINT AS hidden_repeats,
            attr(attrs, 'rl.refit.time_estimated') IS NOT NULL AS time_estimated,
            attr(attrs, 'rl.refit.digest') AS digest, imported
        FROM (SELECT *, attr(attrs, 'rl.refit.imported') IS NOT NULL AS imported FROM selected_spans)
        WHERE subject = 'refit' AND name = 'refit.cycle'
    ), placed AS (
        -- Ranks repeat between hosts and processes. A bare log line names neither.
        SELECT *, hash(host, rank, CASE WHEN pid IS NULL AND outcome = 'ok' THEN span END, pid) AS member
        FROM found
    )
    -- Time in a collective that no rank leaves before the last has come is not a rank's own.
    SELECT *, row_number() OVER (PARTITION BY trace, backend, member ORDER BY start_s) AS attempt,
        waited_between_s + coalesce(waited_inside_s, 0) AS waited_s
    FROM placed LEFT JOIN (
        SELECT cycle AS span, arg_max(stage, duration_s) AS slowest_stage, max(duration_s) AS slowest_stage_s,
            map(list(stage), list(duration_s)) AS stages, sum(waited_s) AS waited_inside_s,
            map(list(stage), list(waited_s)) AS waits
        FROM refit_stages GROUP BY cycle
    ) USING (span);
