-- What the nodes' samplers recorded during the selected spans, on the run's clock.
CREATE VIEW sampled AS
WITH samplers AS (
    SELECT s.writer, s.host, coalesce(any_value(w.ahead_s), any_value(s.ahead_s)) AS ahead_s
    FROM all_writers s JOIN selected_writers w ON (s.launch, s.host) = (w.launch, w.host)
    WHERE attr(s.attrs, 'rl.sampler') NOT NULL GROUP BY ALL
), extent AS (
    -- Up to now, unless some steps are left out.
    SELECT min(at_s) AS from_s, CASE WHEN max(at_s) < (SELECT max(at_s) FROM all_events) THEN max(at_s) END AS to_s
    FROM selected_events
)
SELECT kind, writer, host, at_s - ahead_s AS at_s, data FROM records JOIN samplers USING (writer), extent
WHERE kind IN ('engine', 'gpus') AND at_s - ahead_s BETWEEN from_s AND coalesce(to_s, 'infinity'::DOUBLE);
