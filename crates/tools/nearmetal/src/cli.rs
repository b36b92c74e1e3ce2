//! The list of commands. Each group has its own arguments, beside what it does.

use clap::{Args, Parser, Subcommand};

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

#[derive(Debug, Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_commands_are_well_formed() {
        Cli::command().debug_assert();
    }
}
