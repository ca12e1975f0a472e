-- Needs: open_spans
-- Rollouts that were between two stages when their process died: they lack a stage that is usual for their task.
CREATE TABLE cut_short AS
WITH crashed AS (
    SELECT writer, launch FROM records JOIN processes USING (writer)
    WHERE kind = 'crash' AND attr(data, 'thread') IS NULL AND NOT starts_with(attr(data, 'error'), 'KeyboardInterrupt')
), dead AS MATERIALIZED (
    SELECT writer, launch, last_s - patience(beat_s) AS lately_s FROM processes
    WHERE writer IN (SELECT writer FROM crashed) OR NOT closed AND (life IN ('reported', 'restarted')
        OR CASE WHEN has_ended THEN launch IN (SELECT launch FROM crashed) ELSE life IN ('gone', 'silent') END)
), ended AS MATERIALIZED (
    SELECT rollout_key, any_value(task) AS task, list(DISTINCT name) AS stages, max(train_step) AS step,
        arg_max(writer, end_s) AS writer, max(end_s) AS end_s, arg_max(fate_of(status), end_s) AS fate
    FROM selected_spans SEMI JOIN dead USING (launch) WHERE rollout IS NOT NULL AND end_s IS NOT NULL GROUP BY rollout_key
), placed AS MATERIALIZED (
    SELECT ended.*, dead.writer IS NOT NULL AND coalesce(step = max(step) OVER (PARTITION BY ended.writer), end_s > lately_s)
        AS is_last
    FROM ended LEFT JOIN dead USING (writer)
), examples AS (
    -- In a first step, those that got furthest.
    SELECT task, stages, count(*) OVER (PARTITION BY task) AS cases FROM (
        FROM placed WINDOW of_task AS (PARTITION BY task)
        QUALIFY NOT is_last OR bool_and(is_last) OVER of_task AND len(stages) = max(len(stages)) OVER of_task)
), usual AS (
    SELECT task, stage FROM (SELECT task, cases, unnest(stages) AS stage FROM examples)
    GROUP BY ALL HAVING count(*) >= ${USUAL_SHARE} * any_value(cases)
)
SELECT DISTINCT rollout_key FROM placed JOIN usual ON placed.task IS NOT DISTINCT FROM usual.task
WHERE is_last AND NOT list_contains(stages, stage) AND fate IS DISTINCT FROM 'completed'::fate;

-- One row for each rollout, with how it stands. A span over a whole list says little of one sample's fate.
CREATE VIEW rollouts AS
WITH seen AS (
    SELECT rollout_key,
        min(at_s - CASE WHEN edge = '' THEN 0 ELSE coalesce(elapsed_s, 0) END) AS start_s, max(at_s) AS end_s,
        arg_max(fate, at_s) AS last_fate, min(at_s) FILTER (fate = 'completed'::fate) AS completed_s,
        max(at_s) FILTER (edge = '.end' AND call IS NULL) AS ok_s,
        max(at_s) FILTER (edge = '.error' AND outcome IS DISTINCT FROM 'cancelled') AS error_s,
        max(at_s) FILTER (outcome = 'cancelled') AS cancelled_s,
        max(train_step) AS train_step, max(row_id) AS last_row,
        coalesce(max(CASE WHEN contains(attrs, 'rl.staleness') THEN number(attrs, 'rl.staleness') END),
            max(train_step::DOUBLE - model_step)) AS staleness
    FROM (SELECT *, fate_of(status) AS fate FROM selected_events WHERE rollout IS NOT NULL) GROUP BY rollout_key
)
SELECT seen.rollout_key, seen.start_s, end_s, seen.train_step, staleness, last_row,
    CASE
        -- Its parent may see a process end well before its heartbeats are missed.
        WHEN lost OR NOT lost AND (launch, host, pid) IN (
            SELECT (launch, host, try_cast(attr(data, 'pid') AS BIGINT)) FROM records JOIN processes USING (writer)
            WHERE kind = 'exit') THEN 'lost'
        WHEN NOT lost THEN 'running'
        WHEN rollout_key IN (SELECT rollout_key FROM open_spans WHERE abandoned) THEN 'cancelled'
        WHEN last_fate IN ('aborted', 'failed') THEN last_fate::VARCHAR
        WHEN cancelled_s >= greatest(coalesce(ok_s, 0), error_s) THEN 'cancelled'
        WHEN error_s IS NULL AND rollout_key IN (FROM cut_short) THEN 'lost'
        WHEN error_s IS NULL THEN 'completed'
        -- An error was caught only if something has said since that the sample came through.
        WHEN last_fate = 'completed' AND greatest(ok_s, completed_s) > error_s THEN 'completed'
        WHEN last_fate IS NULL AND ok_s > error_s THEN 'completed'
        ELSE 'failed'
    END AS state
FROM seen LEFT JOIN (FROM innermost WHERE rollout IS NOT NULL AND NOT retried) USING (rollout_key);

-- A group id counts within its task.
CREATE MACRO group_name(task, grp) AS coalesce(task || ':' || grp, grp);

-- The group of each rollout whose key is in the named table. Without a group id, it is the smallest call over
-- several samples that the rollout was in, if any.
CREATE MACRO groups_of(wanted) AS TABLE
    SELECT rollout_key,
        coalesce(max(group_name(task, grp)), arg_min(call, (size, call))::VARCHAR) AS name
    FROM (
        SELECT *, count(*) OVER (PARTITION BY call) AS size FROM (
            SELECT rollout_key, rollout, task, grp, call FROM all_spans
            UNION ALL SELECT rollout_key, rollout, task, grp, call FROM all_events WHERE edge = ''
        ) WHERE rollout IS NOT NULL AND rollout_key IN (SELECT rollout_key FROM query_table(wanted))
    ) GROUP BY rollout_key;
