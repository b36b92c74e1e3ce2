//! The commands that are about the gateway's clients.

mod key;
mod report;
mod stdio;
mod usage;

use anyhow::Result;
use clap::Subcommand;
use machine::Host;

use super::blocking;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Give each client a key of its own, with limits
    #[command(subcommand)]
    Key(key::Command),
    /// Report what was used, how fast it was answered, and what that saved
    Usage(Box<usage::Usage>),
    /// Be an MCP server on stdin and stdout, as the owner or as the key in NEARMETAL_KEY
    Mcp {
        /// Log each call on stderr
        #[arg(short, long)]
        verbose: bool,
    },
}

pub async fn run(host: Host, command: Command) -> Result<()> {
    match command {
        Command::Key(command) => blocking(move || key::run(&host, command)).await,
        Command::Usage(args) => blocking(move || usage::run(&host, *args)).await,
        Command::Mcp { verbose } => stdio::serve(host, verbose).await,
    }
}
