//! A computed prompt, and how much of it another request could use.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Fingerprint;

/// The fewest tokens that are worth a save or a restore.
const WORTHWHILE: u32 = 16;
/// The tokens that may be lost without a save. An agent's last question and its answer are rarely needed again.
const EXPENDABLE: u32 = 64;
/// How many tokens can be copied in the time that it takes to compute one, roughly.
const COPIES_PER_TOKEN: u32 = 64;

/// Whose a prompt is: one key's, or that of callers who have none. The id is part of file names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Tenant(pub String);

impl Tenant {
    /// The tenant of all callers while a home has no keys.
    pub fn keyless() -> Self {
        Self("keyless".into())
    }
}

impl fmt::Display for Tenant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Says whether a tenant is that of a key which has been revoked.
pub trait Revocations: fmt::Debug + Send + Sync {
    fn is_revoked(&self, tenant: &Tenant) -> bool;
}

/// The prompt that a request is about to compute.
#[derive(Clone, Debug)]
pub struct Wanted {
    pub tenant: Tenant,
    pub text: Fingerprint,
}

/// The description of a prompt's state, in a slot or in the cache.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prompt {
    pub tenant: Tenant,
    text: Fingerprint,
    /// The tokens of the request, and those of its answer, which are in the state too.
    input: u32,
    output: u32,
}

impl Prompt {
    pub fn new(Wanted { tenant, mut text }: Wanted, input: u32, output: u32) -> Self {
        // A request may be full of text that its template leaves out.
        text.truncate((input as usize).saturating_mul(4));
        Self {
            tenant,
            text,
            input,
            output,
        }
    }

    /// A state of which only the tenant is known.
    pub fn unknown(tenant: Tenant) -> Self {
        let text = Fingerprint::default();
        Self::new(Wanted { tenant, text }, 0, 0)
    }

    pub fn is_worth_saving(&self) -> bool {
        self.tokens() >= WORTHWHILE
    }

    /// About how many of its tokens `wanted` could use. `None` if `wanted` is another tenant's.
    pub(crate) fn usable_by(&self, wanted: &Wanted) -> Option<u32> {
        (self.tenant == wanted.tenant).then(|| self.kept(&wanted.text))
    }

    /// Whether `gain` more tokens are worth a copy of this state.
    pub(crate) fn is_worth_copying_for(&self, gain: u32) -> bool {
        gain >= WORTHWHILE.max(self.tokens() / COPIES_PER_TOKEN)
    }

    /// Whether computing `text` over this state loses too little to save the state first.
    pub fn gives_way_to(&self, text: &Fingerprint) -> bool {
        let kept = self.kept(text);
        self.lost(text) <= kept.min(EXPENDABLE.max(kept / COPIES_PER_TOKEN))
    }

    /// Whether `other` holds nearly all of this state. A cancelled request holds less than its text.
    pub(crate) fn is_covered_by(&self, other: &Self) -> bool {
        self.tenant == other.tenant
            && self.gives_way_to(&other.text)
            && other.tokens().saturating_add(EXPENDABLE) >= self.input
    }

    /// Whether this is a later turn of the conversation in `earlier`.
    pub(crate) fn continues(&self, earlier: &Self) -> bool {
        self.text.words() > earlier.text.words() && earlier.is_prefix_of(&self.text)
    }

    pub(crate) fn kept(&self, text: &Fingerprint) -> u32 {
        let (common, words) = (self.text.common(text) as u64, self.text.words() as u64);
        u32::try_from(u64::from(self.input) * common / words.max(1)).unwrap_or(self.input)
    }

    /// A text that goes on from this prompt is taken to quote its answer too.
    pub(crate) fn lost(&self, text: &Fingerprint) -> u32 {
        match self.is_prefix_of(text) {
            true => 0,
            false => self.tokens() - self.kept(text),
        }
    }

    fn is_prefix_of(&self, text: &Fingerprint) -> bool {
        self.text.common(text) == self.text.words()
    }

    pub(crate) fn tokens(&self) -> u32 {
        self.input.saturating_add(self.output)
    }
}
