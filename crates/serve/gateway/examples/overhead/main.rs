//! Measures the gateway's overhead: the time added to a request and to each token, and memory for many streams.
//!
//! The gateway has a key, the ledger and its log in a file, and is in front of a server that does no work: first as
//! the remote of a real `nearmetal serve`, and then in place of a VM's llama-server. The same client also asks that
//! server directly, in turn. It fails if a target is missed.

mod stand_in;

use std::convert::Infallible;
use std::fs::File;
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use axum::body::Body;
use axum::http::Request;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use rustix::process::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};
use tokio::net::{TcpListener, UnixListener};

const ROUNDS: usize = 1000;
const STREAMS: usize = 500;
const MAX_ADDED_MS: f64 = 1.0;
const MAX_MEGABYTES: f64 = 100.0;

/// The clock's origin. The remote and the client are in this one process, and so share a clock.
static START: LazyLock<Instant> = LazyLock::new(Instant::now);

fn now_ms() -> f64 {
    START.elapsed().as_secs_f64() * 1e3
}

/// The mock server. Each token has the time at which it was sent, and is about as long as llama-server's.
/// The seed is the time between tokens.
async fn mock(Json(request): Json<Value>) -> Response {
    let tokens = request["max_tokens"]
        .as_u64()
        .or(request["n_predict"].as_u64())
        .unwrap_or_default();
    let timings = json!({"cache_n": 999, "prompt_n": 1, "predicted_n": tokens, "predicted_ms": 0});
    let choice = json!({"finish_reason": "stop", "index": 0, "message": {"content": "a"}});
    let usage = json!({"prompt_tokens": 1000, "completion_tokens": tokens});
    let last = json!({"choices": [choice], "usage": usage, "timings": timings});
    if request["stream"] != true {
        return Json(last).into_response();
    }
    let gap = Duration::from_millis(request["seed"].as_u64().unwrap_or_default());
    let events = stream::iter(0..tokens).then(move |number| async move {
        if number > 0 {
            tokio::time::sleep(gap).await;
        }
        let choice = json!({"finish_reason": null, "index": 0, "delta": {"content": " word"}});
        let event = json!({"choices": [choice], "id": "x".repeat(130), "sent_ms": now_ms()});
        format!("data: {event}\n\n")
    });
    let end = format!("data: {last}\n\ndata: [DONE]\n\n");
    let body = Body::from_stream(events.chain(stream::iter([end])).map(Ok::<_, Infallible>));
    ([(CONTENT_TYPE, "text/event-stream")], body).into_response()
}

struct Gateway {
    process: Child,
    address: SocketAddr,
    key: String,
}

impl Gateway {
    /// Starts a gateway with the remote `mock`, or else with the stand-ins for VMs.
    fn start(home: &Path, remote: Option<SocketAddr>) -> Result<Self> {
        let binary = std::env::current_exe()?.with_file_name("../nearmetal");
        let nearmetal = |words: &str| {
            let mut command = Command::new(&binary);
            command.args(words.split(' ')).env("NEARMETAL_HOME", home);
            command
        };
        let key = nearmetal("key add bench")
            .output()
            .context("run `cargo build --release` first")?;
        let mut serve = Command::new(std::env::current_exe()?);
        serve.arg(home);
        if let Some(remote) = remote {
            ensure!(
                nearmetal(&format!("remote add mock --url http://{remote} --model m"))
                    .output()?
                    .status
                    .success()
            );
            serve = nearmetal("serve mock --listen 0");
        }
        let log = home.join("log");
        let mut process = serve.stderr(File::create(&log)?).spawn()?;
        let address = loop {
            let text = std::fs::read_to_string(&log)?;
            match text
                .split_once("Serving on http://")
                .and_then(|(_, rest)| rest.split_once('/'))
            {
                Some((address, _)) => break address.parse()?,
                None => ensure!(
                    process.try_wait()?.is_none(),
                    "the gateway did not start: {text}"
                ),
            }
            std::thread::sleep(Duration::from_millis(10));
        };
        Ok(Self {
            process,
            address,
            key: String::from_utf8(key.stdout)?.trim().into(),
        })
    }

    /// The gateway's peak resident memory.
    fn peak_megabytes(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        let peak = peak.context("no VmHWM")?.trim_end_matches("kB");
        let kibibytes: f64 = peak.trim().parse()?;
        Ok(kibibytes * 1024.0 / 1e6)
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        drop(self.process.kill().and_then(|()| self.process.wait()));
    }
}

struct Client {
    pool: net::Client,
    url: String,
    key: String,
    model: &'static str,
}

/// One answer's times, by [`now_ms`].
struct Times {
    asked: f64,
    /// When each token was sent, and when it came.
    tokens: Vec<(f64, f64)>,
    done: f64,
}

impl Client {
    fn new(address: SocketAddr, key: &str, model: &'static str) -> Self {
        let (url, key) = (format!("http://{address}/v1/chat/completions"), key.into());
        Self {
            pool: net::Client::new(net::Proxy::ForTls),
            url,
            key,
            model,
        }
    }

    /// Sends one request. With no tokens, the answer is not streamed.
    async fn ask(&self, tokens: usize, gap_ms: u64) -> Result<Times> {
        let messages = [json!({"role": "user", "content": "word ".repeat(1000)})];
        let body = json!({
            "model": self.model, "messages": messages, "stream": tokens > 0, "max_tokens": tokens, "seed": gap_ms,
        });
        let request = Request::post(&self.url)
            .header(CONTENT_TYPE, "application/json")
            .header(AUTHORIZATION, format!("Bearer {}", self.key))
            .body(body.to_string().into())?;
        let asked = now_ms();
        let mut response = self.pool.send(request).await.map_err(anyhow::Error::msg)?;
        let status = response.status();
        ensure!(status == 200, "the answer is {status}");
        let mut times = Vec::new();
        while let Some(frame) = response.frame().await {
            let (came, data) = (now_ms(), frame?.into_data().unwrap_or_default());
            let stamps = std::str::from_utf8(&data)?.split("\"sent_ms\":").skip(1);
            times.extend(
                stamps
                    .filter_map(|rest| Some((rest.split([',', '}']).next()?.parse().ok()?, came))),
            );
        }
        let count = times.len();
        ensure!(count == tokens, "{count} of {tokens} tokens came");
        Ok(Times {
            asked,
            tokens: times,
            done: now_ms(),
        })
    }
}

/// Prints the medians, and returns the most that the gateway adds to one.
async fn latency(clients: [Client; 2]) -> Result<f64> {
    let mut samples = [(); 3].map(|()| [Vec::new(), Vec::new()]);
    for _ in 0..ROUNDS {
        for (side, client) in clients.iter().enumerate() {
            let (whole, stream) = (client.ask(0, 0).await?, client.ask(3, 2).await?);
            let (sent, came) = stream.tokens[1];
            samples[0][side].push(whole.done - whole.asked);
            samples[1][side].push(stream.tokens[0].1 - stream.asked);
            samples[2][side].push(came - sent);
        }
    }
    println!("median of {ROUNDS}, ms   direct  gateway    added");
    let mut most = 0.0;
    let names = ["whole answer", "first token", "later token"];
    for (name, sides) in names.iter().zip(samples) {
        let [direct, through] = sides.map(|mut times: Vec<f64>| {
            times.sort_by(f64::total_cmp);
            times[ROUNDS / 2]
        });
        let added = through - direct;
        println!("{name:18} {direct:8.3} {through:8.3} {added:8.3}");
        most = f64::max(most, added);
    }
    Ok(most)
}

async fn memory(gateway: &Gateway, model: &'static str) -> Result<f64> {
    let before = gateway.peak_megabytes()?;
    let clients =
        Vec::from_iter((0..STREAMS).map(|_| Client::new(gateway.address, &gateway.key, model)));
    let streams = try_join_all(clients.iter().map(|client| client.ask(100, 100))).await?;
    let last_begun = streams
        .iter()
        .map(|times| times.tokens[0].1)
        .fold(0.0, f64::max);
    ensure!(
        streams.iter().all(|times| times.done > last_begun),
        "the streams were not all open at once"
    );
    let peak = gateway.peak_megabytes()?;
    println!(
        "peak memory: {peak:.1} MB with {STREAMS} streams of 10 tok/s, {before:.1} MB before them"
    );
    Ok(peak)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    if let Some(home) = std::env::args_os().nth(1) {
        return stand_in::serve(home.as_ref()).await;
    }
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    setrlimit(Resource::Nofile, descriptors)?;

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let direct = listener.local_addr()?;
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    tokio::spawn(axum::serve(listener, Router::new().fallback(mock)).into_future());

    let [(usual, _), (wide, _)] = stand_in::VMS;
    let (mut added, mut megabytes) = (0.0, 0.0);
    for (title, remote, [one, many]) in [
        ("A remote", Some(direct), ["mock"; 2]),
        ("A VM", None, [usual, wide]),
    ] {
        println!("{title}");
        let home = tempfile::tempdir()?;
        let engine = UnixListener::bind(home.path().join(stand_in::SOCKET))?;
        tokio::spawn(axum::serve(engine, Router::new().fallback(mock)).into_future());
        let gateway = Gateway::start(home.path(), remote)?;
        let connect = |address| Client::new(address, &gateway.key, one);
        added = f64::max(
            added,
            latency([connect(direct), connect(gateway.address)]).await?,
        );
        megabytes = f64::max(megabytes, memory(&gateway, many).await?);
    }
    ensure!(
        added < MAX_ADDED_MS,
        "the target is under {MAX_ADDED_MS} ms"
    );
    ensure!(
        megabytes < MAX_MEGABYTES,
        "the target is under {MAX_MEGABYTES} MB"
    );
    Ok(())
}
