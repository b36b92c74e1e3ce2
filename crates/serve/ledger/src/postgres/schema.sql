-- Of the hosts that find the database empty at once, one makes the tables while the others wait.
DO $$ BEGIN
PERFORM pg_advisory_xact_lock(hashtext('nearmetal'));
IF EXISTS (SELECT FROM pg_tables WHERE (schemaname, tablename) = ('nearmetal', 'format')) THEN
    RETURN;
END IF;
-- An administrator may have made the schema, for a role that may make none.
IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'nearmetal') THEN
    CREATE SCHEMA nearmetal;
END IF;

-- The key keeps out a second row, which a dump would add if a host has made the tables before it.
CREATE TABLE nearmetal.format (version integer PRIMARY KEY);
INSERT INTO nearmetal.format VALUES (1);

CREATE TABLE nearmetal.entries (
    started_ns bigint NOT NULL,
    -- The process that recorded the request, and the request's number in that process.
    writer bigint NOT NULL,
    number bigint NOT NULL,
    -- The transaction that added the row, by which hosts find the rows that are new to them.
    added_by xid8 NOT NULL DEFAULT pg_current_xact_id(),
    input_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    duration_us bigint NOT NULL,
    first_token_us bigint,
    device_us bigint,
    queue_us bigint,
    start_us bigint,
    prompt_us bigint,
    decode_us bigint,
    status integer NOT NULL,
    remote boolean NOT NULL,
    outcome text COLLATE "C" NOT NULL,
    client text COLLATE "C" NOT NULL,
    host text COLLATE "C" NOT NULL,
    tag text COLLATE "C" NOT NULL,
    target text COLLATE "C" NOT NULL,
    vm text COLLATE "C" NOT NULL,
    model text COLLATE "C" NOT NULL,
    route text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    error text NOT NULL,
    cause text NOT NULL,
    -- The time comes first, so that the key is also the index of periods.
    PRIMARY KEY (started_ns, writer, number)
);
CREATE INDEX entries_by_transaction ON nearmetal.entries (added_by);
CREATE INDEX entries_by_id ON nearmetal.entries (id);

-- The SQLite ledgers that have been moved in whole.
CREATE TABLE nearmetal.imports (fingerprint text PRIMARY KEY);

-- For people and their own queries.
CREATE VIEW nearmetal.requests AS
SELECT to_timestamp(started_ns / 1000 / 1e6) AS started,
    client, tag, target, vm, remote, model, route, status, outcome,
    input_tokens, cached_tokens, output_tokens,
    first_token_us::float8 / 1e3 AS first_token_ms,
    duration_us::float8 / 1e3 AS duration_ms,
    device_us::float8 / 1e6 AS device_seconds,
    id, error, cause,
    queue_us::float8 / 1e3 AS queue_ms,
    start_us::float8 / 1e3 AS start_ms,
    prompt_us::float8 / 1e3 AS prompt_ms,
    decode_us::float8 / 1e3 AS decode_ms,
    host
FROM nearmetal.entries;
END $$
