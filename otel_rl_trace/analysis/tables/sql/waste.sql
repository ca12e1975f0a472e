-- Needs: rewards
-- Each rollout's work in one step that was of no use, and why.
CREATE TABLE wasted AS
WITH groups AS (
    -- One that is smaller than its task's usual group is not all there yet.
    SELECT group_key, count(reward) AS size, min(reward) = max(reward) AS is_flat,
        median(size) OVER (PARTITION BY task_key) AS usual_size
    FROM rewarded WHERE group_key NOT NULL GROUP BY group_key, task_key
), last_aborts AS (
    SELECT trace, max(end_s) AS aborted_s, list(name) AS stages FROM rollout_work WHERE aborted GROUP BY trace
), run_again AS (
    SELECT trace FROM rollout_work JOIN last_aborts USING (trace)
    WHERE went_well AND start_s >= aborted_s AND list_contains(stages, name)
), cut_short AS (
    -- A rollout that was aborted and then resumed has lost nothing.
    SELECT arg_max(status, (at_s, status <> 'completed')) FILTER (fate_of(status) <> 'not done') AS last_status,
        bool_or(status = 'truncated') AS truncated, bool_or(status = 'filtered') AS filtered,
        list(DISTINCT hash(trace, train_step)) AS units, trace IN (FROM run_again) AS ran_again
    FROM selected_events WHERE rollout IS NOT NULL AND trace IN (
        SELECT trace FROM lines WHERE status IN ('truncated', 'filtered', 'aborted', 'expired'))
    GROUP BY trace
), lengths AS (
    SELECT name, task, tokens, count(*) AS calls FROM rollout_work
    WHERE role = 'generation' AND tokens NOT NULL AND call IS NULL GROUP BY ALL
), caps AS (
    -- Where no finish reason is recorded: responses have many lengths, and yet a large share have exactly the greatest.
    SELECT name, task, max(tokens) AS cap FROM lengths GROUP BY ALL
    HAVING count(*) > ${MIN_SAMPLES} AND arg_max(calls, tokens) >= greatest(${MIN_WASTED_ROLLOUTS}, ${MOSTLY} * sum(calls))
        AND NOT EXISTS (FROM lines WHERE status = 'truncated')
), reasons AS (
    SELECT unit, 'equal_rewards' AS reason, 1 AS precedence FROM rewarded
    WHERE group_key IN (SELECT group_key FROM groups WHERE is_flat AND size >= greatest(2, 0.75 * usual_size))
    UNION ALL SELECT unnest(units), CASE
        WHEN last_status = 'expired' THEN 'too_stale'
        WHEN last_status = 'aborted' AND NOT ran_again THEN 'aborted'
        WHEN filtered THEN 'filtered'
        WHEN truncated THEN 'truncated'
    END, 0 FROM cut_short
    UNION ALL SELECT hash(trace, train_step), 'truncated', 0.5 FROM rollout_work w JOIN caps
        ON w.name = caps.name AND w.task IS NOT DISTINCT FROM caps.task AND tokens = cap
)
SELECT unit, arg_min(reason, precedence) AS reason FROM reasons WHERE reason IS NOT NULL GROUP BY unit;
