-- A line that is not JSON comes out of read_json as a row of nulls; a field of the wrong type as a null.
SELECT *, NULL::VARCHAR AS problem
FROM read_json($files, format = 'newline_delimited', ignore_errors = true, maximum_object_size = 8388608,
    hive_partitioning = false,
    columns = {
    trace_id: 'VARCHAR', stage: 'VARCHAR', timestamp_s: 'DOUBLE', status: 'VARCHAR', task_name: 'VARCHAR',
    uid: 'JSON', session_uid: 'JSON', train_step: 'BIGINT', model_step: 'BIGINT',
    producer_future_step: 'BIGINT', produce_batch_id: 'VARCHAR', worker_rank: 'BIGINT',
    elapsed_s: 'DOUBLE', error_msg: 'VARCHAR',
    otel: 'STRUCT(v INTEGER, kind VARCHAR, writer VARCHAR, seq BIGINT, trace VARCHAR, span VARCHAR,
        parent VARCHAR, "within" VARCHAR, outcome VARCHAR, subject VARCHAR, "call" VARCHAR,
        "group" VARCHAR, loop INTEGER, unsampled BOOLEAN, span_kind VARCHAR, library VARCHAR,
        thread BIGINT, trial VARCHAR, raised JSON, links JSON, events JSON, attrs JSON, data JSON)'
})
