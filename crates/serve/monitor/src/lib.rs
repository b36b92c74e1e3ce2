//! Metrics for Prometheus, and the dashboard.
//!
//! A caller is shown only its own requests and the VMs that it may use, unless its key says more.

#![forbid(unsafe_code)]

mod dashboard;
mod metrics;
mod page;

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use fleet::{Fleet, Status};
use keys::Caller;
use ledger::{Ledger, Record};
use parking_lot::Mutex;

pub use page::page;

/// How many of the latest requests the dashboard shows.
const RECENT: usize = 200;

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
    /// The latest requests, oldest first.
    recent: VecDeque<Record>,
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
        let recent = &mut self.0.live.lock().recent;
        if recent.len() == RECENT {
            recent.pop_front();
        }
        recent.push_back(record);
    }

    /// Counts output tokens as they are made.
    pub fn produced(&self, vm: &str, tokens: u64) {
        let produced = &mut self.0.live.lock().produced;
        match produced.get_mut(vm) {
            Some(total) => *total = total.saturating_add(tokens),
            None => drop(produced.insert(vm.into(), tokens)),
        }
    }

    /// The monitor's routes, for requests that have a [`Caller`] among their extensions.
    pub fn routes(&self) -> Router {
        Router::new()
            .route("/metrics", get(metrics::serve))
            .route("/dashboard/state", get(dashboard::state))
            .route("/dashboard/usage", get(dashboard::usage))
            .with_state(self.clone())
    }

    async fn vms(&self, caller: &Caller) -> Vec<Status> {
        let monitor = self.clone();
        let mut vms = vmm::blocking(move || monitor.0.fleet.statuses()).await;
        vms.retain(|vm| may_see(caller, &vm.name));
        vms
    }
}

fn may_see(caller: &Caller, vm: &str) -> bool {
    caller.sees_only().is_none() || caller.may_use(vm)
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitor").finish_non_exhaustive()
    }
}
