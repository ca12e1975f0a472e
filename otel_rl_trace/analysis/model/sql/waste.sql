-- Needs: children
-- Each rollout's work in one step that was of no use, and why. A rollout has the reward that was given last.
CREATE TABLE wasted AS
WITH told AS MATERIALIZED (
    SELECT hash(trace, train_step) AS unit, hash(launch, train_step, task, grp) AS group_key, grp IS NOT NULL AS grouped,
        hash(task) AS task_key, at_s, rare_number(attrs, 'rl.reward') AS reward
    FROM selected_events WHERE contains(attrs, '"rl.reward"') AND rollout IS NOT NULL AND edge <> '.start'
), rewarded AS MATERIALIZED (
    SELECT unit, arg_max(reward, at_s) AS reward, min(group_key) AS group_key, min(task_key) AS task_key
    FROM told WHERE grouped GROUP BY unit
), groups AS (
    -- One that is smaller than its task's usual group is not all there yet.
    SELECT group_key, count(reward) AS size, min(reward) = max(reward) AS is_flat,
        median(size) OVER (PARTITION BY task_key) AS usual_size
    FROM rewarded GROUP BY group_key, task_key
), cut_short AS (
    -- A rollout that was aborted and then resumed has lost nothing.
    SELECT trace, arg_max(status, (at_s, status <> 'completed')) FILTER (fate_of(status) <> 'not done') AS last_status,
        bool_or(status = 'truncated') AS truncated, bool_or(status = 'filtered') AS filtered,
        list(DISTINCT hash(trace, train_step)) AS units
    FROM selected_events WHERE rollout IS NOT NULL AND trace IN (
        SELECT trace FROM lines WHERE status IN ('truncated', 'filtered', 'aborted', 'expired'))
    GROUP BY trace
), reasons AS (
    SELECT unit, 'equal_rewards' AS reason, 1 AS precedence FROM rewarded
    WHERE group_key IN (SELECT group_key FROM groups WHERE is_flat AND size >= greatest(2, 0.75 * usual_size))
    UNION ALL SELECT unnest(units), CASE
        WHEN last_status = 'expired' THEN 'too_stale'
        WHEN last_status = 'aborted' THEN 'aborted'
        WHEN filtered THEN 'filtered'
        WHEN truncated THEN 'truncated'
    END, 0 FROM cut_short
)
SELECT unit, arg_min(reason, precedence) AS reason FROM reasons WHERE reason IS NOT NULL GROUP BY unit;

-- What each training rollout took in each step. A step's time for rollouts is shared out by their own times.
CREATE VIEW spent AS
WITH by_stage AS (
    SELECT hash(trace, train_step) AS unit, name, min(hash(launch, train_step)) AS step_key, min(task) AS task,
        min(grp) AS grp, min(start_s) AS start_s, max(end_s) AS end_s,
        sum(work_s) FILTER (call IS NULL OR kids IS NULL) AS work_s,
        sum(rare_number(attrs, 'gen_ai.usage.output_tokens')) AS tokens,
        bool_or(contains(attrs, '"rl.validation"') AND attr(attrs, 'rl.validation') = 'true') AS is_validation
    FROM timed WHERE rollout IS NOT NULL AND end_s IS NOT NULL GROUP BY unit, name
), by_unit AS MATERIALIZED (
    -- Nested spans may each report the same tokens, so take the stage that has most.
    SELECT unit, min(step_key) AS step_key, min(task) AS task, min(grp) AS grp, min(start_s) AS start_s,
        max(end_s) AS end_s, coalesce(sum(work_s), 0) AS work_s, max(tokens) AS tokens
    FROM by_stage GROUP BY unit HAVING NOT coalesce(bool_or(is_validation), false)
), steps AS (
    SELECT step_key, sum(work_s) AS all_s, greatest(max(end_s) - greatest(min(start_s), max(max(end_s)) OVER (
        ORDER BY max(end_s) ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)), 0) AS took_s
    FROM by_unit GROUP BY step_key
)
SELECT task, CASE WHEN grp IS NOT NULL THEN hash(step_key, task, grp) END AS group_key, tokens, work_s,
    took_s * work_s / nullif(all_s, 0) AS wall_s,
    -- An episode with no tokens that reaches its environment's time limit is learnt from like any other.
    CASE WHEN reason <> 'truncated' OR tokens IS NOT NULL THEN reason END AS reason
FROM by_unit JOIN steps USING (step_key) LEFT JOIN wasted USING (unit);
