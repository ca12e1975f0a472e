-- Every span and point as an end line with ids, ready to be rebuilt for OTLP. XTuner's get derived ids.
CREATE OR REPLACE VIEW derived_points AS
    SELECT p.row_id, md5(p.rollout)::UUID AS trace,
        md5_number_lower(concat_ws(' ', p.rollout, p.name, p.at_s,
            row_number() OVER (PARTITION BY p.rollout, p.name, p.at_s ORDER BY p.row_id))) AS span,
        (SELECT arg_max(s.span, s.start_s) FROM named_spans s
            WHERE s.rollout = p.rollout AND p.at_s BETWEEN s.start_s AND coalesce(s.end_s, 1e18)) AS parent
    FROM selected_events p WHERE edge = '' AND (p.span IS NULL OR p.trace IS NULL) AND p.rollout IS NOT NULL;

CREATE OR REPLACE VIEW exportable AS
    -- A point of ours that is named like a start or an end goes out as the point that it is.
    SELECT row_id, trace, span, parent, rollout_key, rollout, name, start_s, end_s, duration_s, outcome,
        false AS point
    FROM selected_spans WHERE NOT by_name
        OR row_id NOT IN (SELECT row_id FROM good_lines WHERE by_name AND kind = 'point' AND span IS NOT NULL)
    UNION ALL SELECT row_id, trace, span, parent, rollout_key, rollout, name, at_s, at_s, 0, 'ok', true
    FROM selected_events WHERE kind = 'point' AND span IS NOT NULL AND trace IS NOT NULL
    UNION ALL SELECT row_id, d.trace, d.span, d.parent, rollout_key, rollout, name, at_s, at_s, 0, 'ok', true
    FROM derived_points d JOIN selected_events USING (row_id);

-- The same, with each open span ended now, or where its process was last heard from if it is lost.
CREATE OR REPLACE VIEW all_ended AS
    SELECT o.* REPLACE (
        coalesce(end_s, until_s) AS end_s, coalesce(duration_s, until_s - o.start_s) AS duration_s,
        coalesce(outcome, 'unfinished') AS outcome
    ), o.end_s IS NULL AS open
    FROM exportable o LEFT JOIN open_spans USING (span);
