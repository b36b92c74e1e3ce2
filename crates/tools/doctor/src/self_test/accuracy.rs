//! Checks our kernels' log-probabilities against native llama.cpp's on the CPU, and against their own.
//!
//! A token's error is the root mean square of the differences over its likeliest candidates. The model has every
//! type of weights, and zeroing one feed-forward matrix of any type gives an error of 1.0 or more.

use anyhow::{Context, Result, ensure};
use fleet::VmClone;
use home::{DeviceKind, DriverKind, Settings};
use serde::Deserialize;
use serde_json::json;
use synthetic::ModelShape;

use super::lab::{self, Lab};
use crate::Step;
use crate::step::{Name, Outcome};

/// The greatest error that passes. Right kernels have 0.09 to 0.15, as each side rounds its inputs in its own way.
const BOUND: f64 = 0.3;
/// The prompts' lengths: a small batch, an odd one, and one past a block of attention.
const PROMPTS: [u32; 3] = [5, 37, 270];
/// The tokens of each answer. The first comes from the prompt's kernels, and the rest are decoded.
const TOKENS: usize = 6;
/// How many of our likeliest tokens are compared, and among how many of the reference's they are looked up.
const COMPARED: usize = 20;
const LOOKED_UP: usize = 100;

/// A token that was chosen greedily, and the likeliest tokens at its position.
#[derive(Debug, Deserialize, PartialEq)]
struct Position {
    id: u32,
    top_logprobs: Vec<Candidate>,
}

#[derive(Debug, Deserialize, PartialEq)]
struct Candidate {
    id: u32,
    logprob: f64,
}

/// Our answer to a prompt.
struct Answer {
    /// The prompt, and then the answer.
    tokens: Vec<u32>,
    positions: Vec<Position>,
}

pub async fn check(lab: &Lab, name: Name, device: DeviceKind) -> Step {
    let mut log = String::new();
    let outcome = compare(lab, device, &mut log).await;
    let remedy = match &outcome {
        Err(error) if error.is::<fleet::Refusal>() => {
            "its VM did not start: follow the rows of the checks and the drivers, and send us the report"
        }
        _ => "serve with `--kernels engine`, and send us the report",
    };
    Step {
        log,
        ..Step::new(name, outcome, remedy)
    }
}

async fn compare(lab: &Lab, device: DeviceKind, log: &mut String) -> Result<Outcome> {
    let ours = lab
        .synthetic(ModelShape::MIXED, lab::settings(device))
        .await?;
    let (instructions, answers) = lab
        .with_vm(&ours, log, async |vm| answer_all(lab, vm).await)
        .await?;
    let native = Settings {
        driver: DriverKind::Native,
        ..lab::settings(DeviceKind::Cpu)
    };
    let native = lab.synthetic(ModelShape::MIXED, native).await?;
    let mut its_log = String::new();
    let errors = lab
        .with_vm(&native, &mut its_log, async |vm| {
            errors(lab, vm, &answers).await
        })
        .await;
    let [prompt, decode] = errors.map_err(|cause| {
        *log = its_log;
        anyhow::anyhow!("the reference, native llama.cpp, failed: {cause}")
    })?;
    let errors = format!(
        "errors of {prompt:.3} on prompts and {decode:.3} in decoding, where the bound is {BOUND}"
    );
    ensure!(
        prompt.max(decode) <= BOUND,
        "our kernels are wrong on {instructions}: {errors}"
    );
    Ok(Outcome::Works {
        detail: format!("{instructions}: {errors}"),
        figures: json!({"instructions": instructions, "prompt_error": prompt, "decode_error": decode, "bound": BOUND}),
    })
}

/// Our kernels' answers, and their instruction set.
async fn answer_all(lab: &Lab, vm: &VmClone) -> Result<(String, Vec<Answer>)> {
    let mut answers = Vec::new();
    for length in PROMPTS {
        // These are tokens of words, in no simple order.
        let mut tokens = Vec::from_iter((0..length).map(|at| 400 + (at * at + length) % 601));
        let positions = complete(lab, vm, &tokens, TOKENS, false).await?;
        tokens.extend(positions.iter().map(|it| it.id));
        let again = complete(lab, vm, &tokens[..tokens.len() - 1], 1, false).await?;
        ensure!(
            again.last() == positions.last(),
            "our kernels give a token other bits in a prompt than in decoding"
        );
        answers.push(Answer { tokens, positions });
    }
    let status = vm.vm.status();
    let ran = status
        .device
        .is_some_and(|it| it.kernel_steps > 0 && it.graphs_moved == 0);
    let reason = status
        .kernels_reason
        .or(status.executor_reason)
        .unwrap_or_default();
    let instructions = status.instructions.filter(|_| ran);
    Ok((
        instructions.with_context(|| format!("our kernels did not run, as {reason}"))?,
        answers,
    ))
}

/// The greatest error after a prompt, and the greatest in decoding. The reference follows our tokens, so
/// a near tie cannot lead the two apart.
async fn errors(lab: &Lab, reference: &VmClone, answers: &[Answer]) -> Result<[f64; 2]> {
    let mut greatest = [0.0_f64; 2];
    for Answer { tokens, positions } in answers {
        for (index, ours) in positions.iter().enumerate() {
            let (context, is_decoded) = (&tokens[..tokens.len() - TOKENS + index], index > 0);
            let expected = complete(lab, reference, context, 1, is_decoded).await?;
            let greatest = &mut greatest[usize::from(is_decoded)];
            *greatest = greatest.max(error(ours, &expected[0]));
        }
    }
    Ok(greatest)
}

/// The root mean square of the differences in log-probability, over our likeliest tokens. One that the
/// reference does not list counts as its last.
fn error(ours: &Position, reference: &Position) -> f64 {
    let listed = &reference.top_logprobs;
    let squares = ours.top_logprobs[..COMPARED].iter().map(|token| {
        let same = listed.iter().find(|it| it.id == token.id);
        (token.logprob - same.unwrap_or(&listed[LOOKED_UP - 1]).logprob).powi(2)
    });
    (squares.sum::<f64>() / COMPARED as f64).sqrt()
}

async fn complete(
    lab: &Lab,
    vm: &VmClone,
    prompt: &[u32],
    tokens: usize,
    use_cache: bool,
) -> Result<Vec<Position>> {
    let request = json!({
        "model": vm.id(), "prompt": prompt, "max_tokens": tokens, "ignore_eos": true, "temperature": 0,
        "logprobs": LOOKED_UP, "cache_prompt": use_cache,
    });
    let answer: serde_json::Value = lab
        .gateway
        .client()
        .post("/v1/completions", &request)
        .await?;
    // JSON has no NaN, so the server writes null for one.
    let positions = Vec::<Position>::deserialize(&answer["choices"][0]["logprobs"]["content"]).ok();
    let is_whole = |all: &Vec<Position>| {
        all.len() == tokens && all.iter().all(|it| it.top_logprobs.len() == LOOKED_UP)
    };
    (positions.filter(is_whole))
        .context("log-probabilities are missing from an answer, or are not numbers")
}
