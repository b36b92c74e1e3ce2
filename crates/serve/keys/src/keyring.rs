//! A gateway's copy of the keys, reloaded whenever the store changes.

use std::collections::{HashMap, HashSet};
use std::fs::{File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use files::At;
use ledger::Ledger;
use parking_lot::Mutex;
use prompts::{Revocations, Tenant};

use crate::cluster::{self, Limited};
use crate::key::{PREFIX, TENANT_PREFIX, hash};
use crate::limiter::{PeriodUsage, RateLimiter};
use crate::{Caller, Denied, Error, Key, KeyStore, Name, RateLimited};

/// When a caller may do without a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Anonymous {
    Never,
    UntilAKeyExists,
    Always,
}

#[derive(Debug)]
pub struct Keyring {
    home: PathBuf,
    /// The time before which usage is read from the ledger, and from which it is counted in memory.
    /// `None` if hosts share the ledger, as a thread then follows that.
    opened: Option<SystemTime>,
    store: KeyStore,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// The file that was read last. It stays open, so that no later file can have its inode.
    source: Option<(File, FileVersion)>,
    by_hash: HashMap<String, Arc<Key>>,
    tenants: HashSet<Tenant>,
    /// Each key's limiter, by its name and the time of its creation: a new secret does not reset it.
    limiters: HashMap<(Name, SystemTime), Arc<SharedLimiter>>,
    /// Whether the user has been told that the store cannot be read.
    warned: bool,
}

#[derive(Debug, PartialEq, Eq)]
struct FileVersion {
    inode: u64,
    bytes: u64,
    changed: (i64, i64),
}

/// A key's rate limiter, which all of the key's requests share.
#[derive(Debug, Default)]
struct SharedLimiter {
    /// The limiter. This lock is never held while the ledger is read.
    limiter: Arc<Mutex<RateLimiter>>,
    /// The lock that is held while the ledger is read, and whether the latest read failed.
    reading: Arc<tokio::sync::Mutex<bool>>,
}

impl Keyring {
    pub fn open(home: &Path) -> Result<Self, Error> {
        let keyring = Self {
            home: home.into(),
            opened: Some(SystemTime::now()),
            store: KeyStore::new(home),
            state: Mutex::default(),
        };
        keyring.refresh(&mut keyring.state.lock())?;
        Ok(keyring)
    }

    /// The keyring of a gateway that records in `ledger`. If hosts share that and it is reachable, this
    /// blocks while their usage is read.
    pub fn with_ledger(home: &Path, ledger: &Ledger) -> Result<Arc<Self>, Error> {
        let mut keyring = Self::open(home)?;
        let Some(feed) = ledger.feed() else {
            return Ok(keyring.into());
        };
        keyring.opened = None;
        let keyring = Arc::new(keyring);
        let weak = Arc::downgrade(&keyring);
        let keys = move || Some(weak.upgrade()?.limited());
        let is_reachable = ledger.health().error.is_none();
        cluster::follow(feed, keys, is_reachable).at("start a thread for the keys in", home)?;
        Ok(keyring)
    }

    /// Every key's limiter. While the store cannot be read, the keys are the latest that could be.
    fn limited(&self) -> Vec<Limited> {
        let mut state = self.state.lock();
        drop(self.refresh(&mut state));
        let limited = |((name, created), shared): (&(Name, _), &Arc<SharedLimiter>)| Limited {
            name: name.clone(),
            created: *created,
            limiter: Arc::clone(&shared.limiter),
        };
        state.limiters.iter().map(limited).collect()
    }

    pub fn is_empty(&self) -> Result<bool, Error> {
        let mut state = self.state.lock();
        self.refresh(&mut state)?;
        Ok(state.by_hash.is_empty())
    }

    /// Finds the caller that has `secret`. Denies everyone while the store cannot be read.
    pub fn identify(&self, secret: Option<&str>, anonymous: Anonymous) -> Result<Caller, Denied> {
        let mut state = self.state.lock();
        let error = self.refresh(&mut state).err();
        let was_warned = std::mem::replace(&mut state.warned, error.is_some());
        if let Some(error) = error {
            if !was_warned {
                tracing::warn!("no key is accepted, as {error}");
            }
            return Err(Denied::Unreadable);
        }
        let secret = secret.unwrap_or_default().trim();
        if let Some(key) = state.by_hash.get(&hash(secret)) {
            return Ok(Caller::Key(Arc::clone(key)));
        }
        let alone = state.by_hash.is_empty();
        let allows_anonymous = match anonymous {
            Anonymous::Never => false,
            Anonymous::UntilAKeyExists => alone,
            Anonymous::Always => true,
        };
        match secret {
            // A client whose key was revoked must get an error, and not continue without limits.
            _ if allows_anonymous && !secret.starts_with(PREFIX) => Ok(Caller::Anonymous { alone }),
            "" => Err(Denied::Missing),
            _ => Err(Denied::Unknown),
        }
    }

    /// Counts a request against the caller's rate limit, unless a limit has been reached.
    ///
    /// When a limit is first used, the key's requests wait while its earlier usage is read from the
    /// ledger, on another thread. If that fails, the usage in memory decides, and the next request
    /// tries again. No request waits for a ledger that hosts share.
    pub async fn admit(&self, caller: &Caller) -> Result<(), RateLimited> {
        let Some((key, shared)) = self.limiter(caller) else {
            return Ok(());
        };
        let is_restored = || shared.limiter.lock().unrestored().is_none();
        if let Some(opened) = self.opened.filter(|_| !is_restored()) {
            let mut has_failed = Arc::clone(&shared.reading).lock_owned().await;
            if !is_restored() {
                let home = self.home.clone();
                let (key, shared) = (Arc::clone(key), Arc::clone(&shared));
                // The thread keeps the lock and stores the result, so this request may leave.
                let restore = move || {
                    let error = shared.restore(&home, &key, opened).err();
                    let had_failed = std::mem::replace(&mut *has_failed, error.is_some());
                    if let Some(error) = error.filter(|_| !had_failed) {
                        let name = &key.name;
                        tracing::warn!(
                            "the limits of {name} count only from the gateway's start, as {error}"
                        );
                    }
                };
                drop(tokio::task::spawn_blocking(restore).await);
            }
        }
        shared.limiter.lock().admit(&key.name, SystemTime::now())
    }

    /// Counts the tokens of a request that has ended. Never waits for the ledger.
    pub fn spend(&self, caller: &Caller, tokens: u64) {
        if let Some((_, shared)) = self.limiter(caller) {
            shared.limiter.lock().spend(SystemTime::now(), tokens);
        }
    }

    /// The caller's key and its limiter, unless it has no key or the key has been removed.
    fn limiter<'a>(&self, caller: &'a Caller) -> Option<(&'a Arc<Key>, Arc<SharedLimiter>)> {
        let Caller::Key(key) = caller else {
            return None;
        };
        let identity = (key.name.clone(), key.created());
        Some((key, Arc::clone(self.state.lock().limiters.get(&identity)?)))
    }

    /// Reloads the keys if the store has changed. Otherwise it costs one `stat`.
    fn refresh(&self, state: &mut State) -> Result<(), Error> {
        let path = &self.store.path;
        let version = match path.metadata() {
            Err(cause) if cause.kind() == ErrorKind::NotFound => None,
            stat => Some(FileVersion::of(&stat.at("read", path)?)),
        };
        if version.as_ref() == state.source.as_ref().map(|(_, version)| version) {
            return Ok(());
        }
        let (source, keys) = match self.store.open()? {
            Some(file) => {
                let version = FileVersion::of(&file.metadata().at("read", path)?);
                let keys = self.store.read(&file)?;
                (Some((file, version)), keys)
            }
            None => (None, Vec::new()),
        };
        let mut old = std::mem::take(&mut state.limiters);
        for key in &keys {
            let identity = (key.name.clone(), key.created());
            let shared = old.remove(&identity).unwrap_or_default();
            shared.limiter.lock().set_limits(&key.grant);
            state.limiters.insert(identity, shared);
        }
        state.tenants = keys.iter().map(Key::tenant).collect();
        let entry = |key: Key| (key.hash().to_owned(), Arc::new(key));
        state.by_hash = keys.into_iter().map(entry).collect();
        state.source = source;
        Ok(())
    }
}

impl Revocations for Keyring {
    /// No key counts as revoked while the store cannot be read.
    fn is_revoked(&self, tenant: &Tenant) -> bool {
        let mut state = self.state.lock();
        tenant.0.starts_with(TENANT_PREFIX)
            && self.refresh(&mut state).is_ok()
            && !state.tenants.contains(tenant)
    }
}

impl FileVersion {
    fn of(stat: &Metadata) -> Self {
        Self {
            inode: stat.ino(),
            bytes: stat.len(),
            changed: (stat.ctime(), stat.ctime_nsec()),
        }
    }
}

impl SharedLimiter {
    /// Reads the usage from before `opened`, for each period that the limits need. Blocks.
    fn restore(&self, home: &Path, key: &Key, opened: SystemTime) -> Result<(), ledger::Error> {
        let unrestored = || self.limiter.lock().unrestored();
        while let Some(period) = unrestored() {
            let earlier = PeriodUsage::read(home, key, period, opened)?;
            self.limiter.lock().restore(earlier);
        }
        Ok(())
    }
}
