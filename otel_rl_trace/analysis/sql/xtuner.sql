-- The events and spans of XTuner's payloads. Unless the macro `wants_all` says so, they are those of the batch
-- with the greatest steps; or where no event names a batch, those with the greatest steps themselves.
CREATE OR REPLACE VIEW with_steps AS
    SELECT *, CASE WHEN train_step IS NOT NULL
        THEN [train_step, coalesce(model_step, -1), coalesce(future_step, -1)] END AS steps
    FROM selected_events WHERE rollout IS NOT NULL;

CREATE OR REPLACE TABLE latest AS
    SELECT arg_max(batch, (coalesce(steps, [-1, -1, -1]), at_s)) AS batch, max(steps) AS steps
    FROM with_steps WHERE NOT wants_all();

CREATE OR REPLACE VIEW scoped AS
    SELECT e.* FROM with_steps e, latest WHERE CASE
        WHEN latest.batch IS NOT NULL THEN e.batch = latest.batch
        WHEN latest.steps IS NOT NULL THEN e.steps = latest.steps
        ELSE true
    END;

CREATE OR REPLACE TABLE scoped_spans AS
SELECT *, CASE WHEN start_row IS NULL THEN duration_s ELSE greatest(until_s - start_s, 0) END AS length_s
FROM (
    SELECT p.row_id, p.rollout, p.name, label, p.start_s, p.start_row, p.duration_s, p.error,
        coalesce(p.end_s, (SELECT max(at_s) FROM scoped)) AS until_s,
        CASE WHEN p.end_s IS NULL THEN 'open' ELSE substr(p.edge::VARCHAR, 2) END AS ending,
        coalesce(p.task, s.task) AS task, coalesce(p.uid, s.uid) AS uid, coalesce(p.status, s.status) AS status,
        coalesce(p.train_step, s.train_step) AS train_step, coalesce(p.worker_rank, s.worker_rank) AS worker_rank
    FROM selected_spans p SEMI JOIN scoped USING (row_id) JOIN labels USING (name)
    LEFT JOIN scoped s ON s.row_id = p.start_row
    WHERE p.start_row IS NOT NULL OR p.elapsed_s IS NOT NULL
);

CREATE OR REPLACE VIEW scoped_depths AS
    SELECT a.row_id, count(*) FILTER (b.until_s > a.start_s
        AND (b.start_s, -b.until_s, b.row_id) < (a.start_s, -a.until_s, a.row_id)) AS depth
    FROM scoped_spans a JOIN scoped_spans b USING (rollout) GROUP BY a.row_id;
