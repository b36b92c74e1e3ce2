//! A fleet's VMs, and which of them a name's requests go to.
//!
//! A name may have two VMs for a while: one that drains, and its successor, which takes the new requests.

use std::sync::Arc;

use crate::Vm;

#[derive(Debug, Default)]
pub(crate) struct VmTable {
    /// The oldest first. A VM that has ended stays, for its log, until it has a successor.
    pub vms: Vec<Arc<Vm>>,
    /// Whether the fleet has shut down, and starts no more.
    pub is_closed: bool,
}

impl VmTable {
    /// The VM that takes requests for `id`, or else the latest that had that id.
    ///
    /// A candidate counts only for its own `revision`, whose record is written just before the
    /// candidate is accepted. Meanwhile a VM of the old record may have been started after it.
    pub fn current(&self, id: &str, revision: Option<u64>) -> Option<Arc<Vm>> {
        let counts = |vm: &&Arc<Vm>| {
            vm.target.id() == id && (!vm.is_candidate() || vm.target.revision() == revision)
        };
        let rank = |vm: &&Arc<Vm>| vm.is_open().then(|| vm.target.revision());
        self.vms.iter().filter(counts).max_by_key(rank).cloned()
    }

    pub fn insert(&mut self, vm: Arc<Vm>) {
        self.vms
            .retain(|old| !(old.has_ended() && old.target.id() == vm.target.id()));
        self.vms.push(vm);
    }
}
