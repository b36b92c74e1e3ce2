//! One VM's prompts that are in no slot. Each is in memory or on disk, and the least recently used goes first.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::file::{self, Stored};
use crate::{Prompt, Tenant, Wanted};

/// The most prompts of one VM. Each that is in memory takes a descriptor.
const MAX_ENTRIES: usize = 256;

/// What computed a state. A state is restored only into a VM with the same origin.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub model: PathBuf,
    /// The VM's number of slots, which a state names.
    pub slots: u16,
    /// A hash of all else that the state's layout and values depend on.
    pub key: String,
}

#[derive(Debug)]
pub struct Entry {
    pub prompt: Prompt,
    pub bytes: u64,
    origin: Origin,
    storage: Storage,
}

#[derive(Debug)]
enum Storage {
    Memory(File),
    Disk(PathBuf),
}

impl Entry {
    /// The state, which is the file's first [`bytes`](Self::bytes). It blocks while a state on disk is verified.
    pub fn open(&self) -> io::Result<File> {
        let path = match &self.storage {
            Storage::Memory(file) => return file.try_clone(),
            Storage::Disk(path) => path,
        };
        let stored = Stored::open(path)?;
        if (&stored.prompt, &stored.origin) != (&self.prompt, &self.origin) {
            return Err(io::Error::other("it has been replaced"));
        }
        stored.verify()?;
        // The budget on disk evicts by this time.
        drop(stored.file.set_modified(SystemTime::now()));
        Ok(stored.file)
    }

    fn is_in_memory(&self) -> bool {
        matches!(self.storage, Storage::Memory(_))
    }

    fn delete(&self) {
        if let Storage::Disk(path) = &self.storage {
            drop(std::fs::remove_file(path));
        }
    }
}

/// Methods that remove entries delete files, so they block.
#[derive(Debug)]
pub struct Cache {
    /// Where entries go when they leave memory. Without a folder they are dropped.
    folder: Option<PathBuf>,
    /// The entries with the time of their last use, the oldest first.
    entries: Mutex<Vec<(SystemTime, Arc<Entry>)>>,
    /// Held while an entry is written, so that none is written twice.
    spilling: Mutex<()>,
}

impl Cache {
    /// A cache with the entries that `folder` has. It blocks.
    pub fn open(folder: Option<PathBuf>) -> Self {
        let load = |path: PathBuf| {
            let stored = Stored::open(&path).ok()?;
            let last_used = stored.file.metadata().ok()?.modified().ok()?;
            let entry = Entry {
                prompt: stored.prompt,
                bytes: stored.state_bytes,
                origin: stored.origin,
                storage: Storage::Disk(path),
            };
            Some((last_used, Arc::new(entry)))
        };
        let paths = folder
            .iter()
            .flat_map(|it| files::children(it).unwrap_or_default());
        let mut entries = Vec::from_iter(paths.filter_map(load));
        entries.sort_by_key(|&(last_used, _)| last_used);
        Self {
            folder,
            entries: entries.into(),
            spilling: Mutex::default(),
        }
    }

    /// The entry that is worth restoring for `wanted`, if a slot already has `in_slot` tokens for it.
    pub fn best_for(&self, wanted: &Wanted, origin: &Origin, in_slot: u32) -> Option<Arc<Entry>> {
        let mut entries = self.entries.lock();
        let gain = |(index, (_, entry)): (usize, &(SystemTime, Arc<Entry>))| {
            let gain = entry.prompt.usable_by(wanted)?.checked_sub(in_slot)?;
            let is_useful = entry.origin == *origin && entry.prompt.is_worth_copying_for(gain);
            is_useful.then_some((gain, index))
        };
        let (_, index) = entries.iter().enumerate().filter_map(gain).max()?;
        Some(touch(&mut entries, index))
    }

    /// Whether saving `prompt` would add next to nothing, as when an agent has asked another question after
    /// the same system prompt. If so, this counts as a use of the entry that has it.
    pub fn covers(&self, prompt: &Prompt, origin: &Origin) -> bool {
        let mut entries = self.entries.lock();
        // An entry on disk is read twice for each use, so one that is in use is worth saving again.
        let index = entries.iter().position(|(_, entry)| {
            entry.is_in_memory()
                && entry.origin == *origin
                && prompt.is_covered_by(&entry.prompt)
                && !prompt.continues(&entry.prompt)
        });
        index.map(|index| touch(&mut entries, index)).is_some()
    }

    /// Adds a state that is in memory, in place of the entries that it covers.
    pub fn insert(&self, prompt: Prompt, origin: Origin, state: File, bytes: u64) {
        self.remove(|entry| entry.origin == origin && entry.prompt.is_covered_by(&prompt));
        let entry = Entry {
            prompt,
            bytes,
            origin,
            storage: Storage::Memory(state),
        };
        self.entries.lock().push((SystemTime::now(), entry.into()));
    }

    /// Drops the least recently used entries, until the rest take at most `bytes`.
    pub fn shrink_to(&self, bytes: u64) {
        let mut entries = self.entries.lock();
        let mut total = 0u64;
        let fits = |(_, entry): &&(SystemTime, Arc<Entry>)| {
            total = total.saturating_add(entry.bytes);
            total <= bytes
        };
        let kept = entries
            .iter()
            .rev()
            .take(MAX_ENTRIES)
            .take_while(fits)
            .count();
        let excess = entries.len() - kept;
        let dropped = Vec::from_iter(entries.drain(..excess));
        drop(entries);
        dropped.iter().for_each(|(_, entry)| entry.delete());
    }

    pub fn discard(&self, entry: &Entry) {
        self.remove(|other| std::ptr::eq(other, entry));
    }

    pub fn drop_prompts(&self, is_dropped: impl Fn(&Tenant) -> bool) {
        self.remove(|entry| is_dropped(&entry.prompt.tenant));
    }

    /// The number of slots that the latest entry needs its VM to have.
    pub fn slots(&self) -> Option<u16> {
        Some(self.entries.lock().last()?.1.origin.slots)
    }

    /// The number of entries, and their bytes.
    pub fn size(&self) -> (usize, u64) {
        let entries = self.entries.lock();
        (entries.len(), entries.iter().map(|(_, it)| it.bytes).sum())
    }

    pub fn memory_bytes(&self) -> u64 {
        self.in_memory().iter().map(|(_, entry)| entry.bytes).sum()
    }

    /// When the entry that would be spilled next was last used.
    pub fn oldest_in_memory(&self) -> Option<SystemTime> {
        Some(self.in_memory().first()?.0)
    }

    /// Takes the oldest entry out of memory: to disk if that can be done, and if it fits in `budget`
    /// beside the newer ones. Returns false if none was in memory.
    pub fn spill(&self, budget: u64) -> bool {
        let _spilling = self.spilling.lock();
        let Some((last_used, entry)) = self.in_memory().into_iter().next() else {
            return false;
        };
        let folder = self
            .folder
            .as_ref()
            .filter(|_| self.memory_bytes() <= budget);
        let spilled = folder.and_then(|folder| {
            let Storage::Memory(state) = &entry.storage else {
                return None;
            };
            let written = file::write(
                folder,
                (&entry.prompt, &entry.origin),
                (state, entry.bytes),
                last_used,
            );
            let path =
                written.inspect_err(|error| tracing::warn!("a cached prompt is dropped: {error}"));
            Some(Entry {
                prompt: entry.prompt.clone(),
                bytes: entry.bytes,
                origin: entry.origin.clone(),
                storage: Storage::Disk(path.ok()?),
            })
        });
        let mut entries = self.entries.lock();
        match (
            entries.iter().position(|(_, it)| Arc::ptr_eq(it, &entry)),
            spilled,
        ) {
            (Some(index), Some(spilled)) => entries[index].1 = spilled.into(),
            (Some(index), None) => drop(entries.remove(index)),
            // It was removed while it was being written.
            (None, spilled) => spilled.iter().for_each(Entry::delete),
        }
        true
    }

    fn in_memory(&self) -> Vec<(SystemTime, Arc<Entry>)> {
        let entries = self.entries.lock();
        entries
            .iter()
            .filter(|(_, it)| it.is_in_memory())
            .cloned()
            .collect()
    }

    fn remove(&self, is_removed: impl Fn(&Entry) -> bool) {
        let removed = Vec::from_iter(self.entries.lock().extract_if(.., |(_, it)| is_removed(it)));
        removed.iter().for_each(|(_, entry)| entry.delete());
    }
}

/// Makes an entry the most recently used.
fn touch(entries: &mut Vec<(SystemTime, Arc<Entry>)>, index: usize) -> Arc<Entry> {
    let (_, entry) = entries.remove(index);
    entries.push((SystemTime::now(), Arc::clone(&entry)));
    entry
}
