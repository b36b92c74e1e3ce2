//! The commands that say what this host can do, and how fast.

mod bench;
mod doctor;
mod plan;

use anyhow::Result;
use clap::Subcommand;
use home::Home;
use vmm::blocking;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Measure a VM's speed against native
    Bench(Box<bench::Bench>),
    /// Say whether a model fits, how fast it will be, and what limits it
    Plan(Box<plan::Args>),
    /// Say what this host can do, and how to fix each problem
    Doctor(doctor::Args),
}

pub async fn run(home: Home, command: Command) -> Result<()> {
    match command {
        Command::Bench(args) => bench::bench(home, *args).await,
        Command::Plan(args) => blocking(move || plan::plan(&home, *args)).await,
        Command::Doctor(args) => doctor::doctor(home, args).await,
    }
}
