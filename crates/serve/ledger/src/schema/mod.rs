//! The ledger's tables: their versions, and how a record becomes a row.

use std::path::{Path, PathBuf};

use files::Format;
use rusqlite::{Connection, OptionalExtension, Transaction, params};

use crate::Record;
use crate::database::{Schema, version};
use crate::time::{micros, nanos};

pub const SCHEMA: Schema = Schema {
    format: Format {
        version: 2,
        remedy: "restore it from a backup, or move it away to begin a new one",
    },
    migrations: &[include_str!("1.sql"), include_str!("2.sql")],
};

pub fn path(home: &Path) -> PathBuf {
    home.join("ledger.sqlite")
}

/// The table `details`, as a query names it. A reader migrates nothing, so version 1 has an empty one.
pub fn details(db: &Connection) -> rusqlite::Result<&'static str> {
    Ok(match version(db)? {
        1 => {
            "(SELECT NULL AS started_ns, NULL AS id, NULL AS error, NULL AS cause, NULL AS queue_us,
              NULL AS start_us, NULL AS prompt_us, NULL AS decode_us WHERE false)"
        }
        _ => "details",
    })
}

pub fn insert(db: &Transaction, record: &Record) -> rusqlite::Result<()> {
    let kind = kind(db, record)?;
    let tokens = |count: u64| i64::try_from(count).unwrap_or(i64::MAX);
    let mut insert =
        db.prepare_cached("INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?;
    // Of two requests that began in one nanosecond, the second takes the next nanosecond.
    for started in nanos(record.started)..=i64::MAX {
        let inserted = insert.execute(params![
            started,
            kind,
            tokens(record.input_tokens),
            tokens(record.cached_tokens),
            tokens(record.output_tokens),
            record.first_token.map(micros),
            record.device.map(micros),
            micros(record.duration),
        ])?;
        if inserted > 0 {
            return insert_details(db, started, record);
        }
    }
    Ok(())
}

fn insert_details(db: &Transaction, started: i64, record: &Record) -> rusqlite::Result<()> {
    db.prepare_cached("INSERT OR REPLACE INTO details VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?
        .execute(params![
            started,
            record.id,
            record.error,
            record.cause,
            record.times.queue.map(micros),
            record.times.start.map(micros),
            record.times.prompt.map(micros),
            record.times.decode.map(micros),
        ])
        .map(drop)
}

fn kind(db: &Transaction, record: &Record) -> rusqlite::Result<i64> {
    let kind = params![
        record.client,
        record.tag,
        record.target,
        record.vm,
        record.remote,
        record.model,
        record.route,
        record.status,
        record.outcome.into_str(),
    ];
    let known = db
        .prepare_cached(
            "SELECT id FROM kinds WHERE (client, tag, target, vm, remote, model, route, status, outcome)
             = (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        )?
        .query_row(kind, |row| row.get(0))
        .optional()?;
    match known {
        Some(id) => Ok(id),
        None => db
            .prepare_cached("INSERT INTO kinds VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?
            .insert(kind),
    }
}
