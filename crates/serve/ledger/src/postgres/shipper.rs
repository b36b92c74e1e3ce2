//! The thread that ships the spool to PostgreSQL. No request ever waits for it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use files::At;
use parking_lot::{Condvar, Mutex};
use rusqlite::Transaction;

use super::spool::{self, Spool};
use super::{Address, Connection, Feed, Import, entry};
use crate::{Error, Health, Record};

/// The pause after a batch, so that a busy host commits five times a second and not for each request.
const PAUSE: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_secs(1);
/// How often an idle host checks PostgreSQL, and looks for entries that another process has left.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// The longest that closing waits for the spool to be shipped.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// The handle of the thread, which ends when this is dropped.
#[derive(Debug)]
pub struct Shipper {
    address: Arc<Address>,
    spool: PathBuf,
    host: String,
    /// This process's part of each key. It is random and never stored, so a copy of a home has another.
    writer: i64,
    next_number: AtomicI64,
    wake: mpsc::SyncSender<()>,
    shared: Arc<Shared>,
}

#[derive(Debug, Default)]
struct Shared {
    status: Mutex<Status>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct Status {
    health: Health,
    has_tried: bool,
    /// The error, if the first attempt met the tables of a newer release.
    newer: Option<Error>,
    /// The number of entries that the latest flush gave up on.
    abandoned: usize,
}

impl Shipper {
    pub fn start(home: &Path, address: &Arc<Address>) -> Result<Self, Error> {
        let random = getrandom::u64().map_err(|cause| std::io::Error::other(cause.to_string()));
        let writer = random.at("get random bytes for the ledger in", home)?;
        let (spool, shared) = (Spool::open_or_create(home)?, Arc::<Shared>::default());
        shared.status.lock().health.waiting = spool.waiting()?;
        let (wake, woken) = mpsc::sync_channel(1);
        let worker = Worker {
            address: Arc::clone(address),
            connection: None,
            spool,
            import: Import::of_home(home).unwrap_or_else(|error| {
                tracing::warn!("the home's earlier requests are not moved in: {error}");
                None
            }),
            shared: Arc::clone(&shared),
        };
        std::thread::Builder::new()
            .name("ledger-shipper".into())
            .spawn(move || worker.run(&woken))
            .at("start a thread for the ledger in", home)?;
        Ok(Self {
            address: Arc::clone(address),
            spool: spool::path(home),
            host: entry::this_host(),
            writer: writer.cast_signed(),
            next_number: 0.into(),
            wake,
            shared,
        })
    }

    /// Adds a record to the spool, in a transaction of the caller's.
    pub fn push(&self, spool: &Transaction, record: &Record) -> rusqlite::Result<()> {
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        let entry = entry::encode(record.clone(), &self.host, self.writer, number);
        spool::push(spool, &self.address, &entry)
    }

    /// Notes that this many records have been committed to the spool.
    pub fn wake(&self, count: usize) {
        self.shared.status.lock().health.waiting += count;
        // If the channel is full, the thread has been woken already.
        self.wake.try_send(()).unwrap_or_default();
    }

    pub fn health(&self) -> Health {
        self.shared.status.lock().health.clone()
    }

    pub fn feed(&self) -> Feed {
        Feed::new(&self.address, self.writer)
    }

    /// Waits for the first attempt to reach PostgreSQL. Only the tables of a newer release are an error.
    pub fn first_attempt(&self) -> Result<(), Error> {
        let mut status = self.shared.status.lock();
        (self.shared.changed).wait_while(&mut status, |status| !status.has_tried);
        status.newer.take().map_or(Ok(()), Err)
    }

    /// Waits a while for the spool to be shipped, and warns of what is left.
    pub fn flush(&self) {
        let mut status = self.shared.status.lock();
        // A process may close its ledger twice, and should wait and warn once.
        if status.health.waiting == status.abandoned {
            return;
        }
        let has_entries = |status: &mut Status| status.health.waiting > 0;
        (self.shared.changed).wait_while_for(&mut status, has_entries, FLUSH_TIMEOUT);
        let left = status.health.waiting;
        status.abandoned = left;
        drop(status);
        if left > 0 {
            tracing::warn!(
                "{left} requests have not reached the ledger {}. They stay in {}, until `serve` or \
                 `usage` next runs in this home",
                self.address,
                self.spool.display()
            );
        }
    }
}

struct Worker {
    address: Arc<Address>,
    connection: Option<Connection>,
    spool: Spool,
    /// The home's SQLite ledger, until it has been moved in.
    import: Option<Import>,
    shared: Arc<Shared>,
}

impl Worker {
    fn run(mut self, woken: &mpsc::Receiver<()>) {
        loop {
            let began = Instant::now();
            let outcome = self.ship();
            let (pause, idle) = match outcome {
                Ok(true) => (Duration::ZERO, Duration::ZERO),
                Ok(false) => (PAUSE, HEARTBEAT),
                Err(_) => (RETRY, Duration::ZERO),
            };
            self.report(outcome.err());
            std::thread::sleep(pause.saturating_sub(began.elapsed()));
            if woken.recv_timeout(idle) == Err(RecvTimeoutError::Disconnected) {
                return;
            }
        }
    }

    /// Ships a batch of the spool, and one of the import. Returns whether more is waiting.
    fn ship(&mut self) -> Result<bool, Error> {
        let db = match self.connection.take().filter(|db| !db.is_closed()) {
            Some(db) => db,
            None => Connection::open_or_create(&self.address)?,
        };
        let had_refusals = self.spool.refused > 0;
        let shipped = self.spool.ship(&db)?;
        if let Some(error) = shipped.refusal.filter(|_| !had_refusals) {
            tracing::warn!(
                "a request was refused: {error}. Such requests stay in the spool, and are tried \
                 again at the next start"
            );
        }
        self.import(&db)?;
        self.connection = Some(db);
        Ok(shipped.has_more || self.import.is_some())
    }

    fn import(&mut self, db: &Connection) -> Result<(), Error> {
        let Some(import) = &mut self.import else {
            return Ok(());
        };
        match import.step_unless_done(db) {
            Ok(true) => return Ok(()),
            Ok(false) if import.outcome.read == 0 => {}
            Ok(false) => tracing::info!("{}", import.outcome),
            // A damaged file must not keep new requests out.
            Err(error @ Error::Sqlite { .. }) => {
                tracing::warn!("not all of the home's earlier requests are moved in: {error}");
            }
            Err(error) => return Err(error),
        }
        self.import = None;
        Ok(())
    }

    /// Publishes the health, and logs when PostgreSQL goes or comes back.
    fn report(&self, error: Option<Error>) {
        let text = error.as_ref().map(ToString::to_string);
        let mut status = self.shared.status.lock();
        // Counted under the lock, so that the number may be too high for a moment but never too low.
        if let Ok(waiting) = self.spool.waiting() {
            status.health.waiting = waiting;
        }
        status.health.lost = self.spool.refused;
        let was_failing = std::mem::replace(&mut status.health.error, text.clone()).is_some();
        if !std::mem::replace(&mut status.has_tried, true) {
            status.newer = error.filter(|error| matches!(error, Error::Newer { .. }));
        }
        drop(status);
        match (was_failing, text) {
            (false, Some(error)) => {
                tracing::warn!("{error}. Requests are kept in the home until it takes them");
            }
            (true, None) => tracing::info!("The ledger {} is back", self.address),
            _ => {}
        }
        self.shared.changed.notify_all();
    }
}
