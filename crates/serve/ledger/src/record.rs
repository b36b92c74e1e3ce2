use std::time::{Duration, SystemTime};

use strum::VariantArray;

/// The limit at which a name is truncated, so that no caller can fill the disk through a header.
const MAX_NAME_CHARS: usize = 200;
const MAX_ERROR_CHARS: usize = 500;
const MAX_CAUSE_CHARS: usize = 2000;

/// The cap on the token counts that a guest reports. It exceeds any context, and bounds the sums.
const MAX_TOKENS: u64 = u32::MAX as u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "lowercase", const_into_str)]
pub enum Outcome {
    Ok,
    /// The client left before the end.
    Cancelled,
    /// The request was over a limit, or not valid.
    Refused,
    /// The VM or the remote was at fault.
    Failed,
}

impl Outcome {
    /// The outcome with this name in the ledger. An unknown name counts as a failure.
    pub(crate) fn from_stored(name: &str) -> Self {
        let mut known = Self::VARIANTS.iter().copied();
        (known.find(|outcome| outcome.into_str() == name)).unwrap_or(Self::Failed)
    }
}

/// Where a request's time went. A part that was not measured is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Times {
    /// The wait in the queue.
    pub queue: Option<Duration>,
    /// The wait for the VM to start.
    pub start: Option<Duration>,
    /// The time on the prompt.
    pub prompt: Option<Duration>,
    /// The time decoding.
    pub decode: Option<Duration>,
}

/// One request. A name that is not known is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub started: SystemTime,
    /// The `X-Request-Id`: the caller's own, which need not be unique, or one that the gateway made.
    pub id: String,
    /// The host that answered. Only a ledger on PostgreSQL has it, and sets it itself.
    pub host: String,
    pub client: String,
    /// The client's own label, such as the MCP server or the tool.
    pub tag: String,
    /// The target that the client asked for.
    pub target: String,
    /// The VM or the remote that answered.
    pub vm: String,
    pub remote: bool,
    pub model: String,
    pub route: String,
    /// The input tokens, including cached ones.
    pub input_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub first_token: Option<Duration>,
    pub duration: Duration,
    /// The device's time, measured on the host.
    pub device: Option<Duration>,
    pub times: Times,
    /// The HTTP status.
    pub status: u16,
    pub outcome: Outcome,
    /// The error's code and message, which the request's own client may see. Empty if none.
    pub error: String,
    /// The VM's log line or the host path behind the error, which only admins may see.
    pub cause: String,
}

impl Record {
    /// A successful request, of which only the start time is known yet.
    pub fn new(started: SystemTime) -> Self {
        Self {
            started,
            id: String::new(),
            host: String::new(),
            client: String::new(),
            tag: String::new(),
            target: String::new(),
            vm: String::new(),
            remote: false,
            model: String::new(),
            route: String::new(),
            input_tokens: 0,
            cached_tokens: 0,
            output_tokens: 0,
            first_token: None,
            duration: Duration::ZERO,
            device: None,
            times: Times::default(),
            status: 200,
            outcome: Outcome::Ok,
            error: String::new(),
            cause: String::new(),
        }
    }

    /// The record, with its texts and counts cut to what the ledger stores.
    pub fn bounded(mut self) -> Self {
        for name in [
            &mut self.id,
            &mut self.client,
            &mut self.tag,
            &mut self.target,
            &mut self.vm,
            &mut self.model,
            &mut self.route,
        ] {
            bound(name, MAX_NAME_CHARS);
        }
        bound(&mut self.error, MAX_ERROR_CHARS);
        bound(&mut self.cause, MAX_CAUSE_CHARS);
        self.input_tokens = self.input_tokens.min(MAX_TOKENS);
        self.cached_tokens = self.cached_tokens.min(self.input_tokens);
        self.output_tokens = self.output_tokens.min(MAX_TOKENS);
        self
    }
}

/// `text` without NUL, which PostgreSQL cannot store.
pub fn storable(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}

/// Makes `text` storable, cuts it to `max_chars`, and frees the memory of the rest.
fn bound(text: &mut String, max_chars: usize) {
    if let Some((end, _)) = text.char_indices().nth(max_chars) {
        *text = text[..end].into();
    }
    if text.contains('\0') {
        *text = storable(text);
    }
}
