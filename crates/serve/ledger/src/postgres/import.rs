//! Moves a SQLite ledger into PostgreSQL. The file is only read.
//!
//! A request's key comes from its own fields, so moving in the file again, or a copy of it, adds nothing.

use std::fmt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tokio_postgres::types::Type;

use super::Connection;
use super::entry::{self, BATCH};
use crate::database::Database;
use crate::time::{micros, nanos};
use crate::{Error, Record, schema, search};

/// The `writer` of every entry that was moved in.
const WRITER: i64 = 0;

#[derive(Debug)]
pub struct Import {
    db: Database,
    host: String,
    /// The file's number of requests and their span, by which it is known once it has been moved in.
    fingerprint: String,
    /// The start of the last request that has been sent.
    sent_ns: i64,
    pub outcome: Imported,
}

/// What became of the requests of a SQLite ledger.
#[derive(Debug)]
pub struct Imported {
    pub path: PathBuf,
    pub read: u64,
    pub added: u64,
    pub refused: u64,
    /// Why the last of the refused was refused.
    refusal: Option<Error>,
}

impl Import {
    /// The import of the home's own file, if that has any requests.
    pub fn of_home(home: &Path) -> Result<Option<Self>, Error> {
        let path = schema::path(home);
        let db = Database::open(&path, &schema::SCHEMA)?;
        let import = db.map(|db| Self::new(db, &path, None)).transpose()?;
        Ok(import.filter(|import| !import.fingerprint.is_empty()))
    }

    /// The import of any file. Its requests are given to `host`, or else to this one.
    pub fn of_file(home: &Path, path: &Path, host: Option<&str>) -> Result<Self, Error> {
        let db = match path == schema::path(home) {
            true => Database::open(path, &schema::SCHEMA)?,
            false => Database::open_copy(path, &schema::SCHEMA)?,
        };
        Self::new(db.ok_or_else(|| Error::NoLedger(path.into()))?, path, host)
    }

    fn new(db: Database, path: &Path, host: Option<&str>) -> Result<Self, Error> {
        let select = "SELECT coalesce((SELECT count(*) FROM entries)
            || ' ' || (SELECT min(started_ns) FROM entries)
            || ' ' || (SELECT max(started_ns) FROM entries), '')";
        Ok(Self {
            fingerprint: (db.query_row(select, [], |row| row.get(0))).map_err(Error::at(path))?,
            db,
            host: host.map_or_else(entry::this_host, Into::into),
            sent_ns: -1,
            outcome: Imported {
                path: path.into(),
                read: 0,
                added: 0,
                refused: 0,
                refusal: None,
            },
        })
    }

    /// Whether the file has been moved in as it is now.
    pub fn is_done(&self, to: &Connection) -> Result<bool, Error> {
        let select = "SELECT EXISTS (SELECT FROM nearmetal.imports WHERE fingerprint = $1)";
        to.value(select, &[(&self.fingerprint, Type::TEXT)])
    }

    /// As [`step`](Self::step), but does not begin on a file that has been moved in.
    pub fn step_unless_done(&mut self, to: &Connection) -> Result<bool, Error> {
        if self.outcome.read == 0 && self.is_done(to)? {
            return Ok(false);
        }
        self.step(to)
    }

    /// Sends the next batch. Returns whether there was one.
    pub fn step(&mut self, to: &Connection) -> Result<bool, Error> {
        let outcome = &mut self.outcome;
        let records = search::after(&self.db, self.sent_ns, BATCH);
        let records = records.map_err(Error::at(&outcome.path))?;
        let Some(last) = records.last().map(|record| nanos(record.started)) else {
            if outcome.refused == 0 {
                let insert = "INSERT INTO nearmetal.imports VALUES ($1) ON CONFLICT DO NOTHING";
                to.query(insert, &[(&self.fingerprint, Type::TEXT)])?;
            }
            return Ok(false);
        };
        let encode = |record: Record| {
            let number = number(&record);
            entry::encode(record.bounded(), &self.host, WRITER, number)
        };
        let entries = Vec::from_iter(records.into_iter().map(encode));
        let sent = entry::send(to, &entries)?;
        self.sent_ns = last;
        outcome.read += entries.len() as u64;
        outcome.added += sent.added;
        for (_, error) in sent.refused {
            outcome.refused += 1;
            outcome.refusal = Some(error);
        }
        Ok(true)
    }
}

/// A hash that tells apart the requests that began in one nanosecond on two hosts. It is part of the
/// stored key, so it must never change.
fn number(record: &Record) -> i64 {
    let names = [&record.id, &record.client, &record.tag, &record.vm];
    let counts = [record.input_tokens, record.output_tokens];
    let fields = serde_json::json!([names, counts, micros(record.duration)]);
    let hash = Sha256::digest(fields.to_string());
    i64::from_be_bytes(std::array::from_fn(|index| hash[index]))
}

impl fmt::Display for Imported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (path, added, refused) = (self.path.display(), self.added, self.refused);
        let known = self.read - added - refused;
        write!(
            f,
            "Moved {added} requests from {path} into the ledger; {known} were there already"
        )?;
        match &self.refusal {
            Some(error) => write!(f, ", and {refused} were refused: {error}"),
            None => Ok(()),
        }
    }
}
