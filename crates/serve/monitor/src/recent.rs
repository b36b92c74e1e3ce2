//! The latest requests since the gateway started.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use ledger::Record;

const MAX_LISTED: usize = 10;
const MAX_TIMED: usize = 200;

/// The latest requests. Each client's are also kept apart, so that a busy one cannot push them out.
#[derive(Default)]
pub struct Recent {
    all: Latest,
    by_client: HashMap<String, Latest>,
}

/// The latest requests of one client or of all, oldest first.
#[derive(Clone, Default)]
pub struct Latest {
    pub listed: VecDeque<Arc<Record>>,
    /// The requests that have a first-token time. A run of refusals leaves these alone.
    pub timed: VecDeque<Arc<Record>>,
}

impl Recent {
    pub fn push(&mut self, record: Record) {
        let record = Arc::new(record);
        let own = self.by_client.entry(record.client.clone()).or_default();
        for latest in [own, &mut self.all] {
            push_bounded(&mut latest.listed, &record, MAX_LISTED);
            if record.first_token.is_some() {
                push_bounded(&mut latest.timed, &record, MAX_TIMED);
            }
        }
    }

    /// The latest requests of one client, or else of all.
    pub fn of(&self, client: Option<&str>) -> Latest {
        let latest = client.map_or(Some(&self.all), |client| self.by_client.get(client));
        latest.cloned().unwrap_or_default()
    }
}

fn push_bounded(queue: &mut VecDeque<Arc<Record>>, record: &Arc<Record>, max: usize) {
    if queue.len() == max {
        queue.pop_front();
    }
    queue.push_back(Arc::clone(record));
}
