//! `doctor`.

mod checks;
mod self_test;

use std::path::PathBuf;

use anyhow::{Result, bail};
use machine::Home;
use serde::Serialize;

use crate::cli::Format;
use crate::output;
use checks::Check;
use self_test::Attempt;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Also serve a model with each driver, and write a report
    #[arg(long)]
    self_test: bool,
    /// The model to serve [default: the default model]
    #[arg(requires = "self_test")]
    model: Option<String>,
    /// Where to write the report
    #[arg(
        long,
        value_name = "FILE",
        requires = "self_test",
        default_value = "nearmetal-self-test.md"
    )]
    report: PathBuf,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Report {
    checks: Vec<Check>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    drivers: Vec<Attempt>,
}

pub async fn doctor(home: Home, args: Args) -> Result<()> {
    let mut drivers = Vec::new();
    if args.self_test {
        super::bench::check_destination(&args.report, "--report")?;
        let model = args.model.as_deref().unwrap_or(models::DEFAULT_MODEL);
        drivers = self_test::run(&home, model).await?;
    }
    let checks = super::blocking(move || Ok(checks::all(&home))).await?;
    super::warn_of_missing_protections();
    let report = Report { checks, drivers };
    if args.self_test {
        files::write_atomic(&args.report, self_test::markdown(&report))?;
        tracing::info!("Wrote {}", args.report.display());
    }
    if args.format.json {
        output::json(&report)?;
    } else {
        report.print()?;
    }
    let failed = report.drivers.iter().filter(|it| it.has_failed());
    let failed: Vec<_> = failed.map(|attempt| attempt.driver.name()).collect();
    if !failed.is_empty() {
        let (names, file) = (failed.join(", "), args.report.display());
        bail!("the self-test failed for {names}; {file} has the logs");
    }
    Ok(())
}

impl Report {
    fn print(&self) -> Result<()> {
        output::table(Check::COLUMNS, self.checks.iter().map(Check::row))?;
        for check in &self.checks {
            if let Some(fix) = &check.fix {
                output::line(format_args!("\nTo mend {}:\n  {fix}", check.name))?;
            }
        }
        if !self.drivers.is_empty() {
            output::line("")?;
            output::table(Attempt::COLUMNS, self.drivers.iter().map(Attempt::row))?;
        }
        Ok(())
    }
}
