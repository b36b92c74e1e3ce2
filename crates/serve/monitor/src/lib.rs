//! Metrics for Prometheus, and the dashboard.
//!
//! A caller is shown only its own requests and the VMs that it may use, unless its key says more.

#![forbid(unsafe_code)]

mod dashboard;
mod metrics;
mod page;
mod recent;
mod visible;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use fleet::Fleet;
use ledger::{Ledger, Record};
use parking_lot::Mutex;

pub use page::page;
use recent::Recent;

#[derive(Clone)]
pub struct Monitor(Arc<Inner>);

struct Inner {
    ledger: Ledger,
    fleet: Arc<Fleet>,
    requests: metrics::Requests,
    live: Mutex<Live>,
}

#[derive(Default)]
struct Live {
    recent: Recent,
    /// Output tokens by VM or remote, including the tokens of unfinished requests.
    produced: BTreeMap<String, u64>,
}

impl Monitor {
    pub fn new(ledger: Ledger, fleet: Arc<Fleet>) -> Self {
        Self(Arc::new(Inner {
            ledger,
            fleet,
            requests: metrics::Requests::new(),
            live: Mutex::default(),
        }))
    }

    /// Counts a request that has ended.
    pub fn observe(&self, record: &Record) {
        let record = record.clone().bounded();
        self.0.requests.observe(&record);
        self.0.live.lock().recent.push(record);
    }

    /// Counts output tokens as they are made.
    pub fn produced(&self, vm: &str, tokens: u64) {
        let produced = &mut self.0.live.lock().produced;
        match produced.get_mut(vm) {
            Some(total) => *total = total.saturating_add(tokens),
            None => drop(produced.insert(vm.into(), tokens)),
        }
    }

    /// The monitor's routes, for requests that have a [`keys::Caller`] among their extensions.
    pub fn routes(&self) -> Router {
        Router::new()
            .route("/metrics", get(metrics::serve))
            .route("/dashboard/state", get(dashboard::state))
            .route("/dashboard/usage", get(dashboard::usage))
            .with_state(self.clone())
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitor").finish_non_exhaustive()
    }
}
