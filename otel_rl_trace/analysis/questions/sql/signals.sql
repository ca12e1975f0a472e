-- Each figure of each member over time, as its mean in slices of $slice_s. One that is not finite makes its slice's so.
WITH engine_samples AS (
    SELECT at_s, attr(data, 'address') AS address, host, data FROM sampled WHERE kind = 'engine'
), engine_figures AS (
    -- A loopback address is another engine on each host.
    SELECT figure, at_s, number(data, figure) AS value,
        CASE WHEN regexp_matches(address, '^(127\.|localhost:|\[::1]|0\.0\.0\.0:)')
            AND (SELECT count(DISTINCT host) FROM engine_samples) > 1 THEN address || ' on ' || host ELSE address
        END AS member
    FROM engine_samples, (VALUES ('waiting'), ('running'), ('kv_usage')) figures(figure)
), gpu_figures AS (
    SELECT unnest(['gpu_busy', 'gpu_memory']) AS figure, at_s, unnest([busy, used_bytes]) AS value,
        concat_ws(' ', host, 'GPU', index) AS member
    FROM gpu_samples
), memory AS (
    SELECT 'memory', at_s - ahead_s, number(data, 'memory/bytes'), concat_ws(' ', coalesce(actor, host), 'pid', pid)
    FROM records JOIN selected_writers USING (writer) WHERE kind = 'heartbeat' AND contains(data, '"memory"')
), trials AS (
    SELECT DISTINCT hash(run) AS run, trial FROM selected_spans WHERE trial NOT NULL
), of_steps AS (
    -- A step's figures stand where its last rollout ended.
    SELECT 'reward' AS figure, max(w.end_s) AS at_s, avg(score) AS value,
        concat_ws(', ', function, trial) AS member
    FROM scores JOIN work w USING (span) LEFT JOIN trials USING (run) WHERE function NOT NULL GROUP BY member, job, step
    UNION ALL SELECT unnest(['reward', 'tokens', 'truncated']), at_s, unnest([reward, tokens, truncated]),
        unnest([concat_ws(', ', 'whole reward', nullif(member, '')), member, member])
    FROM (
        SELECT max(end_s) FILTER (NOT open) AS at_s, avg(reward) AS reward, avg(t.tokens) AS tokens,
            coalesce(trial, '') AS member,
            CASE WHEN bool_or(bool_or(t.truncated)) OVER () THEN avg(t.truncated::INT) END AS truncated
        FROM trained t JOIN finishes f ON unit = hash(f.trace, f.train_step) LEFT JOIN trials USING (run)
        GROUP BY member, job, step)
    UNION ALL SELECT figure, max(at_s), avg(try_cast(attrs ->> figure AS DOUBLE)), coalesce(trial, '') AS member FROM (
        SELECT *, unnest(json_keys(attrs)) AS figure FROM selected_events
        WHERE edge <> '.start' AND train_step NOT NULL AND NOT contains(attrs, '"rl.validation":true')
            AND regexp_matches(attrs, '"(' || array_to_string($figures, '|') || ')":'))
    WHERE list_contains($figures, figure) GROUP BY figure, member, launch, train_step
), changes AS (
    SELECT floor(place)::BIGINT AS slice, sum(change) AS net, sum(change * (place - floor(place))) AS late FROM (
        SELECT unnest([1, -1]) AS change,
            (unnest([start_s, greatest(start_s, end_s, until_s)]) - $start_s) / $slice_s AS place
        FROM finishes LEFT JOIN (SELECT trace, train_step, max(until_s) AS until_s FROM open_spans GROUP BY ALL)
            USING (trace, train_step)
    ) GROUP BY ALL
), in_flight AS (
    SELECT 'in_flight', $start_s + (slice + 0.5) * $slice_s,
        round(sum(coalesce(net, 0)) OVER (ORDER BY slice) - coalesce(late, 0), 3), ''
    FROM range(round(($end_s - $start_s) / $slice_s)::BIGINT) slices(slice) LEFT JOIN changes USING (slice)
    WHERE EXISTS (FROM changes)
), found AS (
    FROM engine_figures UNION ALL FROM gpu_figures UNION ALL FROM of_steps UNION ALL FROM in_flight
    UNION ALL FROM memory
)
SELECT figure, member, floor((at_s - $start_s) / $slice_s)::BIGINT AS slice, round(avg(found.at_s), 4),
    printf('%.4g', avg(value))::DOUBLE
FROM found WHERE member NOT NULL AND found.at_s BETWEEN $start_s AND $end_s GROUP BY ALL ORDER BY ALL;
