//! A running `nearmetal serve`, and answers from its HTTP port, timed as they come.

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::home::Home;

/// A long prompt on a small CPU is silent for minutes.
const STALL: Duration = Duration::from_secs(20 * 60);

/// Dropping it stops the gateway and its VMs.
pub struct Server {
    process: Child,
    address: String,
    pub spawned: Instant,
}

pub struct Answer {
    pub sent: Instant,
    /// When each token came. There is at least one.
    pub tokens: Vec<Instant>,
    /// The server's counts; null after a hang-up.
    pub usage: Value,
}

impl Answer {
    pub fn seconds_to_first_token(&self, from: Instant) -> f64 {
        (self.tokens[0] - from).as_secs_f64()
    }
}

impl Server {
    /// Returns once the targets among `words` serve.
    pub fn start(home: &Home, words: &str) -> Result<Self> {
        let mut command = home.command(&format!("serve --listen 127.0.0.1:0 {words}"));
        let spawned = Instant::now();
        let mut server = Self {
            process: command.stderr(Stdio::piped()).spawn()?,
            address: String::new(),
            spawned,
        };
        let mut log = BufReader::new(server.process.stderr.take().context("no stderr")?);
        let mut said = String::new();
        server.address = loop {
            ensure!(log.read_line(&mut said)? > 0, "`serve` ended: {said}");
            let rest = said.split_once("Serving on http://");
            if let Some((address, _)) = rest.and_then(|(_, rest)| rest.split_once('/')) {
                break address.to_owned();
            }
        };
        // A full pipe would stop it.
        thread::spawn(move || io::copy(&mut log, &mut io::sink()));
        Ok(server)
    }

    pub fn ask(&self, target: &str, prompt: &str, tokens: u32) -> Result<Answer> {
        self.ask_while(target, prompt, tokens, || true)
    }

    /// Hangs up when `goes_on` says no, which is asked after each token.
    pub fn ask_while(
        &self,
        target: &str,
        prompt: &str,
        tokens: u32,
        mut goes_on: impl FnMut() -> bool,
    ) -> Result<Answer> {
        let body = json!({
            "model": target,
            "prompt": prompt,
            "max_tokens": tokens,
            "ignore_eos": true,
            "seed": 1,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        let mut answer = Answer {
            sent: Instant::now(),
            tokens: Vec::new(),
            usage: Value::Null,
        };
        for line in self.post(&body.to_string())?.lines() {
            let (line, now) = (line?, Instant::now());
            // The last event is not JSON.
            let data = line.strip_prefix("data:").unwrap_or_default();
            let event: Value = serde_json::from_str(data).unwrap_or_default();
            ensure!(event["error"].is_null(), "{target} failed: {event}");
            if event["usage"].is_object() {
                answer.usage = event["usage"].clone();
            }
            if is_token(&event["choices"][0], answer.tokens.is_empty()) {
                answer.tokens.push(now);
                if !goes_on() {
                    break;
                }
            }
        }
        ensure!(!answer.tokens.is_empty(), "{target} streamed no token");
        Ok(answer)
    }

    /// The response, after its status line. HTTP/1.0 has no chunks, so its body is the events alone.
    fn post(&self, body: &str) -> Result<BufReader<TcpStream>> {
        let (address, length) = (self.address.as_str(), body.len());
        let request = format!(
            "POST /v1/completions HTTP/1.0\r\nHost: {address}\r\nContent-Type: application/json\r\n\
             Content-Length: {length}\r\n\r\n{body}"
        );
        let mut stream = TcpStream::connect(address)?;
        stream.set_read_timeout(Some(STALL))?;
        stream.write_all(request.as_bytes())?;
        let (mut response, mut status) = (BufReader::new(stream), String::new());
        response.read_line(&mut status)?;
        if status.split(' ').nth(1) != Some("200") {
            let rest = io::read_to_string(response)?;
            bail!("the gateway answered {status}{rest}");
        }
        Ok(response)
    }
}

/// Some tokens have no text. Neither have the events that open and close a stream, though a stream
/// that closes without any has computed a token too.
fn is_token(choice: &Value, is_first: bool) -> bool {
    let has_text = choice["text"].as_str().is_some_and(|text| !text.is_empty());
    let is_end = !choice["finish_reason"].is_null();
    has_text || (choice.is_object() && is_end == is_first)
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
