//! Counts the tokens of a piece that may not reach its end. llama-server reports them only there, or else
//! for as long as the piece's slot is busy with it.

use std::pin::pin;
use std::time::Duration;

use api::Tokens;
use axum::http::Method;
use bytes::Bytes;
use fleet::ActiveRequest;
use futures_util::StreamExt;
use serde::Deserialize;
use tokio::time::sleep;

use super::engine::EventStream;

const POLL: Duration = Duration::from_millis(25);
/// The time between two looks at a piece that is going well. Each costs an emulated guest some milliseconds.
const WATCH: Duration = Duration::from_secs(1);
const MAX_LIST_BYTES: usize = 16 << 20;
/// How often the list of slots is asked for before it is given up. Only a broken guest that lives on takes them all.
const ATTEMPTS: usize = 30;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Slot {
    id: usize,
    is_processing: bool,
    n_prompt_tokens_cache: u32,
    n_prompt_tokens_processed: u32,
    next_token: [NextToken; 1],
}

#[derive(Default, Deserialize)]
struct NextToken {
    n_decoded: u32,
}

impl Slot {
    fn count(&self, tokens: &mut Tokens) {
        let cached = self.n_prompt_tokens_cache.into();
        tokens.cached = tokens.cached.max(cached);
        tokens.input = tokens
            .input
            .max(cached + u64::from(self.n_prompt_tokens_processed));
        tokens.output = tokens.output.max(self.next_token[0].n_decoded.into());
    }
}

/// Waits for `work`, and keeps `tokens` up to date meanwhile.
pub async fn watch_until<T>(
    active: &ActiveRequest,
    tokens: &mut Tokens,
    work: impl Future<Output = T>,
) -> T {
    let watch = async {
        loop {
            sleep(WATCH).await;
            busy_slot(active)
                .await
                .iter()
                .for_each(|slot| slot.count(tokens));
            active.report_tokens(tokens.input + tokens.output);
        }
    };
    tokio::select! {
        done = work => done,
        never = watch => never,
    }
}

/// Cancels a piece by dropping its `events`, and counts its tokens.
///
/// The slot goes to another tenant next, so this returns only when none of the piece's work can still
/// reach it. It has no deadline: a VM that hangs is ended, and then its slots cannot be listed.
pub async fn stop(active: &ActiveRequest, mut events: EventStream, tokens: &mut Tokens) {
    if active.slot().is_none() {
        return;
    }
    // A piece that is still being tokenised would start after it has been cancelled, and after its
    // slot has been seen to be idle. So the connection stays until the piece has started, or has ended.
    let mut started = pin!(async {
        loop {
            match busy_slot(active).await {
                Some(slot) => return slot,
                None => sleep(POLL).await,
            }
        }
    });
    let mut slot = loop {
        tokio::select! {
            slot = &mut started => break Some(slot),
            event = events.next() => {
                let Some(Ok((event, _))) = event else { break busy_slot(active).await };
                event.count(tokens);
                if event.is_last() {
                    return;
                }
            }
        }
    };
    drop(events);
    while let Some(busy) = slot {
        busy.count(tokens);
        sleep(POLL).await;
        slot = busy_slot(active).await;
    }
}

/// The piece's slot, if it is busy.
async fn busy_slot(active: &ActiveRequest) -> Option<Slot> {
    let (index, vm) = (active.slot()?, active.vm());
    let list = async || {
        let stream = vm.instance.connect().await.ok()?;
        let json = net::unix::fetch(stream, Method::GET, "/slots", Bytes::new(), MAX_LIST_BYTES);
        serde_json::from_slice::<Vec<Slot>>(&json.await?).ok()
    };
    for _ in 0..ATTEMPTS {
        if let Some(slots) = list().await {
            return slots
                .into_iter()
                .find(|slot| slot.id == index && slot.is_processing);
        }
        if vm.exit_reason().await.is_some() {
            break;
        }
    }
    None
}
