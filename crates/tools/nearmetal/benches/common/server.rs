//! A running `nearmetal serve` or native llama-server, and answers from its HTTP port, timed as they come.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::home::Home;

/// The longest that a request may take. A long prompt on a small CPU is silent for minutes.
const TIMEOUT: Duration = Duration::from_secs(60 * 60);

/// A running gateway or native server. Dropping it stops that, and a gateway's VMs.
pub struct Server {
    process: Child,
    address: String,
    pub spawned: Instant,
}

pub struct Answer {
    pub sent: Instant,
    /// The arrival time of each token. There is at least one.
    pub tokens: Vec<Instant>,
    pub text: String,
    /// The server's counts, which are zero after a hang-up.
    pub usage: api::Usage,
}

impl Answer {
    pub fn seconds_to_first_token(&self, from: Instant) -> f64 {
        (self.tokens[0] - from).as_secs_f64()
    }
}

impl Server {
    /// Starts a gateway, and returns once the targets among `words` serve.
    pub fn start(home: &Home, words: &str) -> Result<Self> {
        let command = home.command(&format!("serve --listen 127.0.0.1:0 {words}"));
        Self::spawn(command, "Serving on http://")
    }

    /// Starts the `engine`'s llama-server as its own users do, and returns once it serves.
    pub fn native(engine: &Path, model: &Path, flags: &[&OsStr]) -> Result<Self> {
        let mut command = Command::new(engine.join("llama-server"));
        command.env("LD_LIBRARY_PATH", engine).stdout(Stdio::null());
        command
            .args(["--port", "0", "--model"])
            .arg(model)
            .args(flags);
        Self::spawn(command, "listening on http://")
    }

    /// Runs `command`, and waits for the line of its log in which the address follows `ready`.
    fn spawn(mut command: Command, ready: &str) -> Result<Self> {
        let spawned = Instant::now();
        let mut server = Self {
            process: command.stderr(Stdio::piped()).spawn()?,
            address: String::new(),
            spawned,
        };
        let mut log = BufReader::new(server.process.stderr.take().context("no stderr")?);
        let mut said = String::new();
        server.address = loop {
            ensure!(log.read_line(&mut said)? > 0, "the server ended: {said}");
            let rest = said.split_once(ready);
            if let Some((address, _)) = rest.and_then(|(_, rest)| rest.split_once(['/', '\n'])) {
                break address.to_owned();
            }
        };
        // A full pipe would block the gateway.
        thread::spawn(move || io::copy(&mut log, &mut io::sink()));
        Ok(server)
    }

    pub fn ask(&self, target: &str, prompt: &str, tokens: u32) -> Result<Answer> {
        self.ask_while(target, prompt, tokens, || true)
    }

    /// Streams an answer. Calls `goes_on` after each token, and hangs up when it returns false.
    pub fn ask_while(
        &self,
        target: &str,
        prompt: &str,
        tokens: u32,
        goes_on: impl FnMut() -> bool,
    ) -> Result<Answer> {
        self.stream(request(target, prompt, tokens), goes_on)
    }

    pub fn ask_greedy(&self, target: &str, prompt: &str, tokens: u32) -> Result<Answer> {
        let mut body = request(target, prompt, tokens);
        body["temperature"] = 0.into();
        self.stream(body, || true)
    }

    fn stream(&self, body: Value, mut goes_on: impl FnMut() -> bool) -> Result<Answer> {
        let target = &body["model"];
        let mut answer = Answer {
            sent: Instant::now(),
            tokens: Vec::new(),
            text: String::new(),
            usage: api::Usage::default(),
        };
        let request = net::http::Request::post(format!("http://{}/v1/completions", self.address));
        let request = request.body(body.to_string().into())?;
        let stream = async {
            let response = net::Client::new(net::Proxy::ForTls).send(request).await;
            let response = response.map_err(anyhow::Error::msg)?;
            let status = response.status();
            ensure!(status == 200, "{target} answered {status}");
            let mut chunks = api::Chunks::new(response.into_body());
            while let Some(chunk) = chunks.next().await? {
                answer.usage = chunk.usage.unwrap_or(answer.usage);
                answer.text += &chunk.text;
                if chunk.is_token(answer.tokens.is_empty()) {
                    answer.tokens.push(chunk.received);
                    if !goes_on() {
                        break;
                    }
                }
            }
            Ok(())
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.block_on(async { tokio::time::timeout(TIMEOUT, stream).await? })?;
        ensure!(!answer.tokens.is_empty(), "{target} streamed no token");
        Ok(answer)
    }
}

fn request(target: &str, prompt: &str, tokens: u32) -> Value {
    json!({
        "model": target,
        "prompt": prompt,
        "max_tokens": tokens,
        "ignore_eos": true,
        "seed": 1,
        "stream": true,
        "stream_options": {"include_usage": true},
    })
}

impl Drop for Server {
    fn drop(&mut self) {
        // The standard library has only SIGKILL, after which the VMs would end during the next sample.
        let ask = format!("kill {}", self.process.id());
        let asked = Command::new("sh").args(["-c", &ask]).status();
        if !asked.is_ok_and(|status| status.success()) {
            _ = self.process.kill();
        }
        _ = self.process.wait();
    }
}
