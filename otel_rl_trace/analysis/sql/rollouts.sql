-- One row for each rollout, with how it stands. A span over a whole list says little of one sample's fate.
CREATE OR REPLACE TABLE rollouts AS
WITH seen AS (
    SELECT rollout_key,
        min(at_s - CASE WHEN edge = '' THEN 0 ELSE coalesce(elapsed_s, 0) END) AS start_s, max(at_s) AS end_s,
        arg_max(CASE status
            WHEN 'aborted' THEN 1 WHEN 'expired' THEN 1 WHEN 'failed' THEN 2 WHEN 'completed' THEN 3 ELSE 0
        END::TINYINT, at_s) FILTER (status IS NOT NULL) AS last_status,
        max(at_s) FILTER (edge = '.end' AND call IS NULL) AS ok_s,
        max(at_s) FILTER (edge = '.error' AND outcome IS DISTINCT FROM 'cancelled') AS error_s,
        max(at_s) FILTER (outcome = 'cancelled') AS cancelled_s,
        max(train_step) AS train_step,
        max(coalesce(CASE WHEN contains(attrs, 'rl.staleness') THEN number(attrs, 'rl.staleness') END,
            train_step::DOUBLE - model_step)) AS staleness
    FROM chosen_events WHERE rollout IS NOT NULL GROUP BY rollout_key
), unfinished AS (
    SELECT rollout_key, bool_and(lost) AS lost
    FROM stuck WHERE rollout IS NOT NULL AND NOT retried GROUP BY rollout_key
)
SELECT rollout_key, start_s, end_s, train_step, staleness,
    CASE
        WHEN lost THEN 'lost'
        WHEN NOT lost THEN 'running'
        WHEN last_status = 1 THEN 'aborted'
        WHEN last_status = 2 THEN 'failed'
        WHEN cancelled_s >= greatest(coalesce(ok_s, 0), error_s) THEN 'cancelled'
        WHEN error_s >= coalesce(ok_s, 0) THEN 'failed'
        -- The error was caught further out, and nothing has said since that the sample came through.
        WHEN error_s IS NOT NULL AND last_status = 0 THEN 'failed'
        ELSE 'completed'
    END AS state
FROM seen LEFT JOIN unfinished USING (rollout_key);
