-- Needs: work
-- Each rollout's reward in one step.
CREATE TABLE rewarded AS
WITH scored AS (
    -- A reward that is worked out for a whole batch may come as an event, and in a later step.
    SELECT trace, arg_max(rare_number(attrs, 'rl.reward'), at_s) AS reward FROM selected_events
    WHERE edge = '' AND contains(attrs, '"rl.reward"') GROUP BY trace
), told AS (
    SELECT trace, train_step, job, group_key, grouped, task, reward, end_s AS at_s
    FROM rollout_work WHERE reward IS NOT NULL
    UNION ALL SELECT trace, train_step, job, group_key, grouped, task, scored.reward, 'infinity'
    FROM rollout_work JOIN scored USING (trace) WHERE parent IS NULL
)
-- Of several rewards, the last is the whole rollout's.
SELECT hash(trace, train_step) AS unit, arg_max(reward, at_s) AS reward,
    min(hash(job, train_step, group_key)) FILTER (grouped) AS group_key, min(hash(task)) AS task_key
FROM told GROUP BY unit;
