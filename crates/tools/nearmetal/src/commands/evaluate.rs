//! `eval`.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::{Args, value_parser};
use eval::{Report, RunOptions, Suite, excerpt};
use gateway::Gateway;
use home::Home;
use terminal::printable;
use vmm::blocking;

use crate::output::{self, OutputFormat};
use crate::settings::SettingsArgs;

#[derive(Debug, Args)]
pub struct Eval {
    /// A JSONL or CSV file, with `prompt` or `messages`, and any of `equals`, `contains`, `regex`, `schema` and `tool_calls`
    pub cases: PathBuf,
    /// Named VMs, remotes or models
    #[arg(required = true, value_name = "TARGET")]
    pub targets: Vec<String>,
    /// The most clones, or requests to a remote, at once; fewer if memory is short
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u16).range(1..=64))]
    pub max_parallel: u16,
    /// Fail if any target passes under this share of the cases, such as 0.9 or 90%
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pub min_pass: Option<f64>,
    /// The longest answer, for cases with no `max_tokens` of their own
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = value_parser!(u32).range(1..))]
    pub max_tokens: u32,
    #[command(flatten)]
    pub format: OutputFormat,
    #[command(flatten)]
    pub settings: SettingsArgs,
}

fn share(text: &str) -> Result<f64, &'static str> {
    plan::units::share(text)
        .filter(|&share| share <= 1.0)
        .ok_or("it must be a fraction up to 1 or a percentage, such as 0.9 or 90%")
}

pub async fn run(home: Home, args: Eval) -> Result<()> {
    let options = RunOptions {
        words: args.targets,
        settings: args.settings.try_into()?,
        max_parallel: args.max_parallel.into(),
        max_tokens: args.max_tokens,
    };
    // The file comes first: a slip in it should cost no download.
    let path = args.cases.clone();
    let suite = blocking(move || Suite::read(&path)).await;
    let suite = suite.map_err(|error| anyhow!(printable(error.to_string())))?;
    for note in &suite.notes {
        tracing::info!("{}: {}", args.cases.display(), printable(note));
    }
    for warning in &suite.warnings {
        tracing::warn!("{}, {}", args.cases.display(), printable(warning));
    }
    let reports = eval::run(&Gateway::private(&home, true)?, &suite.cases, &options).await?;
    let printed = if args.format.json {
        output::json(&reports)
    } else {
        print(&reports)
    };
    explain_timings(&reports);
    // A reader that has left, `head` say, must not turn a failure into a success.
    eval::verdict(&reports, args.min_pass).map_err(anyhow::Error::msg)?;
    printed
}

/// Prints the failures and then the table. The table comes last, where a terminal leaves it in sight.
fn print(reports: &[Report]) -> Result<()> {
    // A target that answered nothing has one cause, which the verdict gives.
    for report in reports.iter().filter(|report| report.error.is_none()) {
        for result in &report.results {
            let Some(reason) = &result.reason else {
                continue;
            };
            let calls = result.tool_calls.iter();
            let calls = String::from_iter(calls.map(|call| format!("  call:   {call}\n")));
            output::line(printable(format!(
                "{}, line {}: {reason}\n  prompt: {}\n  answer: {}\n{calls}",
                report.target,
                result.line,
                excerpt(result.prompt),
                excerpt(&result.output)
            )))?;
        }
    }
    output::table(
        [
            "TARGET",
            "PASSED",
            "RATE",
            "FIRST TOKEN",
            "TOK/S",
            "AT ONCE",
        ],
        reports.iter().map(row),
    )
}

fn explain_timings(reports: &[Report]) {
    let clones: Vec<_> = (reports.iter())
        .filter(|report| report.is_local && report.error.is_none())
        .map(|report| report.parallel)
        .collect();
    match (clones.iter().min(), clones.iter().max()) {
        (Some(least), Some(most)) if least < most => tracing::warn!(
            "the targets had from {least} to {most} clones, so their timings do not compare; --max-parallel {least} evens that out"
        ),
        (_, Some(most @ 2..)) => tracing::info!(
            "Timings are for each of {most} clones that share this host; --max-parallel 1 times one alone"
        ),
        _ => {}
    }
}

fn row(report: &Report) -> [String; 6] {
    let figure = |value: Option<f64>, digits: usize, unit: &str| {
        output::or_dash(value.map(|value| format!("{value:.digits$}{unit}")))
    };
    // Rounded down, so that a failure never shows as 100%.
    let tenths = report.passed * 1000 / report.cases;
    [
        report.target.into(),
        format!("{}/{}", report.passed, report.cases),
        format!("{}.{}%", tenths / 10, tenths % 10),
        figure(report.first_token_p50_ms, 0, " ms"),
        figure(report.decode_tok_s, 1, ""),
        report.parallel.to_string(),
    ]
}
