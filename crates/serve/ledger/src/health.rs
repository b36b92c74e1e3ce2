use serde::Serialize;

/// Whether records are reaching the ledger.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Health {
    /// Records that are not in the ledger yet: those in memory, and those in the spool.
    pub waiting: usize,
    /// Records that were dropped because the queue was full, or that PostgreSQL refused.
    pub lost: u64,
    /// Why the last write failed, until a write succeeds.
    pub error: Option<String>,
}
