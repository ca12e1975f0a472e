-- The ranges of the rows from $first_row on, and the lines that every later question will need.
WITH placed AS NOT MATERIALIZED (
    SELECT row_id, file, if(l.writer IS NULL, xtuner_run(), run) AS run, train_step, at_s, elapsed_s
    FROM good_lines l LEFT JOIN (SELECT writer, run FROM all_writers) USING (writer)
    ASOF JOIN pieces ON row_id >= first_row
), opened AS MATERIALIZED (
    SELECT row_id, trace FROM paired WHERE end_s IS NULL
), pinned AS (
    SELECT row_id, 'open' AS kind FROM opened
    -- What else an open rollout or refit has done, or tried again.
    UNION ALL SELECT row_id, 'pin' FROM paired WHERE end_s IS NOT NULL AND trace IN (SELECT trace FROM opened)
    UNION ALL SELECT arg_max(row_id, seq), 'pin' FROM records GROUP BY writer, kind
    UNION ALL SELECT arg_max(row_id, at_s), 'pin' FROM records WHERE kind = 'clock' GROUP BY attr(data, 'node_id')
    UNION ALL SELECT arg_max(row_id, seq), 'pin' FROM records WHERE kind = 'engine' GROUP BY writer, attr(data, 'address')
    UNION ALL SELECT arg_max(row_id, at_s), 'pin' FROM good_lines GROUP BY writer
    UNION ALL SELECT row_id, 'pin' FROM records WHERE kind IN ('death', 'crash', 'exit', 'command', 'oom')
    -- Tune's and Train's own spans, which are few and belong to no step.
    UNION ALL SELECT row_id, 'pin' FROM good_lines WHERE subject IN ('trial', 'train')
        AND name IN ('tune.trial', 'train.run', 'train.attempt')
    UNION ALL SELECT DISTINCT row_id, 'pin' FROM open_sightings
    UNION ALL SELECT row_id, 'pin' FROM stacks SEMI JOIN open_sightings USING (writer, stack)
    -- A writer may yet name a stack that it wrote out lately.
    UNION ALL SELECT row_id, 'pin' FROM stacks JOIN writers USING (writer)
    WHERE NOT closed AND at_s - ahead_s > last_s - $stacks_reused_for_s
), entries AS (
    SELECT 'range' AS kind, run, train_step AS step, min(row_id) AS a, max(row_id) AS b,
        min(at_s - coalesce(elapsed_s, 0)) AS first_s, max(at_s) AS last_s
    FROM placed WHERE row_id >= $first_row
    GROUP BY file, run, train_step, CASE WHEN train_step IS NULL THEN floor(at_s / 300) END
    UNION ALL SELECT kind, NULL, NULL, row_id, row_id, NULL, NULL FROM pinned WHERE row_id IS NOT NULL
)
SELECT first.file, kind, run, step, first.first_line + a - first.first_row,
    last.first_line + b - last.first_row, first_s, last_s,
    first.first_byte, a - first.first_row, last.first_byte, b - last.first_row
FROM entries ASOF JOIN pieces first ON a >= first.first_row ASOF JOIN pieces last ON b >= last.first_row;
