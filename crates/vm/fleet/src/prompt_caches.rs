//! The fleet's prompt caches: one for each name, which outlives that name's VMs.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use prompts::{Cache, Revocations, Tenant};

use crate::SnapshotCache;

#[derive(Debug)]
pub(crate) struct PromptCaches {
    pub disk: SnapshotCache,
    /// The bytes that prompts and automatic snapshots may take on disk together.
    budget: u64,
    caches: Mutex<HashMap<String, Weak<Cache>>>,
    pub revocations: OnceLock<Arc<dyn Revocations>>,
}

/// Most of these methods block.
impl PromptCaches {
    pub fn new(disk: SnapshotCache, budget: u64) -> Self {
        Self {
            disk,
            budget,
            caches: Mutex::default(),
            revocations: OnceLock::new(),
        }
    }

    /// The cache of the VMs with that id. Unless one of them has it already, it is loaded from `folder`.
    pub fn open(&self, id: &str, folder: Option<PathBuf>) -> Arc<Cache> {
        let mut caches = self.caches.lock();
        caches.retain(|_, cache| cache.strong_count() > 0);
        let known = caches.entry(id.into()).or_default();
        let cache = known
            .upgrade()
            .unwrap_or_else(|| Cache::open(folder).into());
        *known = Arc::downgrade(&cache);
        cache
    }

    pub fn is_revoked(&self, tenant: &Tenant) -> bool {
        self.revocations
            .get()
            .is_some_and(|it| it.is_revoked(tenant))
    }

    pub fn memory_bytes(&self) -> u64 {
        self.all().iter().map(|cache| cache.memory_bytes()).sum()
    }

    /// Takes the least recently used prompts out of memory, until at most `bytes` are left there.
    pub fn spill_to(&self, bytes: u64) {
        let oldest = || {
            let dated = |cache: Arc<Cache>| Some((cache.oldest_in_memory()?, cache));
            self.all()
                .into_iter()
                .filter_map(dated)
                .min_by_key(|&(time, _)| time)
        };
        while self.memory_bytes() > bytes
            && let Some((_, cache)) = oldest()
        {
            self.spill_one(&cache);
        }
    }

    /// Takes one prompt out of memory. False if there was none.
    pub fn spill_one(&self, cache: &Cache) -> bool {
        let was_there = cache.spill(self.budget);
        if was_there
            && self.budget > 0
            && let Err(error) = self.disk.shrink_to(self.budget)
        {
            tracing::warn!("{error}");
        }
        was_there
    }

    /// Drops all the prompts of the VMs with that id, and returns the bytes that this frees on disk.
    pub fn clear(&self, id: &str) -> Result<u64, files::Error> {
        let (folder, cache) = (
            self.disk.prompts_of(id),
            self.caches.lock().get(id).and_then(Weak::upgrade),
        );
        let bytes = files::size(&folder)?;
        cache.iter().for_each(|cache| cache.drop_prompts(|_| true));
        files::remove(&folder).map(|_| bytes)
    }

    pub fn drop_revoked(&self) -> Result<(), files::Error> {
        for cache in self.all() {
            cache.drop_prompts(|tenant| self.is_revoked(tenant));
        }
        self.disk.remove_tenants(|tenant| self.is_revoked(tenant))
    }

    fn all(&self) -> Vec<Arc<Cache>> {
        self.caches
            .lock()
            .values()
            .filter_map(Weak::upgrade)
            .collect()
    }
}
