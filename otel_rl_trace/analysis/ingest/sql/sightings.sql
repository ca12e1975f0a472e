-- Where each open span was last seen. `name` is its id in hex, or `process`.
CREATE VIEW IF NOT EXISTS open_sightings AS
    WITH oldest AS (SELECT writer, min(seq) AS seq FROM unanswered GROUP BY writer
    ), recent AS (
        FROM records WHERE kind = 'seen' AND row_id IN (
            SELECT row_id FROM records r JOIN oldest USING (writer) WHERE kind = 'seen' AND r.seq > oldest.seq
            UNION ALL SELECT arg_max(row_id, seq) FROM records
            WHERE kind = 'seen' AND contains(data, '"process"') GROUP BY writer)
    ), named AS (
        SELECT row_id, writer, seq, key AS stack, unnest(json_extract_string(value, '$[*]')) AS name
        FROM recent, json_each(data, '$.stacks')
    )
    SELECT writer, name, try_cast('0x' || name AS UBIGINT) AS span, arg_max(stack, seq) AS stack,
        arg_max(row_id, seq) AS row_id
    FROM named WHERE name = 'process' OR name IN (SELECT hex_id(span) FROM unanswered) GROUP BY writer, name;
CREATE VIEW IF NOT EXISTS stacks AS
    SELECT writer, attr(data, 'id') AS stack, json_extract(arg_max(data, seq), '/frames') AS frames,
        arg_max(row_id, seq) AS row_id, max(at_s) AS at_s
    FROM records WHERE kind = 'stack' GROUP BY writer, stack;
