-- Needs: waits
-- A batch is what is replayed together: the rollouts that one step waited for. Where there are no steps, or
-- they do not wait for their own rollouts, it is the next 2,000 of the job's stream.
CREATE TABLE batched AS
WITH ended AS (
    SELECT f.*, w.trace IS NOT NULL AS is_awaited FROM finishes f LEFT JOIN waited_for w USING (job, train_step, trace)
    WHERE NOT (f.open OR f.validation)
), placed AS (
    SELECT *, train_step IS NULL
        OR avg(is_awaited::INTEGER) FILTER (NOT aborted AND train_step NOT NULL) OVER (PARTITION BY job) < 0.5 AS is_stream
    FROM ended
)
SELECT hash(trace, train_step) AS unit, job, hash(job, train_step) AS batch, start_s, done_s
FROM placed WHERE is_awaited AND is_stream IS NOT true
UNION ALL SELECT hash(trace, train_step), job,
    hash(job, 'stream', row_number() OVER (PARTITION BY job ORDER BY start_s, trace) // 2000), start_s, done_s
FROM placed WHERE is_stream;

-- What a batch did under the step or the batch before it held nothing up.
CREATE TABLE batches AS
SELECT batch, from_s, to_s,
    greatest(from_s, coalesce(exposed_from_s, lag(to_s) OVER (PARTITION BY b.job ORDER BY from_s))) AS exposed_from_s
FROM (SELECT job, batch, min(start_s) AS from_s, max(done_s) AS to_s FROM batched GROUP BY ALL) b
LEFT JOIN step_windows w ON batch = hash(w.job, w.train_step);

CREATE VIEW replayed_rollouts AS
    SELECT batch, hash(trace) AS lane, span, parent, call, name, role::VARCHAR AS role, w.start_s, end_s, writer,
        worker_rank AS rank, tokens, w.job, engine
    FROM rollout_work w JOIN batched ON unit = hash(trace, train_step) ANTI JOIN orphans USING (span);

-- Ranks are replayed as rollouts are. A collective is one call of them all, which begins when the last has come.
-- `booked_as` is what the budget knows the span by.
CREATE VIEW replayed_ranks AS
    WITH recorded AS (
        SELECT trace, span, parent, name, start_s, end_s, attr(attrs, 'rl.refit.phase') IS NOT NULL AS is_phase,
            hash(trace, is_phase, attr(attrs, 'rl.refit.backend')) AS batch,
            CASE WHEN is_phase THEN hash(writer) WHEN name = 'refit.cycle' THEN span ELSE parent END AS lane,
            attr(attrs, 'rl.refit.imported') IS NOT NULL AS imported
        FROM (SELECT * EXCLUDE (batch) FROM spans_of_any_step) WHERE subject = 'refit'
    ), shifted AS (
        -- A log gives exact lengths but only rough times of day, so its ranks are taken to begin together.
        SELECT *, CASE WHEN bool_or(imported) OVER (PARTITION BY lane)
            THEN min(start_s) OVER (PARTITION BY lane) - min(start_s) OVER (PARTITION BY batch) ELSE 0 END AS late_s
        FROM recorded
    ), of_refits AS (
        SELECT * REPLACE (start_s - late_s AS start_s, end_s - late_s AS end_s) FROM shifted
    ), stages AS (
        SELECT *, hash(batch, name, row_number() OVER (PARTITION BY lane, name ORDER BY start_s)) AS meeting
        FROM of_refits WHERE end_s NOT NULL
    )
    SELECT hash(p.job, p.train_step) AS batch, lane, p.span, parent, CASE WHEN waited THEN meeting END AS call, name,
        CASE WHEN waited THEN last_start_s ELSE p.start_s END AS start_s, p.end_s, m.span AS booked_as
    FROM rank_phases p JOIN meetings m USING (meeting) LEFT JOIN step_windows w USING (job, train_step)
    WHERE p.end_s <= coalesce(w.end_s, p.end_s) + clock_slack(p.end_s - p.start_s)
    UNION ALL SELECT span, span, span, NULL, NULL, name, start_s, end_s, span FROM between_steps
    UNION ALL SELECT batch, lane, span, parent, CASE WHEN waited THEN meeting END, name,
        CASE WHEN waited THEN last_start_s ELSE start_s END, end_s, hash(trace)
    FROM (
        SELECT *, max(start_s) OVER met AS last_start_s, name <> 'refit.cycle'
            AND last_start_s - min(start_s) OVER met > ${CLOCK_SKEW_S}
            AND have_met(last_start_s - min(start_s) OVER met, max(end_s) OVER met - min(end_s) OVER met) AS waited
        FROM stages WINDOW met AS (PARTITION BY meeting)
    );
