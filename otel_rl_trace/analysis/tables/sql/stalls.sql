-- Needs: phases, unobserved
-- How much of a call's time went to a suspension of its process, or to a refit that paused its engine.
CREATE MACRO time_paused(of_job, of_writer, from_s, until_s) AS time_in_gaps(of_writer, from_s, until_s) + (
    SELECT coalesce(sum(greatest(least(p.end_s, until_s) - greatest(p.start_s, from_s), 0)), 0)
    FROM phases p WHERE p.job = of_job AND p.role = 'weight_sync');

-- The calls of a stage that took far longer than those of their task, the longest first. A time-out counts.
CREATE MACRO stalls_in(stage, generates) AS TABLE
WITH of_stage AS MATERIALIZED (
    -- An engine's span may leave the count of tokens to its caller's.
    SELECT min(w.span) AS span, count(*) AS rollouts, min(w.job) AS job, min(w.train_step) AS step,
        hash(min(w.task)) AS task, min(w.writer) AS writer, hash(min(w.writer), min(w.worker_rank)) AS worker,
        min(w.start_s) AS start_s, max(w.end_s) AS end_s, greatest(min(w.work_s), 1e-6) AS took_s,
        CASE WHEN max(coalesce(w.tokens, up.tokens)) > 0 THEN max(coalesce(w.tokens, up.tokens)) END AS tokens
    FROM rollout_work w LEFT JOIN (
        SELECT span, tokens FROM rollout_work WHERE tokens NOT NULL AND first_start_s NOT NULL
    ) up ON up.span = w.parent AND w.role = 'generation'::span_role
    WHERE w.name = stage AND NOT w.open AND w.role IS DISTINCT FROM 'queue' GROUP BY coalesce(w.call, w.span)
), of_tasks AS (
    -- Times the ratio of a quantile to the median to these powers, a lognormal's tail has about 1 in a billion.
    -- A pace varies so little that a lower quantile will do, which a frozen engine's other calls do not reach.
    SELECT task, median(took_s) AS median_s, quantile_cont(took_s, 0.9) AS high_s,
        median(took_s / tokens) AS pace, quantile_cont(took_s / tokens, 0.75) AS high_pace,
        high_s * greatest(${STALL_RATIO}, pow(high_s / median_s, 4)) AS own_longest_s,
        -- Long responses come in numbers, so one that stands quite alone needs to be less far out.
        CASE WHEN sum(count(*)) OVER () >= ${MIN_STALL_CALLS} AND count(*) >= ${MIN_TIMED_CALLS}
            THEN greatest(high_s * pow(high_s / median_s, 4), ${STALL_RATIO_PER_TOKEN} * (
                SELECT took_s FROM of_stage ORDER BY took_s DESC LIMIT 1 OFFSET 1)) END AS lone_s,
        -- A task with few calls must also pass the bar of those that have enough.
        CASE WHEN count(*) >= ${MIN_STALL_CALLS} THEN own_longest_s
            WHEN count(*) >= ${MIN_TIMED_CALLS} THEN greatest(own_longest_s, coalesce(
                max(own_longest_s) FILTER (count(*) >= ${MIN_STALL_CALLS}) OVER (), 'infinity')) END AS longest_s,
        CASE WHEN count(tokens) >= ${MIN_TIMED_CALLS}
            THEN greatest(${STALL_RATIO_PER_TOKEN}, pow(high_pace / pace, 8)) END AS most_ratio
    FROM of_stage GROUP BY task
), judged AS MATERIALIZED (
    -- What every call costs makes a short one slow for each token, so none is expected to beat the median.
    SELECT *, coalesce(pace * tokens, median_s) AS usual_s, greatest(${STALL_S},
        coalesce(CASE WHEN tokens NOT NULL THEN most_ratio * greatest(high_pace * tokens, median_s) END,
            least(longest_s, CASE WHEN generates THEN lone_s END), 'infinity')) AS bar_s
    FROM of_stage JOIN of_tasks USING (task)
), beyond AS MATERIALIZED (
    FROM judged WHERE took_s >= bar_s
), of_workers AS (
    SELECT worker, median(took_s / usual_s) AS slowness, min(end_s) AS warm_from_s
    FROM judged SEMI JOIN beyond USING (worker) GROUP BY worker
), prompts AS MATERIALIZED (
    SELECT span, rare_number(attrs, 'gen_ai.usage.input_tokens') AS tokens FROM selected_spans
    WHERE name = stage AND EXISTS (FROM beyond)
), long_prompts AS (
    SELECT span, tokens / nullif((SELECT median(tokens) FROM prompts), 0) AS prompt_ratio
    FROM prompts SEMI JOIN beyond USING (span)
)
SELECT span, rollouts, step, start_s, end_s, took_s, usual_s, tokens,
    coalesce(step = (SELECT min(train_step) FROM step_windows w WHERE w.job = b.job), start_s < warm_from_s) AS is_cold
FROM beyond b JOIN of_workers USING (worker) LEFT JOIN long_prompts USING (span)
-- A slow worker, a long prompt and a pause each explain a long call.
WHERE took_s - time_paused(job, writer, start_s, end_s) >= greatest(bar_s,
    ${STALL_RATIO_PER_TOKEN} * usual_s * greatest(slowness, prompt_ratio))
ORDER BY took_s DESC, span;
