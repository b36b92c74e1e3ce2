//! What each of a VM's slots holds, and which one a request gets.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Prompt, Tenant, Wanted};

/// What a guest holds of its tenants, as a snapshot records it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Contents {
    pub slots: Vec<Content>,
    /// All the tenants that it has served. Their text may be anywhere in its freed memory.
    pub tenants: BTreeSet<Tenant>,
}

impl Contents {
    /// So many slots, which all hold the same.
    pub fn all(content: Content, slots: u16) -> Self {
        Self {
            slots: vec![content; slots.into()],
            tenants: BTreeSet::new(),
        }
    }
}

/// What a slot holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Content {
    #[default]
    Empty,
    Prompt(Prompt),
    /// What no one may use: it could be any tenant's.
    Unusable,
}

impl Content {
    pub fn prompt(&self) -> Option<&Prompt> {
        match self {
            Self::Prompt(prompt) => Some(prompt),
            Self::Empty | Self::Unusable => None,
        }
    }

    /// Whether the slot holds nothing that `tenant` must not see.
    pub fn is_safe_for(&self, tenant: &Tenant) -> bool {
        *self == Self::Empty || self.prompt().is_some_and(|it| it.tenant == *tenant)
    }
}

#[derive(Debug, Default)]
struct Slot {
    content: Content,
    is_taken: bool,
    /// The tokens that the request which has taken the slot has computed so far.
    active_tokens: u32,
    /// The value of the table's clock when the slot was last given back.
    last_used: u64,
}

#[derive(Debug)]
pub struct Slots {
    slots: Vec<Slot>,
    tenants: BTreeSet<Tenant>,
    clock: u64,
}

impl Slots {
    pub fn new(contents: Contents) -> Self {
        let slot = |content| Slot {
            content,
            ..Slot::default()
        };
        Self {
            slots: contents.slots.into_iter().map(slot).collect(),
            tenants: contents.tenants,
            clock: 0,
        }
    }

    /// What each slot holds. A slot that is taken may hold anything.
    pub fn contents(&self) -> Contents {
        let content = |slot: &Slot| match slot.is_taken {
            true => Content::Unusable,
            false => slot.content.clone(),
        };
        Contents {
            slots: self.slots.iter().map(content).collect(),
            tenants: self.tenants.clone(),
        }
    }

    /// Records that the guest is about to see a request of `tenant`.
    pub fn serve(&mut self, tenant: &Tenant) {
        self.tenants.insert(tenant.clone());
    }

    /// The free slot that `wanted` should be computed in, unless the cache has a better prompt, and the
    /// tokens that it could use there. `None` if no slot's prompt is worth computing over.
    pub fn best_for(&self, wanted: &Wanted, can_save: bool) -> Option<(usize, u32)> {
        let offer = |(index, slot): (usize, &Slot)| {
            let prompt = slot.content.prompt()?;
            let usable = prompt.usable_by(wanted)?;
            let is_free = prompt.gives_way_to(&wanted.text);
            let pays = match can_save {
                true => prompt.is_worth_copying_for(usable),
                false => usable >= prompt.lost(&wanted.text),
            };
            (is_free || pays).then_some(((usable, is_free, slot.last_used), index))
        };
        let ((usable, ..), index) = self.free().filter_map(offer).max()?;
        Some((index, usable))
    }

    /// The free slots, from the one whose content is missed least: the empty ones, then by last use.
    pub fn least_used(&self) -> Vec<usize> {
        let mut free = Vec::from_iter(self.free());
        free.sort_by_key(|(_, slot)| slot.content.prompt().map(|_| slot.last_used));
        free.into_iter().map(|(index, _)| index).collect()
    }

    /// Takes a free slot, and returns what it holds.
    pub fn take(&mut self, index: usize) -> Content {
        self.slots[index].is_taken = true;
        std::mem::take(&mut self.slots[index].content)
    }

    pub fn give_back(&mut self, index: usize, content: Content) {
        self.clock += 1;
        self.slots[index] = Slot {
            content,
            last_used: self.clock,
            ..Slot::default()
        };
    }

    pub fn set_active_tokens(&mut self, index: usize, tokens: u32) {
        self.slots[index].active_tokens = tokens;
    }

    /// The tokens that the taken slots hold in the KV cache.
    pub fn active_tokens(&self) -> u64 {
        let tokens = self.slots.iter().map(|slot| slot.active_tokens);
        tokens.map(u64::from).sum()
    }

    /// The tokens that the free slots keep in the KV cache, for later requests.
    pub fn idle_tokens(&self) -> u64 {
        let prompts = self.free().filter_map(|(_, slot)| slot.content.prompt());
        prompts.map(|prompt| u64::from(prompt.tokens())).sum()
    }

    /// Makes the free slots' prompts unusable, if they are of a tenant that `is_dropped`.
    pub fn drop_prompts(&mut self, is_dropped: impl Fn(&Tenant) -> bool) {
        for Slot { content, .. } in &mut self.slots {
            if content.prompt().is_some_and(|it| is_dropped(&it.tenant)) {
                *content = Content::Unusable;
            }
        }
    }

    fn free(&self) -> impl Iterator<Item = (usize, &Slot)> {
        self.slots
            .iter()
            .enumerate()
            .filter(|(_, slot)| !slot.is_taken)
    }
}
