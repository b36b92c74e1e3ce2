//! Queues records without blocking, and writes them on a thread of its own: to the ledger's file, or to
//! the spool if the ledger is on PostgreSQL.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use files::At;
use parking_lot::Mutex;
use rusqlite::TransactionBehavior;
use tokio::sync::oneshot;

use crate::database::{Database, Schema};
use crate::postgres::{Connection, Import, Shipper, spool};
use crate::reader::READING;
use crate::{Error, Feed, Health, Imported, Location, Record, schema, wal};

/// The limit on records queued in memory while the ledger cannot be written. Later ones are lost.
const MAX_WAITING: usize = 50_000;
const RETRY: Duration = Duration::from_secs(1);
/// The longest that a record is in the write-ahead log alone. People copy the database without its log.
const CHECKPOINT_DELAY: Duration = Duration::from_secs(1);
/// The longest that closing waits for this process's readers.
const MAX_CLOSE_DELAY: Duration = Duration::from_secs(5);
/// The longest that a reply is held back while its record is written.
const MAX_REPLY_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Ledger {
    location: Location,
    shipper: Option<Arc<Shipper>>,
    jobs: mpsc::Sender<Job>,
    health: SharedHealth,
}

/// A signal that a record would survive the death of this process. Dropping it changes nothing.
#[derive(Debug)]
pub struct Receipt(Option<oneshot::Receiver<()>>);

#[derive(Debug)]
enum Job {
    Write(Box<Record>, oneshot::Sender<()>),
    /// A sender that is dropped once all earlier jobs have been tried, and the database is closed.
    Close(mpsc::Sender<()>),
}

type SharedHealth = Arc<Mutex<Health>>;

impl Ledger {
    /// Creates the ledger if there is none. Several processes may write to it at once. This does not wait
    /// for PostgreSQL.
    pub fn open(location: &Location) -> Result<Self, Error> {
        let home = &*location.home;
        let (path, schema, shipper) = match &location.postgres {
            Some(address) => {
                let shipper = Arc::new(Shipper::start(home, address)?);
                (spool::path(home), &spool::SCHEMA, Some(shipper))
            }
            None => (schema::path(home), &schema::SCHEMA, None),
        };
        let (jobs, queue) = mpsc::channel();
        let health = SharedHealth::default();
        let mut writer = Writer {
            db: Some(Database::open_or_create(&path, schema)?),
            path,
            schema,
            shipper: shipper.clone(),
            health: health.clone(),
            unwritten: Vec::new(),
            checkpoint_at: None,
        };
        // A new stamp, so that no log of ours continues from a backup that was taken before now.
        drop(writer.commit());
        writer.checkpoint();
        std::thread::Builder::new()
            .name("ledger".into())
            .spawn(move || writer.run(&queue))
            .at("start a thread for the ledger in", home)?;
        Ok(Self {
            location: location.clone(),
            shipper,
            jobs,
            health,
        })
    }

    /// Blocks until PostgreSQL has been tried once. It is no error if that is away, but it is if its tables
    /// are those of a newer release.
    pub fn first_attempt(&self) -> Result<(), Error> {
        (self.shipper.as_deref()).map_or(Ok(()), Shipper::first_attempt)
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

    /// Blocks until all that was recorded has been written, or warns that it could not be, and closes the
    /// database. A later record opens it again.
    pub fn close(&self) {
        let (done, wait) = mpsc::channel();
        drop(self.jobs.send(Job::Close(done)));
        wait.iter().for_each(drop);
        // A reader that the process's end cut short would leave the log behind.
        drop(READING.try_write_for(MAX_CLOSE_DELAY));
        let health = self.health.lock().clone();
        if let Some(error) = health.error {
            let missing = health.waiting as u64 + health.lost;
            tracing::warn!("{missing} requests are missing from the ledger: {error}");
        }
        self.shipper.iter().for_each(|shipper| shipper.flush());
    }

    pub fn health(&self) -> Health {
        // In the order in which a record passes them, so that none is missed on its way.
        let own = self.health.lock().clone();
        let spool = (self.shipper.as_deref()).map_or_else(Health::default, Shipper::health);
        Health {
            waiting: own.waiting + spool.waiting,
            lost: own.lost + spool.lost,
            error: own.error.or(spool.error),
        }
    }

    pub fn location(&self) -> &Location {
        &self.location
    }

    /// The usage that other processes record, if the ledger is one that hosts share.
    pub fn feed(&self) -> Option<Feed> {
        self.shipper.as_deref().map(Shipper::feed)
    }
}

/// Moves a SQLite ledger, by default the home's own, into PostgreSQL. Its requests are given to `host`,
/// or else to this one.
pub fn import(to: &Location, file: Option<&Path>, host: Option<&str>) -> Result<Imported, Error> {
    let address = to.postgres.as_ref().ok_or(Error::NoPostgres)?;
    let own = schema::path(&to.home);
    let mut import = Import::of_file(&to.home, file.unwrap_or(&own), host)?;
    let db = Connection::open_or_create(address)?;
    while import.step(&db)? {}
    Ok(import.outcome)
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
    /// `None` while it is closed.
    db: Option<Database>,
    path: PathBuf,
    schema: &'static Schema,
    /// What ships the file, if that is the spool.
    shipper: Option<Arc<Shipper>>,
    health: SharedHealth,
    unwritten: Vec<Record>,
    /// When the records that are in the log alone are copied to the main file.
    checkpoint_at: Option<Instant>,
}

impl Writer {
    fn run(mut self, queue: &mpsc::Receiver<Job>) {
        let mut next_try = Instant::now();
        loop {
            let retry_at = (!self.unwritten.is_empty()).then_some(next_try);
            let first = match retry_at.into_iter().chain(self.checkpoint_at).min() {
                None => queue.recv().map_err(Into::into),
                Some(time) => queue.recv_timeout(time.saturating_duration_since(Instant::now())),
            };
            let is_last = matches!(first, Err(RecvTimeoutError::Disconnected));
            // All queued jobs share one commit. Dropping a sender wakes its waiter.
            let (mut receipts, mut closers) = (Vec::new(), Vec::new());
            for job in first.into_iter().chain(queue.try_iter()) {
                match job {
                    Job::Write(record, done) => {
                        self.unwritten.push(*record);
                        receipts.push(done);
                    }
                    Job::Close(done) => closers.push(done),
                }
            }
            let is_closing = is_last || !closers.is_empty();
            let is_due = is_closing || Instant::now() >= next_try;
            if is_due && !self.unwritten.is_empty() && !self.write() {
                next_try = Instant::now() + RETRY;
            }
            drop(receipts);
            if is_closing
                || self
                    .checkpoint_at
                    .is_some_and(|time| time <= Instant::now())
            {
                self.checkpoint();
            }
            if is_closing {
                (self.db, self.checkpoint_at) = (None, None);
            }
            if is_last {
                return;
            }
        }
    }

    /// Writes the queued records. Returns whether that worked, and logs when the outcome changes.
    fn write(&mut self) -> bool {
        let error = self.commit().err().map(|error| error.to_string());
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

    fn commit(&mut self) -> Result<(), Error> {
        let db = match &mut self.db {
            Some(db) => db,
            closed => closed.insert(Database::open_or_create(&self.path, self.schema)?),
        };
        let shipper = self.shipper.as_deref();
        commit(db, &self.unwritten, shipper).map_err(Error::at(&self.path))?;
        shipper.inspect(|shipper| shipper.wake(self.unwritten.len()));
        (self.checkpoint_at).get_or_insert_with(|| Instant::now() + CHECKPOINT_DELAY);
        Ok(())
    }

    /// Copies the log to the main file. What a reader or a full disk holds back is tried again later.
    fn checkpoint(&mut self) {
        let Some(db) = &mut self.db else { return };
        let is_whole = db.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |row| {
            let (is_busy, frames, copied): (bool, i64, i64) = row.try_into()?;
            Ok(!is_busy && copied == frames)
        });
        self.checkpoint_at = match is_whole {
            // The next commit begins the log anew and waits for the disk, so let it be no request's.
            Ok(true) => {
                drop(commit(db, &[], None));
                None
            }
            _ => Some(Instant::now() + CHECKPOINT_DELAY),
        };
    }
}

fn commit(
    db: &mut Database,
    records: &[Record],
    shipper: Option<&Shipper>,
) -> rusqlite::Result<()> {
    let db = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    wal::stamp(&db)?;
    for record in records {
        match shipper {
            Some(shipper) => shipper.push(&db, record)?,
            None => schema::insert(&db, record)?,
        }
    }
    db.commit()
}
