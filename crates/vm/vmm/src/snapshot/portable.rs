//! A snapshot that leaves this host, or has come from another.

use std::io;
use std::path::{Path, PathBuf};

use files::At;
use home::{Settings, limits};
use prompts::Content;
use tempfile::NamedTempFile;

use super::{Draft, Manifest, SavedState, Snapshot};
use crate::SnapshotError as Error;
use crate::drivers::qemu;

const MAX_TENANT_BYTES: usize = 64;

impl Snapshot {
    /// Copies the state into a new file in `folder`, without the record or any other path of this host.
    pub fn to_portable(&self, folder: &Path) -> Result<NamedTempFile, Error> {
        let mut draft = Draft::new(folder, u64::MAX)?;
        for &part in self.parts.keys() {
            let copy = |out: &mut dyn io::Write| Ok(self.part(part, |from| io::copy(from, out)));
            draft.part(part, copy).at("write in", folder)??;
        }
        draft.finish(Manifest {
            model_path: PathBuf::new(),
            record: None,
            ..self.manifest.clone()
        })
    }

    /// Checks what a start takes on trust from the snapshots that this host has saved.
    pub fn check_portable(&self, settings: &Settings) -> Result<(), Error> {
        let flaw = match &self.manifest {
            Manifest {
                record: Some(_), ..
            } => Some("it has a record of its own"),
            Manifest { state: None, .. } => Some("it holds no state"),
            Manifest {
                state: Some(state), ..
            } => flaw_of(state, settings),
        };
        flaw.map_or_else(|| self.verify(), |flaw| Err(self.refused(&flaw)))
    }
}

fn flaw_of(state: &SavedState, settings: &Settings) -> Option<&'static str> {
    if !qemu::allows_memory(state.guest.private_bytes, settings.guest_memory) {
        return Some("its guest has more memory than this host would give it");
    }
    let (capacity, most) = (state.capacity(None), settings.most_capacity);
    if !(1..=settings.ctx.unwrap_or(most.ctx)).contains(&capacity.ctx)
        || !(1..=settings.parallel.unwrap_or(most.parallel)).contains(&capacity.parallel)
    {
        return Some("its context or its slots are not those of its settings");
    }
    let contents = state.contents(*limits::PARALLEL.end());
    let owners = contents.slots.iter().filter_map(Content::prompt);
    let mut tenants = owners.map(|it| &it.tenant).chain(&contents.tenants);
    // A tenant becomes part of a file's name.
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-';
    let is_odd = |name: &str| name.len() > MAX_TENANT_BYTES || !name.chars().all(is_plain);
    tenants
        .any(|tenant| is_odd(&tenant.0))
        .then_some("a prompt in it has an owner that no key could be")
}
