-- What is particular to one request is kept apart from `entries`, so that a sum never reads it.
-- An entry that version 1 wrote has no row here.
CREATE TABLE details (
    started_ns INTEGER PRIMARY KEY REFERENCES entries ON DELETE CASCADE,
    id TEXT NOT NULL,
    error TEXT NOT NULL,
    cause TEXT NOT NULL,
    queue_us INTEGER,
    start_us INTEGER,
    prompt_us INTEGER,
    decode_us INTEGER
) STRICT;

CREATE INDEX details_by_id ON details (id);

DROP VIEW IF EXISTS requests;

-- For people and their own queries. `id` is the bare column, so that a search for one has the index.
CREATE VIEW requests AS
SELECT strftime('%Y-%m-%dT%H:%M:%fZ', started_ns / 1e9, 'unixepoch') AS started,
    client, tag, target, vm, remote, model, route, status, outcome,
    input_tokens, cached_tokens, output_tokens,
    first_token_us / 1e3 AS first_token_ms,
    duration_us / 1e3 AS duration_ms,
    device_us / 1e6 AS device_seconds,
    details.id AS id, error, cause,
    queue_us / 1e3 AS queue_ms,
    start_us / 1e3 AS start_ms,
    prompt_us / 1e3 AS prompt_ms,
    decode_us / 1e3 AS decode_ms
FROM entries JOIN kinds ON kinds.id = entries.kind LEFT JOIN details USING (started_ns)
ORDER BY started_ns;
