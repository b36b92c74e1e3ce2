//! Counts the tokens of a request that was cancelled. llama-server reports them only at the end of
//! an answer, or else for as long as a slot is busy with it.

use std::pin::pin;
use std::time::Duration;

use axum::http::Method;
use bytes::Bytes;
use fleet::{ActiveRequest, Vm};
use serde::Deserialize;
use tokio::time::{sleep, timeout};

use super::tally::Counts;

/// The time for which the slots are asked for before the connection is closed. The server answers
/// between graphs, and forgets the counts once it has noticed the cancellation. If it takes longer than
/// this, our query is queued before the cancellation.
const HEAD_START: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(25);
const DEADLINE: Duration = Duration::from_secs(60);
const MAX_LIST_BYTES: usize = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Slot {
    is_processing: bool,
    id_task: i64,
    n_prompt_tokens_cache: u32,
    n_prompt_tokens_processed: u32,
    next_token: [NextToken; 1],
}

#[derive(Default, Deserialize)]
struct NextToken {
    n_decoded: u32,
}

/// Closes `connection`, and waits until the server has stopped working on the request.
pub async fn cancel_and_count(active: &ActiveRequest, connection: impl Send) -> Option<Counts> {
    let (vm, rank) = (active.vm(), active.rank()?);
    let mut query = pin!(busy_slots(vm));
    let early = timeout(HEAD_START, &mut query).await;
    drop(connection);
    let mut ours = None;
    let follow = async {
        let slots = match early {
            Ok(slots) => slots,
            Err(_) => query.await,
        };
        // Nothing names a slot's request, but tasks are numbered as they arrive.
        let task = ours.insert(slots?.into_iter().nth(rank)?).id_task;
        loop {
            sleep(POLL).await;
            let mut slots = busy_slots(vm).await?.into_iter();
            ours = Some(slots.find(|slot| slot.id_task == task)?);
        }
    };
    let _: Result<Option<()>, _> = timeout(DEADLINE, follow).await;
    ours.map(|slot| Counts {
        input: u64::from(slot.n_prompt_tokens_cache) + u64::from(slot.n_prompt_tokens_processed),
        cached: slot.n_prompt_tokens_cache.into(),
        output: slot.next_token[0].n_decoded.into(),
    })
}

/// The busy slots, with the oldest task first.
async fn busy_slots(vm: &Vm) -> Option<Vec<Slot>> {
    let stream = vm.instance.connect().await.ok()?;
    let json = net::unix::fetch(stream, Method::GET, "/slots", Bytes::new(), MAX_LIST_BYTES);
    let mut slots: Vec<Slot> = serde_json::from_slice(&json.await?).ok()?;
    slots.retain(|slot| slot.is_processing);
    slots.sort_by_key(|slot| slot.id_task);
    Some(slots)
}
