//! `vm`.

mod change;
mod describe;
mod ship;
mod show;

use anyhow::Result;
use api::{Client, execute};
use clap::{Args, Subcommand};
use fleet::{Outcome, VmCommand};
use home::{Home, Registry, check_name};
use plan::units::show;

use crate::output::OutputFormat;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Make a VM, and pin its engine and its model
    ///
    /// A name or a tag has up to 64 letters, digits, dots, underscores and hyphens. Names match in any case, and
    /// cannot be those of a stored model or a remote.
    Create(change::VmArgs),
    /// Change a VM; one that is serving is replaced with no failed request
    ///
    /// What is not given stays, and what is replaced is printed. Flags after `--` replace all the earlier ones.
    /// --model, --engine and --kernels pin anew.
    Set(change::VmArgs),
    /// Go back to what a VM was before its last `set`, `restore` or `undo`
    ///
    /// It fails if `rm` has deleted that model since.
    Undo { name: String },
    /// Describe a VM
    Show {
        name: String,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Start a VM in the running gateway, and wait until it serves
    Start { name: String },
    /// List the named VMs
    Ls(OutputFormat),
    /// Remove a VM with all its snapshots, or one snapshot
    ///
    /// Requests that the VM has are still answered.
    Rm {
        #[arg(value_name = "NAME[@TAG]", value_parser = Reference::parse)]
        reference: Reference,
    },
    /// Save a VM: its record, and the memory and KV cache of one that runs or is suspended
    ///
    /// Requests in the VM finish first, and new ones wait until it has been saved. A tag is never overwritten.
    Snapshot {
        name: String,
        #[arg(value_parser = valid_name)]
        tag: String,
    },
    /// List a VM's snapshots
    Snapshots {
        name: String,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Go back to a snapshot: its model, engine, settings and state
    ///
    /// --autostart and --fallback stay as they are. The record that it replaces is kept as the snapshot
    /// before-restore-N, unless one has it already.
    Restore {
        name: String,
        #[arg(value_parser = valid_name)]
        tag: String,
        #[command(flatten)]
        state: ColdArgs,
    },
    /// Make a new VM from another as it is now, or from one of its snapshots
    ///
    /// The clone does not autostart. The prompts in its slots are copied, and each still serves only its own key.
    Clone {
        #[arg(value_name = "NAME[@TAG]", value_parser = Reference::parse)]
        from: Reference,
        #[arg(value_parser = valid_name)]
        new: String,
        #[command(flatten)]
        state: ColdArgs,
    },
    #[command(flatten)]
    Ship(ship::Command),
}

#[derive(Debug, Args)]
pub struct ColdArgs {
    /// Leave the saved memory and KV cache out
    #[arg(long)]
    cold: bool,
}

/// A VM, or one of its snapshots.
#[derive(Clone, Debug)]
pub struct Reference {
    name: String,
    tag: Option<String>,
}

impl Reference {
    fn parse(text: &str) -> Result<Self, home::Error> {
        let (name, tag) = text.split_once('@').unzip();
        Ok(Self {
            name: valid_name(name.unwrap_or(text))?,
            tag: tag.map(valid_name).transpose()?,
        })
    }
}

fn valid_name(text: &str) -> Result<String, home::Error> {
    check_name(text).map(|()| text.into())
}

pub async fn run(home: Home, command: Command) -> Result<()> {
    let message = match command {
        Command::Ls(format) => return show::list(&home, &format).await,
        Command::Show { name, format } => return show::one(&home, &name, format.json).await,
        Command::Snapshots { name, format } => return show::snapshots(&home, &name, &format),
        Command::Ship(command) => return ship::run(home, command).await,
        Command::Create(change) => change::create(home, change).await?,
        Command::Set(change) => change::set(home, change).await?,
        Command::Undo { name } => change::undo(home, &name).await?,
        Command::Start { name } => {
            let name = Registry::new(&home).require(&name)?.name;
            Client::find(&home).await?.start(&name).await?;
            format!("{name} is serving")
        }
        Command::Rm {
            reference: Reference { name, tag },
        } => {
            let suffix = tag.as_ref().map_or(String::new(), |tag| format!("@{tag}"));
            execute(home, &name, VmCommand::Remove { tag }).await?;
            format!("Removed {name}{suffix}")
        }
        Command::Snapshot { name, tag } => {
            let saved = format!("Saved {name}@{tag}");
            match execute(home, &name, VmCommand::Snapshot { tag }).await? {
                Outcome {
                    state: true, bytes, ..
                } => format!("{saved}, with its memory and KV cache, in {}", show(bytes)),
                Outcome { disk: true, .. } => format!("{saved}, with its disk"),
                Outcome { running: true, .. } => {
                    format!("{saved} as the record alone, since its driver cannot save memory")
                }
                _ => format!("{saved} as the record alone, since the VM is stopped"),
            }
        }
        Command::Restore { name, tag, state } => {
            let restored = format!("Restored {name} to {tag}");
            let cold = state.cold;
            let outcome = execute(home, &name, VmCommand::Restore { tag, cold }).await?;
            let kept = outcome.kept.as_ref().map(|tag| {
                format!(". The record that it had is kept as the snapshot {name}@{tag}")
            });
            restored + &source(&outcome) + &kept.unwrap_or_default()
        }
        Command::Clone { from, new, state } => {
            let cloned = format!("Cloned {} as {new}", from.name);
            let (tag, cold) = (from.tag, state.cold);
            let command = VmCommand::Clone { tag, to: new, cold };
            let outcome = execute(home, &from.name, command).await?;
            let prompts = match outcome.state {
                true => {
                    ". The prompts in it are copied too, and each still serves only the key that sent it; --cold leaves them out"
                }
                false => "",
            };
            cloned + &source(&outcome) + prompts
        }
    };
    tracing::info!("{message}");
    Ok(())
}

/// Says what a VM that was restored or cloned starts from.
fn source(outcome: &Outcome) -> String {
    let what = if outcome.state {
        "with its memory and KV cache"
    } else if outcome.disk {
        "with its disk"
    } else {
        "from the record alone"
    };
    match outcome.running {
        true => format!(", {what}; it is serving"),
        false => format!(", {what}"),
    }
}
