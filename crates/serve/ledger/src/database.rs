//! A connection to a SQLite file: the ledger, or the spool. The last one to close leaves one file, with no write-ahead log beside it.

use std::fs::File;
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use files::{At, Format, Lock};
use rusqlite::{Connection, OpenFlags, TransactionBehavior};

use crate::{Error, wal};

/// A kind of file.
#[derive(Debug)]
pub struct Schema {
    pub format: Format,
    /// For each version, the script that makes it from the one before.
    pub migrations: &'static [&'static str],
}

#[derive(Debug)]
pub struct Database {
    /// `None` only while it is dropped.
    connection: Option<Connection>,
    /// `None` for a file that is no home's, and that we take no turns with.
    path: Option<PathBuf>,
    /// Marks the write-ahead log as in use, so that no one takes it for a dead process's.
    _log: Option<Lock>,
}

impl Database {
    /// Opens the ledger at whichever version it has, unless nothing has been recorded yet.
    pub fn open(path: &Path, schema: &Schema) -> Result<Option<Self>, Error> {
        if !path.try_exists().at("read", path)? {
            return Ok(None);
        }
        let _turn = take_turn(path)?;
        wal::remove_if_stale(path)?;
        let (connection, version) = connect(path, schema)?;
        (version > 0)
            .then(|| Self::new(connection, path))
            .transpose()
    }

    /// Opens a file from elsewhere, and leaves no lock file beside it.
    pub fn open_copy(path: &Path, schema: &Schema) -> Result<Option<Self>, Error> {
        if !path.try_exists().at("read", path)? {
            return Ok(None);
        }
        let (connection, version) = connect(path, schema)?;
        Ok((version > 0).then_some(Self {
            connection: Some(connection),
            path: None,
            _log: None,
        }))
    }

    /// Opens the ledger for writing, at the latest version.
    pub fn open_or_create(path: &Path, schema: &Schema) -> Result<Self, Error> {
        let _turn = take_turn(path)?;
        if !path.try_exists().at("read", path)? {
            // SQLite would let everyone read the file, and gives its other files the same mode.
            let mut options = File::options();
            let created = options.create(true).append(true).mode(0o600).open(path);
            created.at("create", path)?;
        }
        wal::remove_if_stale(path)?;
        let (mut connection, _) = connect(path, schema)?;
        // A commit then outlives the process without waiting for the disk. A power cut may take the
        // last commits, and leaves the rest whole.
        connection
            .execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            .and_then(|()| migrate(&mut connection, schema))
            // A writer appends, so it needs only the last pages. The unit is KiB.
            .and_then(|()| connection.pragma_update(None, "cache_size", -256))
            .map_err(Error::at(path))?;
        Self::new(connection, path)
    }

    fn new(connection: Connection, path: &Path) -> Result<Self, Error> {
        Ok(Self {
            _log: Lock::share(&wal::path(path))?,
            connection: Some(connection),
            path: Some(path.into()),
        })
    }
}

/// Keeps all others from opening or closing the ledger. SQLite does not wait for another writer while it
/// changes the journal's mode, and two connections that close at once each leave the log to the other.
fn take_turn(path: &Path) -> Result<Lock, files::Error> {
    Lock::acquire_silently(&path.with_extension("lock"))
}

/// A connection, and the ledger's version.
fn connect(path: &Path, schema: &Schema) -> Result<(Connection, u32), Error> {
    // Even a reader may have to recover the log of a gateway that was killed.
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags).map_err(Error::at(path))?;
    let version = version(&connection).map_err(Error::at(path))?;
    schema.format.check_version(path, version.into())?;
    Ok((connection, version))
}

pub fn version(db: &Connection) -> rusqlite::Result<u32> {
    db.pragma_query_value(None, "user_version", |row| row.get(0))
}

/// Brings the file to the latest version, in one transaction. The caller holds the lock file.
fn migrate(db: &mut Connection, schema: &Schema) -> rusqlite::Result<()> {
    let scripts = &schema.migrations[version(db)? as usize..];
    if scripts.is_empty() {
        return Ok(());
    }
    let db = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    db.execute_batch(&scripts.concat())?;
    db.pragma_update(None, "user_version", schema.format.version)?;
    db.commit()
}

impl Drop for Database {
    fn drop(&mut self) {
        let _turn = self.path.as_deref().filter(|it| it.exists()).map(take_turn);
        self.connection = None;
    }
}

impl Deref for Database {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.connection.as_ref().expect("it is open")
    }
}

impl DerefMut for Database {
    fn deref_mut(&mut self) -> &mut Connection {
        self.connection.as_mut().expect("it is open")
    }
}
