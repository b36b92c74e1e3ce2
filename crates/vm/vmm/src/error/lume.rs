use std::path::PathBuf;

/// The most macOS guests on one host. Apple's licence allows no more, and its framework enforces that.
pub const MOST_GUESTS: usize = 2;

#[derive(Debug, thiserror::Error)]
pub enum LumeError {
    #[error(
        "--driver lume needs Lume on an Apple silicon Mac, and there is no `lume` on the PATH; install it with `brew install lume`, or use --driver qemu"
    )]
    Missing,
    /// The cause is in Lume's own words, or the guest's.
    #[error("`lume {command}` failed: {cause}")]
    Failed { command: String, cause: String },
    #[error(
        "`lume {0}` printed no list of VMs that nearmetal can read; it is written for Lume 0.5.3, so check `lume --version`"
    )]
    Unreadable(&'static str),
    #[error(
        "macOS runs at most {MOST_GUESTS} macOS guests at once, and these are running: {}. Stop one with `nearmetal stop` or `lume stop`, or use --driver qemu, which has no such limit",
        .0.join(", ")
    )]
    Full(Vec<String>),
    #[error(
        "{0:?} will not do as --image: give IMAGE:TAG to pull, `tahoe` or PRESET=FILE.ipsw to install (the presets are tahoe and sequoia), or the name of a VM in `lume ls`"
    )]
    Image(String),
    #[error("Lume has no VM {0}; choose one from `lume ls`, or leave --image out")]
    UnknownImage(String),
    #[error(
        "the disk {0} is no longer among Lume's VMs; restore another snapshot, or this one with --cold"
    )]
    LostDisk(String),
    #[error(
        "Lume cannot share {}, as the path has a colon; set NEARMETAL_HOME to a folder without one", .0.display()
    )]
    Colon(PathBuf),
    #[error(
        "cannot log in to the guest ({0}); --image must have SSH on, and the user lume with the password lume"
    )]
    Login(String),
    #[error("the guest's default password could not be replaced, so it is not used: {0}")]
    Password(String),
    #[error(
        "the guest cannot read its shared folder ({0}); it needs macOS 13 or later, and full disk access for remote users"
    )]
    SharedFolder(String),
    #[error("an argument for llama-server has a NUL in it; remove that")]
    Nul,
}
