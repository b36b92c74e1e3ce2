//! Writes an archive. Its headers have no dates or owners, so equal packages give equal files.

use std::fs::File;
use std::io::{self, BufWriter, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use files::{At, Lock};
use oci_spec::image::{ANNOTATION_REF_NAME, MediaType};
use serde_json::json;
use terminal::Progress;

use super::{Archive, BUFFER_BYTES, INDEX, LAYOUT, LAYOUT_VERSION, path_of};
use crate::{Blob, Error, Package, label};

const PARTIAL: &str = ".nearmetal-partial";

impl Archive {
    /// Fails if `path` has a file that [`write`](Self::write) would not replace.
    pub fn check_replaceable(path: &Path) -> Result<(), Error> {
        let is_free = match path.metadata() {
            Ok(status) => status.is_file() && (status.len() == 0 || Self::open(path).is_ok()),
            Err(_) => true,
        };
        let occupied = || Error::Occupied(path.display().to_string());
        is_free.then_some(()).ok_or_else(occupied)
    }

    /// Writes `package` under a `tag` to a file beside `path`, and then renames that. Only the owner can read it.
    pub fn write(path: &Path, package: &Package, tag: &str) -> Result<(), Error> {
        Self::check_replaceable(path)?;
        // A link, such as /dev/stdout to a file, stays a link.
        let path = &path.canonicalize().unwrap_or_else(|_| path.into());
        files::check_space(files::create_parent(path)?, package.bytes())?;
        let mut partial = path.as_os_str().to_owned();
        partial.push(PARTIAL);
        let partial = &PathBuf::from(partial);
        // What an interrupted export has left. One that is running holds the lock, and so keeps its file.
        if let Ok(Some(_lock)) = Lock::try_exclusive(partial) {
            std::fs::remove_file(partial).at("remove", partial)?;
        }
        let create = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(partial);
        let file = create.at("create", partial)?;
        drop(file.try_lock());
        let write = || {
            fill(&file, partial, package, tag)?;
            Ok(files::rename_durably(partial, path)?)
        };
        write().inspect_err(|_| drop(files::remove(partial)))
    }
}

fn fill(file: &File, path: &Path, package: &Package, tag: &str) -> Result<(), Error> {
    let mut builder = tar::Builder::new(BufWriter::with_capacity(BUFFER_BYTES, file));
    let tagged = package.manifest.clone().annotated(ANNOTATION_REF_NAME, tag);
    let index = json!({"schemaVersion": 2, "mediaType": MediaType::ImageIndex, "manifests": [tagged.descriptor]});
    let layout = json!({"imageLayoutVersion": LAYOUT_VERSION});
    let documents = [(LAYOUT, layout), (INDEX, index)];
    let documents = documents.map(|(name, json)| (PathBuf::from(name), Blob::of_json("", json)));
    let blobs = [&package.manifest].into_iter().chain(&package.blobs);
    let blobs = blobs.map(|blob| (path_of(&blob.descriptor), blob.clone()));
    for (name, blob) in documents.into_iter().chain(blobs) {
        let size = blob.descriptor.size();
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o644);
        header.set_mtime(0);
        header.set_uid(0);
        header.set_gid(0);
        let progress = Progress::if_large(format!("Writing {}", label(&blob.descriptor)), size);
        let reader = Counted(blob.reader()?.take(size), progress);
        let appended = builder.append_data(&mut header, name, reader);
        appended.at("write", path)?;
    }
    let flush = |out: BufWriter<&File>| out.into_inner().map(drop).map_err(io::Error::from);
    Ok(builder.into_inner().and_then(flush).at("write", path)?)
}

/// A reader that shows its progress.
struct Counted<R>(R, Progress);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(bytes)?;
        self.1.advance(count as u64);
        Ok(count)
    }
}
