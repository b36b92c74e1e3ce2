//! Homes whose ledger is a file, or a database of a real PostgreSQL.

#![allow(dead_code, reason = "each test program uses a part")]

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use ledger::{Ledger, Location, Query, Reader, Record, Search, Usage};
use tempfile::{TempDir, tempdir};
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../..");

/// This program's PostgreSQL, which ends with it.
static SERVER: LazyLock<Server> = LazyLock::new(|| Server::start(&["-c fsync=off"]));

/// A PostgreSQL that runs until this is dropped.
pub struct Server {
    folder: String,
    _script: Child,
}

impl Server {
    pub fn start(options: &[&str]) -> Self {
        let mut script = Command::new(format!("{ROOT}/scripts/scratch-postgres"));
        let script = script.args(options).stdin(Stdio::piped());
        let mut script = script.stdout(Stdio::piped()).spawn().unwrap();
        let folder = BufReader::new(script.stdout.as_mut().unwrap())
            .lines()
            .next();
        Self {
            folder: folder.expect("PostgreSQL starts").unwrap(),
            _script: script,
        }
    }

    /// The URL of a new database, which is created with these options.
    pub fn database(&self, options: &str) -> String {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("ledger{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let url = |name: &str| format!("postgres://postgres@/{name}?host={}", self.folder);
        Session::new(&url("postgres")).run(&format!("CREATE DATABASE {name} {options}"));
        url(&name)
    }
}

pub fn database(options: &str) -> String {
    SERVER.database(options)
}

/// An administrator's connection.
pub struct Session(Client);

impl Session {
    pub fn new(url: &str) -> Self {
        Self(net::block_on(async {
            let (client, socket) = tokio_postgres::connect(url, NoTls).await.unwrap();
            tokio::spawn(socket);
            client
        }))
    }

    /// Runs statements, and returns the first column of each row.
    pub fn run(&self, sql: &str) -> Vec<String> {
        let first = |message| match message {
            SimpleQueryMessage::Row(row) => row.get(0).map(String::from),
            _ => None,
        };
        let messages = net::block_on(self.0.simple_query(sql)).unwrap();
        messages.into_iter().filter_map(first).collect()
    }
}

pub struct Home {
    dir: TempDir,
    pub location: Location,
}

impl Home {
    pub fn sqlite() -> Self {
        let dir = tempdir().unwrap();
        let location = Location::sqlite(dir.path());
        Self { dir, location }
    }

    /// A home that still has the ledger of the first release.
    pub fn released() -> Self {
        let home = Self::sqlite();
        std::fs::copy(released(), home.file()).unwrap();
        home
    }

    /// This home, with `ledger` set.
    pub fn on(self, url: &str) -> Self {
        let location = Location::configured(self.path(), Some(url)).unwrap();
        Self { location, ..self }
    }

    /// One home on each kind of database.
    pub fn both() -> [Self; 2] {
        [Self::sqlite(), Self::sqlite().on(&database(""))]
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    pub fn file(&self) -> std::path::PathBuf {
        self.path().join("ledger.sqlite")
    }

    pub fn open(&self) -> Ledger {
        Ledger::open(&self.location).unwrap()
    }

    pub fn write(&self, records: impl IntoIterator<Item = Record>) {
        let ledger = self.open();
        for record in records {
            ledger.record(record);
        }
        ledger.close();
    }

    pub fn usage(&self, query: &Query) -> Usage {
        Reader::new(&self.location).usage(query).unwrap()
    }

    pub fn requests(&self) -> u64 {
        self.usage(&Query::default()).total.requests
    }

    pub fn find(&self, search: &Search) -> Vec<Record> {
        Reader::new(&self.location).requests(search).unwrap()
    }
}

/// The ledger of the first release.
pub fn released() -> String {
    format!("{ROOT}/tests/formats/v1/ledger.sqlite")
}

pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed().as_secs() < 120);
        std::thread::sleep(Duration::from_millis(5));
    }
}
