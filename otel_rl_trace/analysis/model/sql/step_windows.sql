-- Needs: open_spans
-- Ranks that nothing gave a common launch id are one launch all the same, if they ran side by side.
CREATE TABLE rank_launches AS
WITH ranked AS (
    SELECT run, launch, min(first_s) AS first_s, max(last_s) AS last_s FROM selected_writers
    GROUP BY ALL HAVING bool_and(process_rank IS NOT NULL) AND count(DISTINCT process_rank) = 1
)
SELECT a.launch, min(b.launch) AS shared FROM ranked a JOIN ranked b
    ON a.run = b.run AND a.first_s < b.last_s AND b.first_s < a.last_s
GROUP BY a.launch HAVING count(*) > 1;

-- The named table of spans, with such launches joined. `job` stands for the launch, and is quick to join on.
CREATE MACRO by_job(spans) AS TABLE
    SELECT s.* REPLACE (coalesce(shared, s.launch) AS launch), hash(coalesce(shared, s.launch)) AS job
    FROM query_table(spans) s LEFT JOIN rank_launches r ON s.launch = r.launch;

-- Worked out over every step, selected or not, since each is measured from the end of those before it.
CREATE TABLE step_windows AS
WITH declared AS (
    SELECT launch, train_step, min(start_s) AS start_s, max(end_s) AS end_s, bool_or(end_s IS NULL) AS open,
        any_value(trace) AS trace
    FROM by_job('spans_of_any_step') WHERE subject = 'step' AND parent IS NULL AND train_step IS NOT NULL
    GROUP BY ALL
), implied AS (
    SELECT launch, train_step, min(start_s) AS start_s, max(end_s) AS end_s, bool_or(end_s IS NULL) AS open
    FROM by_job('spans_of_any_step') WHERE rollout IS NOT NULL AND train_step IS NOT NULL GROUP BY ALL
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
    least(greatest(start_s, max(end_s) FILTER (NOT open) OVER earlier), end_s) AS exposed_from_s
FROM bounded
WINDOW earlier AS (PARTITION BY launch ORDER BY train_step ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING);
DELETE FROM step_windows WHERE NOT is_selected_step(train_step);

-- How far each open span counts. One that its step left behind counts no further than the step.
CREATE TABLE open_until AS
SELECT span, greatest(o.start_s, least(until_s, w.end_s)) AS until_s
FROM by_job('open_spans') o LEFT JOIN step_windows w USING (job, train_step);

CREATE TYPE span_role AS ENUM (
    'queue', 'generation', 'tool', 'reward', 'training', 'weight_sync', 'validation', 'checkpoint');
CREATE TABLE name_roles AS
SELECT name, role_of(name, NULL)::span_role AS role FROM (SELECT DISTINCT name FROM selected_events);
