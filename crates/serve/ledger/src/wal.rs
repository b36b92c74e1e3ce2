//! Ties the write-ahead log to its database.
//!
//! A process that is killed leaves its log behind. SQLite applies that to whatever file then has the
//! ledger's name, and so ruins a backup that has been copied back. So each commit puts a stamp in the
//! database's header: the lower half of the previous stamp, and 16 random bits. A log belongs to a
//! database if it continues from that one's stamp, or has it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use files::At;
use rusqlite::Transaction;

/// The header field that holds the stamp, and its offset in the first page.
const STAMP_FIELD: &str = "application_id";
const STAMP: u64 = 68;

/// The log's layout, from SQLite's description of its file format: two sizes, and four offsets.
const LOG_HEADER: u64 = 32;
const FRAME_HEADER: u64 = 24;
const LOG_PAGE_SIZE: u64 = 8;
const LOG_SALT: u64 = 16;
const FRAME_PAGE_NUMBER: u64 = 0;
const FRAME_SALT: u64 = 8;

pub fn path(database: &Path) -> PathBuf {
    database.with_extension("sqlite-wal")
}

/// Gives the database its next stamp.
pub fn stamp(db: &Transaction) -> rusqlite::Result<()> {
    let old: i32 = db.pragma_query_value(None, STAMP_FIELD, |row| row.get(0))?;
    let random: i32 = db.query_row("SELECT random() & 0xffff", [], |row| row.get(0))?;
    db.pragma_update(None, STAMP_FIELD, (old << 16) | random)
}

/// Removes a log that no one has open, and that belongs to another database.
pub fn remove_if_stale(database: &Path) -> Result<(), files::Error> {
    let path = path(database);
    // While the log is in use, the database must not be opened here: closing it would release all the
    // locks that SQLite has on it in this process.
    let Some(log) = File::open(&path).ok().filter(|log| log.try_lock().is_ok()) else {
        return Ok(());
    };
    let is_stale = is_stale(&log, database);
    drop(log.unlock());
    if is_stale.at("read", &path)? {
        files::remove(&path)?;
        files::remove(&database.with_extension("sqlite-shm"))?;
        tracing::info!(
            "The ledger has been replaced, so the log that the earlier one left is dropped"
        );
    }
    Ok(())
}

fn is_stale(log: &File, database: &Path) -> io::Result<bool> {
    let stamps = stamps(log)?;
    let (Some(first), Some(own)) = (stamps.first(), word(&File::open(database)?, STAMP)?) else {
        return Ok(false);
    };
    Ok(first >> 16 != own & 0xffff && !stamps.contains(&own))
}

/// The stamp in each of the log's copies of the first page, oldest first.
fn stamps(log: &File) -> io::Result<Vec<u32>> {
    let (Some(page_size), Some(salt)) = (word(log, LOG_PAGE_SIZE)?, word(log, LOG_SALT)?) else {
        return Ok(Vec::new());
    };
    let (mut stamps, mut frame) = (Vec::new(), LOG_HEADER);
    // A frame with another salt is left from before the log was last begun anew.
    while word(log, frame + FRAME_SALT)? == Some(salt) {
        if word(log, frame + FRAME_PAGE_NUMBER)? == Some(1) {
            stamps.extend(word(log, frame + FRAME_HEADER + STAMP)?);
        }
        frame += FRAME_HEADER + u64::from(page_size);
    }
    Ok(stamps)
}

/// The big-endian number at `offset`. `None` past the end.
fn word(file: &File, offset: u64) -> io::Result<Option<u32>> {
    let mut bytes = [0; 4];
    match file.read_exact_at(&mut bytes, offset) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
        read => read.map(|()| Some(u32::from_be_bytes(bytes))),
    }
}
