//! `doctor`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use doctor::{Check, DriverTest, Report};
use home::{Home, Settings};

use crate::output::{self, OutputFormat};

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
    format: OutputFormat,
}

pub async fn doctor(home: Home, args: Args) -> Result<()> {
    let mut drivers = Vec::new();
    if args.self_test {
        output::check_destination(&args.report, "--report")?;
        let model = match args.model.as_deref() {
            Some(model) => model,
            None => {
                let home = home.clone();
                vmm::blocking(move || vmm::default_model(&home, &Settings::default())).await?
            }
        };
        drivers = doctor::self_test(&home, model).await?;
    }
    let checks = vmm::blocking(move || doctor::check_host(&home)).await;
    vmm::warn_of_missing_protections();
    let report = Report { checks, drivers };
    if args.self_test {
        files::write_atomic(&args.report, doctor::markdown(&report))?;
        tracing::info!("Wrote {}", args.report.display());
    }
    if args.format.json {
        output::json(&report)?;
    } else {
        print(&report)?;
    }
    let failed = report.drivers.iter().filter(|it| it.has_failed());
    let failed: Vec<_> = failed.map(|test| test.driver.into_str()).collect();
    if !failed.is_empty() {
        let (names, file) = (failed.join(", "), args.report.display());
        bail!("the self-test failed for {names}; {file} has the logs");
    }
    Ok(())
}

fn print(report: &Report) -> Result<()> {
    output::table(Check::COLUMNS, report.checks.iter().map(Check::row))?;
    for check in &report.checks {
        if let Some(fix) = &check.fix {
            output::line(format_args!("\nTo fix {}:\n  {fix}", check.name))?;
        }
    }
    if !report.drivers.is_empty() {
        output::line("")?;
        output::table(
            DriverTest::COLUMNS,
            report.drivers.iter().map(DriverTest::row),
        )?;
    }
    Ok(())
}
