//! One side of a comparison: what it is asked, and how its answers are timed.

use std::sync::{Arc, Once};
use std::time::Instant;

use gateway::Client;
use machine::Kernels;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::breakdown::Meter;
use crate::completion::{Completion, Stopwatch};
use crate::{Error, Remote, prompts};

const SEED: u32 = 1;

/// Those of one side, which work at once.
pub type Servers = Arc<[Side]>;

#[derive(Debug)]
pub enum Side {
    /// One target of a private gateway.
    Ours {
        client: Client,
        name: String,
    },
    Remote(Remote),
}

/// A row of `ps`.
#[derive(Debug, Default, Deserialize)]
pub struct Status {
    pub accel: Option<String>,
    pub kernels: Option<Kernels>,
    pub instructions: Option<String>,
    pub guest_memory_bytes: Option<u64>,
    pub pids: Vec<u32>,
    pub device: Option<Meter>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub prompt: &'a str,
    pub tokens: u32,
    /// Each of several clients keeps to a slot of its own, where its prompt stays cached.
    pub client: u16,
    pub use_cache: bool,
    pub schema: bool,
    pub temperature: f64,
}

impl<'a> Request<'a> {
    pub fn one_token(prompt: &'a str) -> Self {
        Self {
            prompt,
            tokens: 1,
            client: 0,
            use_cache: true,
            schema: false,
            temperature: 0.0,
        }
    }
}

impl Side {
    pub fn is_ours(&self) -> bool {
        matches!(self, Self::Ours { .. })
    }

    pub fn complete(&self, request: Request<'_>) -> Result<Completion, Error> {
        self.complete_and_tell(request, || {})
    }

    /// Calls `on_first_token` when that has been timed.
    pub fn complete_and_tell(
        &self,
        request: Request<'_>,
        on_first_token: impl Fn(),
    ) -> Result<Completion, Error> {
        let (body, runtime, told) = (self.body(request), runtime()?, Once::new());
        let mut watch = Stopwatch::start();
        let mut feed = |bytes: &[u8]| {
            watch.feed(bytes, Instant::now())?;
            if watch.has_token() {
                told.call_once(&on_first_token);
            }
            Ok::<_, Error>(())
        };
        match self {
            Self::Ours { client, .. } => runtime.block_on(client.complete(&body, &mut feed))?,
            Self::Remote(remote) => remote.stream(&body, feed)?,
        }
        watch.finish()
    }

    /// Times nothing, and hangs up when `goes_on` says no. That is asked as each piece of the answer
    /// comes. A remote is not asked for anything.
    pub fn stream_while(
        &self,
        request: Request<'_>,
        mut goes_on: impl FnMut() -> bool,
    ) -> Result<(), Error> {
        let Self::Ours { client, .. } = self else {
            return Ok(());
        };
        let (body, runtime) = (self.body(request), runtime()?);
        // An error without a cause is our own hang-up.
        let each = |_: &[u8]| if goes_on() { Ok(()) } else { Err(None) };
        let ended: Result<(), Option<gateway::Error>> =
            runtime.block_on(client.complete(&body, each));
        match ended {
            Err(Some(cause)) => Err(cause.into()),
            _ => Ok(()),
        }
    }

    fn body(&self, request: Request<'_>) -> Value {
        let mut body = json!({
            "prompt": request.prompt,
            "max_tokens": request.tokens,
            "seed": SEED + u32::from(request.client),
            "temperature": request.temperature,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        match self {
            Self::Ours { name, .. } => {
                body["model"] = name.as_str().into();
                // The server refuses it under a grammar, which has to rule the end out by itself.
                body["ignore_eos"] = (!request.schema).into();
                body["id_slot"] = request.client.into();
                body["cache_prompt"] = request.use_cache.into();
                if request.schema {
                    body["json_schema"] = prompts::schema(request.tokens);
                }
            }
            // Strict servers refuse fields that they do not know.
            Self::Remote(remote) => {
                if let Some(model) = &remote.model {
                    body["model"] = model.as_str().into();
                }
            }
        }
        body
    }

    /// Empty for a remote.
    pub fn status(&self) -> Result<Status, Error> {
        let Self::Ours { client, name } = self else {
            return Ok(Status::default());
        };
        let rows = runtime()?.block_on(client.vms())?;
        let row = rows.into_iter().rfind(|row| row["name"] == name.as_str());
        Ok(Status::deserialize(row.unwrap_or_default()).unwrap_or_default())
    }
}

/// One for the calling thread, so that a client's work never counts as the gateway's.
fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()
}
