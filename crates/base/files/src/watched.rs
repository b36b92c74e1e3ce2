//! Files that are mapped by other processes, and so must not change unnoticed.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::thread;

use crc32fast::Hasher;
use parking_lot::Mutex;

use crate::{At, Error};

/// Small enough to stay in a core's cache between the read and the sum.
const BUFFER_BYTES: u64 = 256 << 10;
const MAX_THREADS: usize = 16;

/// An open file, with the checksum that its contents had when it was opened.
#[derive(Debug)]
pub struct WatchedFile {
    pub path: PathBuf,
    /// The CRC-32 of the contents.
    pub checksum: u32,
    file: File,
    /// The metadata at which the checksum was last known to hold.
    stamp: Mutex<Stamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Stamp {
    identity: [u64; 2],
    bytes: u64,
    written: [i64; 2],
    /// No program can set this time, but a new name, link or mode moves it too.
    changed: [i64; 2],
}

impl From<Metadata> for Stamp {
    fn from(status: Metadata) -> Self {
        Self {
            identity: [status.dev(), status.ino()],
            bytes: status.len(),
            written: [status.mtime(), status.mtime_nsec()],
            changed: [status.ctime(), status.ctime_nsec()],
        }
    }
}

impl WatchedFile {
    /// Reads the whole file, unless this process watches it already and it is untouched.
    pub fn open(path: &Path) -> Result<Arc<Self>, Error> {
        static ALL: Mutex<Vec<Weak<WatchedFile>>> = Mutex::new(Vec::new());
        let watched = Vec::from_iter(ALL.lock().iter().filter_map(Weak::upgrade));
        let is_it = |it: &Arc<Self>| it.path == path && it.is_at_path() && it.is_untouched();
        if let Some(found) = watched.into_iter().find(is_it) {
            return Ok(found);
        }
        let file = File::open(path).at("read", path)?;
        let stamp = Stamp::from(file.metadata().at("read", path)?);
        let opened = Arc::new(Self {
            path: path.into(),
            checksum: checksum(&file, stamp.bytes).at("read", path)?,
            file,
            stamp: stamp.into(),
        });
        let mut all = ALL.lock();
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(&opened));
        Ok(opened)
    }

    /// Whether the path still names this file.
    pub fn is_at_path(&self) -> bool {
        let named = fs::metadata(&self.path).map(Stamp::from);
        named.is_ok_and(|named| named.identity == self.stamp.lock().identity)
    }

    /// Whether the metadata is unchanged, which takes a microsecond. A write changes the metadata
    /// before the contents, so what was read before a true answer was read from the old contents.
    pub fn is_untouched(&self) -> bool {
        self.stamp_now() == Some(*self.stamp.lock())
    }

    /// Whether the file has not been written to. Where the metadata leaves that open, it reads the file.
    pub fn is_intact(&self) -> bool {
        let then = *self.stamp.lock();
        let is_unwritten = |now: &Stamp| (now.bytes, now.written) == (then.bytes, then.written);
        let Some(now) = self.stamp_now().filter(is_unwritten) else {
            return false;
        };
        let is_intact =
            now == then || checksum(&self.file, now.bytes).is_ok_and(|sum| sum == self.checksum);
        if is_intact {
            *self.stamp.lock() = now;
        }
        is_intact
    }

    fn stamp_now(&self) -> Option<Stamp> {
        self.file.metadata().map(Stamp::from).ok()
    }
}

/// The CRC-32 of the first `bytes`, of which each core sums one part.
fn checksum(file: &File, bytes: u64) -> io::Result<u32> {
    let threads = thread::available_parallelism()?.get().min(MAX_THREADS) as u64;
    let part_bytes = bytes.div_ceil(threads).max(BUFFER_BYTES);
    let sum_part = |start: u64| {
        let (mut sum, mut buffer) = (Hasher::new(), Vec::new());
        let (mut offset, end) = (start, bytes.min(start + part_bytes));
        while offset < end {
            let length = BUFFER_BYTES.min(end - offset);
            buffer.resize(length.try_into().expect("it is small"), 0);
            file.read_exact_at(&mut buffer, offset)?;
            sum.update(&buffer);
            offset += length;
        }
        Ok::<_, io::Error>(sum)
    };
    thread::scope(|scope| {
        let starts = (0..bytes.div_ceil(part_bytes)).map(|part| part * part_bytes);
        let spawn = |start| thread::Builder::new().spawn_scoped(scope, move || sum_part(start));
        let mut sum = Hasher::new();
        for part in starts.map(spawn).collect::<io::Result<Vec<_>>>()? {
            sum.combine(&part.join().expect("it does not panic")?);
        }
        Ok(sum.finalize())
    })
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    /// A file from long ago, so that a write within the same tick of the clock has another date.
    fn old_file(path: &Path, bytes: &[u8]) -> File {
        fs::write(path, bytes).unwrap();
        let file = File::options().write(true).open(path).unwrap();
        file.set_modified(UNIX_EPOCH).unwrap();
        file
    }

    #[test]
    fn the_parts_add_up_to_the_checksum_of_the_whole() {
        let folder = tempfile::tempdir().unwrap();
        for length in [0, 1, 256 << 10, (3 << 20) + 5] {
            let bytes = Vec::from_iter((0..=250).cycle().take(length));
            let path = folder.path().join(length.to_string());
            old_file(&path, &bytes);
            let watched = WatchedFile::open(&path).unwrap();
            assert_eq!(watched.checksum, crc32fast::hash(&bytes));
        }
    }

    #[test]
    fn a_write_is_noticed_even_with_the_size_and_the_date_put_back() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("weights");
        let file = old_file(&path, b"before");
        let watched = WatchedFile::open(&path).unwrap();
        assert!(Arc::ptr_eq(&watched, &WatchedFile::open(&path).unwrap()));

        file.write_all_at(b"after!", 0).unwrap();
        assert!(!watched.is_untouched() && !watched.is_intact());
        // The change time moves only with the kernel's tick.
        while {
            file.set_modified(UNIX_EPOCH).unwrap();
            watched.is_untouched()
        } {}
        assert!(!watched.is_intact());
        assert_ne!(WatchedFile::open(&path).unwrap().checksum, watched.checksum);
    }

    #[test]
    fn a_file_that_has_lost_its_name_is_intact() {
        let folder = tempfile::tempdir().unwrap();
        let [path, other] = ["weights", "other"].map(|name| folder.path().join(name));
        old_file(&path, b"before");
        let watched = WatchedFile::open(&path).unwrap();
        old_file(&other, b"after!");
        fs::rename(&other, &path).unwrap();
        assert!(watched.is_intact() && watched.is_untouched() && !watched.is_at_path());
    }
}
