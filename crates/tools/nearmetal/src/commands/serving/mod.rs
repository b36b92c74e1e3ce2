//! The commands that run a gateway, or talk to one.

mod named;
mod remote;
mod run;
mod serve;
mod vms;

use anyhow::Result;
use clap::Subcommand;
use gateway::remote::Remotes;
use machine::Home;
use machine::named::Registry;

use super::blocking;
use crate::cli::Format;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Stream one answer, or chat when there is no prompt
    Run(run::Run),
    /// Serve OpenAI's and Anthropic's APIs
    Serve(serve::Serve),
    /// List the gateway's VMs
    Ps(Format),
    /// Stop a VM, or forget the state of a suspended one; the next request starts it again
    Stop { target: String },
    /// Print what a VM's processes have logged
    Logs {
        target: String,
        /// Go on until the VM ends
        #[arg(short, long)]
        follow: bool,
    },
    /// Named VMs, and their snapshots
    #[command(subcommand)]
    Vm(named::Command),
    /// Other OpenAI-compatible endpoints that requests may go to
    #[command(subcommand)]
    Remote(remote::Command),
}

pub async fn run(home: Home, command: Command) -> Result<()> {
    match command {
        Command::Run(args) => run::run(home, args).await,
        Command::Serve(args) => serve::serve(home, args).await,
        Command::Ps(format) => vms::ps(&home, format.json).await,
        Command::Stop { target } => vms::stop(&home, &target).await,
        Command::Logs { target, follow } => vms::logs(&home, &target, follow).await,
        Command::Vm(command) => named::run(home, command).await,
        Command::Remote(command) => blocking(move || remote::run(&home, command)).await,
    }
}

/// What a gateway knows a target by. A file's path is made absolute, as commands run in any folder.
pub(super) fn gateway_name(home: &Home, target: &str) -> String {
    let is_stored = Registry::new(home).exists(target)
        || matches!(home.store.get(target), Ok(Some(_)))
        || matches!(Remotes::new(&home.dir).get(target), Ok(Some(_)));
    let file = std::fs::canonicalize(target)
        .ok()
        .filter(|path| !is_stored && path.is_file());
    file.map_or_else(|| target.into(), |path| path.to_string_lossy().into_owned())
}
