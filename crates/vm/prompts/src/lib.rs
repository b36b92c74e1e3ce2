//! The prompt cache. `docs/reference/prompt-cache.md` describes it for users.
//!
//! A VM computes each request in one of a few [`Slots`], and the prompts that are in none wait in its
//! [`Cache`]. Every [`Prompt`] belongs to one [`Tenant`], and no other tenant's request is ever matched
//! with it. Nothing here talks to a VM.

#![forbid(unsafe_code)]

mod cache;
mod file;
mod fingerprint;
mod prompt;
mod slots;

pub use cache::{Cache, Entry, Origin};
pub use file::{EXTENSION, prune, remove_tenants};
pub use fingerprint::Fingerprint;
pub use prompt::{Prompt, Revocations, Tenant, Wanted};
pub use slots::{Content, Contents, Slots};
