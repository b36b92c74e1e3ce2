use std::path::PathBuf;

const MAX_NAME_BYTES: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error(transparent)]
    Files(#[from] files::Error),
    #[error(transparent)]
    Models(#[from] models::Error),
    #[error("{}, line {line}: {cause}", path.display())]
    Config {
        path: PathBuf,
        line: usize,
        cause: String,
    },
    #[error(
        "{0:?} will not do: a name or a tag has 1 to {MAX_NAME_BYTES} letters, digits and . _ - and starts with a letter or a digit"
    )]
    Name(String),
    #[error("{name} is the name of a {kind}; choose another")]
    NameTaken { name: String, kind: &'static str },
    #[error(
        "there is no VM {0:?}; `nearmetal vm ls` lists them, and `nearmetal vm create` makes one"
    )]
    UnknownVm(String),
    #[error(
        "there is a VM {0} already; change it with `nearmetal vm set {0}`, or choose another name"
    )]
    VmExists(String),
    #[error(
        "{}, a file of {name}, is missing or damaged; pull the model again, or give a named VM the file again with `nearmetal vm set`",
        path.display()
    )]
    FileLost { name: String, path: PathBuf },
    #[error(
        "{}, a file of {name}, has changed: its SHA-256 was {then}, and is now {now}; pull the old file, or pin this one with `nearmetal vm set {name} --model`",
        path.display()
    )]
    FileChanged {
        name: String,
        path: PathBuf,
        then: String,
        now: String,
    },
    #[error("there is no remote {0:?}; `nearmetal remote ls` lists them")]
    UnknownRemote(String),
    #[error("there is a remote {0} already; remove it first with `nearmetal remote rm {0}`")]
    RemoteExists(String),
    #[error("{remote} is the fallback of {target}; take that out of config.toml first")]
    FallbackInConfig { remote: String, target: String },
    #[error("{remote} is the fallback of {vm}; first run `nearmetal vm set {vm} --no-fallback`")]
    FallbackOfVm { remote: String, vm: String },
    #[error(
        "--url must be an http or https address with no password and no query, such as https://api.example.com/v1"
    )]
    Url,
    #[error("--model must be the remote's own name for a model")]
    Model,
    // The value is not repeated, as it may be the key.
    #[error(
        "--key-env takes the name of an environment variable, such as MY_API_KEY, and not the key"
    )]
    KeyEnv,
}

/// Checks the name of a VM, a remote or a tag, which must be safe as a file's name and as an argument.
pub fn check_name(name: &str) -> Result<(), Error> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    let is_good = name.len() <= MAX_NAME_BYTES
        && name.chars().all(is_plain)
        && name.starts_with(char::is_alphanumeric);
    is_good
        .then_some(())
        .ok_or_else(|| Error::Name(name.chars().take(2 * MAX_NAME_BYTES).collect()))
}
