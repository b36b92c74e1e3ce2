//! Measures how named VMs behind one gateway share this host.
//!
//!     cargo bench --bench sharing -- MODEL [SMALL_MODEL] [ledger] [shares] [bandwidth] [pause] [crowd]

mod common;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use common::call::{BenchArgs, locate};
use common::figures::{self, ratios, row};
use common::home::{Home, MODEL, number};
use common::server::{Answer, Server};
use common::{LONG_PROMPT_TOKENS, SHORT_PROMPT_TOKENS, interleave, prompt, wait_until};

const USAGE: &str = "cargo bench --bench sharing -- MODEL [SMALL_MODEL]";
const PARTS: [&str; 5] = ["ledger", "shares", "bandwidth", "pause", "crowd"];
const DEFAULT_SMALL_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const SMALL: &str = "small";
const CROWD: usize = 16;

const ROUNDS: usize = 3;
const ANSWER_TOKENS: u32 = 16;
/// A stream's length. It is nearly all of a context, so that a stream seldom has to begin again.
const STREAM_TOKENS: u32 = 4000;
/// The window in which shares are measured. Counts move by whole tokens, so it must hold a few dozen of
/// the slowest VM's.
const SHARES_WINDOW: Duration = Duration::from_secs(8);
const WINDOW: Duration = Duration::from_secs(5);

fn main() -> Result<()> {
    let call = BenchArgs::read(USAGE, 2, &PARTS)?;
    let home = Home::new(&locate(&call.models[0])?, "")?;
    if call.wants("crowd") {
        let small = call.models.get(1).map(String::as_str);
        home.add(&locate(small.unwrap_or(DEFAULT_SMALL_MODEL))?, SMALL)?;
    }
    let server = Server::start(&home, "")?;
    figures::head();
    // The ledger comes first, while it is empty.
    let parts: [Part; 5] = [ledger, shares, bandwidth, pause, crowd];
    for (name, part) in PARTS.into_iter().zip(parts) {
        if call.wants(name) {
            part(&home, &server)?;
            for vm in home.rows("ps")? {
                home.remove(vm["name"].as_str().context("a VM has no name")?)?;
            }
        }
    }
    Ok(())
}

type Part = fn(&Home, &Server) -> Result<()>;

fn ledger(home: &Home, server: &Server) -> Result<()> {
    let vms = start_many(home, MODEL, 4)?;
    let sum = |words: &str, pointer: &str| -> Result<f64> {
        home.rows(words)?.iter().map(|it| number(it, pointer)).sum()
    };
    let (mut charged, mut worked) = (Vec::new(), Vec::new());
    let (mut requests, mut in_ledger) = (0.0, 0.0);
    for round in 0..ROUNDS {
        let before = sum("ps", "/device_seconds")?;
        requests += ask_all(server, &vms, round)?.len() as f64;
        wait_until("the ledger has every request", || {
            Ok(sum("usage --by client", "/requests")? >= requests)
        })?;
        worked.push(sum("ps", "/device_seconds")? - before);
        let total = sum("usage --by client", "/device_seconds")?;
        charged.push(total - in_ledger);
        in_ledger = total;
    }
    let share = ratios(&charged, &worked);
    row("device time of 4 busy VMs: in the ledger, s", 3, charged);
    row("device time of 4 busy VMs: in `ps`, s", 3, worked);
    row("ledger over devices", 3, share);
    Ok(())
}

fn shares(home: &Home, server: &Server) -> Result<()> {
    start(home, "three", MODEL, "--shares 3")?;
    start(home, "one", MODEL, "--shares 1")?;
    let (mut three, mut one) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let (tokens, window) = while_streaming(server, &["three", "one"], || {
            let start = Instant::now();
            thread::sleep(SHARES_WINDOW);
            Ok(start..start + SHARES_WINDOW)
        })?;
        let speed = |times: &[Instant]| {
            let count = times.iter().filter(|&time| window.contains(time)).count();
            count as f64 / SHARES_WINDOW.as_secs_f64()
        };
        three.push(speed(&tokens[0]));
        one.push(speed(&tokens[1]));
    }
    let ratio = ratios(&three, &one);
    row("`--shares 3`, tok/s", 2, three);
    row("`--shares 1` beside it, tok/s", 2, one);
    row("the first over the second", 2, ratio);
    Ok(())
}

fn bandwidth(home: &Home, server: &Server) -> Result<()> {
    let gb_per_s = |vm: &str| -> Result<f64> {
        let reading = || -> Result<(f64, Instant)> {
            let bytes = number(&home.status(vm)?, "/device/bytes_read")?;
            Ok((bytes, Instant::now()))
        };
        let (_, rate) = while_streaming(server, &[vm], || {
            let (before, start) = reading()?;
            thread::sleep(WINDOW);
            let (after, end) = reading()?;
            Ok((after - before) / 1e9 / (end - start).as_secs_f64())
        })?;
        Ok(rate)
    };
    start(home, "free", MODEL, "")?;
    let limit = gb_per_s("free")? / 2.0;
    let setting = format!("--bandwidth-limit {limit}GB/s");
    start(home, "limited", MODEL, &setting)?;
    let [free, limited] = interleave(ROUNDS, ["free", "limited"], |vm, _| gb_per_s(vm))?;
    let share = Vec::from_iter(limited.iter().map(|rate| rate / limit));
    row("read without a limit, GB/s", 2, free);
    row("the limit, GB/s", 2, [limit]);
    row("read under it, GB/s", 2, limited);
    row("that over the limit", 3, share);
    Ok(())
}

/// Measures a stream's pauses beside a long prompt. There is one round, which holds hundreds of pauses
/// and takes minutes on a small CPU.
fn pause(home: &Home, server: &Server) -> Result<()> {
    start(home, "stream", MODEL, "")?;
    start(home, "reader", MODEL, "")?;
    let (tokens, read) = while_streaming(server, &["stream"], || {
        thread::sleep(WINDOW);
        server.ask("reader", &prompt(LONG_PROMPT_TOKENS, 0), 1)
    })?;
    let (mut alone, mut beside) = (Vec::new(), Vec::new());
    for pair in tokens[0].windows(2) {
        let ms = (pair[1] - pair[0]).as_secs_f64() * 1000.0;
        if pair[1] < read.sent {
            alone.push(ms);
        } else if pair[0] < read.tokens[0] {
            beside.push(ms);
        }
    }
    let longest = beside.iter().copied().reduce(f64::max);
    let length = f64::from(read.usage.prompt_tokens);
    let seconds = read.seconds_to_first_token(read.sent);
    row("a stream's pauses, alone, ms", 0, alone);
    row("its pauses beside a long prompt, ms", 0, beside);
    row("the longest of those, ms", 0, longest);
    row("that prompt, tokens", 0, [length]);
    row("that prompt, s", 1, [seconds]);
    Ok(())
}

fn crowd(home: &Home, server: &Server) -> Result<()> {
    let vms = start_many(home, SMALL, CROWD)?;
    let (mut answered, mut waits, mut speeds) = (Vec::new(), Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        let start = Instant::now();
        let answers = ask_all(server, &vms, round)?;
        let seconds = start.elapsed().as_secs_f64();
        let counts = || answers.iter().map(|it| it.usage.completion_tokens);
        answered.push(counts().filter(|&count| count >= ANSWER_TOKENS).count() as f64);
        speeds.push(counts().map(f64::from).sum::<f64>() / seconds);
        waits.extend(answers.iter().map(|it| it.seconds_to_first_token(it.sent)));
    }
    // A VM that had made way for another would have answered too.
    let listed = home.rows("ps")?;
    let running = listed.iter().filter(|vm| vm["state"] == "running").count();
    let label = format!("whole answers from {CROWD} small VMs");
    row(&label, 0, answered);
    row("those still running afterwards", 0, [running as f64]);
    row("their first tokens, s", 2, waits);
    row("their total, prompts included, tok/s", 1, speeds);
    Ok(())
}

fn start(home: &Home, vm: &str, model: &str, settings: &str) -> Result<()> {
    home.run(&format!(
        "vm create {vm} --model {model} --idle never {settings}"
    ))?;
    home.run(&format!("vm start {vm}"))
}

fn start_many(home: &Home, model: &str, count: usize) -> Result<Vec<String>> {
    let vms = Vec::from_iter((1..=count).map(|number| format!("{model}-{number}")));
    for vm in &vms {
        start(home, vm, model, "")?;
    }
    Ok(vms)
}

/// Asks each VM for a short answer, all at once.
fn ask_all(server: &Server, vms: &[String], variant: usize) -> Result<Vec<Answer>> {
    let text = &prompt(SHORT_PROMPT_TOKENS, variant);
    let answers = platform::on_threads(vms, |vm| server.ask(vm, text, ANSWER_TOKENS))?;
    answers.into_iter().collect()
}

/// Does `work` once all of `vms` stream, and returns once they are quiet again. Beside its result
/// are the times of each VM's tokens, which go on until after its end.
fn while_streaming<T>(
    server: &Server,
    vms: &[&str],
    work: impl FnOnce() -> Result<T>,
) -> Result<(Vec<Vec<Instant>>, T)> {
    let stop = &AtomicBool::new(false);
    thread::scope(|scope| {
        let (waiting, all_stream) = mpsc::channel();
        let mut clients = Vec::new();
        for &vm in vms {
            let waiting = waiting.clone();
            clients.push(scope.spawn(move || stream(server, vm, waiting, stop)));
        }
        drop(waiting);
        // Nothing is sent: this ends when each client has dropped its sender.
        _ = all_stream.recv();
        let done = work();
        stop.store(true, Ordering::Relaxed);
        let tokens: Result<Vec<_>> = clients.into_iter().map(platform::join).collect();
        Ok((tokens?, done?))
    })
}

/// Streams from `vm` until `stop` is set. Drops `waiting` at the first token.
fn stream(
    server: &Server,
    vm: &str,
    waiting: Sender<()>,
    stop: &AtomicBool,
) -> Result<Vec<Instant>> {
    let text = prompt(SHORT_PROMPT_TOKENS, 0);
    let (mut waiting, mut tokens) = (Some(waiting), Vec::new());
    while !stop.load(Ordering::Relaxed) {
        let mut answer = server.ask_while(vm, &text, STREAM_TOKENS, || {
            drop(waiting.take());
            !stop.load(Ordering::Relaxed)
        })?;
        tokens.append(&mut answer.tokens);
    }
    // A server goes on for a while after a hang-up. It has stopped once it answers again.
    server.ask(vm, &text, 1)?;
    Ok(tokens)
}
