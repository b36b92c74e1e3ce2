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
    ///
    /// It needs no gateway, and leaves a running one alone. A named VM runs as a fresh copy. Both sides are up at
    /// once, so a GPU must hold the model twice, and with --vms N the host must hold 2N + 3 servers. --depth and
    /// --tokens together must fit in --ctx; without --parallel, for all of native's clients together.
    ///
    /// An endpoint must stream /v1/completions and report usage. It gets only standard fields, so it may end an
    /// answer early, each timed prompt begins with new words, and --schema is refused.
    Bench(Box<bench::Bench>),
    /// Say whether a model fits, how fast it will be, and what limits it
    ///
    /// It starts no VM and stores nothing. For a MODEL it also estimates other quantisations, and recommends the
    /// most faithful that fits, F16 aside. An embedder's or a reranker's plan shows only memory. An unknown
    /// --hardware lists the known ones.
    Plan(Box<plan::Args>),
    /// Say what this host can do, and how to fix each problem
    ///
    /// It checks the engine, QEMU, the hypervisor, the GPU, memory, disk space, the jail and a shared ledger, and
    /// exits 0 whatever it finds.
    ///
    /// --self-test needs no network and no model. It checks our kernels against native llama.cpp, times both on a
    /// synthetic model, and has each driver serve 64 tokens. It exits 1 if a step fails. Its report holds no
    /// prompt, key, user name or home folder. It leaves 1.6 GB of synthetic models in the cache, which `prune`
    /// deletes.
    Doctor(doctor::Args),
}

pub async fn run(home: Home, command: Command) -> Result<()> {
    match command {
        Command::Bench(args) => bench::bench(home, *args).await,
        Command::Plan(args) => blocking(move || plan::plan(&home, *args)).await,
        Command::Doctor(args) => doctor::doctor(home, args).await,
    }
}
