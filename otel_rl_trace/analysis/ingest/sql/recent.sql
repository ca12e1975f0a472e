-- From when on the lines count as recent: the latest steps of the run last heard, and of any run beside it.
WITH ranges AS (
    FROM summary WHERE kind = 'range' AND {in_run}
), by_steps AS (
    SELECT run, min(began_s) AS from_s FROM (
        SELECT run, min(first_s) AS began_s FROM ranges WHERE step IS NOT NULL GROUP BY run, step
        QUALIFY row_number() OVER (PARTITION BY run ORDER BY max(first_s) DESC) <= $steps
    ) GROUP BY run
), by_time AS (
    -- Where there are no steps.
    SELECT run, max(last_s) AS heard_s,
        greatest(heard_s - $seconds, max(last_s) FILTER (newer_lines > $lines)) AS from_s
    FROM (
        SELECT *, sum(last_line - first_line) OVER (PARTITION BY run ORDER BY last_s DESC
            ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS newer_lines FROM ranges
    ) GROUP BY run
), runs AS (
    SELECT heard_s, coalesce(s.from_s, t.from_s) AS from_s
    FROM by_time t LEFT JOIN by_steps s ON s.run IS NOT DISTINCT FROM t.run
)
SELECT coalesce(min(from_s), 0) FROM runs WHERE heard_s >= (SELECT arg_max(from_s, heard_s) FROM runs);
