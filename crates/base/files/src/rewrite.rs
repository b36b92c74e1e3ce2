//! Small text files that can be changed on a full disk too, so that a key can always be revoked.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::{At, Error, write_atomic};

/// Replaces `path` with `json`. If the disk has no room for a second file, the old one is overwritten,
/// so readers must use [`read_whole`]. The caller keeps other writers out.
pub fn rewrite_json(path: &Path, json: &serde_json::Value) -> Result<(), Error> {
    let is_full = |cause: &io::Error| {
        matches!(
            cause.kind(),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded
        )
    };
    match write_atomic(path, format!("{json:#}\n")) {
        // Without its indentation, even a longer value fits in the old one's blocks.
        Err(Error::Io { cause, .. }) if is_full(&cause) && path.exists() => {
            overwrite(path, &json.to_string()).at("write", path)
        }
        result => result,
    }
}

/// Reads a newly opened file, and never half of a [rewrite](rewrite_json).
pub fn read_whole(mut file: &File) -> io::Result<Vec<u8>> {
    // On a file system without locks, the file is no less readable.
    drop(file.lock_shared());
    let mut bytes = Vec::new();
    let read = file.read_to_end(&mut bytes);
    drop(file.unlock());
    read.map(|_| bytes)
}

/// Writes `text` over the file with one call. The file is valid JSON before and after each step.
fn overwrite(path: &Path, text: &str) -> io::Result<()> {
    let file = File::options().write(true).open(path)?;
    file.lock()?;
    let old_length = file.metadata()?.len();
    let length = usize::try_from(old_length).map_err(io::Error::other)?;
    // The file first grows by blanks, so that a lack of room shows before anything has changed.
    let blanks = vec![b' '; text.len().saturating_sub(length)];
    if let Err(error) = file.write_all_at(&blanks, old_length) {
        return file.set_len(old_length).and(Err(error));
    }
    let mut padded = Vec::from(text);
    padded.resize(text.len().max(length), b' ');
    file.write_all_at(&padded, 0)?;
    file.unlock()?;
    file.sync_all()
}
