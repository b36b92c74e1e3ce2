//! Takes one sample from one side, on all of its servers at once.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use crate::breakdown::{Breakdown, MeterInterval};
use crate::completion::Completion;
use crate::prompts::Prompts;
use crate::samples::{Decode, FirstToken, Prompt};
use crate::side::{Request, Server};
use crate::system::GatewayThreads;
use crate::{Error, Workload};

pub struct SideSampler<'a> {
    servers: &'a [Server],
    /// The first server. Figures that are not totals are read from it.
    first_server: &'a Server,
    workload: Workload,
    gateway: &'a GatewayThreads,
    prompts: Prompts,
    /// The prompt that each client's decoding starts from. The warm-up leaves them in the cache.
    contexts: Vec<String>,
    /// A salt that sets our prompts apart from any that an earlier run left in a remote's cache.
    salt: u32,
}

impl<'a> SideSampler<'a> {
    /// A sampler of one side. `None` if there are no servers.
    pub fn new(
        servers: &'a [Server],
        workload: Workload,
        gateway: &'a GatewayThreads,
    ) -> Result<Option<Self>, Error> {
        let Some(first_server) = servers.first() else {
            return Ok(None);
        };
        let count = |text: &str| {
            Ok(first_server
                .complete(Request::one_token(text))?
                .usage
                .prompt_tokens)
        };
        let prompts = Prompts::calibrate(workload.schema, count)?;
        Ok(Some(Self {
            servers,
            first_server,
            workload,
            gateway,
            contexts: (0..workload.clients)
                .map(|client| prompts.of(workload.depth, client.into()))
                .collect(),
            prompts,
            salt: UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos(),
        }))
    }

    /// The text that each server writes when it always takes the likeliest token. Empty for a remote.
    pub fn greedy(&self) -> Result<Vec<String>, Error> {
        if !self.first_server.is_ours() {
            return Ok(Vec::new());
        }
        let prompt = self.prompts.of(0, 0);
        let answers = self.ask_all(Request {
            tokens: self.workload.tokens,
            use_cache: false,
            ..Request::one_token(&prompt)
        })?;
        Ok(answers.into_iter().map(|answer| answer.text).collect())
    }

    fn ask_all(&self, request: Request<'_>) -> Result<Vec<Completion>, Error> {
        let answers = platform::on_threads(self.servers, |server| server.complete(request))?;
        answers.into_iter().collect()
    }

    pub fn decode(&self) -> Result<Decode, Error> {
        let before = self.first_server.status()?.device;
        // Asking for the meter is work for the gateway, so its clock is read inside of that.
        let (answers, (first, cpu_first)) =
            self.stream_all(|| Ok((self.first_server.status()?.device, self.gateway.cpu_time())))?;
        let (cpu_last, last) = (self.gateway.cpu_time(), self.first_server.status()?.device);

        let wanted = self.workload.tokens;
        let counts = || answers.iter().map(|answer| answer.usage.completion_tokens);
        if let Some(written) =
            counts().find(|&written| self.first_server.is_ours() && written < wanted)
        {
            return Err(Error::EndedEarly { written, wanted });
        }
        let (tokens, seconds) = decoded(&answers)?;
        let clients = usize::from(self.workload.clients);
        let each = answers
            .chunks(clients)
            .map(|answers| decoded(answers).map(|(tokens, seconds)| tokens as f64 / seconds));
        let cpu = cpu_first
            .zip(cpu_last)
            .filter(|_| self.first_server.is_ours());
        // The bytes are those of whole requests, which no late reading can cut short.
        let written: f64 = counts().take(clients).map(f64::from).sum();
        let since = |earlier: Option<_>| Some(MeterInterval(earlier?, last?));
        Ok(Decode {
            tok_s: tokens as f64 / seconds,
            each_tok_s: each.collect::<Result<_, _>>()?,
            tokens,
            seconds,
            depth: answers[0].usage.prompt_tokens,
            cached_tokens: answers
                .iter()
                .filter_map(|answer| answer.usage.cached_tokens)
                .min(),
            gateway_ms_per_token: cpu
                .map(|(first, last)| milliseconds(last.saturating_sub(first)) / tokens as f64),
            bytes_per_token: since(before).map(|whole| whole.bytes_read() / written),
            acceptance_rate: since(before).and_then(MeterInterval::acceptance),
            breakdown: since(first).and_then(Breakdown::of),
        })
    }

    /// Runs all clients of all servers at once, and returns their answers server by server.
    /// `at_first_token` is called after the first server's first token, on this thread, so it delays no
    /// client's clock.
    fn stream_all<T>(
        &self,
        at_first_token: impl FnOnce() -> Result<T, Error>,
    ) -> Result<(Vec<Completion>, T), Error> {
        thread::scope(|scope| {
            let (tell, told) = mpsc::channel();
            let start = move |(server, client): (usize, u16)| {
                let tell = (server == 0).then(|| tell.clone());
                let request = Request {
                    schema: self.workload.schema,
                    ..Request::decode(&self.contexts[usize::from(client)], self.workload, client)
                };
                let tell = move || _ = tell.as_ref().map(|tell| tell.send(()));
                let stream = move || self.servers[server].complete_and_notify(request, tell);
                thread::Builder::new().spawn_scoped(scope, stream)
            };
            let clients = (0..self.servers.len())
                .flat_map(|server| (0..self.workload.clients).map(move |client| (server, client)))
                .map(start)
                .collect::<Result<Vec<_>, _>>()?;
            // If every client fails first, their errors follow.
            _ = told.recv();
            let reading = at_first_token();
            let answers = clients.into_iter().map(platform::join);
            Ok((answers.collect::<Result<_, _>>()?, reading?))
        })
    }

    pub fn first_token(&self) -> Result<FirstToken, Error> {
        let answer = self.first_server.complete(Request {
            schema: self.workload.schema,
            ..Request::one_token(&self.contexts[0])
        })?;
        Ok(FirstToken::of(&answer))
    }

    pub fn prompt(&self, round: u32) -> Result<Prompt, Error> {
        // A remote cannot be told to forget, so it gets new text. Our servers get the same text each
        // time, or native would be charged for copying the last prompt's state to its cache in RAM.
        let is_ours = self.first_server.is_ours();
        let variant = if is_ours { 0 } else { self.salt + round };
        let text = self.prompts.of(self.workload.prompt_tokens, variant);
        let answers = self.ask_all(Request {
            use_cache: false,
            ..Request::one_token(&text)
        })?;
        // Even new text begins with the last prompt's special tokens and template.
        let usage = answers[0].usage;
        let (all, cached) = (usage.prompt_tokens, usage.cached_tokens.unwrap_or(0));
        if cached > if is_ours { 0 } else { all / 2 } {
            return Err(Error::Cached { cached });
        }
        let tokens = all - cached;
        let seconds = span(answers.iter().map(|it| (it.sent, it.first_token)));
        Ok(Prompt {
            tok_s: f64::from(tokens) * answers.len() as f64 / seconds,
            tokens,
            seconds,
        })
    }
}

/// The tokens after each stream's first, and the seconds in which they came.
fn decoded(answers: &[Completion]) -> Result<(u64, f64), Error> {
    let later = |answer: &Completion| u64::from(answer.usage.completion_tokens.saturating_sub(1));
    let tokens = answers.iter().map(later).sum();
    let seconds = span(answers.iter().map(|it| (it.first_token, it.last_token)));
    if tokens == 0 || seconds == 0.0 {
        return Err(Error::Untimed(
            "it came all at once; raise --tokens, and turn off any proxy's buffering",
        ));
    }
    Ok((tokens, seconds))
}

/// The seconds from the earliest start to the latest end.
fn span(times: impl Iterator<Item = (Instant, Instant)>) -> f64 {
    let whole = times.reduce(|(start, end), (from, to)| (start.min(from), end.max(to)));
    whole.map_or(0.0, |(start, end)| (end - start).as_secs_f64())
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}
