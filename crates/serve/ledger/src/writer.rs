//! Queues records without blocking, and writes them on a thread of its own.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use files::At;
use parking_lot::Mutex;
use rusqlite::{Connection, TransactionBehavior};
use serde::Serialize;
use tokio::sync::oneshot;

use crate::{Error, Record, schema};

/// The limit on records queued in memory while the ledger cannot be written. Later ones are lost.
const MAX_WAITING: usize = 50_000;
const RETRY: Duration = Duration::from_secs(1);
/// The longest that a reply is held back while its record is written.
const MAX_REPLY_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Ledger {
    home: Arc<Path>,
    jobs: mpsc::Sender<Job>,
    health: SharedHealth,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Health {
    /// Records that are not written yet.
    pub waiting: usize,
    /// Records that were dropped because the queue was full.
    pub lost: u64,
    /// Why the last write failed, until a write succeeds.
    pub error: Option<String>,
}

/// A signal that a record would survive the death of this process. Dropping it changes nothing.
#[derive(Debug)]
pub struct Receipt(Option<oneshot::Receiver<()>>);

#[derive(Debug)]
enum Job {
    Write(Box<Record>, oneshot::Sender<()>),
    /// A sender that is dropped once all earlier jobs have been tried.
    Flush(mpsc::Sender<()>),
}

type SharedHealth = Arc<Mutex<Health>>;

impl Ledger {
    /// Creates the home's ledger if it has none. Several processes may write to it at once.
    pub fn open(home: &Path) -> Result<Self, Error> {
        let path = schema::path(home);
        let (jobs, queue) = mpsc::channel();
        let health = SharedHealth::default();
        let writer = Writer {
            db: schema::open_or_create(&path)?,
            path,
            health: health.clone(),
            unwritten: Vec::new(),
        };
        std::thread::Builder::new()
            .name("ledger".into())
            .spawn(move || writer.run(&queue))
            .at("start a thread for the ledger in", home)?;
        Ok(Self {
            home: home.into(),
            jobs,
            health,
        })
    }

    /// Queues a record. Never blocks.
    pub fn record(&self, record: Record) -> Receipt {
        let mut health = self.health.lock();
        if health.waiting >= MAX_WAITING {
            health.lost += 1;
            return Receipt(None);
        }
        health.waiting += 1;
        let is_healthy = health.error.is_none();
        drop(health);
        let (done, receipt) = oneshot::channel();
        drop(self.jobs.send(Job::Write(record.bounded().into(), done)));
        Receipt(is_healthy.then_some(receipt))
    }

    /// Blocks until all that was recorded has been written, or warns that it could not be.
    pub fn flush(&self) {
        let (done, wait) = mpsc::channel();
        drop(self.jobs.send(Job::Flush(done)));
        wait.iter().for_each(drop);
        let health = self.health();
        if let Some(error) = health.error {
            let missing = health.waiting as u64 + health.lost;
            tracing::warn!("{missing} requests are missing from the ledger: {error}");
        }
    }

    pub fn health(&self) -> Health {
        self.health.lock().clone()
    }

    pub fn home(&self) -> &Path {
        &self.home
    }
}

impl Receipt {
    /// Waits for the write, unless it fails or is slow: a failing ledger must not stop the answers.
    pub async fn written(self) {
        if let Some(written) = self.0 {
            drop(tokio::time::timeout(MAX_REPLY_DELAY, written).await);
        }
    }
}

struct Writer {
    db: Connection,
    path: PathBuf,
    health: SharedHealth,
    unwritten: Vec<Record>,
}

impl Writer {
    fn run(mut self, queue: &mpsc::Receiver<Job>) {
        let mut next_try = Instant::now();
        loop {
            let first = match self.unwritten.is_empty() {
                true => queue.recv().map_err(Into::into),
                false => queue.recv_timeout(RETRY),
            };
            let is_last = matches!(first, Err(RecvTimeoutError::Disconnected));
            // All queued jobs share one commit. Dropping a sender wakes its waiter.
            let (mut receipts, mut flushes) = (Vec::new(), Vec::new());
            for job in first.into_iter().chain(queue.try_iter()) {
                match job {
                    Job::Write(record, done) => {
                        self.unwritten.push(*record);
                        receipts.push(done);
                    }
                    Job::Flush(done) => flushes.push(done),
                }
            }
            let is_due = is_last || !flushes.is_empty() || Instant::now() >= next_try;
            if is_due && !self.unwritten.is_empty() && !self.write() {
                next_try = Instant::now() + RETRY;
            }
            if !flushes.is_empty() {
                // The process may exit first, and people copy the database without its WAL.
                drop(self.db.execute_batch("PRAGMA wal_checkpoint(PASSIVE)"));
            }
            if is_last {
                return;
            }
        }
    }

    /// Writes the queued records. Returns whether that worked, and logs when the outcome changes.
    fn write(&mut self) -> bool {
        let error = self.commit().map_err(Error::at(&self.path)).err();
        let error = error.map(|error| error.to_string());
        let mut health = self.health.lock();
        let (was_failing, lost) = (health.error.is_some(), health.lost);
        let worked = error.is_none();
        if worked {
            health.waiting -= self.unwritten.len();
            self.unwritten.clear();
        }
        health.error.clone_from(&error);
        // Logging can block on a full pipe, and `record` takes this lock.
        drop(health);
        match (was_failing, error) {
            (false, Some(error)) => tracing::warn!(
                "{error}. Up to {MAX_WAITING} requests are kept in memory until then"
            ),
            (true, None) => {
                tracing::info!("The ledger is being written again; {lost} requests were lost")
            }
            _ => {}
        }
        worked
    }

    fn commit(&mut self) -> rusqlite::Result<()> {
        let db = self
            .db
            .transaction_with_behavior(TransactionBehavior::Immediate)?;
        for record in &self.unwritten {
            schema::insert(&db, record)?;
        }
        db.commit()
    }
}
