-- How each writer stood at the moment that ages count to.
CREATE TABLE processes AS
WITH launches AS (
    SELECT run, launch, min(first_s) AS began_s, max(last_s) AS ended_s FROM selected_writers GROUP BY ALL
), superseded AS (
    -- Not merely an older one: processes with one run id and no common driver run side by side.
    SELECT run, launch FROM (SELECT *, max(began_s) OVER (PARTITION BY run) AS newest_s FROM launches)
    WHERE ended_s < newest_s
), ends AS (
    -- A run that ended before another began is judged as of its own end.
    SELECT run, CASE WHEN max(last_s) >= max(max(first_s)) OVER () OR max(last_s) = max(max(last_s)) OVER ()
        THEN any_value(now_s) ELSE max(last_s) END AS now_s
    FROM selected_writers, moment GROUP BY run
)
SELECT w.*, ends.now_s,
    CASE
        WHEN superseded.launch IS NOT NULL THEN 'earlier launch'
        WHEN beat_s IS NULL THEN 'unknown'
        WHEN actor_id IS NOT NULL AND last_s < max(first_s) OVER (PARTITION BY w.launch, actor_id) AND NOT closed
            THEN 'restarted'
        WHEN has_stopped_beating(last_s, beat_s, ends.now_s) THEN CASE WHEN closed THEN 'closed' ELSE 'silent' END
        WHEN ends.now_s - last_s > 1.5 * beat_s + 0.5 AND NOT closed THEN 'late'
        ELSE 'alive'
    END AS life
FROM selected_writers w
LEFT JOIN superseded ON w.run = superseded.run AND w.launch = superseded.launch
JOIN ends ON w.run IS NOT DISTINCT FROM ends.run;
