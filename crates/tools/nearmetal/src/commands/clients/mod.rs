//! The commands that are about the gateway's clients.

mod key;
pub mod ledger;
mod report;
mod requests;
mod stdio;
mod usage;

use anyhow::Result;
use clap::Subcommand;
use home::Home;
use vmm::blocking;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Give each client a key of its own, with limits
    #[command(subcommand)]
    Key(key::Command),
    /// Report what was used, how fast it was answered, and what that saved
    Usage(Box<usage::Usage>),
    /// List single requests, with their errors and where their time went
    Requests(requests::Requests),
    /// Manage a ledger on PostgreSQL
    #[command(subcommand)]
    Ledger(ledger::Command),
    /// Be an MCP server on stdin and stdout, as the owner or as the key in NEARMETAL_KEY
    Mcp {
        /// Log each call on stderr
        #[arg(short, long)]
        verbose: bool,
    },
}

pub async fn run(home: Home, command: Command) -> Result<()> {
    match command {
        Command::Key(command) => key::run(home, command).await,
        Command::Usage(args) => blocking(move || usage::run(&home, *args)).await,
        Command::Requests(args) => blocking(move || requests::run(&home, args)).await,
        Command::Ledger(command) => blocking(move || ledger::run(&home, command)).await,
        Command::Mcp { verbose } => stdio::serve(home, verbose).await,
    }
}
