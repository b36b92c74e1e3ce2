//! Finds single requests, and turns their rows back into records.

use std::time::{Duration, SystemTime};

use rusqlite::{Connection, Row, named_params};

use crate::record::storable;
use crate::time::{from_nanos, nanos};
use crate::{Outcome, Record, Times, schema};

/// A search for the latest requests that pass every filter.
#[derive(Clone, Debug)]
pub struct Search {
    pub id: Option<String>,
    pub client: Option<String>,
    /// Whether to keep only the refused and the failed requests.
    pub only_errors: bool,
    pub since: Option<SystemTime>,
    /// The most requests to return.
    pub limit: u32,
}

impl Search {
    /// A search with no filters.
    pub fn latest(limit: u32) -> Self {
        Self {
            id: None,
            client: None,
            only_errors: false,
            since: None,
            limit,
        }
    }
}

/// The requests that `search` finds, oldest first.
pub fn find(db: &Connection, search: &Search) -> rusqlite::Result<Vec<Record>> {
    let select = select(db)?;
    // SQLite uses the index of ids only for a plain comparison.
    let has_id = match search.id {
        Some(_) => "details.id = :id",
        None => ":id IS NULL",
    };
    let mut select = db.prepare(&format!(
        "{select}
         WHERE {has_id} AND entries.started_ns >= :since AND +kind IN (
             SELECT id FROM kinds WHERE client = coalesce(:client, client)
             AND (NOT :only_errors OR outcome IN (:refused, :failed)))
         ORDER BY entries.started_ns DESC LIMIT :limit"
    ))?;
    let values = named_params! {
        ":id": search.id.as_deref().map(storable),
        ":since": search.since.map_or(0, nanos),
        ":client": search.client.as_deref().map(storable),
        ":only_errors": search.only_errors,
        ":refused": Outcome::Refused.into_str(),
        ":failed": Outcome::Failed.into_str(),
        ":limit": search.limit,
    };
    let mut records: Vec<_> = select.query_map(values, read)?.collect::<Result<_, _>>()?;
    records.reverse();
    Ok(records)
}

/// The first `limit` requests that began after `started_ns`.
pub fn after(db: &Connection, started_ns: i64, limit: u32) -> rusqlite::Result<Vec<Record>> {
    let mut select = db.prepare(&format!(
        "{} WHERE entries.started_ns > ? ORDER BY entries.started_ns LIMIT ?",
        select(db)?
    ))?;
    select.query_map((started_ns, limit), read)?.collect()
}

/// The start of a query whose rows [`read`] takes.
fn select(db: &Connection) -> rusqlite::Result<String> {
    // `CROSS JOIN` keeps `kinds` out of the outer loop, so that the scan can stop at the limit.
    Ok(format!(
        "SELECT entries.*, client, tag, target, vm, remote, model, route, status, outcome,
             details.id, error, cause, queue_us, start_us, prompt_us, decode_us
         FROM entries LEFT JOIN {} AS details USING (started_ns)
         CROSS JOIN kinds ON kinds.id = entries.kind",
        schema::details(db)?
    ))
}

fn read(row: &Row) -> rusqlite::Result<Record> {
    let text = |column| row.get(column).map(Option::<String>::unwrap_or_default);
    let count = |column| row.get(column).map(i64::unsigned_abs);
    let time = |column| {
        let micros = row.get::<_, Option<i64>>(column);
        micros.map(|micros| micros.map(i64::unsigned_abs).map(Duration::from_micros))
    };
    Ok(Record {
        started: from_nanos(row.get("started_ns")?),
        id: text("id")?,
        host: String::new(),
        client: text("client")?,
        tag: text("tag")?,
        target: text("target")?,
        vm: text("vm")?,
        remote: row.get("remote")?,
        model: text("model")?,
        route: text("route")?,
        input_tokens: count("input_tokens")?,
        cached_tokens: count("cached_tokens")?,
        output_tokens: count("output_tokens")?,
        first_token: time("first_token_us")?,
        duration: time("duration_us")?.unwrap_or_default(),
        device: time("device_us")?,
        times: Times {
            queue: time("queue_us")?,
            start: time("start_us")?,
            prompt: time("prompt_us")?,
            decode: time("decode_us")?,
        },
        status: row.get("status")?,
        outcome: Outcome::from_stored(&text("outcome")?),
        error: text("error")?,
        cause: text("cause")?,
    })
}
