//! The usage that other processes have recorded, for limits that cover all hosts.
//!
//! Rows are committed in no order of time or of any counter, so the feed's position is a snapshot: the
//! set of transactions that had ended. Each row is either in the history up to that position, or in
//! exactly one later poll.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::connection::{BATCH_TIMEOUT, SCAN_TIMEOUT};
use super::{Address, Connection};
use crate::time::{from_nanos, nanos};
use crate::{Error, Outcome};

/// The span of time within which a poll sums usage up.
const POLL_RESOLUTION: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Feed {
    address: Arc<Address>,
    /// This process, whose own rows are left out.
    writer: i64,
    connection: Option<Connection>,
    position: Snapshot,
}

/// A client whose requests count if they began at `since` or later.
#[derive(Clone, Copy, Debug)]
pub struct Followed<'a> {
    pub client: &'a str,
    pub since: SystemTime,
}

/// The requests that one client began, and the tokens of those that it ended, at or just before a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spent {
    /// The client's index among those that were asked for.
    pub client: usize,
    pub at: SystemTime,
    pub requests: u64,
    pub tokens: u64,
}

/// The transactions that had not ended at some moment: those from `next` on, and the `running`.
#[derive(Debug, Default)]
struct Snapshot {
    next: u64,
    running: Vec<u64>,
}

impl Feed {
    pub(super) fn new(address: &Arc<Address>, writer: i64) -> Self {
        Self {
            address: Arc::clone(address),
            writer,
            connection: None,
            position: Snapshot::default(),
        }
    }

    /// Moves the position to the present, and returns what the clients spent in between.
    pub fn poll(&mut self, clients: &[Followed]) -> Result<Vec<Spent>, Error> {
        // After an outage there may be much to catch up with.
        let timeout = match self.connection.as_ref().is_none_or(Connection::is_closed) {
            true => SCAN_TIMEOUT,
            false => BATCH_TIMEOUT,
        };
        let is_new = format!("{} AND {}", self.position.is_later(), !clients.is_empty());
        let (spent, position) = self.read(clients, &is_new, POLL_RESOLUTION, timeout)?;
        self.position = position;
        Ok(spent)
    }

    /// What the clients spent up to the position, summed within spans of `resolution`.
    pub fn history(
        &mut self,
        clients: &[Followed],
        resolution: Duration,
    ) -> Result<Vec<Spent>, Error> {
        let since = clients.iter().map(|it| nanos(it.since)).min().unwrap_or(0);
        let is_old = format!("started_ns >= {since} AND NOT {}", self.position.is_later());
        Ok(self.read(clients, &is_old, resolution, SCAN_TIMEOUT)?.0)
    }

    /// The usage in the rows that pass `filter`, and the snapshot in which they were read.
    fn read(
        &mut self,
        clients: &[Followed],
        filter: &str,
        resolution: Duration,
        timeout: Duration,
    ) -> Result<(Vec<Spent>, Snapshot), Error> {
        let mut db = match self.connection.take().filter(|db| !db.is_closed()) {
            Some(db) => db,
            None => Connection::open_or_create(&self.address)?,
        };
        db.set_timeout(timeout)?;
        let sql = format!(
            "SELECT place, max(at), sum(requests)::bigint, sum(tokens)::bigint, NULL
             FROM nearmetal.entries
             JOIN unnest($1, $2) WITH ORDINALITY AS followed (client, since, place) USING (client),
             LATERAL (VALUES (started_ns, 1, 0),
                 (started_ns + duration_us * 1000, 0, input_tokens + output_tokens)
             ) AS spent (at, requests, tokens)
             WHERE {filter} AND started_ns >= since AND writer <> $3 AND outcome <> $4
             GROUP BY place, at / {}
             UNION ALL SELECT 0, 0, 0, 0, pg_current_snapshot()::text ORDER BY 1, 2",
            resolution.as_nanos()
        );
        let (names, since): (Vec<_>, Vec<_>) = (clients.iter())
            .map(|it| (it.client, nanos(it.since)))
            .unzip();
        let rows = db.query(
            &sql,
            &[
                (&names, Type::TEXT_ARRAY),
                (&since, Type::INT8_ARRAY),
                (&self.writer, Type::INT8),
                (&Outcome::Refused.into_str(), Type::TEXT),
            ],
        )?;
        let snapshot = Snapshot::parse(&db.first(&rows, |row| row.try_get::<_, String>(4))?);
        let snapshot = snapshot.ok_or_else(|| db.failure("its snapshot has an unknown form"))?;
        let spent = db.read(&rows[1..], |row: &Row| {
            let count = |column| row.try_get(column).map(i64::unsigned_abs);
            Ok(Spent {
                client: usize::try_from(count(0)? - 1).unwrap_or(usize::MAX),
                at: from_nanos(row.try_get(1)?),
                requests: count(2)?,
                tokens: count(3)?,
            })
        })?;
        self.connection = Some(db);
        Ok((spent, snapshot))
    }
}

impl Snapshot {
    /// Parses PostgreSQL's form, `oldest:next:running,running`.
    fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split(':').skip(1);
        let next = parts.next()?.parse().ok()?;
        let running = parts.next()?.split_terminator(',').map(str::parse);
        let running = running.collect::<Result<_, _>>().ok()?;
        Some(Self { next, running })
    }

    /// The condition that a row was committed after this snapshot.
    ///
    /// A row that was restored from a dump names a transaction of another server, which may be yet to
    /// come on this one. Its `xmin` then differs, and it counts as old.
    fn is_later(&self) -> String {
        let running = Vec::from_iter(self.running.iter().map(u64::to_string)).join(",");
        // The upper bound holds for every row. It shows the planner a narrow range, so that it takes the
        // index even before the table has statistics.
        format!(
            "((added_by >= '{}' AND added_by < pg_snapshot_xmax(pg_current_snapshot())
               OR added_by = ANY ('{{{running}}}')) AND entries.xmin = added_by::xid)",
            self.next
        )
    }
}
