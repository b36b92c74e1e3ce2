//! Reads the ledger, whether or not a gateway is writing it.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use parking_lot::RwLock;
use rusqlite::{Connection, params};
use tokio::sync::Mutex;

use crate::database::Database;
use crate::time::{from_nanos, nanos};
use crate::{Error, Outcome, Query, Record, Search, Usage, schema, search, usage};

/// Shared by the reads that are under way in this process, so that its end can wait for them.
pub(crate) static READING: RwLock<()> = RwLock::new(());

/// The reading side of the ledger. Its methods block, and it keeps nothing open between them.
#[derive(Debug)]
pub struct Reader {
    path: PathBuf,
}

/// A request's times and tokens, which count against its client's rate limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestUsage {
    pub started: SystemTime,
    pub ended: SystemTime,
    pub tokens: u64,
}

impl Reader {
    pub fn open(home: &Path) -> Result<Self, Error> {
        let reader = Self {
            path: schema::path(home),
        };
        reader.read(|_| Ok(())).map(|()| reader)
    }

    pub fn usage(&self, query: &Query) -> Result<Usage, Error> {
        self.read(|db| usage::sum(db, query))
    }

    /// [`usage`](Self::usage) for a server: off its runtime, and one query at a time, so that many
    /// callers cannot take the cores from the models. `summarise` runs off the runtime too, as a
    /// million groups are slow to sort and to free. The error names no path of the host.
    pub async fn usage_async<T: Send + 'static>(
        home: &Path,
        query: Query,
        summarise: impl FnOnce(Usage) -> T + Send + 'static,
    ) -> Result<T, &'static str> {
        static QUERY_LOCK: Mutex<()> = Mutex::const_new(());
        let (guard, home) = (QUERY_LOCK.lock().await, home.to_owned());
        let usage = tokio::task::spawn_blocking(move || {
            let _guard = guard;
            let usage = Self::open(&home).and_then(|reader| reader.usage(&query));
            usage.ok().map(summarise)
        });
        (usage.await.ok().flatten()).ok_or("the ledger cannot be read; `nearmetal usage` says why")
    }

    /// The latest requests that pass the search's filters, oldest first.
    pub fn requests(&self, search: &Search) -> Result<Vec<Record>, Error> {
        self.read(|db| search::find(db, search))
    }

    /// Calls `each` for the client's requests that `started` then, oldest first, except refused ones.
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
        let Some(db) = Database::open(&self.path)? else {
            return Ok(T::default());
        };
        db.unchecked_transaction()
            .and_then(|snapshot| work(&snapshot))
            .map_err(Error::at(&self.path))
    }
}
