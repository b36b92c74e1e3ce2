//! The servers of one side of a comparison: their requests, and the timing of their answers.

use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use api::{Chunk, Client, Message, Role};
use fleet::Status;
use serde_json::{Value, json};

use crate::completion::{Completion, Stopwatch, quote};
use crate::{Error, Remote, Workload, prompts};

/// The longest that one request may take. A long prompt on a small CPU is silent for many minutes.
const TIMEOUT: Duration = Duration::from_secs(3 * 3600);
const SEED: u32 = 1;

/// The servers of one side, which work at once.
pub type Servers = Arc<[Server]>;

#[derive(Debug)]
pub enum Server {
    /// A clone in this process's fleet.
    Ours {
        client: Client,
        name: String,
    },
    Remote(Remote),
}

#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub prompt: &'a str,
    /// With a system prompt the request is a chat, in which `prompt` is the user's message.
    pub system: Option<&'a str>,
    pub tokens: u32,
    /// The client's number, which is added to the seed.
    pub client: u16,
    pub use_cache: bool,
    pub schema: bool,
    pub temperature: f64,
}

impl<'a> Request<'a> {
    pub fn one_token(prompt: &'a str) -> Self {
        Self {
            prompt,
            system: None,
            tokens: 1,
            client: 0,
            use_cache: true,
            schema: false,
            temperature: 0.0,
        }
    }

    /// The request with which one client of `workload` decodes, without a schema.
    pub fn decode(prompt: &'a str, workload: Workload, client: u16) -> Self {
        Self {
            tokens: workload.tokens,
            client,
            temperature: workload.temperature,
            ..Self::one_token(prompt)
        }
    }
}

impl Server {
    pub fn is_ours(&self) -> bool {
        matches!(self, Self::Ours { .. })
    }

    pub fn complete(&self, request: Request<'_>) -> Result<Completion, Error> {
        self.complete_and_notify(request, || {})
    }

    /// Runs a request, and calls `on_first_token` once the first token has been timed.
    pub fn complete_and_notify(
        &self,
        request: Request<'_>,
        on_first_token: impl Fn(),
    ) -> Result<Completion, Error> {
        let (mut watch, told) = (Stopwatch::default(), Once::new());
        let sent = self.stream_while(request, |chunk| {
            watch.feed(chunk);
            if watch.tokens.is_some() {
                told.call_once(&on_first_token);
            }
            true
        })?;
        watch.finish(sent)
    }

    /// Hands `goes_on` each chunk, and hangs up when it returns false. Returns the time at which the
    /// request was sent.
    pub fn stream_while(
        &self,
        request: Request<'_>,
        mut goes_on: impl FnMut(&Chunk) -> bool,
    ) -> Result<Instant, Error> {
        let body = self.body(request);
        let path = request
            .system
            .map_or("/v1/completions", |_| "/v1/chat/completions");
        block_on(async {
            let sent = Instant::now();
            let mut chunks = match self {
                Self::Ours { client, .. } => client.stream(path, &body).await?,
                Self::Remote(remote) => remote.stream(&body).await?,
            };
            loop {
                match chunks.next().await {
                    Ok(Some(chunk)) if goes_on(&chunk) => {}
                    // If the answer is not a stream, the stopwatch says what is missing.
                    Ok(_) => return Ok(sent),
                    Err(error) => return Err(Error::Interrupted(quote(&error.to_string()))),
                }
            }
        })
    }

    fn body(&self, request: Request<'_>) -> Value {
        let mut body = json!({
            "max_tokens": request.tokens,
            "seed": SEED + u32::from(request.client),
            "temperature": request.temperature,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        match request.system {
            None => body["prompt"] = request.prompt.into(),
            Some(system) => {
                body["messages"] = json!([
                    Message::new(Role::System, system),
                    Message::new(Role::User, request.prompt)
                ]);
            }
        }
        match self {
            Self::Ours { name, .. } => {
                body["model"] = name.as_str().into();
                // The server refuses `ignore_eos` under a grammar, which has to rule the end out by itself.
                body["ignore_eos"] = (!request.schema).into();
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

    /// Sends a request that is not streamed.
    pub fn post(&self, path: &str, mut body: Value) -> Result<Value, Error> {
        let Self::Ours { client, name } = self else {
            return Err(Error::Untimed("only completions are sent to an endpoint"));
        };
        body["model"] = name.as_str().into();
        block_on(async { Ok(client.post(path, &body).await?) })
    }

    /// The row of `ps`, which is empty for a remote.
    pub fn status(&self) -> Result<Status, Error> {
        let Self::Ours { client, name } = self else {
            return Ok(Status::default());
        };
        let mut rows = block_on(async { Ok(client.vms().await?) })?.into_iter();
        Ok(rows.rfind(|row| row.name == *name).unwrap_or_default())
    }
}

/// Runs a request on the calling thread, so that a client's work never counts as the gateway's.
pub fn block_on<T>(request: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let done = runtime.block_on(async { tokio::time::timeout(TIMEOUT, request).await });
    done.unwrap_or(Err(Error::Untimed("it took over three hours")))
}
