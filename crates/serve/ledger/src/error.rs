use std::path::{Path, PathBuf};

use rusqlite::ErrorCode;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the ledger {}: {cause}{}", path.display(), hint(cause))]
    Sqlite {
        path: PathBuf,
        cause: rusqlite::Error,
    },
    #[error(transparent)]
    Files(#[from] files::Error),
}

impl Error {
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
