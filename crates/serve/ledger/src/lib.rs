//! The ledger records every request. No prompt or answer is ever stored.
//!
//! A [`Ledger`] takes [`Record`]s and writes them to its [`Location`], SQLite or PostgreSQL, on a thread
//! of its own. A [`Reader`] finds them and sums them up, in any process. [`Prices`] say what they
//! were worth, and a [`Report`] writes that out.

#![forbid(unsafe_code)]

mod database;
mod error;
mod health;
mod location;
mod postgres;
mod price;
mod query;
mod reader;
mod record;
mod report;
mod row;
mod saving;
mod schema;
mod search;
mod time;
mod usage;
mod wal;
mod writer;

pub use error::Error;
pub use health::Health;
pub use location::Location;
pub use postgres::{Feed, Followed, Imported, Spent};
pub use price::{Money, Price, count, thousands};
pub use query::{By, Figures, Group, Query, Usage};
pub use reader::{Reader, RequestUsage};
pub use record::{Outcome, Record, Times};
pub use report::Report;
pub use row::Row;
pub use saving::{Prices, Saving};
pub use search::Search;
pub use time::{Day, parse_time};
pub use writer::{Ledger, Receipt, import};
