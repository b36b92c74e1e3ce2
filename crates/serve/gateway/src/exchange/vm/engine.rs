//! Reads llama-server's answers, and tells its refusals from its faults.

use std::sync::Arc;

use api::sse::{self, Events};
use api::{Event, json};
use axum::http::StatusCode;
use bytes::Bytes;
use fleet::{Cause, Vm};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt};
use serde_json::Value;
use wire::boot::GRAMMAR_TOO_COMPLEX;

use super::PendingHead;
use crate::exchange::MAX_ANSWER_BYTES;
use crate::exchange::reply::is_event_stream;
use crate::failure::Failure;

pub const MALFORMED: &str = "its answer makes no sense";
/// The most values in an answer or an event. The tokens of the longest text, with their pieces, are fewer.
const MAX_VALUES: usize = 4 << 20;
/// The size from which JSON is parsed on another thread.
const LARGE_BYTES: usize = 128 << 10;

/// llama-server answers 500 to any exception, and most are about the request. The others begin with these words.
const OWN_FAULTS: [&str; 12] = [
    "Compute error",
    "Context size has been exceeded",
    "decode() failed",
    "failed to get",
    "got exception: std::bad_alloc",
    "Invalid diff",
    "Invalid input batch",
    "post_decode() failed",
    "pre_decode() failed",
    "std::bad_alloc",
    "The model produced output that does not match the expected",
    "unknown error",
];

#[derive(Debug)]
pub enum Fault {
    /// The status and the body of an error.
    Reported(StatusCode, Bytes),
    /// The connection is broken. The VM's exit reason may explain that better.
    Lost(String),
}

/// The events of an answer, each with the memory that it takes. A whole answer is one event.
pub type EventStream = BoxStream<'static, Result<(Event, usize), Fault>>;

/// Reads an answer that is not streamed. Also returns the memory that it takes.
pub async fn whole(head: PendingHead, vm: Arc<Vm>) -> Result<(Value, usize), Fault> {
    vouch(vm, read_whole(head.await.map_err(Fault::Lost)?).await).await
}

/// Passes on what has been read from `vm`, unless that may have been computed from changed weights.
async fn vouch<T>(vm: Arc<Vm>, read: Result<T, Fault>) -> Result<T, Fault> {
    match vm.instance.has_intact_files().await {
        true => read,
        false => Err(Fault::Lost("a file of its model has changed".into())),
    }
}

async fn read_whole(response: net::Response) -> Result<(Value, usize), Fault> {
    let status = response.status();
    let body = net::collect(response.into_body(), MAX_ANSWER_BYTES)
        .await
        .map_err(Fault::Lost)?;
    match status {
        StatusCode::OK if body.len() < LARGE_BYTES => parse(&body),
        StatusCode::OK => vmm::blocking(move || parse(&body)).await,
        _ => Err(Fault::Reported(status, body)),
    }
}

fn parse(json: &[u8]) -> Result<(Value, usize), Fault> {
    let values = json::count_values(json);
    let tree = (values <= MAX_VALUES)
        .then(|| serde_json::from_slice(json).ok())
        .flatten();
    Ok((
        tree.ok_or(Fault::Lost(MALFORMED.into()))?,
        json::tree_bytes(json.len(), values),
    ))
}

pub fn events(head: PendingHead, vm: Arc<Vm>) -> EventStream {
    let objects = |response: net::Response| {
        if !is_event_stream(response.headers()) {
            return stream::once(read_whole(response)).boxed();
        }
        let pieces =
            stream::try_unfold(Events::new(response.into_body()), |mut events| async move {
                let piece = events
                    .next()
                    .await
                    .map_err(|cause| Fault::Lost(cause.to_string()))?;
                let objects =
                    |piece: Bytes| Vec::from_iter(sse::split(&piece).map(|(_, data)| parse(data)));
                Ok::<_, Fault>(piece.map(|piece| (stream::iter(objects(piece)), events)))
            });
        pieces.try_flatten().boxed()
    };
    let objects = head
        .map_err(Fault::Lost)
        .map_ok(objects)
        .try_flatten_stream();
    objects
        .map(|object| object.and_then(|(object, bytes)| Ok((event(object)?, bytes))))
        .then(move |event| vouch(Arc::clone(&vm), event))
        .boxed()
}

fn event(object: Value) -> Result<Event, Fault> {
    if let Some(error) = object.get("error") {
        let status = error["code"]
            .as_u64()
            .and_then(|code| StatusCode::from_u16(code.try_into().ok()?).ok());
        return Err(Fault::Reported(
            status.unwrap_or(StatusCode::BAD_GATEWAY),
            object.to_string().into(),
        ));
    }
    let event = match object {
        Value::Object(fields) => Event::new(fields).ok(),
        _ => None,
    };
    event.ok_or(Fault::Lost(MALFORMED.into()))
}

/// What an error of llama-server's means for the client of the VM `name`, whose context is `ctx`.
pub fn failure(name: &str, status: StatusCode, body: &[u8], ctx: usize) -> Failure {
    let Failure { message, .. } = Failure::reported(status, body);
    let count = ["input (", "request ("]
        .iter()
        .find_map(|start| message.strip_prefix(start));
    if let Some(tokens) = count.and_then(|rest| rest.split_once(" tokens)")?.0.parse::<u32>().ok())
    {
        return Failure::too_long(tokens as usize, true, ctx);
    }
    if let Some(at) = message.find(GRAMMAR_TOO_COMPLEX) {
        return Failure::new(
            StatusCode::BAD_REQUEST,
            "grammar_too_complex",
            &message[at..],
        )
        .quoting(GRAMMAR_TOO_COMPLEX);
    }
    let fault = match status.as_u16() {
        400 | 413 | 501 => None,
        500 => OWN_FAULTS
            .into_iter()
            .find(|start| message.starts_with(start)),
        _ => Some(status.as_str()),
    };
    if let Some(start) = fault {
        // The rest may quote an answer, and that may be another client's.
        return Failure::vm(
            name,
            Cause::public(format!("llama-server says \"{start} …\"")),
        );
    }
    // The lines before it show the place in the template.
    let message = match message.rsplit_once("Jinja Exception: ") {
        Some((_, complaint)) => {
            format!("the model's chat template refuses the conversation: {complaint}")
        }
        None if message.ends_with("failed to parse grammar") => format!(
            "{message}; look for a mistake of syntax, a missing rule, left recursion, or nesting over 256 deep, as in a schema with that many optional properties"
        ),
        None if message.ends_with("samplers: std::exception") => {
            "the grammar or schema does not allow the words with which the prompt begins the answer"
                .into()
        }
        None => message,
    };
    Failure::bad_request(message)
        .quoting("llama-server has refused it; only the client has its words")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(status: u16, message: &str) -> Failure {
        let body = serde_json::json!({"error": {"message": message}}).to_string();
        failure("vm", status.try_into().unwrap(), body.as_bytes(), 512)
    }

    #[test]
    fn a_500_is_the_requests_fault_or_the_vms() {
        assert_eq!(
            of(500, "input (600 tokens) is too large").details.overflow,
            Some((600, 512))
        );

        let refusal = of(500, "Failed to parse messages: my secret unknown error");
        assert!(refusal.status == 400 && refusal.message.contains("secret"));
        assert!(!refusal.for_ledger().contains("secret"));

        let fault = of(500, "post_decode() failed: their secret");
        assert!(fault.status == 502 && !format!("{fault:?}").contains("secret"));
    }
}
