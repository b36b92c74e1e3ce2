//! The commands that are about the gateway's clients.

mod key;
pub mod ledger;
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
    ///
    /// It needs no gateway. Percentiles are exact, by nearest rank. ERRORS is the refused and the failed requests.
    /// In CSV, a name that a spreadsheet would take for a formula, a number, a date or a truth value has an
    /// apostrophe before it.
    ///
    /// The saving leaves out tokens that a remote answered, and gives cached input the full price. A period of up
    /// to 31 days is charged one month's --local-cost, and a longer one in proportion. The period starts at
    /// --since, or else on the first request's day. It ends at --until, or else now; with neither flag, on the last
    /// request's day.
    Usage(Box<usage::Usage>),
    /// List single requests, with their errors and where their time went
    ///
    /// It needs no gateway. A request is listed once it has ended. An ID that no request has gives exit status 1.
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
