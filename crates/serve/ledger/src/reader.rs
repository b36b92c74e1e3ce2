//! Reads the ledger, whether or not a gateway is writing it.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Once};
use std::time::{Duration, SystemTime};

use parking_lot::RwLock;
use rusqlite::{Connection, params};
use tokio::sync::Mutex;

use crate::database::Database;
use crate::postgres::{self, Address, Import, spool};
use crate::time::{from_nanos, nanos};
use crate::{Error, Location, Outcome, Query, Record, Search, Usage, schema, search, usage};

/// Shared by the reads that are under way in this process, so that its end can wait for them.
pub(crate) static READING: RwLock<()> = RwLock::new(());

/// The reading side of the ledger. Its methods block, and it keeps nothing open between them.
#[derive(Debug)]
pub struct Reader {
    location: Location,
}

/// A request's times and tokens, which count against its client's rate limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestUsage {
    pub started: SystemTime,
    pub ended: SystemTime,
    pub tokens: u64,
}

impl Reader {
    pub fn new(location: &Location) -> Self {
        Self {
            location: location.clone(),
        }
    }

    /// Connects to PostgreSQL, if the ledger is there, and changes nothing.
    pub fn check(&self) -> Result<(), Error> {
        let address = self.location.postgres.as_ref();
        address
            .map(postgres::Connection::open)
            .transpose()
            .map(drop)
    }

    pub fn usage(&self, query: &Query) -> Result<Usage, Error> {
        match &self.location.postgres {
            Some(address) => self.read_postgres(address, |db| postgres::sum(db, query)),
            None => self.read(|db| usage::sum(db, query)),
        }
    }

    /// [`usage`](Self::usage) for a server: off its runtime, and one query at a time, so that many
    /// callers cannot take the cores from the models. `summarise` runs off the runtime too, as a
    /// million groups are slow to sort and to free. The error names no path of the host.
    pub async fn usage_async<T: Send + 'static>(
        self,
        query: Query,
        summarise: impl FnOnce(Usage) -> T + Send + 'static,
    ) -> Result<T, &'static str> {
        static QUERY_LOCK: Mutex<()> = Mutex::const_new(());
        let guard = QUERY_LOCK.lock().await;
        let usage = tokio::task::spawn_blocking(move || {
            let _guard = guard;
            self.usage(&query).ok().map(summarise)
        });
        (usage.await.ok().flatten()).ok_or("the ledger cannot be read; `nearmetal usage` says why")
    }

    /// The latest requests that pass the search's filters, oldest first.
    pub fn requests(&self, search: &Search) -> Result<Vec<Record>, Error> {
        match &self.location.postgres {
            Some(address) => self.read_postgres(address, |db| postgres::find(db, search)),
            None => self.read(|db| search::find(db, search)),
        }
    }

    /// Calls `each` for the client's requests that `started` then, oldest first, except refused ones.
    /// It reads the home's own file: limits follow PostgreSQL through a [`Feed`](crate::Feed).
    pub fn each_request(
        &self,
        client: &str,
        started: Range<SystemTime>,
        mut each: impl FnMut(RequestUsage),
    ) -> Result<(), Error> {
        self.read(|db| {
            let mut select = db.prepare(
                "SELECT started_ns, duration_us, input_tokens + output_tokens FROM entries
                 WHERE started_ns >= ? AND started_ns < ?
                 AND kind IN (SELECT id FROM kinds WHERE client = ? AND outcome != ?)
                 ORDER BY started_ns",
            )?;
            let (since, until) = (nanos(started.start), nanos(started.end));
            let mut rows =
                select.query(params![since, until, client, Outcome::Refused.into_str()])?;
            while let Some(row) = rows.next()? {
                let started = from_nanos(row.get(0)?);
                each(RequestUsage {
                    started,
                    ended: started + Duration::from_micros(row.get::<_, i64>(1)?.unsigned_abs()),
                    tokens: row.get::<_, i64>(2)?.unsigned_abs(),
                });
            }
            Ok(())
        })
    }

    /// Runs `work` in one transaction, so that it sees the ledger as it was at one moment.
    fn read<T: Default>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        let _reading = READING.read();
        let path = schema::path(&self.location.home);
        let Some(db) = Database::open(&path, &schema::SCHEMA)? else {
            return Ok(T::default());
        };
        db.unchecked_transaction()
            .and_then(|snapshot| work(&snapshot))
            .map_err(Error::at(&path))
    }

    /// Runs `work` after shipping the home's spool, so that it sees every request that was answered here.
    fn read_postgres<T: Default>(
        &self,
        address: &Arc<Address>,
        work: impl FnOnce(&postgres::Connection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let home = &self.location.home;
        let mut db = postgres::Connection::open(address)?;
        if let Err(error) = spool::flush(home, address, &mut db) {
            tracing::warn!("this host's latest requests may be left out: {error}");
        }
        static CHECK_FILE: Once = Once::new();
        CHECK_FILE.call_once(|| warn_of_file(home, db.as_ref()));
        let Some(mut db) = db else {
            return Ok(T::default());
        };
        db.set_timeout(postgres::SCAN_TIMEOUT)?;
        work(&db)
    }
}

/// Warns if the home's own file has requests that PostgreSQL lacks.
fn warn_of_file(home: &Path, db: Option<&postgres::Connection>) {
    let is_done = |import: &Import| db.is_some_and(|db| import.is_done(db).unwrap_or(false));
    if matches!(Import::of_home(home), Ok(Some(import)) if !is_done(&import)) {
        tracing::warn!(
            "the requests in {} are left out, until `serve` or `nearmetal ledger import` has moved \
             them in",
            schema::path(home).display()
        );
    }
}
