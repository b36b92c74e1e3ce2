//! Gets a slot ready for a request: its old prompt goes to the cache, and the request's best prompt comes in.
//!
//! This is what keeps tenants apart. The gateway names each request's slot, and by then that slot is
//! empty, or holds a prompt of the request's own tenant.

use std::sync::Arc;
use std::time::Duration;

use control::Offer;
use prompts::{Content, Entry, Prompt, Wanted};
use tokio::time::timeout;
use vmm::{SlotAction, blocking};

use crate::{Fleet, Vm, memory};

/// The longest that a VM which is about to end may take to save one slot.
const LAST_SAVE_TIMEOUT: Duration = Duration::from_secs(15);

/// What a request that generates text wants of the slots.
#[derive(Clone, Debug)]
pub struct SlotRequest {
    pub wanted: Wanted,
    /// Whether it lets the server reuse a prompt.
    pub reuses: bool,
}

/// A slot that is taken. Dropping it gives the slot back.
#[derive(Debug)]
pub(crate) struct Lease {
    vm: Arc<Vm>,
    pub index: usize,
    content: Content,
}

impl Lease {
    /// Takes the slot for `request`, and returns the cached prompt that should go there, if any.
    pub fn take(vm: &Arc<Vm>, request: &SlotRequest) -> (Self, Option<Arc<Entry>>) {
        let (mut slots, cache) = (vm.serving().slots.lock(), vm.prompt_cache());
        slots.serve(&request.wanted.tenant);
        let best = slots.best_for(&request.wanted, cache.is_some());
        let in_slot = best.map_or(0, |(_, tokens)| tokens);
        let entry = (cache.filter(|_| request.reuses))
            .and_then(|(cache, origin)| cache.best_for(&request.wanted, origin, in_slot));
        let index = match best {
            Some((index, _)) if entry.is_none() => index,
            // The request's permit stands for a free slot.
            _ => slots.least_used()[0],
        };
        let (vm, content) = (Arc::clone(vm), slots.take(index));
        (Self { vm, index, content }, entry)
    }

    /// Takes all the free slots, the least recently used first.
    pub fn take_rest(vm: &Arc<Vm>) -> Vec<Self> {
        let mut slots = vm.serving().slots.lock();
        let free = slots.least_used().into_iter();
        free.map(|index| Self {
            vm: Arc::clone(vm),
            index,
            content: slots.take(index),
        })
        .collect()
    }

    /// Gets the slot ready for `wanted`. False if it may still hold another tenant's prompt.
    pub async fn prepare(
        &mut self,
        fleet: &Arc<Fleet>,
        wanted: &Wanted,
        entry: Option<Arc<Entry>>,
    ) -> bool {
        let is_superseded =
            |it: &Prompt| it.tenant == wanted.tenant && it.gives_way_to(&wanted.text);
        if entry.is_some() || !self.content.prompt().is_some_and(is_superseded) {
            self.save(fleet).await;
        }
        if let Some(entry) = entry {
            self.restore(entry).await;
        }
        if !self.content.is_safe_for(&wanted.tenant) && !self.act(SlotAction::Erase).await {
            return false;
        }
        if self
            .content
            .prompt()
            .is_none_or(|it| it.tenant != wanted.tenant)
        {
            // Whatever becomes of the request, the slot is its tenant's now.
            self.content = Content::Prompt(Prompt::unknown(wanted.tenant.clone()));
        }
        true
    }

    /// Leaves the slot to whatever the server chooses to put there.
    pub fn forget(&mut self) {
        self.content = Content::Unusable;
    }

    /// Records the prompt that the slot's request has computed.
    pub fn record(&mut self, prompt: Prompt) {
        self.content = Content::Prompt(prompt);
    }

    /// Copies the slot's prompt to the cache, if that adds anything. A prompt that does not fit is lost.
    pub async fn save(&self, fleet: &Arc<Fleet>) -> Option<()> {
        let (cache, origin) = self.vm.prompt_cache()?;
        let prompt = self.content.prompt().filter(|it| it.is_worth_saving())?;
        if fleet.prompts.is_revoked(&prompt.tenant) || cache.covers(prompt, origin) {
            return None;
        }
        let size = self.vm.target.settings.prompt_cache();
        let room = (fleet.launcher.host_memory()).map_or(size, |host| host.free().min(size));
        let file = platform::memory_file("prompt").ok()?;
        let offer = Offer {
            file: file.try_clone().ok()?,
            bytes: room,
            writes: true,
        };
        let is_saved = self.act(SlotAction::Copy(offer)).await;
        let bytes = file.metadata().ok()?.len();
        if !is_saved || bytes > room {
            self.vm.instance.log().note("A prompt could not be saved; it may be larger than --prompt-cache, or than the free memory");
            return None;
        }
        let (fleet, cache, prompt, origin) = (
            Arc::clone(fleet),
            Arc::clone(cache),
            prompt.clone(),
            origin.clone(),
        );
        blocking(move || {
            cache.insert(prompt, origin, file, bytes);
            // Its key may have been revoked meanwhile.
            cache.drop_prompts(|tenant| fleet.prompts.is_revoked(tenant));
            cache.shrink_to(size);
            tokio::task::spawn_blocking(move || memory::fit_prompts(&fleet));
        })
        .await;
        Some(())
    }

    /// Puts a cached prompt in the slot. One that cannot be restored is dropped, and is a miss.
    async fn restore(&mut self, entry: Arc<Entry>) {
        let its_entry = Arc::clone(&entry);
        let cause = match blocking(move || its_entry.open()).await {
            Ok(file) => {
                self.forget();
                if self
                    .act(SlotAction::Copy(Offer {
                        file,
                        bytes: entry.bytes,
                        writes: false,
                    }))
                    .await
                {
                    return self.record(entry.prompt.clone());
                }
                "llama-server does not take it".into()
            }
            Err(cause) => cause.to_string(),
        };
        self.vm
            .instance
            .log()
            .note(format_args!("A cached prompt is dropped: {cause}"));
        let cache = Arc::clone(&self.vm.serving().prompts);
        blocking(move || cache.discard(&entry)).await;
    }

    async fn act(&self, action: SlotAction) -> bool {
        self.vm.instance.act_on_slot(self.index, action).await
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let content = std::mem::take(&mut self.content);
        self.vm
            .serving()
            .slots
            .lock()
            .give_back(self.index, content);
    }
}

/// Copies the prompts in the free slots to the cache, as the VM is about to end.
pub(crate) async fn save_all(fleet: &Arc<Fleet>, vm: &Arc<Vm>) {
    let Some(serving) = vm.serving.get().filter(|_| !vm.has_ended()) else {
        return;
    };
    let (_ticket, free) = serving.admission.take_free_slots();
    let mut leases = Lease::take_rest(vm);
    // A request may have its permit, and not yet its slot.
    leases.drain(..leases.len().saturating_sub(free));
    for lease in leases {
        if timeout(LAST_SAVE_TIMEOUT, lease.save(fleet)).await.is_err() {
            return;
        }
    }
}
