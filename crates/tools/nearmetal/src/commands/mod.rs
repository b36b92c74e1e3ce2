//! What each command does.

pub mod clients;
pub mod evaluate;
pub mod install;
pub mod internal;
pub mod serving;
pub mod sizing;
pub mod store;

use std::process::ExitCode;

use anyhow::Result;
use machine::Home;

use crate::cli::Command;

pub async fn run(home: Home, command: Command) -> Result<ExitCode> {
    match command {
        Command::Serving(command) => serving::run(home, *command).await?,
        Command::Store(command) => blocking(move || store::run(&home, command)).await?,
        Command::Clients(command) => clients::run(home, command).await?,
        Command::Sizing(command) => sizing::run(home, *command).await?,
        Command::Eval(args) => evaluate::run(home, *args).await?,
        Command::Install(command) => blocking(move || install::run(&home, command)).await?,
        Command::Internal(command) => return blocking(move || internal::run(&home, command)).await,
    }
    Ok(ExitCode::SUCCESS)
}

/// Does slow work where it does not keep us from hearing Ctrl-C.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

fn warn_of_missing_protections() {
    for gap in jail::Protections::probe().missing() {
        tracing::warn!("{gap}");
    }
}
