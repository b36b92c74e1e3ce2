//! Writes a package to a repository: the blobs that it lacks, and then the manifest.

use net::http::Method;
use net::{Call, header, retry};

use super::Repository;
use super::upload::Upload;
use crate::{Blob, Error, Package, parse_reference};

impl Repository {
    /// Returns the reference that has the manifest's digest in place of the tag.
    pub fn push(&self, package: &Package) -> Result<String, Error> {
        for blob in &package.blobs {
            self.push_blob(blob)?;
            self.note_sighting(blob.descriptor.digest().as_ref());
        }
        let (session, manifest) = (&self.session, &package.manifest);
        let tag = self.reference.tag().unwrap_or("latest");
        let url = session.url(&format!("manifests/{tag}"));
        let payload = manifest.payload(0..manifest.descriptor.size())?;
        let put = |call: Call| {
            let call = call.header("content-type", manifest.descriptor.media_type().as_ref());
            call.upload(Method::PUT, &payload, &mut |_| {})
        };
        let response = retry(|| session.expect(session.send(&url, put)?, &[201]), || 0)?;
        if header(&response, "docker-content-digest").is_some_and(|it| it != package.digest()) {
            return Err(session.broken("it has stored the manifest under another digest"));
        }
        let pinned = self.reference.clone_with_digest(package.digest().into());
        Ok(pinned.whole())
    }

    fn push_blob(&self, blob: &Blob) -> Result<(), Error> {
        let digest = blob.descriptor.digest().as_ref();
        let (host, name) = (self.reference.registry(), self.reference.repository());
        let note = files::sha256_of(format!("{host}/{name} {digest}"));
        files::create_private(&self.notes)?;
        let is_other = |other: &String| other != name && parse_reference(other).is_ok();
        let seen_in = std::fs::read_to_string(self.sighting(digest)).ok();
        let note = self.notes.join(note).with_extension("upload");
        Upload::run(&self.session, blob, &note, seen_in.filter(is_other))
    }
}
