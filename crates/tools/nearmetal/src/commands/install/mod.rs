//! The commands that fit nearmetal into the user's system.

mod service;
mod unit;

use anyhow::Result;
use clap::{CommandFactory, Subcommand};
use clap_complete::Shell;
use machine::Home;

use crate::cli::Cli;
use crate::output;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Keep the gateway running, through systemd or launchd
    #[command(subcommand)]
    Service(service::Command),
    /// Print a script that completes nearmetal's commands in a shell
    Completions { shell: Shell },
}

pub fn run(home: &Home, command: Command) -> Result<()> {
    match command {
        Command::Service(command) => service::run(home, command),
        Command::Completions { shell } => Ok(output::write(&completions(shell))?),
    }
}

fn completions(shell: Shell) -> Vec<u8> {
    // The generator would offer the hidden ones too.
    let all = Cli::command();
    let shown = all.get_subcommands().filter(|it| !it.is_hide_set());
    let mut command = clap::Command::new("nearmetal")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(shown.cloned());
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "nearmetal", &mut script);
    script
}
