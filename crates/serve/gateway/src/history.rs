//! The responses that clients may continue. They are only ever in memory.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use api::History;
use bytes::Bytes;
use parking_lot::Mutex;
use prompts::Tenant;
use tokio::time::Instant;

const MAX_BYTES: usize = 32 << 20;
/// The least that an entry counts as, which bounds their number.
const LEAST_BYTES: usize = 1 << 10;
const LIFETIME: Duration = Duration::from_secs(3600);

/// All tenants' responses. The tenant that has the most gives way, so none can push another's few out.
#[derive(Debug, Default)]
pub struct Responses(Mutex<HashMap<Tenant, Stored>>);

/// One tenant's responses, the oldest first.
#[derive(Debug, Default)]
struct Stored {
    entries: VecDeque<(String, Instant, Bytes)>,
    bytes: usize,
}

#[derive(Debug)]
struct TenantHistory(Arc<Responses>, Tenant);

impl Responses {
    pub fn of(self: &Arc<Self>, tenant: Tenant) -> Arc<dyn History> {
        Arc::new(TenantHistory(Arc::clone(self), tenant))
    }
}

impl Stored {
    fn drop_oldest(&mut self) {
        if let Some((.., items)) = self.entries.pop_front() {
            self.bytes -= items.len().max(LEAST_BYTES);
        }
    }
}

impl History for TenantHistory {
    fn get(&self, id: &str) -> Option<Bytes> {
        let all = self.0.0.lock();
        let (_, made, items) = all
            .get(&self.1)?
            .entries
            .iter()
            .rfind(|(other, ..)| other == id)?;
        (made.elapsed() < LIFETIME).then(|| items.clone())
    }

    fn put(&self, id: &str, items: Bytes) -> bool {
        if items.len() > MAX_BYTES / 2 {
            return false;
        }
        let mut all = self.0.0.lock();
        let own = all.entry(self.1.clone()).or_default();
        own.bytes += items.len().max(LEAST_BYTES);
        own.entries.push_back((id.into(), Instant::now(), items));
        for stored in all.values_mut() {
            while stored
                .entries
                .front()
                .is_some_and(|(_, made, _)| made.elapsed() >= LIFETIME)
            {
                stored.drop_oldest();
            }
        }
        while all.values().map(|it| it.bytes).sum::<usize>() > MAX_BYTES {
            all.values_mut()
                .max_by_key(|it| it.bytes)
                .into_iter()
                .for_each(Stored::drop_oldest);
        }
        !all[&self.1].entries.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_tenant_sees_and_displaces_only_its_own() {
        let responses = Arc::<Responses>::default();
        let [quiet, loud] = ["quiet", "loud"].map(|name| responses.of(Tenant(name.into())));
        assert!(quiet.put("small", "[]".into()));
        for number in 0..40 {
            assert!(loud.put(&number.to_string(), vec![0; 1 << 20].into()));
        }
        assert!(!loud.put("huge", vec![0; MAX_BYTES].into()));
        assert_eq!([loud.get("small"), loud.get("0")], [None, None]);
        assert!(quiet.get("small").is_some() && loud.get("39").is_some());

        tokio::time::sleep(LIFETIME).await;
        assert_eq!(quiet.get("small"), None);
    }
}
