-- The spans that have ended in the rows from $first_row on, as `report` counts them, in a histogram's buckets.
WITH ended AS NOT MATERIALIZED (
    SELECT name, duration_s, outcome, trace, span, end_s, unsampled, call,
        CASE WHEN call IS NOT NULL THEN given_role(attrs) IS NOT NULL ELSE false END AS shares_work
    FROM stage_spans WHERE row_id >= $first_row AND duration_s IS NOT NULL
), shared AS MATERIALIZED (
    SELECT DISTINCT ON (call) * FROM ended WHERE shares_work ORDER BY call, duration_s
), counted AS (
    FROM ended WHERE NOT shares_work
    UNION ALL FROM shared WHERE call NOT IN (
        SELECT call FROM stage_spans WHERE row_id < $first_row AND duration_s IS NOT NULL
            AND call IN (SELECT call FROM shared))
)
SELECT name AS stage, {bucket} AS bucket, coalesce(outcome = 'error', false) AS failed, count(*) AS count,
    sum(duration_s) AS total, min(duration_s) AS least, max(duration_s) AS most,
    -- One that was sampled is in the backend too.
    unnest(arg_max({value: duration_s, at_s: end_s, trace_id: trace, span_id: span},
        end_s - CASE WHEN unsampled THEN 1e9 ELSE 0 END))
FROM counted GROUP BY 1, 2, 3 ORDER BY sum(count(*)) OVER (PARTITION BY name) DESC, name;
