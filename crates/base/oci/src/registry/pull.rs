//! Reads manifests and blobs from a repository.

use std::path::Path;

use net::http::Method;
use net::{Download, retry};
use oci_spec::image::Descriptor;

use super::Repository;
use crate::source::{MAX_MANIFEST_BYTES, check_digest, check_size};
use crate::{Error, Source, label};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.manifest.v1+json, \
    application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.docker.distribution.manifest.list.v2+json";
/// How often a token may expire in one blob's download.
const MAX_RENEWALS: usize = 8;

impl Repository {
    fn manifest(&self, tag_or_digest: &str) -> Result<Vec<u8>, Error> {
        let session = &self.session;
        let url = session.url(&format!("manifests/{tag_or_digest}"));
        let attempt = || {
            let get = |call: net::Call| call.header("accept", MANIFEST_TYPES).send(Method::GET);
            let mut response = session.expect(session.send(&url, get)?, &[200, 404])?;
            if response.status() == 404 {
                return Err(Error::NotFound(self.to_string()).into());
            }
            // A blob has its digest to go by, but nothing else vouches for a tag's manifest.
            session.check_tls(net::answered_by(&response), "the server of its manifests")?;
            let json = session.call(&url).read(&mut response, MAX_MANIFEST_BYTES);
            let json = json.map_err(|it| session.failure(it))?;
            let stated = net::header(&response, "docker-content-digest");
            if let Some(digest) = stated.filter(|it| it.starts_with("sha256:")) {
                check_digest(self, digest, &files::sha256_of(&json))?;
            }
            Ok(json)
        };
        retry(attempt, || 0)
    }
}

impl Source for Repository {
    fn root(&self) -> Result<Vec<u8>, Error> {
        let Some(digest) = self.reference.digest() else {
            return self.manifest(self.reference.tag().unwrap_or("latest"));
        };
        let json = self.manifest(digest)?;
        check_digest(self, digest, &files::sha256_of(&json)).map(|()| json)
    }

    fn child(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error> {
        self.manifest(descriptor.digest().as_ref())
    }

    fn save(&self, blob: &Descriptor, path: &Path) -> Result<(), Error> {
        let session = &self.session;
        let url = session.url(&format!("blobs/{}", blob.digest()));
        let download = || {
            let mut download = Download::from(session.call(&url)).limit(blob.size());
            if blob.size() >= terminal::LARGE_BYTES {
                download = download.label(format!("Downloading {}", label(blob)));
            }
            download.sha256(blob.digest().digest()).save(path)
        };
        let mut outcome = download();
        for _ in 0..MAX_RENEWALS {
            if !matches!(outcome, Err(net::Error::Status { status: 401, .. })) {
                break;
            }
            retry(|| session.ask(Method::HEAD, &url), || 0)?;
            outcome = download();
        }
        outcome.map_err(|error| session.error(error))?;
        check_size(self, blob, files::size(path)?)?;
        self.note_sighting(blob.digest().as_ref());
        Ok(())
    }

    fn check(&self, blob: &Descriptor) -> Result<(), Error> {
        self.note_sighting(blob.digest().as_ref());
        Ok(())
    }

    fn can_resume(&self, error: &Error) -> bool {
        !matches!(error, Error::Refused { .. })
    }
}
