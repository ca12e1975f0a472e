-- Time in which a whole process stood still. Of a wait for a core, only its share of a heartbeat is known.
CREATE TABLE pauses AS
WITH beats AS MATERIALIZED (
    SELECT writer, at_s - ahead_s AS at_s, ahead_s, data FROM records JOIN selected_writers USING (writer)
    WHERE kind IN ('heartbeat', 'close') AND contains(data, '"pauses"')
), found AS (
    SELECT writer, 'gc' AS kind, pause[1] - ahead_s AS start_s, start_s + pause[2] AS end_s, 1.0::DOUBLE AS share,
        try_cast(pause[3] AS INTEGER) AS generation
    FROM (SELECT *, unnest(from_json(json_extract(data, '/pauses/gc'), '[["DOUBLE"]]')) AS pause FROM beats)
    UNION ALL SELECT writer, cause, at_s - number(data, 'work/seconds'), at_s,
        least(number(data, 'pauses/' || cause || '_s') / nullif(number(data, 'work/seconds'), 0), 1), NULL
    FROM beats, (VALUES ('throttled'), ('starved')) causes(cause)
    WHERE contains(data, '"' || cause || '_s"')
)
FROM found WHERE end_s > start_s AND share > 0;
