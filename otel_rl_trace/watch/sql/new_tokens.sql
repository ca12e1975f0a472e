-- How much the rows from $first_row on add to each step's tokens, by the rule of `finishes` and of the budget.
WITH told AS MATERIALIZED (
    SELECT row_id < $first_row AS is_old, launch, train_step, trace, span, call,
        rare_number(attrs, 'gen_ai.usage.output_tokens') AS tokens
    FROM selected_spans
    WHERE rollout IS NOT NULL AND duration_s IS NOT NULL AND contains(attrs, 'output_tokens') AND trace IN (
        SELECT trace FROM selected_spans WHERE row_id >= $first_row AND contains(attrs, 'output_tokens'))
), parents AS (
    SELECT coalesce("within", parent) AS span, min(row_id) < $first_row AS was_parent FROM selected_spans
    WHERE coalesce("within", parent) IN (SELECT span FROM told) GROUP BY 1
), own AS (
    SELECT launch, train_step, greatest(sum(tokens) FILTER (was_parent IS NULL), max(tokens)) - coalesce(greatest(
        sum(tokens) FILTER (is_old AND was_parent IS NOT true), max(tokens) FILTER (is_old)), 0) AS tokens
    FROM told LEFT JOIN parents USING (span) WHERE call IS NULL AND tokens BETWEEN 0 AND 1e15
    GROUP BY launch, train_step, trace
), of_calls AS (
    SELECT launch, train_step, CASE WHEN min(tokens) = max(tokens) THEN max(tokens) ELSE sum(tokens) END AS tokens
    FROM told WHERE call IS NOT NULL AND tokens BETWEEN 0 AND 1e15
    GROUP BY launch, train_step, call HAVING NOT bool_or(is_old)
)
SELECT launch, train_step, sum(tokens) FILTER (is_own), sum(tokens) FILTER (NOT is_own)
FROM (SELECT *, true AS is_own FROM own UNION ALL SELECT *, false FROM of_calls) GROUP BY launch, train_step;
