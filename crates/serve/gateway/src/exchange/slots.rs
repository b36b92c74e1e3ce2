//! Counts the tokens of a request that was cancelled. llama-server reports them only at the end of
//! an answer, or else for as long as a slot is busy with it.

use std::collections::BTreeMap;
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
const MAX_LIST_BYTES: usize = 64 << 20;
/// How often a list of slots is asked for before it is given up. Only a broken guest that lives on takes them all.
const ATTEMPTS: usize = 30;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Slot {
    id: usize,
    is_processing: bool,
    id_task: i64,
    n_prompt_tokens_cache: u32,
    n_prompt_tokens_processed: u32,
    next_token: [NextToken; 1],
}

impl Slot {
    fn counts(&self) -> Counts {
        Counts {
            input: u64::from(self.n_prompt_tokens_cache)
                + u64::from(self.n_prompt_tokens_processed),
            cached: self.n_prompt_tokens_cache.into(),
            output: self.next_token[0].n_decoded.into(),
        }
    }
}

#[derive(Default, Deserialize)]
struct NextToken {
    n_decoded: u32,
}

/// Closes the connection, which is in the pending `head` or else in `body`, and waits until the server has
/// stopped working on the request.
pub async fn cancel_and_count(
    active: &ActiveRequest,
    head: Option<impl Future<Output: Send> + Send + Unpin>,
    body: impl Send,
) -> Option<Counts> {
    match active.slot() {
        Some(_) => cancel_in_own_slots(active, head, body).await,
        None => cancel_in_any_slot(active, (head, body)).await,
    }
}

/// The request's slots go to another tenant next, so this returns only when none of its work can still
/// reach them. It has no deadline: a VM that hangs is ended, and then its slots cannot be listed.
async fn cancel_in_own_slots(
    active: &ActiveRequest,
    head: Option<impl Future<Output: Send> + Send + Unpin>,
    body: impl Send,
) -> Option<Counts> {
    let own_slots = async || {
        for _ in 0..ATTEMPTS {
            if let Some(mut slots) = busy_slots(active.vm()).await {
                slots.retain(|slot| active.owns(slot.id));
                return slots;
            }
            if active.vm().exit_reason().await.is_some() {
                break;
            }
        }
        Vec::new()
    };
    // A request that is still being tokenised would start after it has been cancelled, and after its
    // slot has been seen to be idle. So the connection stays until the request has started.
    let mut slots = match head {
        Some(mut head) => loop {
            let look = async {
                let slots = own_slots().await;
                if slots.is_empty() {
                    sleep(POLL).await;
                }
                slots
            };
            tokio::select! {
                slots = look => if !slots.is_empty() { break slots },
                _answer = &mut head => break own_slots().await,
            }
        },
        None => own_slots().await,
    };
    drop(body);
    let mut tasks = BTreeMap::new();
    while !slots.is_empty() {
        tasks.extend(slots.into_iter().map(|slot| (slot.id_task, slot.counts())));
        sleep(POLL).await;
        slots = own_slots().await;
        // Between two prompts of a list the slots are idle for a moment, and our question may come first.
        if slots.is_empty() {
            slots = own_slots().await;
        }
    }
    tasks.into_values().reduce(|sum, task| Counts {
        input: sum.input + task.input,
        cached: sum.cached + task.cached,
        output: sum.output + task.output,
    })
}

/// For a request whose slot the server has chosen.
async fn cancel_in_any_slot(active: &ActiveRequest, connection: impl Send) -> Option<Counts> {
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
    ours.as_ref().map(Slot::counts)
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
