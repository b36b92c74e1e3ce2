use std::path::{Path, PathBuf};

use rusqlite::ErrorCode;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the ledger {}: {cause}{}", path.display(), hint(cause))]
    Sqlite {
        path: PathBuf,
        cause: rusqlite::Error,
    },
    #[error("cannot use the ledger {url}: {cause}")]
    Postgres {
        url: String,
        cause: String,
        /// Whether a row is at fault, and not the server.
        is_about_data: bool,
    },
    #[error(
        "the ledger {url} has version {version}, which is newer than this nearmetal reads; upgrade it"
    )]
    Newer { url: String, version: i32 },
    #[error("{setting} is wrong: {cause}")]
    Url {
        setting: &'static str,
        cause: String,
    },
    #[error("there is no PostgreSQL to move it into; set `ledger` in config.toml")]
    NoPostgres,
    #[error("there is no SQLite ledger at {}", .0.display())]
    NoLedger(PathBuf),
    #[error(transparent)]
    Files(#[from] files::Error),
}

impl Error {
    pub(crate) fn is_about_data(&self) -> bool {
        matches!(self, Self::Postgres { is_about_data, .. } if *is_about_data)
    }

    pub(crate) fn at(path: &Path) -> impl Fn(rusqlite::Error) -> Self {
        move |cause| Self::Sqlite {
            path: path.into(),
            cause,
        }
    }
}

fn hint(cause: &rusqlite::Error) -> &'static str {
    match cause.sqlite_error_code() {
        Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => "; check that its disk has room",
        Some(ErrorCode::DatabaseBusy) => "; close the program that is writing to it",
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => {
            "; restore it from a backup, or move it away to begin a new one"
        }
        Some(ErrorCode::CannotOpen | ErrorCode::ReadOnly) => "; check its owner and permissions",
        _ => "",
    }
}
