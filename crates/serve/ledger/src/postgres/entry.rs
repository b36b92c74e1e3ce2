//! A row of the table `entries`. It is JSON in the spool, and on its way to and from PostgreSQL.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;

use super::connection::{Connection, VERSION};
use crate::time::{from_nanos, micros, nanos};
use crate::{Error, Outcome, Record, Times};

/// The most entries in one statement.
pub const BATCH: u32 = 1000;

const COLUMNS: &str = "started_ns, writer, number, input_tokens, cached_tokens, output_tokens,
    duration_us, first_token_us, device_us, queue_us, start_us, prompt_us, decode_us,
    status, remote, outcome, client, host, tag, target, vm, model, route, id, error, cause";

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    started_ns: i64,
    writer: i64,
    number: i64,
    input_tokens: u64,
    cached_tokens: u64,
    output_tokens: u64,
    duration_us: i64,
    first_token_us: Option<i64>,
    device_us: Option<i64>,
    queue_us: Option<i64>,
    start_us: Option<i64>,
    prompt_us: Option<i64>,
    decode_us: Option<i64>,
    status: u16,
    remote: bool,
    outcome: String,
    client: String,
    host: String,
    tag: String,
    target: String,
    vm: String,
    model: String,
    route: String,
    id: String,
    error: String,
    cause: String,
}

/// What became of a batch. An entry that was neither added nor refused was there already.
#[derive(Debug, Default)]
pub struct Sent {
    pub added: u64,
    /// The entries that PostgreSQL will not take, by their places in the batch.
    pub refused: Vec<(usize, Error)>,
}

pub fn this_host() -> String {
    let system = rustix::system::uname();
    system.nodename().to_string_lossy().into()
}

/// A record as an entry, with `writer` and `number` completing its key.
pub fn encode(record: Record, host: &str, writer: i64, number: i64) -> String {
    let entry = Entry {
        started_ns: nanos(record.started),
        writer,
        number,
        input_tokens: record.input_tokens,
        cached_tokens: record.cached_tokens,
        output_tokens: record.output_tokens,
        duration_us: micros(record.duration),
        first_token_us: record.first_token.map(micros),
        device_us: record.device.map(micros),
        queue_us: record.times.queue.map(micros),
        start_us: record.times.start.map(micros),
        prompt_us: record.times.prompt.map(micros),
        decode_us: record.times.decode.map(micros),
        status: record.status,
        remote: record.remote,
        outcome: record.outcome.into_str().into(),
        client: record.client,
        host: host.into(),
        tag: record.tag,
        target: record.target,
        vm: record.vm,
        model: record.model,
        route: record.route,
        id: record.id,
        error: record.error,
        cause: record.cause,
    };
    serde_json::to_string(&entry).expect("an entry has only numbers and text")
}

pub fn decode(json: &str) -> serde_json::Result<Record> {
    let entry: Entry = serde_json::from_str(json)?;
    let time = |micros: i64| Duration::from_micros(micros.unsigned_abs());
    Ok(Record {
        started: from_nanos(entry.started_ns),
        id: entry.id,
        host: entry.host,
        client: entry.client,
        tag: entry.tag,
        target: entry.target,
        vm: entry.vm,
        remote: entry.remote,
        model: entry.model,
        route: entry.route,
        input_tokens: entry.input_tokens,
        cached_tokens: entry.cached_tokens,
        output_tokens: entry.output_tokens,
        first_token: entry.first_token_us.map(time),
        duration: time(entry.duration_us),
        device: entry.device_us.map(time),
        times: Times {
            queue: entry.queue_us.map(time),
            start: entry.start_us.map(time),
            prompt: entry.prompt_us.map(time),
            decode: entry.decode_us.map(time),
        },
        status: entry.status,
        outcome: Outcome::from_stored(&entry.outcome),
        error: entry.error,
        cause: entry.cause,
    })
}

/// Adds the entries that PostgreSQL lacks. A batch that it refuses is halved until the cause is alone.
pub fn send(db: &Connection, entries: &[String]) -> Result<Sent, Error> {
    let mut sent = Sent::default();
    let mut parts = vec![(0, entries)];
    while let Some((start, part)) = parts.pop() {
        match insert(db, part) {
            Ok(added) => sent.added += added,
            Err(error) if part.is_empty() || !error.is_about_data() => return Err(error),
            Err(error) if part.len() == 1 => sent.refused.push((start, error)),
            Err(_) => {
                let (first, second) = part.split_at(part.len() / 2);
                parts.extend([(start + first.len(), second), (start, first)]);
            }
        }
    }
    Ok(sent)
}

fn insert(db: &Connection, entries: &[String]) -> Result<u64, Error> {
    // The version is checked each time, as a newer release may migrate the tables under this connection.
    let sql = format!(
        "WITH added AS (
             INSERT INTO nearmetal.entries ({COLUMNS})
             SELECT {COLUMNS} FROM json_populate_recordset(NULL::nearmetal.entries, $1::json)
             WHERE (SELECT version FROM nearmetal.format) <= {VERSION}
             ON CONFLICT (started_ns, writer, number) DO NOTHING RETURNING 1)
         SELECT version, (SELECT count(*) FROM added) FROM nearmetal.format"
    );
    let rows = db.query(&sql, &[(&format!("[{}]", entries.join(",")), Type::TEXT)])?;
    let (version, added): (_, i64) = db.first(&rows, |it| Ok((it.try_get(0)?, it.try_get(1)?)))?;
    db.check_version(version).map(|()| added.unsigned_abs())
}
