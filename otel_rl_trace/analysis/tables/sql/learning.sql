-- Needs: rewards
-- The rollouts that are trained on. Rollouts of one group share a prompt, so together they are one `draw`.
CREATE TABLE trained AS
WITH units AS (
    SELECT hash(trace, train_step) AS unit, min(run_key) AS run, min(train_step) AS step, min(task) AS task,
        -- A rollout's own count is the sum of its turns'.
        coalesce(sum(tokens) FILTER (role = 'generation'), max(tokens)) AS tokens, bool_or(truncated) AS truncated,
        count(*) FILTER (role = 'generation') AS turns,
        min(call) FILTER (tokens NOT NULL) AS tokens_call, bool_or(is_error) AS had_error,
        arg_max(hash(writer, worker_rank), end_s) FILTER (reward NOT NULL) AS worker,
        arg_max(span, (role = 'reward' IS TRUE, end_s)) FILTER (reward NOT NULL) AS span
    FROM rollout_work WHERE train_step NOT NULL AND end_s NOT NULL
    GROUP BY unit HAVING NOT bool_or(validation OR aborted)
)
SELECT units.*, reward, group_key, coalesce(group_key, unit) AS draw FROM units LEFT JOIN rewarded USING (unit);

-- What each reward function gave. The whole reward has no `function`.
CREATE TABLE scores AS
WITH named AS (
    SELECT unit, regexp_extract(key, '^t?rl\.reward\.(.+)', 1) AS function, try_cast(attrs ->> key AS DOUBLE) AS score
    FROM (
        SELECT hash(trace, train_step) AS unit, attrs, unnest(json_keys(attrs)) AS key
        FROM selected_spans WHERE contains(attrs, 'rl.reward.') AND rollout NOT NULL)
    WHERE function <> ''
), staged AS (
    SELECT hash(trace, train_step) AS unit, regexp_replace(name, '^reward\.', '') AS function, reward
    FROM rollout_work WHERE role = 'reward' AND reward NOT NULL
        -- A single stage's is the whole reward.
        AND (SELECT count(DISTINCT name) FROM rollout_work WHERE role = 'reward' AND reward NOT NULL) > 1
)
SELECT run, step, task, draw, worker, span, had_error, function, score
FROM (FROM named WHERE isfinite(score) UNION ALL FROM staged) JOIN trained USING (unit)
UNION ALL SELECT run, step, task, draw, worker, span, had_error, NULL, reward FROM trained WHERE reward NOT NULL;

-- The figures of each step, and the rewards that are no number.
CREATE TABLE figures AS
SELECT hash(run) AS run, train_step AS step, task, name AS stage, coalesce(worker_rank, process_rank) AS rank,
    figure, try_cast(attrs ->> figure AS DOUBLE) AS value
FROM (
    SELECT *, unnest(json_keys(attrs)) AS figure FROM selected_events
    WHERE edge <> '.start' AND train_step NOT NULL AND NOT contains(attrs, '"rl.validation":true') AND (
        regexp_matches(attrs, '"(loss|grad_norm|entropy|logprob_gap|learning_rate|importance_ratio)":')
        OR contains(attrs, 'nan"') OR contains(attrs, 'inf"')))
WHERE value NOT NULL AND (figure IN ('loss', 'grad_norm', 'entropy', 'logprob_gap', 'learning_rate', 'importance_ratio')
    OR (regexp_matches(figure, '^t?rl\.reward($|\.)') AND NOT isfinite(value)));
