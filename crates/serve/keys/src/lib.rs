//! Clients' keys and their limits.
//!
//! Commands change the [`KeyStore`]. A gateway's [`Keyring`] follows it, turns the secret of a request
//! into a [`Caller`], and enforces the caller's [`RateLimit`]s.

#![forbid(unsafe_code)]

mod caller;
mod cluster;
mod error;
mod key;
mod keyring;
mod limit;
mod limiter;
mod store;
mod window;

pub use caller::Caller;
pub use error::{Denied, Error, RateLimited};
pub use key::{Key, Name, Permissions};
pub use keyring::{Anonymous, Keyring};
pub use limit::RateLimit;
pub use store::KeyStore;
