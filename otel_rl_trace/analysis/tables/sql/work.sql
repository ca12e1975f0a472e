-- Needs: children, launches
CREATE TYPE span_role AS ENUM (
    'queue', 'generation', 'tool', 'reward', 'training', 'weight_sync', 'validation', 'checkpoint');
CREATE TABLE name_roles AS
SELECT name, role_of(name, NULL)::span_role AS role FROM (SELECT DISTINCT name FROM lines);

-- The few columns of each span that the budget and the statistics of stages need. They share this one pass.
CREATE TABLE work AS
SELECT job, hash(run) AS run_key, train_step, trace, span, coalesce("within", parent) AS parent, call, name, subject, task, writer,
    worker_rank, rollout IS NOT NULL AS of_rollout, is_once(call, attrs, span, least_span) AS is_once,
    start_s, end_s, duration_s, self_s, work_s, dispatch_s, first_start_s, last_end_s, first_writer,
    -- Inside one rollout, a name such as `update_memory` or `evaluate_answer` is not the trainer's.
    coalesce(given_role(attrs)::span_role,
        CASE WHEN role < 'training'::span_role OR call NOT NULL OR parent IS NULL THEN role END) AS role,
    rare_number(attrs, 'gen_ai.usage.output_tokens') AS tokens, rare_number(attrs, 'rl.reward') AS reward,
    CASE WHEN contains(attrs, '"server.port"') THEN hash(attr(attrs, 'server.address'), attr(attrs, 'server.port'))
        END AS engine,
    hash(task, grp) AS group_key, grp IS NOT NULL AS grouped,
    coalesce(contains(attrs, '"rl.validation":true'), false) AS validation,
    outcome = 'error' AS is_error, outcome = 'cancelled' AS is_cancelled, went_well(outcome, status) AS went_well,
    coalesce(status = 'truncated', false) AS truncated,
    coalesce(status IN ('aborted', 'expired') OR outcome = 'cancelled', false) AS aborted
FROM by_job('timed') LEFT JOIN name_roles USING (name);

CREATE VIEW rollout_work AS
    SELECT *, duration_s IS NULL AS open, first_writer <> hash(writer) AS calls_away FROM work WHERE of_rollout;
