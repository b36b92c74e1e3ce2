//! The keys as a gateway holds them: always as the store has them now.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use files::At;
use ledger::Reader;

use crate::key::{PREFIX, hash};
use crate::limit::Window;
use crate::{Caller, Denied, Error, Key, Limit, Limited, Name, Store};

/// Tokens count from a request's end, and the ledger is searched by its start.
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
    store: Store,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// The file that was read last. It stays open, so that no later one can have its inode.
    source: Option<(File, Stamp)>,
    by_hash: HashMap<String, Arc<Key>>,
    accounts: HashMap<Name, Account>,
    /// The user has been told that the store cannot be read.
    warned: bool,
}

#[derive(Debug, PartialEq, Eq)]
struct Stamp {
    inode: u64,
    bytes: u64,
    changed: (i64, i64),
}

/// What a key has spent.
#[derive(Debug)]
struct Account {
    terms: Terms,
    requests: Window,
    tokens: Window,
}

/// While these stay, so does the account: a new secret is no fresh start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Terms {
    created: SystemTime,
    rate: Option<Limit>,
    tokens: Option<Limit>,
}

impl Keyring {
    /// Blocks, as it learns from the ledger what each key has spent.
    pub fn open(home: &Path) -> Result<Self, Error> {
        let keyring = Self {
            home: home.into(),
            store: Store::new(home),
            state: Mutex::default(),
        };
        keyring.refresh(&mut keyring.lock())?;
        Ok(keyring)
    }

    pub fn is_empty(&self) -> Result<bool, Error> {
        let mut state = self.lock();
        self.refresh(&mut state)?;
        Ok(state.by_hash.is_empty())
    }

    /// Lets nobody in while the store cannot be read.
    pub fn identify(&self, secret: Option<&str>, anonymous: Anonymous) -> Result<Caller, Denied> {
        let mut state = self.lock();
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
        let is_welcome = match anonymous {
            Anonymous::Never => false,
            Anonymous::UntilAKeyExists => alone,
            Anonymous::Always => true,
        };
        match secret {
            // A client whose key was revoked must hear of it, and not go on without limits.
            _ if is_welcome && !secret.starts_with(PREFIX) => Ok(Caller::Anonymous { alone }),
            "" => Err(Denied::Missing),
            _ => Err(Denied::Unknown),
        }
    }

    /// Counts a request against the caller's rate, unless a limit has been reached.
    pub fn admit(&self, caller: &Caller) -> Result<(), Limited> {
        let admit = |name: &Name, account: &mut Account| account.admit(name, SystemTime::now());
        self.with_account(caller, admit).unwrap_or(Ok(()))
    }

    /// Counts the tokens of a request that has ended.
    pub fn spend(&self, caller: &Caller, tokens: u64) {
        self.with_account(caller, |_, account| {
            account.spend(SystemTime::now(), tokens);
        });
    }

    fn with_account<T>(
        &self,
        caller: &Caller,
        work: impl FnOnce(&Name, &mut Account) -> T,
    ) -> Option<T> {
        let Caller::Key(key) = caller else {
            return None;
        };
        Some(work(&key.name, self.lock().accounts.get_mut(&key.name)?))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Costs one `stat` unless the store has changed.
    fn refresh(&self, state: &mut State) -> Result<(), Error> {
        let path = &self.store.path;
        let stamp = match path.metadata() {
            Err(cause) if cause.kind() == ErrorKind::NotFound => None,
            stat => Some(Stamp::of(&stat.at("read", path)?)),
        };
        if stamp.as_ref() == state.source.as_ref().map(|(_, stamp)| stamp) {
            return Ok(());
        }
        let (source, keys) = match self.store.open()? {
            Some(file) => {
                let stamp = Stamp::of(&file.metadata().at("read", path)?);
                let keys = self.store.read(&file)?;
                (Some((file, stamp)), keys)
            }
            None => (None, Vec::new()),
        };
        for key in &keys {
            let terms = state.accounts.get(&key.name).map(|account| account.terms);
            if terms != Some(Terms::of(key)) {
                let account = Account::restore(&self.home, key)?;
                state.accounts.insert(key.name.clone(), account);
            }
        }
        state
            .accounts
            .retain(|name, _| keys.iter().any(|key| key.name == *name));
        let entry = |key: Key| (key.hash().to_owned(), Arc::new(key));
        state.by_hash = keys.into_iter().map(entry).collect();
        state.source = source;
        Ok(())
    }
}

impl Stamp {
    fn of(stat: &Metadata) -> Self {
        Self {
            inode: stat.ino(),
            bytes: stat.len(),
            changed: (stat.ctime(), stat.ctime_nsec()),
        }
    }
}

impl Terms {
    fn of(key: &Key) -> Self {
        Self {
            created: key.created(),
            rate: key.grant.rate,
            tokens: key.grant.tokens,
        }
    }
}

impl Account {
    fn restore(home: &Path, key: &Key) -> Result<Self, Error> {
        let terms = Terms::of(key);
        let mut account = Self {
            terms,
            requests: Window::default(),
            tokens: Window::default(),
        };
        let limits = terms.rate.into_iter().chain(terms.tokens);
        if let Some(period) = limits.map(Limit::period).max() {
            let since = (SystemTime::now() - period - LONGEST_REQUEST).max(terms.created);
            Reader::open(home)?.spent(key.name.as_str(), since, |spent| {
                account.count(spent.started);
                account.spend(spent.ended, spent.tokens);
            })?;
        }
        Ok(account)
    }

    fn admit(&mut self, name: &Name, now: SystemTime) -> Result<(), Limited> {
        let reached = |flag, limit: Option<Limit>, window: &mut Window| {
            Some(Limited {
                retry_after: Duration::from_secs(window.wait(limit?, now)?.as_secs() + 1),
                name: name.clone(),
                flag,
                limit: limit?,
            })
        };
        let rate = reached("--rate", self.terms.rate, &mut self.requests);
        let tokens = reached("--tokens", self.terms.tokens, &mut self.tokens);
        let longest = rate.into_iter().chain(tokens);
        if let Some(limited) = longest.max_by_key(|limited| limited.retry_after) {
            return Err(limited);
        }
        self.count(now);
        Ok(())
    }

    fn count(&mut self, started: SystemTime) {
        if let Some(limit) = self.terms.rate {
            self.requests.add(limit, started, 1);
        }
    }

    fn spend(&mut self, ended: SystemTime, tokens: u64) {
        if let Some(limit) = self.terms.tokens {
            self.tokens.add(limit, ended, tokens);
        }
    }
}
