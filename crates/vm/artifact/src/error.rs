#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Files(#[from] files::Error),
    #[error(transparent)]
    Fleet(#[from] fleet::Error),
    #[error(transparent)]
    Home(#[from] home::Error),
    #[error(transparent)]
    Models(#[from] models::Error),
    #[error(transparent)]
    Oci(#[from] oci::Error),
    #[error(transparent)]
    Snapshot(#[from] vmm::SnapshotError),
    #[error("no other host would take {name}: {cause}")]
    NotPortable { name: String, cause: String },
    #[error(
        "--state takes a snapshot's state; run `nearmetal vm snapshot {0} TAG` while it runs, and then give {0}@TAG"
    )]
    NoTag(String),
    #[error("{0} holds no state; leave --state out")]
    NoState(String),
    #[error(
        "the state of {0} needs its own --engine or --kernel, which stay on this host; leave --state out"
    )]
    LocalState(String),
    #[error("{0} has no name for its VM; choose one with --as NAME")]
    NoName(String),
    #[error(
        "{0} is another environment; give `--as {0} --replace` to replace it, or choose another name with --as"
    )]
    Exists(String),
    #[error(
        "{0}. Nothing was changed; without --state, the environment is taken without its saved state"
    )]
    UnusableState(oci::Error),
}
