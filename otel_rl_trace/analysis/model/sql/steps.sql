-- Needs: stuck, children
-- A unit is one rollout's work in one train step. A rollout that is resumed later is in several.
CREATE TABLE unit_stages AS
WITH worked AS (
    -- An open span that holds its rollout up has worked for as long as it has been idle.
    SELECT t.* REPLACE (coalesce(work_s, idle_s) AS work_s), idle_s IS NOT NULL AS holds_up,
        role_of(name, attrs) AS role
    FROM timed t LEFT JOIN (SELECT span, idle_s FROM stuck WHERE blamed) USING (span)
    WHERE rollout IS NOT NULL AND train_step IS NOT NULL
), split AS (
    SELECT *, CASE WHEN role = 'queue' THEN work_s ELSE least(dispatch_s, work_s) END AS queued_s FROM worked
)
SELECT launch, train_step, trace, name, min(start_s) AS start_s, max(end_s) AS end_s, sum(work_s) AS work_s,
    sum(self_s - work_s) AS wait_s, bool_or(end_s IS NULL) AS open, bool_or(holds_up) AS holds_up,
    sum(queued_s) AS queued_s,
    -- The callers of an engine are named like it, so by name only the innermost counts.
    sum(work_s - split.queued_s) FILTER (role = 'generation' AND (kids IS NULL OR given_role(attrs) IS NOT NULL))
        AS generating_s
FROM split GROUP BY ALL;

CREATE TABLE units AS
SELECT launch, train_step, trace, min(start_s) AS start_s, max(end_s) AS end_s, bool_or(open) AS open,
    bool_or(holds_up) AS holds_up,
    -- When it would have been done, had it not waited for its siblings.
    max(end_s) - coalesce(sum(wait_s), 0) AS own_end_s,
    coalesce(sum(queued_s), 0) AS queued_s, coalesce(sum(generating_s), 0) AS generating_s
FROM unit_stages GROUP BY ALL;

-- Worked out over every step, selected or not, since each is measured from the end of those before it.
CREATE TABLE step_windows AS
WITH declared AS (
    SELECT launch, train_step, min(start_s) AS start_s, max(end_s) AS end_s, bool_or(end_s IS NULL) AS open,
        any_value(trace) AS trace
    FROM spans_of_any_step WHERE subject = 'step' AND parent IS NULL AND train_step IS NOT NULL GROUP BY ALL
), implied AS (
    SELECT launch, train_step, min(start_s) AS start_s, max(end_s) AS end_s, bool_or(end_s IS NULL) AS open
    FROM spans_of_any_step WHERE rollout IS NOT NULL AND train_step IS NOT NULL GROUP BY ALL
), joined AS (
    SELECT coalesce(d.launch, i.launch) AS launch, coalesce(d.train_step, i.train_step) AS train_step, d.trace,
        coalesce(d.start_s, i.start_s) AS start_s, coalesce(d.open, i.open) AS open,
        greatest(d.start_s, i.start_s, d.end_s, i.end_s) AS last_s, coalesce(d.end_s, i.end_s) AS closed_s
    FROM declared d FULL JOIN implied i ON d.launch IS NOT DISTINCT FROM i.launch AND d.train_step = i.train_step
), bounded AS (
    SELECT j.* EXCLUDE (last_s, closed_s),
        CASE WHEN NOT open THEN closed_s
            WHEN j.train_step = max(j.train_step) OVER (PARTITION BY j.launch) OR trace IS NOT NULL
                THEN greatest(last_s, (
                    SELECT max(CASE WHEN life = 'earlier launch' THEN p.last_s ELSE p.now_s END) FROM processes p
                    WHERE p.launch IS NOT DISTINCT FROM j.launch OR starts_with(j.launch, p.launch || '/')))
            ELSE last_s END AS end_s
    FROM joined j
)
-- In async training a step begins under the one before, and that part holds nothing up.
SELECT *, least(greatest(start_s, max(end_s) FILTER (NOT open) OVER earlier), end_s) AS exposed_from_s
FROM bounded
WINDOW earlier AS (PARTITION BY launch ORDER BY train_step ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING);
DELETE FROM step_windows WHERE NOT is_selected_step(train_step);

-- The units that their step waited for: not those that were left running when it ended.
CREATE VIEW awaited AS
    SELECT u.* REPLACE (
        CASE WHEN u.open AND holds_up THEN w.end_s ELSE coalesce(own_end_s, u.start_s) END AS own_end_s
    ), exposed_from_s
    FROM units u JOIN step_windows w ON u.launch IS NOT DISTINCT FROM w.launch AND u.train_step = w.train_step
    WHERE CASE WHEN u.open THEN w.open ELSE u.own_end_s <= w.end_s + 0.05 END;

CREATE TABLE stragglers AS
SELECT launch, train_step, count(*) AS awaited, max(own_end_s) AS ready_s,
    arg_max(trace, (own_end_s, open, generating_s, -start_s, trace)) AS trace,
    greatest(max(own_end_s), any_value(exposed_from_s))
        - greatest(quantile_disc(own_end_s, 0.95), any_value(exposed_from_s)) AS tail_s,
    avg(queued_s) AS queued_s, avg(generating_s) AS generating_s
FROM awaited GROUP BY launch, train_step;
