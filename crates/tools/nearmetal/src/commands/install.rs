//! The commands that fit nearmetal into the user's system.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use clap_complete::Shell;
use home::Home;
use service::Manager;

use super::clients::ledger::location;
use crate::output;
use crate::settings::one_of;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Keep the gateway running, through systemd or launchd
    #[command(subcommand)]
    Service(Service),
    /// Print a script that completes nearmetal's commands in a shell
    Completions { shell: Shell },
}

#[derive(Debug, Subcommand)]
pub enum Service {
    /// Start `serve` now, and whenever the machine starts. Run it again to change the service
    ///
    /// The service runs as you, and is restarted if it fails. Of your variables it gets only NEARMETAL_HOME,
    /// NEARMETAL_CACHE, PATH, CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER. With systemd this turns lingering on for
    /// your user, which `remove` leaves on. With launchd the service starts when you log in.
    Install(Install),
    /// Stop the service, and remove it. Models, VMs and the ledger stay
    Remove(ManagerArgs),
}

#[derive(Debug, Args)]
pub struct Install {
    /// As for `serve`. Settings belong in a named VM
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// [default: config.toml's, or 127.0.0.1:8080]
    #[arg(long, value_name = "ADDRESS", value_parser = home::config::address)]
    listen: Option<SocketAddr>,
    /// Only print the service's file
    #[arg(long)]
    print: bool,
    #[command(flatten)]
    choice: ManagerArgs,
}

#[derive(Debug, Args)]
pub struct ManagerArgs {
    #[arg(long, value_parser = one_of::<Manager>(), default_value = if cfg!(target_os = "macos") { "launchd" } else { "systemd" })]
    manager: Manager,
}

/// Runs a command. `cli` describes the whole command line.
pub fn run(home: &Home, command: Command, cli: &clap::Command) -> Result<()> {
    match command {
        Command::Service(Service::Install(args)) => {
            // They may hold a password, which must not be in a file that `--print` and the manager show.
            let variables = location(home)?.variables().join(", ");
            ensure!(
                variables.is_empty(),
                "the service would not get {variables}, which the ledger uses here; put the whole \
                 URL in config.toml's `ledger`, and unset that"
            );
            let manager = args.choice.manager;
            let unit = service::describe(home, &args.targets, args.listen)?;
            match args.print {
                true => output::write(manager.render(&unit)),
                false => service::install(home, manager, &unit),
            }
        }
        Command::Service(Service::Remove(choice)) => service::remove(choice.manager),
        Command::Completions { shell } => output::write(completions(cli, shell)),
    }
}

fn completions(all: &clap::Command, shell: Shell) -> Vec<u8> {
    // The generator would offer the hidden commands too.
    let shown = all.get_subcommands().filter(|it| !it.is_hide_set());
    let mut command = clap::Command::new("nearmetal")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(shown.cloned());
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "nearmetal", &mut script);
    script
}
