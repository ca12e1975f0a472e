-- After dropping lines, a writer lists its open spans. An earlier start that is not listed has lost its end.
DELETE FROM unanswered WHERE row_id IN (
    WITH listed AS (SELECT writer, arg_max(data, seq) AS data FROM records WHERE kind = 'open' GROUP BY writer)
    SELECT row_id FROM unanswered
    JOIN (SELECT writer, number(data, 'before') AS before FROM listed) USING (writer)
    ANTI JOIN (SELECT unnest(json_extract_string(data, '$.spans[*]')) AS id FROM listed) ON id = hex_id(span)
    WHERE seq < before
);
