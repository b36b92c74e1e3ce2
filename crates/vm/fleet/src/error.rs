use std::time::Duration;

use plan::units::show;

use crate::TooLarge;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error(transparent)]
    Files(#[from] files::Error),
    #[error(transparent)]
    Home(#[from] home::Error),
    #[error(transparent)]
    Models(#[from] models::Error),
    #[error(transparent)]
    Snapshot(#[from] vmm::SnapshotError),
    #[error(transparent)]
    Vmm(#[from] vmm::Error),
    #[error(
        "two targets are both called {0}; give one another name with `nearmetal pull FILE --as NAME`"
    )]
    Duplicate(String),
    #[error("reserve_bandwidth in config.toml is {}/s, and this host reads only {}/s; lower it", show(*reserved), show(*all))]
    Bandwidth { reserved: u64, all: u64 },
    #[error("{name} did not start: {cause}")]
    Start { name: String, cause: String },
    #[error("a VM with --autostart is never idled; give --idle never, or --no-autostart")]
    IdleAutostart,
    #[error("there is no kernel at {}", .0.display())]
    NoKernel(std::path::PathBuf),
    #[error("--template and `-- --chat-template` both give a template; leave one out")]
    TwoTemplates,
    #[error("--{flag} is for models that generate text, and {model} is a model for {task}")]
    NotGenerating {
        flag: &'static str,
        model: String,
        task: models::Task,
    },
    #[error("{0} has no change to undo")]
    NothingToUndo(String),
    #[error("{0} was changed by another command just now; try again")]
    Changed(String),
    #[error("{name} has no snapshot {tag:?}; `nearmetal vm snapshots {name}` lists them")]
    UnknownTag { name: String, tag: String },
    #[error(
        "{name} has a snapshot {tag} already; choose another tag, or first run `nearmetal vm rm {name}@{tag}`"
    )]
    TagExists { name: String, tag: String },
    #[error("the VM {vm} needs the model {model}; {remedy}")]
    ModelInUse {
        vm: String,
        model: String,
        remedy: String,
    },
    #[error("the new VM did not start, so {name} stays as it was: {cause}")]
    NotReplaced { name: String, cause: String },
    #[error("{0} ended before it was saved; see `nearmetal logs`, and try again")]
    EndedUnsaved(String),
    #[error(
        "{0}. Nothing was changed; with --cold, the model and the settings are used without the saved state"
    )]
    UnusableState(vmm::SnapshotError),
}

/// Why a VM has ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, thiserror::Error)]
#[error("{full}")]
pub struct Cause {
    /// What any client may be told.
    pub summary: String,
    /// What only an admin may be told, as it may quote the VM's log or a path of the host.
    pub full: String,
}

impl Cause {
    /// A cause that is all in our own words.
    pub fn public(text: String) -> Self {
        Self {
            summary: text.clone(),
            full: text,
        }
    }
}

impl From<vmm::Error> for Cause {
    fn from(error: vmm::Error) -> Self {
        use home::Error::{FileChanged, FileLost};
        use vmm::Error::{Changed, Deadline, DeviceUnused, Ended, Home, NoRoom, Overrun, Stopped};
        let full = error.to_string();
        let summary = match error {
            Deadline { .. } | DeviceUnused | NoRoom(_) | Overrun(_) | Stopped => &full,
            Ended(_) => "its VM has ended",
            Changed(_) | Home(FileChanged { .. } | FileLost { .. }) => {
                "a file of its model is damaged or has changed"
            }
            _ => "its VM could not be run",
        };
        Self {
            summary: summary.into(),
            full,
        }
    }
}

/// Why a request did not reach a VM.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(
        "{waiting} requests of this key are waiting for it already; try again later, or raise --parallel, or max_queue in config.toml"
    )]
    Full { waiting: u16, retry_after: Duration },
    #[error("it keeps failing, and is not started again for {} s: {cause}", .retry_after.as_secs() + 1)]
    BackingOff { cause: Cause, retry_after: Duration },
    #[error("{0}")]
    NoRoom(String),
    #[error("{0}")]
    Failed(Cause),
    #[error(transparent)]
    TooLarge(#[from] TooLarge),
}
