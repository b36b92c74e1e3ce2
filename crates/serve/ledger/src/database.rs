//! A connection to the ledger. The last one to close leaves one file, with no write-ahead log beside it.

use std::fs::File;
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use files::{At, Lock};
use rusqlite::{Connection, OpenFlags};

use crate::{Error, schema, wal};

#[derive(Debug)]
pub struct Database {
    /// `None` only while it is dropped.
    connection: Option<Connection>,
    path: PathBuf,
    /// Marks the write-ahead log as in use, so that no one takes it for a dead process's.
    _log: Option<Lock>,
}

impl Database {
    /// Opens the ledger at whichever version it has, unless nothing has been recorded yet.
    pub fn open(path: &Path) -> Result<Option<Self>, Error> {
        if !path.try_exists().at("read", path)? {
            return Ok(None);
        }
        let _turn = take_turn(path)?;
        let (connection, version) = connect(path)?;
        (version > 0)
            .then(|| Self::new(connection, path))
            .transpose()
    }

    /// Opens the ledger for writing, at the latest version.
    pub fn open_or_create(path: &Path) -> Result<Self, Error> {
        let _turn = take_turn(path)?;
        if !path.try_exists().at("read", path)? {
            // SQLite would let everyone read the file, and gives its other files the same mode.
            let mut options = File::options();
            let created = options.create(true).append(true).mode(0o600).open(path);
            created.at("create", path)?;
        }
        let (mut connection, _) = connect(path)?;
        // A commit then outlives the process without waiting for the disk. A power cut may take the
        // last commits, and leaves the rest whole.
        connection
            .execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            .and_then(|()| schema::migrate(&mut connection))
            .map_err(Error::at(path))?;
        Self::new(connection, path)
    }

    fn new(connection: Connection, path: &Path) -> Result<Self, Error> {
        Ok(Self {
            _log: Lock::share(&wal::path(path))?,
            connection: Some(connection),
            path: path.into(),
        })
    }
}

/// Keeps all others from opening or closing the ledger. SQLite does not wait for another writer while it
/// changes the journal's mode, and two connections that close at once each leave the log to the other.
fn take_turn(path: &Path) -> Result<Lock, files::Error> {
    Lock::acquire_silently(&path.with_extension("lock"))
}

/// A connection, and the ledger's version.
fn connect(path: &Path) -> Result<(Connection, u32), Error> {
    wal::remove_if_stale(path)?;
    // Even a reader may have to recover the log of a gateway that was killed.
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags).map_err(Error::at(path))?;
    let version = schema::version(&connection).map_err(Error::at(path))?;
    schema::FORMAT.check_version(path, version.into())?;
    Ok((connection, version))
}

impl Drop for Database {
    fn drop(&mut self) {
        let _turn = self.path.exists().then(|| take_turn(&self.path));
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
