//! The home's queue of entries that PostgreSQL may not have yet. It is a SQLite file, which any number of
//! the home's processes may fill and ship at once.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use files::Format;
use rusqlite::{Transaction, TransactionBehavior, params};

use super::entry::{self, BATCH};
use super::{Address, Connection};
use crate::Error;
use crate::database::{Database, Schema};

pub const SCHEMA: Schema = Schema {
    format: Format {
        version: 1,
        remedy: "move it away, which loses the requests in it",
    },
    // No place is used twice, so a process that removes what it has shipped removes nothing else.
    // The index is for counting, which would otherwise read every entry.
    migrations: &["
        CREATE TABLE spool (
            place INTEGER PRIMARY KEY AUTOINCREMENT, url TEXT NOT NULL, entry TEXT NOT NULL) STRICT;
        CREATE INDEX spool_by_place ON spool (place);"],
};

pub fn path(home: &Path) -> PathBuf {
    home.join("ledger-spool.sqlite")
}

/// Adds an entry, which is meant for the PostgreSQL at `to`.
pub fn push(db: &Transaction, to: &Address, entry: &str) -> rusqlite::Result<()> {
    let mut insert = db.prepare_cached("INSERT INTO spool VALUES (NULL, ?, ?)")?;
    insert.execute([&to.to_string(), entry]).map(drop)
}

/// Ships the entries that the home's spool has now for `address`, and no others: a look at a copy of the
/// database must not take them from the real one. `db` is `None` while PostgreSQL has no tables.
pub fn flush(
    home: &Path,
    address: &Arc<Address>,
    db: &mut Option<Connection>,
) -> Result<(), Error> {
    if !path(home).exists() {
        return Ok(());
    }
    let mut spool = Spool::open_or_create(home)?;
    spool.only_for = Some(address.to_string());
    if spool.oldest().map_err(spool.error())?.0.is_empty() {
        return Ok(());
    }
    for _ in 0..spool.waiting()?.div_ceil(BATCH as usize) {
        let db = match db {
            Some(db) => db,
            None => db.insert(Connection::open_or_create(address)?),
        };
        if !spool.ship(db)?.has_more {
            break;
        }
    }
    Ok(())
}

/// One pass through the spool. An entry that PostgreSQL refuses stays there, for the next process to try.
#[derive(Debug)]
pub struct Spool {
    db: Database,
    path: PathBuf,
    /// The URL whose entries are sent. Without one all are, so that they follow a database that has moved.
    only_for: Option<String>,
    /// The place of the last entry that has been sent.
    sent: i64,
    /// The number of entries that were refused.
    pub refused: u64,
}

/// The outcome of shipping one batch.
#[derive(Debug)]
pub struct Shipped {
    /// Whether the batch was full, so that more may be waiting.
    pub has_more: bool,
    /// Why an entry was refused, if one was.
    pub refusal: Option<Error>,
}

impl Spool {
    pub fn open_or_create(home: &Path) -> Result<Self, Error> {
        let path = path(home);
        Ok(Self {
            db: Database::open_or_create(&path, &SCHEMA)?,
            path,
            only_for: None,
            sent: 0,
            refused: 0,
        })
    }

    /// The number of entries that are still to be sent.
    pub fn waiting(&self) -> Result<usize, Error> {
        let count = "SELECT (SELECT count(*) FROM spool) - count(*) FROM spool WHERE place <= ?";
        let count = self.db.query_row(count, [self.sent], |row| row.get(0));
        count.map(|count: u32| count as usize).map_err(self.error())
    }

    /// Sends the oldest batch, and then removes it. An empty batch shows whether PostgreSQL takes entries.
    pub fn ship(&mut self, to: &Connection) -> Result<Shipped, Error> {
        let (places, entries) = self.oldest().map_err(self.error())?;
        let mut sent = entry::send(to, &entries)?;
        let refused = Vec::from_iter(sent.refused.iter().map(|(index, _)| places[*index]));
        if let Some(&last) = places.last() {
            let taken = places.iter().filter(|place| !refused.contains(place));
            // First, so that a disk that is too full for the removal holds up no later batch.
            self.sent = last;
            self.refused += refused.len() as u64;
            self.remove(taken).map_err(self.error())?;
        }
        Ok(Shipped {
            has_more: places.len() == BATCH as usize,
            refusal: sent.refused.pop().map(|(_, error)| error),
        })
    }

    fn oldest(&self) -> rusqlite::Result<(Vec<i64>, Vec<String>)> {
        let select = "SELECT place, entry FROM spool WHERE place > ? AND url = coalesce(?, url)
            ORDER BY place LIMIT ?";
        let mut select = self.db.prepare_cached(select)?;
        let read = |row: &rusqlite::Row| <(i64, String)>::try_from(row);
        select
            .query_map(params![self.sent, self.only_for, BATCH], read)?
            .collect()
    }

    fn remove<'a>(&mut self, places: impl Iterator<Item = &'a i64>) -> rusqlite::Result<()> {
        let db = (self.db).transaction_with_behavior(TransactionBehavior::Immediate)?;
        for place in places {
            let mut delete = db.prepare_cached("DELETE FROM spool WHERE place = ?")?;
            delete.execute([place])?;
        }
        db.commit()
    }

    fn error(&self) -> impl Fn(rusqlite::Error) -> Error {
        Error::at(&self.path)
    }
}
