//! Times starts, resumes and clones beside native servers, and measures snapshots' sizes.
//!
//!     cargo bench --bench snapshots -- MODEL [start] [resume] [clone] [size]

mod common;

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use common::call::{BenchArgs, locate};
use common::figures::{self, ratios, row};
use common::home::{Home, MODEL, number};
use common::server::{Answer, Server};
use common::{LONG_PROMPT_TOKENS, SHORT_PROMPT_TOKENS, interleave, prompt, wait_until};

const USAGE: &str = "cargo bench --bench snapshots -- MODEL";
const PARTS: [&str; 4] = ["start", "resume", "clone", "size"];
const ROUNDS: usize = 3;
/// The rounds of `resume`, in each of which a native server computes the whole long prompt.
const RESUME_ROUNDS: usize = 2;
/// The planner rounds a context up to a multiple of this.
const CELL_STEP: f64 = 256.0;

/// The named VM, and the tags of its snapshots before and after the long prompt.
const VM: &str = "agent";
const FRESH: &str = "fresh";
const CACHED: &str = "cached";

fn main() -> Result<()> {
    let call = BenchArgs::read(USAGE, 1, &PARTS)?;
    let model = locate(&call.models[0])?;
    let home = Home::new(&model, "")?;
    let no_snapshots = Home::new(&model, "snapshot_budget = 0\n")?;
    let engine = home.engine()?;
    let native = &|| Server::native(&engine, &model, &[]);
    let [resumed, cold] = [&home, &no_snapshots].map(|home| || Server::start(home, MODEL));
    let sides: [Start<'_>; 3] = [&resumed, native, &cold];
    // These fill the caches, and leave the boot snapshot.
    for start in sides {
        first_start(start, 0)?;
    }
    figures::head();
    if call.wants("start") {
        starts(sides)?;
    }
    let needs_prompt = call.wants("resume") || call.wants("size");
    if !needs_prompt && !call.wants("clone") {
        return Ok(());
    }

    let server = Server::start(&home, "")?;
    home.run(&format!("vm create {VM} --model {MODEL} --idle 1s"))?;
    home.run(&format!("vm start {VM}"))?;
    let fresh_bytes = snapshot(&home, FRESH)?;
    let short = prompt(SHORT_PROMPT_TOKENS, 0);
    let long = prompt(LONG_PROMPT_TOKENS, 0);
    let mut sources = vec![(FRESH, short.as_str())];
    if needs_prompt {
        let tokens = f64::from(server.ask(VM, &long, 1)?.usage.prompt_tokens);
        row("the long prompt, tokens", 0, [tokens]);
        let cached_bytes = snapshot(&home, CACHED)?;
        sources.push((CACHED, long.as_str()));
        if call.wants("size") {
            sizes(&home, fresh_bytes, cached_bytes, tokens)?;
        }
    }
    if call.wants("resume") {
        resumes(&home, &server, native, &long)?;
    }
    if call.wants("clone") {
        wait_until_suspended(&home)?;
        for (tag, text) in sources {
            clones(&home, &server, tag, text)?;
        }
    }
    Ok(())
}

/// Starts a server for the model.
type Start<'a> = &'a dyn Fn() -> Result<Server>;

/// The seconds from spawning a server to the first token of a short request.
fn first_start(start: Start<'_>, variant: usize) -> Result<f64> {
    let server = start()?;
    let answer = server.ask(MODEL, &prompt(SHORT_PROMPT_TOKENS, variant), 1)?;
    Ok(answer.seconds_to_first_token(server.spawned))
}

fn starts(sides: [Start<'_>; 3]) -> Result<()> {
    let [resumed, native, cold] =
        interleave(ROUNDS, sides, |start, round| first_start(start, round + 1))?;
    let (resumed_share, cold_share) = (ratios(&resumed, &native), ratios(&cold, &native));
    row("start to first token: native, s", 2, native);
    row("start to first token: boot snapshot, s", 2, resumed);
    row("start to first token: cold boot, s", 2, cold);
    row("boot snapshot over native", 2, resumed_share);
    row("cold boot over native", 2, cold_share);
    Ok(())
}

/// Times a resumed VM against a restarted native server. Both clocks start at the request, so the
/// native server's own restart is not held against it.
fn resumes(home: &Home, server: &Server, native: Start<'_>, text: &str) -> Result<()> {
    let [vm, native] = interleave(RESUME_ROUNDS, [true, false], |is_vm, _| {
        // Before native's sample too, which a suspension would slow.
        wait_until_suspended(home)?;
        if is_vm {
            server.ask(VM, text, 1)
        } else {
            native()?.ask(MODEL, text, 1)
        }
    })?;
    let waits = |answers: &[Answer]| {
        Vec::from_iter(answers.iter().map(|it| it.seconds_to_first_token(it.sent)))
    };
    let computed: Vec<f64> = vm.iter().map(computed_tokens).collect::<Result<_>>()?;
    let (vm, native) = (waits(&vm), waits(&native));
    let gain = ratios(&native, &vm);
    row("long prompt to first token: resumed VM, s", 2, vm);
    row("long prompt to first token: restarted native, s", 2, native);
    row("restarted native over resumed VM", 1, gain);
    row("tokens of it that the resumed VM computed", 0, computed);
    Ok(())
}

fn computed_tokens(answer: &Answer) -> Result<f64> {
    let usage = answer.usage;
    let cached = usage.cached_tokens.context("no count of cached tokens")?;
    Ok(f64::from(usage.prompt_tokens) - f64::from(cached))
}

fn clones(home: &Home, server: &Server, tag: &str, text: &str) -> Result<()> {
    let (mut started, mut answered) = (Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        let (name, start) = (format!("{tag}-{round}"), Instant::now());
        home.run(&format!("vm clone {VM}@{tag} {name}"))?;
        home.run(&format!("vm start {name}"))?;
        started.push(start.elapsed().as_secs_f64());
        answered.push(server.ask(&name, text, 1)?.seconds_to_first_token(start));
        home.remove(&name)?;
    }
    row(&format!("clone of `{tag}` to started, s"), 2, started);
    row(&format!("clone of `{tag}` to first token, s"), 2, answered);
    Ok(())
}

fn sizes(home: &Home, fresh: f64, cached: f64, tokens: f64) -> Result<()> {
    let cells = (tokens / CELL_STEP).ceil() * CELL_STEP;
    // Any bandwidth will do. Given one, the planner does not measure this host's.
    let plan = home.json(&format!(
        "plan {MODEL} --ctx {cells} --parallel 1 --bandwidth 1GB/s"
    ))?;
    let kv = number(&plan, "/kv_bytes")? * tokens / cells;
    let megabytes = |label, bytes: f64| row(&format!("{label}, MB"), 0, [bytes / 1e6]);
    megabytes("snapshot, fresh", fresh);
    megabytes("snapshot with the long prompt", cached);
    megabytes("the KV cache of its tokens", kv);
    megabytes("that snapshot less that cache", cached - kv);
    Ok(())
}

/// Takes a snapshot, and returns its size in bytes.
fn snapshot(home: &Home, tag: &str) -> Result<f64> {
    home.run(&format!("vm snapshot {VM} {tag}"))?;
    let listed = home.rows(&format!("vm snapshots {VM}"))?;
    let taken = listed.iter().find(|listed| listed["tag"] == tag);
    let taken = taken.with_context(|| format!("`vm snapshots` does not list {tag}"))?;
    ensure!(
        taken["state"].as_bool() == Some(true),
        "the snapshot {tag} is the record alone, so there is nothing to measure"
    );
    number(taken, "/bytes")
}

fn wait_until_suspended(home: &Home) -> Result<()> {
    wait_until("the VM is suspended", || {
        Ok(home.status(VM)?["state"] == "suspended")
    })
}
