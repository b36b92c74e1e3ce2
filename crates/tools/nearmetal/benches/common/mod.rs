//! Helpers for the benchmarks that drive the release binary.

// Each program compiles its own copy, and none uses all of it.
#![allow(dead_code)]

pub mod call;
pub mod figures;
pub mod home;
pub mod server;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// The length of an agent's prompt.
pub const LONG_PROMPT_TOKENS: usize = 2000;
pub const SHORT_PROMPT_TOKENS: usize = 12;

/// Words that are one token each in the common vocabularies.
const WORDS: &[&str] = synthetic::WORDS.split_at(16).0;
const ENDING: &str = ". Once upon a time";
const ENDING_TOKENS: usize = 5;

const TIMEOUT: Duration = Duration::from_secs(120);
/// The polling interval. Each poll starts a process, on the cores that are being measured.
const POLL: Duration = Duration::from_millis(200);

/// A prompt of about `tokens` tokens. Neighbouring variants differ from their first word on, so that
/// none is answered from the cache of another.
pub fn prompt(tokens: usize, variant: usize) -> String {
    let words = WORDS.iter().copied().cycle().skip(variant);
    Vec::from_iter(words.take(tokens - ENDING_TOKENS)).join(" ") + ENDING
}

/// Each side's samples, one from each round. The order is reversed each round, so that a trend
/// favours no side.
pub fn interleave<S: Copy, T, const N: usize>(
    rounds: usize,
    sides: [S; N],
    mut sample: impl FnMut(S, usize) -> Result<T>,
) -> Result<[Vec<T>; N]> {
    let mut samples: [Vec<T>; N] = std::array::from_fn(|_| Vec::new());
    for round in 0..rounds {
        let mut order: Vec<_> = sides.into_iter().zip(&mut samples).collect();
        if !round.is_multiple_of(2) {
            order.reverse();
        }
        for (side, samples) in order {
            samples.push(sample(side, round)?);
        }
    }
    Ok(samples)
}

pub fn wait_until(what: &str, mut is_so: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_so()? {
        ensure!(
            start.elapsed() < TIMEOUT,
            "gave up waiting until {what}, after {} s",
            TIMEOUT.as_secs()
        );
        std::thread::sleep(POLL);
    }
    Ok(())
}
