//! The commands that run a gateway, or talk to one.

mod named;
mod remote;
mod run;
mod serve;
mod vms;

use anyhow::Result;
use clap::Subcommand;
use home::Home;
use vmm::blocking;

use crate::output::OutputFormat;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Stream one answer, or chat when there is no prompt
    ///
    /// It uses the running gateway if that knows the target and no VM setting is given. Otherwise it starts a VM of
    /// its own, and pulls the model if need be. A piped prompt is UTF-8, or UTF-16 with a byte-order mark, of up to
    /// 8 MiB.
    ///
    /// The chat has Emacs's editing keys, and a history that is kept only in memory. Pasted lines are one message.
    /// Ctrl-C stops an answer, /clear starts a new conversation, and /bye or Ctrl-D leaves.
    Run(run::Run),
    /// Serve OpenAI's and Anthropic's APIs
    ///
    /// VM settings hold for all its VMs but the named ones, which have their own. It fails if its targets do not
    /// fit in memory together.
    Serve(serve::Serve),
    /// List the gateway's VMs
    Ps(OutputFormat),
    /// Stop a VM, and forget its suspended state and its cached prompts; the next request starts it again
    Stop { target: String },
    /// Print what a VM's processes have logged
    ///
    /// The log is kept only in memory, also after the VM has ended. llama-server quotes the requests that it
    /// refuses, so the text of its warnings and errors is withheld from the first request on. Kernel messages and
    /// failed assertions stay.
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
