//! Times `nearmetal usage`, from its start to its exit, on a year of a million requests.
//!
//!     cargo bench --bench usage

mod common;

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ledger::{Ledger, Location, Outcome, Record, Times};
use serde_json::Value;

use common::home::{BINARY, printed};

const REQUESTS: u32 = 1_000_000;
const YEAR: Duration = Duration::from_secs(365 * 86_400);
const GROUPINGS: [&str; 5] = ["client", "tag", "vm", "model", "day"];
const RUNS: usize = 3;

fn main() -> Result<()> {
    let home = tempfile::tempdir()?;
    let home = home.path();
    fill(home)?;
    let total: Value = serde_json::from_slice(&usage(home, "--total --json")?)?;
    ensure!(total[0]["requests"] == REQUESTS, "requests are missing");
    let bytes = home.join("ledger.sqlite").metadata()?.len();
    println!("{REQUESTS} requests in {} MB\n", bytes / 1_000_000);

    let subset = |bits: usize| {
        let names = (0..).zip(GROUPINGS).filter(|(bit, _)| bits >> bit & 1 == 1);
        let names: Vec<_> = names.map(|(_, name)| name).collect();
        format!("--by {}", names.join(","))
    };
    let mut cases: Vec<_> = (1..1 << GROUPINGS.len()).map(subset).collect();
    let finest = cases[cases.len() - 1].clone();
    cases.extend([
        format!("{finest} --json"),
        format!("{finest} --csv"),
        "--input-price 2.50/1M --output-price 10/1M --local-cost 38".into(),
        "--since 2026-06 --until 2026-07".into(),
    ]);
    println!("| `usage` | lines | seconds, median of {RUNS} |\n| --- | --: | --: |");
    let mut slowest = 0f64;
    for case in cases {
        let (lines, seconds) = time(home, &case)?;
        println!("| `{case}` | {lines} | {seconds:.2} |");
        slowest = slowest.max(seconds);
    }
    println!("\nThe slowest took {slowest:.2} s");
    ensure!(slowest < 1.0, "that is over the target of 1 s");
    Ok(())
}

/// Fills the ledger. Twelve clients with four tags each use three VMs, all of them every day.
fn fill(home: &Path) -> Result<()> {
    let ledger = Ledger::open(&Location::sqlite(home))?;
    let start = ledger::parse_time("2026-01-01").map_err(anyhow::Error::msg)?;
    let mut random = fastrand::Rng::with_seed(1);
    for number in 0..REQUESTS {
        let (client, vm) = (random.u8(..12), random.u8(..3));
        let first_token = Duration::from_micros(random.u64(20_000..2_000_000));
        let duration = first_token + Duration::from_micros(random.u64(..20_000_000));
        ledger.record(Record {
            id: format!("req_{:024x}", random.u128(..1 << 96)),
            client: format!("client-{client}"),
            tag: format!("tool-{client}-{}", random.u8(..4)),
            target: format!("vm-{vm}"),
            vm: format!("vm-{vm}"),
            model: format!("HuggingFaceTB/Model-{vm}-Instruct:Q4_K_M"),
            route: "/v1/chat/completions".into(),
            input_tokens: random.u64(500..4000),
            cached_tokens: random.u64(..500),
            output_tokens: random.u64(1..1000),
            first_token: Some(first_token),
            duration,
            device: Some(duration / 2),
            times: Times {
                queue: Some(Duration::ZERO),
                start: None,
                prompt: Some(first_token),
                decode: Some(duration - first_token),
            },
            outcome: match random.u8(..50) {
                0 => Outcome::Cancelled,
                _ => Outcome::Ok,
            },
            ..Record::new(start + YEAR / REQUESTS * number)
        });
        // The ledger lets only so many records wait.
        if (number + 1) % 10_000 == 0 {
            ledger.close();
        }
    }
    Ok(())
}

fn time(home: &Path, args: &str) -> Result<(usize, f64)> {
    let (mut lines, mut times) = (0, Vec::new());
    for _ in 0..RUNS {
        let started = Instant::now();
        let output = usage(home, args)?;
        times.push(started.elapsed());
        lines = output.iter().filter(|&&byte| byte == b'\n').count();
    }
    times.sort();
    Ok((lines, times[RUNS / 2].as_secs_f64()))
}

fn usage(home: &Path, args: &str) -> Result<Vec<u8>> {
    let mut command = Command::new(BINARY);
    command.env("NEARMETAL_HOME", home).arg("usage");
    printed(command.args(args.split(' ')))
}
