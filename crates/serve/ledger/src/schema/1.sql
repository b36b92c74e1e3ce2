-- All that requests have in common is stored once, so that a sum reads only integers.
CREATE TABLE kinds (
    id INTEGER PRIMARY KEY,
    client TEXT NOT NULL,
    tag TEXT NOT NULL,
    target TEXT NOT NULL,
    vm TEXT NOT NULL,
    remote INTEGER NOT NULL,
    model TEXT NOT NULL,
    route TEXT NOT NULL,
    status INTEGER NOT NULL,
    outcome TEXT NOT NULL,
    UNIQUE (client, tag, target, vm, remote, model, route, status, outcome)
) STRICT;

-- The key is the time, so a period is one run of pages and needs no index.
CREATE TABLE entries (
    started_ns INTEGER PRIMARY KEY,
    kind INTEGER NOT NULL REFERENCES kinds,
    input_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    first_token_us INTEGER,
    device_us INTEGER,
    duration_us INTEGER NOT NULL
) STRICT;

-- For people and their own queries.
CREATE VIEW requests AS
SELECT strftime('%Y-%m-%dT%H:%M:%fZ', started_ns / 1e9, 'unixepoch') AS started,
    client, tag, target, vm, remote, model, route, status, outcome,
    input_tokens, cached_tokens, output_tokens,
    first_token_us / 1e3 AS first_token_ms,
    duration_us / 1e3 AS duration_ms,
    device_us / 1e6 AS device_seconds
FROM entries JOIN kinds ON kinds.id = entries.kind
ORDER BY started_ns;
