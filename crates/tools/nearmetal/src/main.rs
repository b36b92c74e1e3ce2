//! The command line: arguments and printing. The work is in the other crates.

#![forbid(unsafe_code)]

mod cli;
mod commands;
mod manual;
mod output;
mod settings;
mod signals;

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use home::Home;

use cli::{Cli, Command};
use commands::{internal, serving};
use signals::Signals;

/// An error in the arguments that the parser could not see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(String);

fn usage_error(cause: impl ToString) -> UsageError {
    UsageError(cause.to_string())
}

fn main() -> ExitCode {
    jail::run_if_helper();
    terminal::init_log();
    let outcome = match Cli::parse().command {
        // In its jail there is no home to find, and no use for a runtime.
        Command::Internal(internal::Command::Worker { job }) => device::worker::main(job)
            .map(|()| ExitCode::SUCCESS)
            .map_err(Into::into),
        Command::Internal(internal::Command::Executor { job }) => executor::main(job)
            .map(|()| ExitCode::SUCCESS)
            .map_err(Into::into),
        command => run(command),
    };
    outcome.unwrap_or_else(|error| {
        // Whoever reads our output, `head` say, has had enough.
        if error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        // Whatever `RUST_LOG` says. A closed stderr changes nothing.
        drop(writeln!(io::stderr(), "error: {error}"));
        let is_usage_error = error.is::<UsageError>() || error.is::<service::BadArgument>();
        ExitCode::from(if is_usage_error { 2 } else { 1 })
    })
}

fn run(command: Command) -> Result<ExitCode> {
    platform::bound_free_memory();
    // On a Mac, later calls go by what the first one saw.
    drop(platform::program());
    let home = Home::new(
        folder("NEARMETAL_HOME", dirs::data_dir())?,
        folder("NEARMETAL_CACHE", dirs::cache_dir())?,
    );
    // One thread: a token then reaches its client without waking another, on cores that are busy.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(async {
        let mut signals = Signals::listen()?;
        // A signal is how `serve` is meant to end, and it waits for that itself. Anything else has been cut short.
        let is_server = matches!(&command, Command::Serving(command) if matches!(**command, serving::Command::Serve(_)));
        // Dropping the command stops its VMs.
        tokio::select! {
            outcome = cli::run(home, command) => outcome,
            number = signals.next(), if !is_server => Ok(ExitCode::from(128 + number)),
        }
    });
    // A download or a build may still be blocked. Both are safe to abandon.
    runtime.shutdown_background();
    outcome
}

fn folder(variable: &str, platform: Option<PathBuf>) -> Result<PathBuf> {
    let set = std::env::var_os(variable)
        .filter(|path| !path.is_empty())
        .map(PathBuf::from);
    let path = set
        .or(platform.map(|dir| dir.join("nearmetal")))
        .with_context(|| format!("this user has no home folder; set {variable}"))?;
    std::path::absolute(path).with_context(|| format!("{variable} is not a usable path"))
}
