//! The list of commands. Each group has its own arguments, beside what it does.

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use home::Home;
use vmm::blocking;

use crate::commands::{clients, evaluate, install, internal, serving, sizing, store};

/// Runs LLMs inside virtual machines.
///
/// A MODEL is a name from `ls`, the path of a GGUF file, a Hugging Face repository as org/repo[:QUANT], or
/// oci://REFERENCE. A TARGET is the name of a VM or a remote, or else a MODEL. GB is 10^9 bytes, and GiB is 2^30.
///
/// Data goes to stdout, and progress to stderr. The exit status is 0 for success, 1 for a failure and 2 for a wrong
/// call. `ps`, `stop`, `logs` and `vm start` need a running gateway, which they find through NEARMETAL_HOME.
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
    ///
    /// It needs no gateway, and its requests go into the ledger. A request that fails is a failed case. A file that
    /// is refused, or a target that answers no case at all, gives exit status 1. VM settings apply to targets that
    /// are models.
    ///
    /// FIRST TOKEN is the median time to the first token, TOK/S is the speed of one stream after that, and AT ONCE
    /// is the number of cases that ran at once. Clones slow each other, so all local targets get as many as the
    /// largest has memory for. To time a target alone, or against a remote, give --max-parallel 1.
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
        Command::Internal(command) => {
            return blocking(move || internal::run(&home, command, Cli::command())).await;
        }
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
