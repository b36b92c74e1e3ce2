//! The ledger's one file, copied out and copied back, after a stop and after a kill.

mod common;

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use common::wait_until;
use ledger::{Ledger, Location, Query, Reader, Record};
use rusqlite::Connection;
use tempfile::{TempDir, tempdir};

const FILE: &str = "ledger.sqlite";
const LOG: &str = "ledger.sqlite-wal";

/// Records so many requests, and returns once they are committed.
fn record(ledger: &Ledger, count: usize) {
    for tag in 0..count {
        ledger.record(Record {
            tag: tag.to_string(),
            ..Record::new(SystemTime::now())
        });
    }
    wait_until(|| ledger.health().waiting == 0);
}

fn open(home: &Path) -> Ledger {
    Ledger::open(&Location::sqlite(home)).unwrap()
}

fn requests(home: &Path) -> u64 {
    let usage = Reader::new(&Location::sqlite(home)).usage(&Query::default());
    usage.unwrap().total.requests
}

/// A new home with a copy of these files.
fn copy(home: &Path, names: &[&str]) -> TempDir {
    let copy = tempdir().unwrap();
    for name in names {
        fs::copy(home.join(name), copy.path().join(name)).unwrap();
    }
    copy
}

/// A home as a kill leaves it, with so many more requests in its log alone.
fn killed_after(home: &Path, count: usize) -> TempDir {
    let ledger = open(home);
    // A reader keeps later commits out of the main file, so the copy is of one moment.
    let reader = Connection::open(home.join(FILE)).unwrap();
    reader
        .execute_batch("BEGIN; SELECT count(*) FROM entries")
        .unwrap();
    record(&ledger, count);
    let killed = copy(home, &[LOG, FILE]);
    drop(reader);
    ledger.close();
    killed
}

#[test]
fn a_stop_leaves_one_file_whoever_closes_last() {
    let home = tempdir().unwrap();
    for round in 1..=10 {
        let ledgers = [(); 2].map(|()| open(home.path()));
        ledgers.iter().for_each(|ledger| record(ledger, 1));
        std::thread::scope(|scope| {
            for ledger in &ledgers {
                scope.spawn(|| ledger.close());
                scope.spawn(|| requests(home.path()));
            }
        });
        assert!(!home.path().join(LOG).exists());
        assert_eq!(requests(copy(home.path(), &[FILE]).path()), 2 * round);
    }
}

#[test]
fn the_main_file_catches_up_without_a_stop() {
    let home = tempdir().unwrap();
    let ledger = open(home.path());
    record(&ledger, 3);
    wait_until(|| {
        // A copy that is taken during a checkpoint may be torn.
        let copy = copy(home.path(), &[FILE]);
        let usage = Reader::new(&Location::sqlite(copy.path())).usage(&Query::default());
        usage.is_ok_and(|usage| usage.total.requests == 3)
    });
}

#[test]
fn a_kills_log_completes_its_own_file_and_is_dropped_beside_a_backup() {
    let home = tempdir().unwrap();
    let ledger = open(home.path());
    record(&ledger, 5);
    ledger.close();
    let backup = copy(home.path(), &[FILE]);

    // The backup is the very file that the killed process started from, and then an older one.
    for total in [305, 605] {
        let killed = killed_after(home.path(), 300);
        assert_eq!(requests(copy(killed.path(), &[LOG, FILE]).path()), total);

        fs::copy(backup.path().join(FILE), killed.path().join(FILE)).unwrap();
        assert_eq!(requests(killed.path()), 5);
        let db = Connection::open(killed.path().join(FILE)).unwrap();
        let verdict = db.pragma_query_value(None, "integrity_check", |row| row.get(0));
        assert_eq!(verdict, Ok("ok".to_owned()));
    }
}
