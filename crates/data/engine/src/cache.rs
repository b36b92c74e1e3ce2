//! The cache: a folder of downloads and build outputs, all of which can be made again.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use files::{At, Freed, Lock};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::Error;

/// Suffixes to an entry's name: the lock for making or removing it, and the work folder.
const LOCK: &str = ".lock";
const PARTIAL: &str = ".partial";

/// The cache's root. Each entry is a folder, complete or absent, and its users hold a shared lock.
#[derive(Clone, Debug)]
pub struct Cache(PathBuf);

impl Cache {
    /// `root` is absolute, and need not exist.
    pub fn new(root: PathBuf) -> Self {
        Self(root)
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.join(name)
    }

    /// Like [`lock_entry`](Self::lock_entry), but holds the lock until this process ends.
    pub fn ensure<E: From<files::Error>>(
        entry: PathBuf,
        what: &str,
        make: impl FnOnce(&Path) -> Result<(), E>,
    ) -> Result<PathBuf, E> {
        static HELD: Mutex<BTreeMap<PathBuf, Lock>> = Mutex::new(BTreeMap::new());
        let held = Self::lock_entry(&entry, what, make)?;
        let mut all_held = HELD.lock();
        all_held.insert(entry.clone(), held);
        Ok(entry)
    }

    /// Takes a shared lock that keeps `entry` from being swept. If `entry` is absent, one caller's
    /// `make` fills an empty folder that is renamed to it, and other callers wait for `what`.
    pub fn lock_entry<E: From<files::Error>>(
        entry: &Path,
        what: &str,
        make: impl FnOnce(&Path) -> Result<(), E>,
    ) -> Result<Lock, E> {
        if let Some(held) = Lock::share(entry)? {
            return Ok(held);
        }
        let _lock = Lock::acquire(&with_suffix(entry, LOCK), what)?;
        if !entry.is_dir() {
            let partial = with_suffix(entry, PARTIAL);
            files::remove(&partial)?;
            fs::create_dir(&partial).at("create", &partial)?;
            make(&partial).inspect_err(|_| drop(fs::remove_dir_all(&partial)))?;
            sync(&partial)?;
            fs::rename(&partial, entry).at("create", entry)?;
        }
        let held = Lock::share(entry)?.ok_or(io::ErrorKind::NotFound.into());
        Ok(held.at("read", entry)?)
    }

    /// Removes `entry` if it `is_damaged`, even if it is in use. No other process makes it meanwhile.
    pub fn discard(entry: &Path, is_damaged: impl FnOnce() -> bool) -> Result<(), files::Error> {
        let _lock = Lock::acquire(&with_suffix(entry, LOCK), "another repair")?;
        if entry.exists() && is_damaged() {
            let partial = with_suffix(entry, PARTIAL);
            files::remove(&partial)?;
            fs::rename(entry, &partial).at("remove", entry)?;
            files::remove(&partial)?;
        }
        Ok(())
    }

    /// Removes the entries in `folder` that are not needed, leased or being made, and the remains
    /// of interrupted builds.
    pub fn sweep(
        folder: &Path,
        kind: &'static str,
        needed: impl Fn(&Path) -> bool,
    ) -> Result<Vec<Freed>, files::Error> {
        let mut freed = Vec::new();
        for path in entries(folder)? {
            if has_entry_name(&path)
                && !path.is_file()
                && !needed(&path)
                && let Some(bytes @ 1..) = evict(&path)?
            {
                freed.push(Freed { kind, path, bytes });
            }
        }
        Ok(freed)
    }
}

/// The entries in a folder, complete or not.
pub(crate) fn entries(folder: &Path) -> Result<BTreeSet<PathBuf>, files::Error> {
    let entry = |path: PathBuf| {
        let name = path.as_os_str().as_encoded_bytes();
        if name.ends_with(LOCK.as_bytes()) || name.ends_with(PARTIAL.as_bytes()) {
            path.with_extension("")
        } else {
            path
        }
    };
    Ok(files::children(folder)?.into_iter().map(entry).collect())
}

/// Whether a name begins with a key or a commit. The cache may be in a folder that has other uses.
fn has_entry_name(entry: &Path) -> bool {
    let name = entry.file_name().unwrap_or_default().as_encoded_bytes();
    let start = name.get(..ggml_sys::COMMIT.len());
    start.is_some_and(|start| start.iter().all(u8::is_ascii_hexdigit))
}

/// Removes an entry and returns the bytes freed. `None` if it is leased or being made.
fn evict(entry: &Path) -> Result<Option<u64>, files::Error> {
    let (lock, partial) = (with_suffix(entry, LOCK), with_suffix(entry, PARTIAL));
    let Some(_lock) = Lock::try_acquire(&lock)? else {
        return Ok(None);
    };
    let mut bytes = files::remove(&partial)?;
    if entry.exists() {
        let Some(_exclusive) = Lock::try_exclusive(entry)? else {
            return Ok(None);
        };
        // Rename first, so that a half-removed entry never has its final name.
        fs::rename(entry, &partial).at("remove", entry)?;
    }
    bytes += files::remove(&partial)?;
    files::remove(&lock)?;
    Ok(Some(bytes))
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Syncs a tree to disk, so that an entry that has its name after a power cut is complete.
fn sync(path: &Path) -> Result<(), files::Error> {
    if path.is_symlink() {
        return Ok(());
    }
    if path.is_dir() {
        list(path)?.iter().try_for_each(|child| sync(child))?;
    }
    File::open(path)
        .and_then(|file| file.sync_all())
        .at("write", path)
}

/// The paths in a folder, sorted.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>, files::Error> {
    let entries =
        fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.at("list", dir)?;
    paths.sort();
    Ok(paths)
}

/// Copies a file into `dir`. A symbolic link is copied as a link.
pub fn copy_into(file: &Path, dir: &Path) -> Result<(), files::Error> {
    let copy = dir.join(file.file_name().unwrap_or_default());
    match fs::read_link(file) {
        Ok(target) => std::os::unix::fs::symlink(target, &copy),
        Err(_) => fs::copy(file, &copy).map(drop),
    }
    .at("create", &copy)
}

/// A cache key: the hash of all the inputs of an entry.
#[derive(Clone, Debug, Default)]
pub struct CacheKey(Sha256);

impl CacheKey {
    #[must_use]
    pub fn bytes(self, bytes: impl AsRef<[u8]>) -> Self {
        let bytes = bytes.as_ref();
        Self(
            self.0
                .chain_update(bytes.len().to_le_bytes())
                .chain_update(bytes),
        )
    }

    /// Adds a file's metadata in place of its contents. Nothing can set a change time back.
    pub fn file(self, path: &Path) -> Result<Self, Error> {
        let stat = fs::metadata(path).at("read", path)?;
        let stamp = format!(
            "{} {} {}.{}",
            stat.ino(),
            stat.len(),
            stat.ctime(),
            stat.ctime_nsec()
        );
        Ok(self.bytes(path.as_os_str().as_encoded_bytes()).bytes(stamp))
    }

    pub fn name(self) -> String {
        hex::encode(&self.0.finalize()[..12])
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    fn write(dir: &Path, name: &str) -> Result<(), files::Error> {
        fs::write(dir.join(name), name).at("write", dir)
    }

    #[test]
    fn of_many_callers_one_makes_the_entry() {
        let root = tempfile::tempdir().unwrap();
        let made = AtomicU32::new(0);
        let make = |dir: &Path| {
            made.fetch_add(1, Ordering::SeqCst);
            std::thread::sleep(std::time::Duration::from_millis(50));
            write(dir, "file")
        };
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    assert!(
                        Cache::ensure(root.path().join("a/entry"), "it", make)
                            .unwrap()
                            .join("file")
                            .exists()
                    )
                });
            }
        });
        assert_eq!(made.into_inner(), 1);
    }

    #[test]
    fn a_sweep_spares_what_is_needed_in_use_being_made_or_not_ours() {
        let root = tempfile::tempdir().unwrap();
        let entry = |name: &str| root.path().join(format!("0123456789ab-{name}"));
        let photo = root.path().join("holiday in Rome.jpg");
        fs::write(&photo, "precious").unwrap();
        let held = |name| Cache::lock_entry(&entry(name), "it", |dir| write(dir, name)).unwrap();
        let sweep = || Cache::sweep(root.path(), "thing", |it| it == entry("needed")).unwrap();
        drop([held("needed"), held("old")]);
        files::write_atomic(entry("abandoned.partial/file"), "12345").unwrap();
        let in_use = held("in use");
        let being_made = Cache::lock_entry(&entry("new"), "it", |dir| {
            let freed: Vec<_> = sweep().into_iter().map(|it| (it.path, it.bytes)).collect();
            assert_eq!(freed, [(entry("abandoned"), 5), (entry("old"), 3)]);
            write(dir, "new")
        });

        drop((in_use, being_made.unwrap()));
        assert_eq!(sweep().len(), 2);
        let left = [entry("needed"), entry("needed.lock"), photo];
        assert_eq!(list(root.path()).unwrap(), left);
    }

    #[test]
    fn an_interrupted_maker_leaves_nothing_that_is_used() {
        let root = tempfile::tempdir().unwrap();
        let entry = root.path().join("entry");
        let interrupted = std::panic::catch_unwind(|| {
            Cache::ensure(entry.clone(), "it", |dir| {
                write(dir, "half").map(|()| panic!("interrupted"))
            })
        });
        assert!(interrupted.is_err() && !entry.exists());
        Cache::ensure(entry.clone(), "it", |dir| write(dir, "whole")).unwrap();
        assert_eq!(list(&entry).unwrap(), [entry.join("whole")]);
    }
}
