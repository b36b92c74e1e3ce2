//! Lists the files in an untrusted tar archive.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Component, PathBuf};

use tar::EntryType;

/// The most that all headers may take. It bounds the number of members, and the length of their names.
const MAX_HEADER_BYTES: u64 = 4 << 20;
/// The first bytes of gzip, zstd, xz, bzip2 and zip.
const COMPRESSED: [&[u8]; 5] = [b"\x1f\x8b", b"\x28\xb5", b"\xfd7z", b"BZh", b"PK\x03"];

/// Each regular file's path, and its place in `file`. The error says why the archive is refused.
pub fn find(file: &File) -> Result<BTreeMap<PathBuf, Range<u64>>, String> {
    let mut start = [0; 4];
    let is_compressed = |start: &[u8]| COMPRESSED.iter().any(|it| start.starts_with(it));
    if file.read_exact_at(&mut start, 0).is_ok() && is_compressed(&start) {
        return Err("it is compressed; decompress it first".into());
    }
    let unreadable = |cause: io::Error| match cause.kind() {
        io::ErrorKind::FileTooLarge => format!("its headers are over {MAX_HEADER_BYTES} bytes"),
        // The cause would quote the bytes that are no header.
        _ => "it is damaged, cut short, or no tar archive".into(),
    };
    let length = file.metadata().map_err(|cause| cause.to_string())?.len();
    let mut archive = tar::Archive::new(Headers(file.take(MAX_HEADER_BYTES)));
    let mut members = BTreeMap::new();
    for entry in archive.entries_with_seek().map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        let given = entry.path().map_err(unreadable)?;
        let shown = format!("{:.200}", format!("{given:?}"));
        let parts = given.components().filter(|it| *it != Component::CurDir);
        if !parts.clone().all(|it| matches!(it, Component::Normal(_))) {
            return Err(format!("its path {shown} leads out of the archive"));
        }
        match entry.header().entry_type() {
            EntryType::Regular => {}
            EntryType::Directory | EntryType::XGlobalHeader => continue,
            _ => return Err(format!("its {shown} is a link or a special file")),
        }
        let start = entry.raw_file_position();
        let end = start.saturating_add(entry.size());
        if end > length {
            return Err(format!("it is cut short, inside {shown}"));
        }
        if members.insert(parts.collect(), start..end).is_some() {
            return Err(format!("it has {shown} twice"));
        }
    }
    Ok(members)
}

/// A file of which only so much may be read. What is skipped does not count.
struct Headers<'a>(io::Take<&'a File>);

impl Read for Headers<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        match self.0.limit() {
            0 => Err(io::ErrorKind::FileTooLarge.into()),
            _ => self.0.read(bytes),
        }
    }
}

impl Seek for Headers<'_> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.0.get_mut().seek(position)
    }
}
