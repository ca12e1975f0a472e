-- Without span ids, an end closes the newest open start of its name in its rollout. `level` is the depth
-- of that stack, so a start pairs with the next line of its level. An end that finds none has level 0.
CREATE OR REPLACE TABLE named_spans AS
WITH edges AS (
    SELECT row_id, name, at_s, coalesce(rollout, trace::VARCHAR) AS owner, trace,
        CASE WHEN edge = '.start' THEN 1 ELSE -1 END AS change
    FROM good_lines WHERE by_name
), summed AS (
    SELECT *, sum(change) OVER in_order AS total FROM edges
    WINDOW in_order AS (PARTITION BY owner, trace, name ORDER BY at_s, row_id ROWS UNBOUNDED PRECEDING)
), levelled AS (
    SELECT *, greatest(total, total - change) - least(0, min(total - change) OVER in_order) AS level FROM summed
    WINDOW in_order AS (PARTITION BY owner, trace, name ORDER BY at_s, row_id ROWS UNBOUNDED PRECEDING)
), neighbours AS (
    SELECT *, lag(row_id) OVER at_level AS row_before, lag(at_s) OVER at_level AS time_before,
        lead(row_id) OVER at_level AS row_after
    FROM levelled WINDOW at_level AS (PARTITION BY owner, trace, name, level ORDER BY at_s, row_id)
), unnamed AS (
    SELECT n.row_id, owner, n.trace,
        CASE WHEN change = 1 THEN n.row_id WHEN level > 0 THEN row_before END AS start_row,
        CASE WHEN change = 1 THEN n.at_s WHEN level > 0 THEN time_before
            ELSE n.at_s - coalesce(l.elapsed_s, 0) END AS start_s,
        CASE WHEN change = -1 THEN n.at_s END AS end_s,
        n.name, level
    FROM neighbours n JOIN good_lines l USING (row_id)
    WHERE change = -1 OR row_after IS NULL
), pairs AS MATERIALIZED (
    -- Ids that are the same each time, since `ship` sends them.
    SELECT * EXCLUDE (name, level), md5_number_lower(concat_ws(' ', owner, trace, name, start_s, level,
        row_number() OVER (PARTITION BY owner, trace, name, start_s, level ORDER BY row_id))) AS id
    FROM unnamed
), nested AS (
    -- The parent is the newest span of the rollout that was open for the whole of this one.
    SELECT child.row_id, arg_max(outer_span.id, (outer_span.start_s, outer_span.start_row)) AS parent
    FROM pairs child JOIN pairs outer_span ON child.owner = outer_span.owner
    WHERE child.trace IS NOT DISTINCT FROM outer_span.trace
        AND (outer_span.start_s, coalesce(outer_span.start_row, -outer_span.row_id))
            < (child.start_s, coalesce(child.start_row, -child.row_id))
        AND coalesce(outer_span.end_s, 1e18) >= coalesce(child.end_s, 1e18)
    GROUP BY child.row_id
), calls AS (
    -- One call over a list ends in adjacent lines with the same `elapsed_s`.
    SELECT row_id, min(row_id) OVER one_call AS call FROM (
        SELECT row_id, name, elapsed_s, row_id - row_number() OVER (PARTITION BY name, elapsed_s
            ORDER BY row_id) AS run_of,
            round(at_s) AS second
        FROM good_lines WHERE by_name AND elapsed_s IS NOT NULL
    ) WINDOW one_call AS (PARTITION BY name, elapsed_s, run_of)
    QUALIFY count(*) OVER one_call > 1 AND max(second) OVER one_call - min(second) OVER one_call <= 1
)
SELECT l.* REPLACE (
        coalesce(l.trace, md5(l.rollout)::UUID) AS trace,
        p.id AS span,
        calls.call::UBIGINT AS call,
        coalesce(nested.parent, l.parent) AS parent,
        coalesce(l.writer, pieces.writer) AS writer,
        CASE l.edge WHEN '.end' THEN 'ok' WHEN '.error' THEN 'error' END AS outcome
    ),
    p.start_s, p.end_s,
    -- `elapsed_s` is right even where two spans of one name overlap and pair the wrong way round.
    CASE WHEN p.end_s IS NOT NULL THEN coalesce(l.elapsed_s, p.end_s - p.start_s) END AS duration_s,
    p.start_row
FROM pairs p JOIN good_lines l USING (row_id) LEFT JOIN nested USING (row_id) LEFT JOIN calls USING (row_id)
ASOF JOIN pieces ON l.row_id >= pieces.first_row;
