//! When cached prompts are loaded, written to disk and dropped.

use std::sync::Arc;

use futures_util::future::join_all;
use home::{Registry, Target};
use prompts::{Cache, Revocations};
use vmm::blocking;

use crate::{Error, Fleet, Vm, slots};

impl Fleet {
    /// The prompt cache for a VM, with what earlier VMs of its name have left. It blocks.
    pub(crate) fn open_prompts(&self, target: &Target) -> Arc<Cache> {
        let id = target.id();
        let own = self
            .suspended_path(&id)
            .map(|_| self.prompts.disk.prompts_of(&id));
        self.prompts
            .open(&id, self.clone_options(&id).prompts_folder.or(own))
    }

    /// Takes the prompts of a VM that ends out of memory, unless a successor has a use for them. It blocks.
    pub(crate) fn release_prompts(&self, vm: &Vm) {
        let (id, Some(serving)) = (vm.target.id(), vm.serving.get()) else {
            return;
        };
        if vm.target.record.is_some() && !Registry::new(self.home()).exists(vm.target.name()) {
            return serving.prompts.drop_prompts(|_| true);
        }
        let successor = || self.vms_of(&id).into_iter().rfind(|it| it.is_open());
        loop {
            if let Some(successor) = successor() {
                return serving
                    .prompts
                    .shrink_to(successor.target.settings.prompt_cache());
            }
            if !self.prompts.spill_one(&serving.prompts) {
                return;
            }
        }
    }

    /// Writes to disk the prompts of all VMs, but for those that are being computed. The fleet is about to end.
    pub async fn save_prompts(self: &Arc<Self>) {
        if self.snapshot_cache().is_some() {
            join_all(self.vms().iter().map(|vm| slots::save_all(self, vm))).await;
            let fleet = Arc::clone(self);
            blocking(move || fleet.prompts.spill_to(0)).await;
        }
    }

    /// Sets who says which keys have been revoked. Until then none has been.
    pub fn watch_revocations(&self, revocations: Arc<dyn Revocations>) {
        self.prompts.revocations.get_or_init(|| revocations);
    }

    /// Drops the prompts of revoked keys: from slots, from memory and from disk. It blocks.
    pub fn drop_revoked_prompts(&self) -> Result<(), Error> {
        for vm in self.vms() {
            vm.drop_prompts(|tenant| self.prompts.is_revoked(tenant));
        }
        Ok(self.prompts.drop_revoked()?)
    }
}
