//! A gateway's copy of the keys, reloaded whenever the store changes.

use std::collections::{HashMap, HashSet};
use std::fs::{File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use files::At;
use ledger::Reader;
use parking_lot::Mutex;
use prompts::{Revocations, Tenant};

use crate::key::{PREFIX, TENANT_PREFIX, hash};
use crate::limit::SlidingWindow;
use crate::{Caller, Denied, Error, Key, KeyStore, Name, RateLimit, RateLimited};

/// Extra time to search back: tokens count from a request's end, but rows are keyed by its start.
const LONGEST_REQUEST: Duration = Duration::from_secs(3600);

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
    store: KeyStore,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// The file that was read last. It stays open, so that no later file can have its inode.
    source: Option<(File, FileVersion)>,
    by_hash: HashMap<String, Arc<Key>>,
    tenants: HashSet<Tenant>,
    limiters: HashMap<Name, RateLimiter>,
    /// Whether the user has been told that the store cannot be read.
    warned: bool,
}

#[derive(Debug, PartialEq, Eq)]
struct FileVersion {
    inode: u64,
    bytes: u64,
    changed: (i64, i64),
}

/// A key's rate limiter, for requests and for tokens.
#[derive(Debug)]
struct RateLimiter {
    limits: KeyLimits,
    requests: SlidingWindow,
    tokens: SlidingWindow,
}

/// The settings of a limiter, which is kept until they change: a new secret does not reset it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct KeyLimits {
    created: SystemTime,
    rate: Option<RateLimit>,
    tokens: Option<RateLimit>,
}

impl Keyring {
    /// Opens the keyring. Blocks while it reads each key's recent usage from the ledger.
    pub fn open(home: &Path) -> Result<Self, Error> {
        let keyring = Self {
            home: home.into(),
            store: KeyStore::new(home),
            state: Mutex::default(),
        };
        keyring.refresh(&mut keyring.state.lock())?;
        Ok(keyring)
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
    pub fn admit(&self, caller: &Caller) -> Result<(), RateLimited> {
        let admit = |name: &Name, limiter: &mut RateLimiter| limiter.admit(name, SystemTime::now());
        self.with_limiter(caller, admit).unwrap_or(Ok(()))
    }

    /// Counts the tokens of a request that has ended.
    pub fn spend(&self, caller: &Caller, tokens: u64) {
        self.with_limiter(caller, |_, limiter| {
            limiter.spend(SystemTime::now(), tokens);
        });
    }

    fn with_limiter<T>(
        &self,
        caller: &Caller,
        work: impl FnOnce(&Name, &mut RateLimiter) -> T,
    ) -> Option<T> {
        let Caller::Key(key) = caller else {
            return None;
        };
        Some(work(
            &key.name,
            self.state.lock().limiters.get_mut(&key.name)?,
        ))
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
        for key in &keys {
            let limits = state.limiters.get(&key.name).map(|limiter| limiter.limits);
            if limits != Some(KeyLimits::of(key)) {
                let limiter = RateLimiter::restore(&self.home, key)?;
                state.limiters.insert(key.name.clone(), limiter);
            }
        }
        state
            .limiters
            .retain(|name, _| keys.iter().any(|key| key.name == *name));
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

impl KeyLimits {
    fn of(key: &Key) -> Self {
        Self {
            created: key.created(),
            rate: key.grant.rate,
            tokens: key.grant.tokens,
        }
    }
}

impl RateLimiter {
    fn restore(home: &Path, key: &Key) -> Result<Self, Error> {
        let limits = KeyLimits::of(key);
        let mut limiter = Self {
            limits,
            requests: SlidingWindow::default(),
            tokens: SlidingWindow::default(),
        };
        let configured = limits.rate.into_iter().chain(limits.tokens);
        if let Some(period) = configured.map(RateLimit::period).max() {
            let since = (SystemTime::now() - period - LONGEST_REQUEST).max(limits.created);
            Reader::open(home)?.each_request(key.name.as_str(), since, |request| {
                limiter.count(request.started);
                limiter.spend(request.ended, request.tokens);
            })?;
        }
        Ok(limiter)
    }

    fn admit(&mut self, name: &Name, now: SystemTime) -> Result<(), RateLimited> {
        let reached = |flag, limit: Option<RateLimit>, window: &mut SlidingWindow| {
            Some(RateLimited {
                retry_after: Duration::from_secs(window.wait(limit?, now)?.as_secs() + 1),
                name: name.clone(),
                flag,
                limit: limit?,
            })
        };
        let rate = reached("--rate", self.limits.rate, &mut self.requests);
        let tokens = reached("--tokens", self.limits.tokens, &mut self.tokens);
        let longest = rate.into_iter().chain(tokens);
        if let Some(limited) = longest.max_by_key(|limited| limited.retry_after) {
            return Err(limited);
        }
        self.count(now);
        Ok(())
    }

    fn count(&mut self, started: SystemTime) {
        if let Some(limit) = self.limits.rate {
            self.requests.add(limit, started, 1);
        }
    }

    fn spend(&mut self, ended: SystemTime, tokens: u64) {
        if let Some(limit) = self.limits.tokens {
            self.tokens.add(limit, ended, tokens);
        }
    }
}
