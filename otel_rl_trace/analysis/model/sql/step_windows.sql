-- Needs: work, open_spans
CREATE TABLE job_names AS
SELECT DISTINCT hash(launch) AS job, launch FROM (
    SELECT launch FROM writers
    UNION ALL SELECT launch || '/' || trial FROM writers, (SELECT DISTINCT trial FROM lines WHERE trial NOT NULL));

-- Worked out over every step, selected or not, since each is measured from the end of those before it.
CREATE TABLE step_windows AS
WITH declared AS (
    SELECT launch, train_step, min(start_s) AS start_s, max(end_s) AS end_s, bool_or(end_s IS NULL) AS open,
        any_value(trace) AS trace
    FROM by_job('spans_of_any_step') WHERE subject = 'step' AND parent IS NULL AND train_step IS NOT NULL
    GROUP BY ALL
), implied AS (
    SELECT launch, train_step, min(start_s) AS start_s, max(end_s) AS end_s, bool_or(open) AS open
    FROM (
        SELECT job, train_step, min(start_s) AS start_s, max(end_s) AS end_s, bool_or(open) AS open
        FROM rollout_work GROUP BY ALL
        UNION ALL SELECT job, train_step, start_s, end_s, end_s IS NULL FROM by_job('spans_of_any_step')
        WHERE rollout IS NOT NULL AND NOT is_selected_step(train_step)
    ) LEFT JOIN job_names USING (job) WHERE train_step IS NOT NULL GROUP BY ALL
), joined AS (
    SELECT coalesce(d.launch, i.launch) AS launch, coalesce(d.train_step, i.train_step) AS train_step, d.trace,
        coalesce(d.start_s, i.start_s) AS start_s, coalesce(d.open, i.open) AS open,
        greatest(d.start_s, i.start_s, d.end_s, i.end_s) AS last_s, coalesce(d.end_s, i.end_s) AS closed_s
    FROM declared d FULL JOIN implied i ON d.launch IS NOT DISTINCT FROM i.launch AND d.train_step = i.train_step
), bounded AS (
    SELECT j.* EXCLUDE (last_s, closed_s),
        CASE WHEN NOT open THEN closed_s
            WHEN j.train_step = max(j.train_step) OVER (PARTITION BY j.launch) OR trace IS NOT NULL
                THEN greatest(last_s, (
                    SELECT max(CASE WHEN life = 'earlier launch' THEN p.last_s ELSE p.now_s END) FROM processes p
                    WHERE p.launch IS NOT DISTINCT FROM j.launch OR starts_with(j.launch, p.launch || '/')))
            ELSE last_s END AS end_s
    FROM joined j
)
-- In async training a step begins under the one before, and that part holds nothing up.
SELECT *, hash(launch) AS job,
    -- Only of a selected step, since a later one may not have been read.
    lead(CASE WHEN is_selected_step(train_step) THEN start_s END) OVER (PARTITION BY launch ORDER BY train_step)
        AS next_start_s,
    least(greatest(start_s, max(end_s) FILTER (NOT open) OVER earlier), end_s) AS exposed_from_s
FROM bounded
WINDOW earlier AS (PARTITION BY launch ORDER BY train_step ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING);
DELETE FROM step_windows WHERE NOT is_selected_step(train_step);

-- How far each open span counts. One that its step left behind counts no further than the step.
CREATE TABLE open_until AS
SELECT span, greatest(o.start_s, least(until_s, w.end_s)) AS until_s
FROM by_job('open_spans') o LEFT JOIN step_windows w USING (job, train_step);
UPDATE work SET end_s = until_s FROM open_until WHERE duration_s IS NULL AND work.span = open_until.span;
