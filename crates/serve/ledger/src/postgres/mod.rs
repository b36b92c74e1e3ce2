//! The ledger that several hosts share.
//!
//! A record is first committed to the home's `spool`, which the `shipper` sends to PostgreSQL. Each
//! `entry` has a key of its own, so sending it again adds nothing. The `feed` brings other hosts' usage
//! back for the limits.

mod address;
mod connection;
mod entry;
mod feed;
mod import;
mod search;
mod shipper;
pub mod spool;
mod tls;
mod usage;

pub use address::Address;
pub use connection::{Connection, SCAN_TIMEOUT};
pub use feed::{Feed, Followed, Spent};
pub use import::{Import, Imported};
pub use search::find;
pub use shipper::Shipper;
pub use usage::sum;
