//! `ledger`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Subcommand;
use clap::builder::NonEmptyStringValueParser;
use home::{Config, Home};
use ledger::Location;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Move a SQLite ledger into PostgreSQL. The file is only read, and a second import adds nothing
    ///
    /// A gateway moves its own home's file in by itself. Nothing moves rows back to SQLite.
    Import {
        /// The ledger.sqlite of any home [default: this home's]
        file: Option<PathBuf>,
        /// The host that answered its requests [default: this one]
        #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
        host: Option<String>,
    },
}

pub fn run(home: &Home, Command::Import { file, host }: Command) -> Result<()> {
    let imported = ledger::import(&location(home)?, file.as_deref(), host.as_deref())?;
    ensure!(imported.refused == 0, "{imported}");
    tracing::info!("{imported}");
    Ok(())
}

/// The home's ledger, as its settings have it.
pub fn location(home: &Home) -> Result<Location> {
    let config = Config::load_for_ledger(home)?;
    Ok(Location::configured(&home.dir, config.ledger_url())?)
}
