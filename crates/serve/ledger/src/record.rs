use std::time::{Duration, SystemTime};

/// The limit at which a name is truncated, so that no caller can fill the disk through a header.
const MAX_NAME_CHARS: usize = 200;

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

/// One request. A name that is not known is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub started: SystemTime,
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
    /// The HTTP status.
    pub status: u16,
    pub outcome: Outcome,
}

impl Record {
    /// A successful request, of which only the start time is known yet.
    pub fn new(started: SystemTime) -> Self {
        Self {
            started,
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
            status: 200,
            outcome: Outcome::Ok,
        }
    }

    /// The record, with its names and counts cut to what the ledger stores.
    pub fn bounded(mut self) -> Self {
        for name in [
            &mut self.client,
            &mut self.tag,
            &mut self.target,
            &mut self.vm,
            &mut self.model,
            &mut self.route,
        ] {
            if let Some((end, _)) = name.char_indices().nth(MAX_NAME_CHARS) {
                *name = name[..end].into();
            }
        }
        self.input_tokens = self.input_tokens.min(MAX_TOKENS);
        self.cached_tokens = self.cached_tokens.min(self.input_tokens);
        self.output_tokens = self.output_tokens.min(MAX_TOKENS);
        self
    }
}
