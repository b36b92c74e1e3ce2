//! `eval`.
//!
//! Targets run one after another, so that none is timed while another has the cores. Each is a
//! `subject` that is started as a `pool`, whose seats `ask` it the cases. The `report` is of all.

mod ask;
mod pool;
mod report;
mod subject;

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::{Args, value_parser};
use eval::Suite;
use machine::{Home, Settings};
use terminal::printable;

use super::blocking;
use crate::cli::Format;
use crate::output;
use crate::settings::SettingsArgs;
use pool::Pool;
use report::Report;

#[derive(Debug, Args)]
pub struct Eval {
    /// A JSONL or CSV file, with `prompt` and any of `equals`, `contains`, `regex` and `schema`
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
    pub format: Format,
    #[command(flatten)]
    pub settings: SettingsArgs,
}

fn share(text: &str) -> Result<f64, &'static str> {
    plan::units::share(text)
        .filter(|&share| share <= 1.0)
        .ok_or("it must be a fraction up to 1 or a percentage, such as 0.9 or 90%")
}

pub async fn run(home: Home, args: Eval) -> Result<()> {
    let settings: Settings = args.settings.try_into()?;
    let (cases, subjects) = {
        let (home, path, words) = (home.clone(), args.cases, args.targets);
        blocking(move || {
            // The file comes first: a slip in it should cost no download.
            let suite = Suite::read(&path).map_err(|error| anyhow!(safe(&error.to_string())))?;
            for note in suite.notes {
                tracing::info!("{}: {}", path.display(), safe(&note));
            }
            let most = suite.cases.len().min(args.max_parallel.into());
            Ok((suite.cases, subject::find(&home, words, &settings, most)?))
        })
        .await?
    };
    let mut reports = Vec::new();
    for subject in &subjects {
        reports.push(match Pool::start(&home, subject).await {
            Ok(pool) => {
                let answers = pool.ask_all(&cases, args.max_tokens).await;
                Report::new(subject, pool.seats(), &cases, answers)
            }
            // The other targets' results are still worth having.
            Err(error) => Report::unstarted(subject, &cases, &error.to_string()),
        });
    }
    let printed = if args.format.json {
        output::json(&reports)
    } else {
        report::print(&reports)
    };
    report::explain_timings(&reports);
    // A reader that has left, `head` say, must not turn a failure into a success.
    report::verdict(&reports, args.min_pass)?;
    Ok(printed?)
}

fn safe(text: &str) -> String {
    printable(text)
}
