//! The list of commands. Each group has its own arguments, beside what it does.

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use home::Home;
use vmm::blocking;

use crate::commands::{clients, evaluate, install, internal, serving, sizing, store};

/// Runs LLMs inside virtual machines at native speed.
///
/// A MODEL is a name from `ls`, the path of a GGUF file, or a Hugging Face repository as
/// org/repo[:QUANT]. A TARGET is the name of a VM or a remote, or else a MODEL.
#[derive(Debug, Parser)]
#[command(version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    #[command(flatten)]
    Serving(Box<serving::Command>),
    #[command(flatten)]
    Store(store::Command),
    #[command(flatten)]
    Clients(clients::Command),
    #[command(flatten)]
    Sizing(Box<sizing::Command>),
    /// Run a file of cases on clean clones of targets, and compare them
    Eval(Box<evaluate::Eval>),
    #[command(flatten)]
    Install(install::Command),
    /// For nearmetal's own use. These may change in any release.
    #[command(subcommand, hide = true)]
    Internal(internal::Command),
}

/// Runs a command. Slow work goes to another thread, so that Ctrl-C is still handled.
pub async fn run(home: Home, command: Command) -> Result<ExitCode> {
    match command {
        Command::Serving(command) => serving::run(home, *command).await?,
        Command::Store(command) => blocking(move || store::run(&home, command)).await?,
        Command::Clients(command) => clients::run(home, command).await?,
        Command::Sizing(command) => sizing::run(home, *command).await?,
        Command::Eval(args) => evaluate::run(home, *args).await?,
        Command::Install(command) => {
            blocking(move || install::run(&home, command, &Cli::command())).await?
        }
        Command::Internal(command) => return blocking(move || internal::run(&home, command)).await,
    }
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_commands_are_well_formed() {
        Cli::command().debug_assert();
    }
}
