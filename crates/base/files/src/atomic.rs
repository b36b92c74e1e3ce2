//! Files that are seen whole or not at all, even after a power cut.

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::{At, Error};

/// Replaces `path` with `bytes` in one step, creating its folders. Only the owner can read it.
pub fn write_atomic(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> Result<(), Error> {
    StagedFile::new(path.as_ref(), bytes.as_ref())?.commit()
}

/// A file's next contents. They are on the disk already, so that the commit needs no space.
#[derive(Debug)]
#[must_use = "nothing changes until it is committed"]
pub struct StagedFile {
    temp: NamedTempFile,
    path: PathBuf,
}

impl StagedFile {
    pub fn new(path: &Path, bytes: &[u8]) -> Result<Self, Error> {
        let temp = NamedTempFile::new_in(create_parent(path)?).at("create", path)?;
        let mut file = temp.as_file();
        let written = file.write_all(bytes).and_then(|()| file.sync_all());
        written.at("write", path)?;
        let path = path.into();
        Ok(Self { temp, path })
    }

    pub fn commit(mut self) -> Result<(), Error> {
        rename_durably(self.temp.path(), &self.path)?;
        self.temp.disable_cleanup(true);
        Ok(())
    }
}

/// Moves a finished file within one file system, creating the folders of `to`.
///
/// The contents reach the disk before the name does.
pub fn rename_durably(from: &Path, to: &Path) -> Result<(), Error> {
    let folder = create_parent(to)?;
    sync(from)?;
    fs::rename(from, to).at("create", to)?;
    // Some network file systems cannot sync a folder, and the file is whole either way.
    drop(sync(folder));
    Ok(())
}

fn sync(path: &Path) -> Result<(), Error> {
    File::open(path)
        .and_then(|file| file.sync_all())
        .at("write", path)
}

/// Creates the folder of `path` if needed, and returns it.
pub fn create_parent(path: &Path) -> Result<&Path, Error> {
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    fs::create_dir_all(folder).at("create", folder)?;
    Ok(folder)
}

/// Makes a folder and its parents. Only the owner can enter the new folders.
pub fn create_private(folder: &Path) -> Result<(), Error> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    made.at("create", folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_replaces_the_file_and_leaves_nothing_else() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("My Models é");
        write_atomic(folder.join("a"), "the first").unwrap();
        write_atomic(folder.join("a"), "second").unwrap();
        assert_eq!(fs::read(folder.join("a")).unwrap(), b"second");
        assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
    }
}
