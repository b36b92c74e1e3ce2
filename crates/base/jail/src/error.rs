use std::ffi::OsString;
use std::io;
use std::os::fd::RawFd;
use std::path::PathBuf;

/// Why a child was not started. Each message includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot jail {}: the program's path must be absolute", .0.display())]
    RelativeProgram(PathBuf),
    #[error("cannot pass {0:?} to a program: it holds a NUL byte")]
    Nul(OsString),
    #[error("cannot hand descriptor {fd} to a jail: {reason}")]
    Descriptor { fd: RawFd, reason: &'static str },
    #[error("cannot give a jail access to {}: {cause}", path.display())]
    Path { path: PathBuf, cause: io::Error },
    #[error("cannot jail {}: failed to {step}: {cause}", program.display())]
    Confine {
        program: PathBuf,
        step: &'static str,
        cause: io::Error,
    },
    #[error("cannot start {}: {cause}", program.display())]
    Start { program: PathBuf, cause: io::Error },
}
