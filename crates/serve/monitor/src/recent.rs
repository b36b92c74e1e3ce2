//! The latest requests since the gateway started.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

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
    pub timed: VecDeque<FirstToken>,
}

/// A request's time to its first token. Thousands are kept for long, and if each had allocations of its own,
/// those would pin as many pages of the heap.
#[derive(Clone)]
pub struct FirstToken {
    pub time: Duration,
    pub parties: Arc<Parties>,
}

/// Who asked, and who answered.
#[derive(PartialEq, Eq)]
pub struct Parties {
    pub client: String,
    pub vm: String,
    pub remote: bool,
}

impl Recent {
    pub fn push(&mut self, record: Record) {
        let record = Arc::new(record);
        let own = self.by_client.entry(record.client.clone()).or_default();
        let first_token = record.first_token.map(|time| FirstToken {
            time,
            parties: own.parties_of(&record),
        });
        for latest in [own, &mut self.all] {
            push_bounded(&mut latest.listed, &record, MAX_LISTED);
            if let Some(first_token) = &first_token {
                push_bounded(&mut latest.timed, first_token, MAX_TIMED);
            }
        }
    }

    /// The latest requests of one client, or else of all.
    pub fn of(&self, client: Option<&str>) -> Latest {
        let latest = client.map_or(Some(&self.all), |client| self.by_client.get(client));
        latest.cloned().unwrap_or_default()
    }
}

impl Latest {
    /// The parties of `record`, shared with an earlier request's if they are the same.
    fn parties_of(&self, record: &Record) -> Arc<Parties> {
        let parties = Parties {
            client: record.client.clone(),
            vm: record.vm.clone(),
            remote: record.remote,
        };
        let earlier = self.timed.iter().rfind(|it| *it.parties == parties);
        earlier.map_or_else(|| Arc::new(parties), |it| Arc::clone(&it.parties))
    }
}

fn push_bounded<T: Clone>(queue: &mut VecDeque<T>, item: &T, max: usize) {
    if queue.len() == max {
        queue.pop_front();
    }
    queue.push_back(item.clone());
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn first_tokens_are_bounded_and_share_their_names() {
        let mut recent = Recent::default();
        for number in 0..2 * MAX_TIMED {
            recent.push(Record {
                client: "agent".into(),
                vm: ["even", "odd"][number % 2].into(),
                first_token: Some(Duration::from_millis(number as u64)),
                ..Record::new(UNIX_EPOCH)
            });
        }
        let timed = recent.of(Some("agent")).timed;
        assert_eq!(timed.len(), MAX_TIMED);
        assert_eq!(
            (timed[1].time.as_millis(), &*timed[1].parties.vm),
            (201, "odd")
        );
        assert!(Arc::ptr_eq(
            &timed[0].parties,
            &timed[MAX_TIMED - 2].parties
        ));
    }
}
