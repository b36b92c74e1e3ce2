//! One blob's upload. A large blob goes in chunks, and goes on from what the registry has after a failure.

use std::cell::Cell;
use std::path::Path;
use std::time::Duration;

use files::{At, Lock};
use net::http::Method;
use net::{Call, Failure, Response, Url, header, retry};
use terminal::Progress;

use super::session::{Attempt, Session};
use crate::{Blob, Error, label};

/// The most that has to be sent again after a failed request.
const CHUNK_BYTES: u64 = 32 << 20;
/// A registry may hash or copy a whole blob before it answers the last request: a minute, and this many
/// bytes a second.
const COMMIT_RATE: u64 = 20 << 20;
/// How often the first chunk may fail before the blob is sent whole. A registry that refuses a chunk
/// may hang up before its answer can be read.
const FIRST_CHUNK_ATTEMPTS: u32 = 2;
const BYTES: &str = "application/octet-stream";

pub struct Upload<'a> {
    session: &'a Session,
    blob: &'a Blob,
    /// Where the upload goes on, if it can.
    location: Option<Url>,
    /// The file that keeps `location` for a later command.
    note: &'a Path,
    /// Another repository of the registry that may have the blob.
    mount_from: Option<String>,
    /// `None` for a registry that takes no chunks, or only small ones.
    chunk_bytes: Option<u64>,
    first_chunks: u32,
    /// Whether the registry has just failed to say how far the upload has come.
    is_unanswered: bool,
    /// The bytes that the registry has taken.
    taken: &'a Cell<u64>,
}

impl Upload<'_> {
    pub fn run(
        session: &Session,
        blob: &Blob,
        note: &Path,
        mount_from: Option<String>,
    ) -> Result<(), Error> {
        let _lock = Lock::acquire(note, "another push of the same file")?;
        let (noted, taken) = (std::fs::read_to_string(note), &Cell::new(0));
        let mut upload = Upload {
            session,
            blob,
            location: noted.ok().and_then(|it| it.parse().ok()),
            note,
            mount_from,
            chunk_bytes: Some(CHUNK_BYTES),
            first_chunks: 0,
            is_unanswered: false,
            taken,
        };
        let outcome = retry(|| upload.attempt(), || taken.get());
        if outcome.is_ok() || upload.location.is_none() {
            files::remove(note)?;
        }
        outcome
    }

    fn attempt(&mut self) -> Attempt<()> {
        let (session, descriptor) = (self.session, &self.blob.descriptor);
        let url = session.url(&format!("blobs/{}", descriptor.digest()));
        // The answer to a HEAD has no message, so a refusal is left for the next request to meet.
        let found = session.expect(session.ask(Method::HEAD, &url)?, &[200, 401, 403, 404])?;
        if found.status() == 200 {
            return Ok(());
        }
        let (size, name) = (descriptor.size(), label(descriptor));
        let start = self.resume()?;
        if start > 0 {
            tracing::info!("Resuming the upload of {name}");
        } else if !self.begin()? {
            return Ok(());
        }
        self.taken.set(start);
        let mut progress = Progress::if_large(format!("Uploading {name}"), size);
        let chunk_bytes = self.chunk_bytes.filter(|&it| start > 0 || size > it);
        while let Some(bytes) = chunk_bytes.filter(|_| self.taken.get() < size) {
            self.send_chunk(bytes, &mut progress)?;
        }
        match self.commit(&mut progress) {
            // The registry may have lost a chunk.
            Err(Failure::Final(error @ Error::Status { .. })) if chunk_bytes.is_some() => {
                Err(self.give_up_chunks(error))
            }
            outcome => outcome,
        }
    }

    /// Asks how many bytes an earlier attempt has left at the registry.
    fn resume(&mut self) -> Attempt<u64> {
        let Some(location) = &self.location else {
            return Ok(0);
        };
        let response = self.session.ask(Method::GET, location);
        let response = response.and_then(|it| self.session.expect(it, &[204]));
        let is_again = std::mem::replace(&mut self.is_unanswered, response.is_err());
        match response.and_then(|it| self.follow(&it).map(|()| it)) {
            Ok(response) => {
                // An empty upload has the range 0-0 too.
                let sizes = 2..=self.blob.descriptor.size();
                Ok(received(&response)
                    .filter(|it| sizes.contains(it))
                    .unwrap_or(0))
            }
            Err(failure @ Failure::Transient(..)) if !is_again => Err(failure),
            Err(_) => Ok(0),
        }
    }

    /// Opens an upload, and returns whether that is needed: the registry may mount the blob instead.
    fn begin(&mut self) -> Attempt<bool> {
        self.location = None;
        let (session, url) = (self.session, self.session.url("blobs/uploads/"));
        let post = |url: &Url, statuses| session.expect(session.ask(Method::POST, url)?, statuses);
        let mounted = self.mount_from.as_ref().map(|from| {
            let (mut url, digest) = (url.clone(), self.blob.descriptor.digest().as_ref());
            url.query_pairs_mut()
                .extend_pairs([("mount", digest), ("from", from)]);
            session.also_pull(from);
            post(&url, &[201, 202])
        });
        let response = match mounted {
            None | Some(Err(Failure::Final(_))) => post(&url, &[202])?,
            Some(response) => response?,
        };
        if response.status() == 201 {
            return Ok(false);
        }
        let least = header(&response, "oci-chunk-min-length").and_then(|it| it.parse().ok());
        self.chunk_bytes = self.chunk_bytes.map(|it| it.max(least.unwrap_or(0)));
        self.follow(&response).map(|()| true)
    }

    fn send_chunk(&mut self, bytes: u64, progress: &mut Progress) -> Attempt<()> {
        let (session, start) = (self.session, self.taken.get());
        let end = start.saturating_add(bytes).min(self.blob.descriptor.size());
        let payload = self.blob.payload(start..end)?;
        let location = self.location.clone().expect("the upload has begun");
        let response = session.send(&location, |call| {
            let call = call.header("content-range", format!("{start}-{}", end - 1));
            let report = &mut |sent| progress.set(start + sent);
            (call.header("content-type", BYTES)).upload(Method::PATCH, &payload, report)
        });
        self.first_chunks += u32::from(start == 0);
        let status = response.as_ref().ok().map(|it| it.status().as_u16());
        // The specification has 202, but ECR answers with 201, and Pulp with 204.
        let response = match response.and_then(|it| session.expect(it, &[201, 202, 204])) {
            Ok(response) => response,
            Err(failure) => return Err(self.after_chunk(start, status, failure)),
        };
        if received(&response).is_some_and(|bytes| bytes < end) {
            return Err(self.give_up_chunks(session.broken("it has dropped a chunk")));
        }
        self.follow(&response)?;
        self.taken.set(end);
        progress.set(end);
        Ok(())
    }

    /// Decides how to go on after the chunk at `start` has failed, with this `status` if it was answered.
    fn after_chunk(
        &mut self,
        start: u64,
        status: Option<u16>,
        failure: Failure<Error>,
    ) -> Failure<Error> {
        let takes_no_chunks = match status {
            Some(400 | 405 | 413 | 501) => true,
            Some(416) => start == 0,
            Some(_) => false,
            None => start == 0 && self.first_chunks >= FIRST_CHUNK_ATTEMPTS,
        };
        match failure {
            Failure::Final(error) | Failure::Transient(error, _) if takes_no_chunks => {
                self.give_up_chunks(error)
            }
            // After 404 the upload begins anew, and after 416 the registry is asked what it has.
            Failure::Final(error) if matches!(status, Some(404 | 416)) => {
                Failure::Transient(error, Duration::ZERO)
            }
            failure => failure,
        }
    }

    /// Has the next attempt send the blob whole.
    fn give_up_chunks(&mut self, error: Error) -> Failure<Error> {
        (self.location, self.chunk_bytes) = (None, None);
        Failure::Transient(error, Duration::ZERO)
    }

    /// Sends the digest, with the whole blob unless that has gone in chunks.
    fn commit(&mut self, progress: &mut Progress) -> Attempt<()> {
        let (descriptor, start) = (&self.blob.descriptor, self.taken.get());
        let mut url = self.location.clone().expect("the upload has begun");
        if start == 0 {
            self.location = None;
        }
        (url.query_pairs_mut()).append_pair("digest", descriptor.digest().as_ref());
        let payload = self.blob.payload(start..descriptor.size())?;
        let put = |call: Call| {
            let call = call
                .header("content-type", BYTES)
                .stall_timeout(Duration::from_secs(60 + descriptor.size() / COMMIT_RATE));
            call.upload(Method::PUT, &payload, &mut |sent| {
                progress.set(start + sent)
            })
        };
        self.session.expect(self.session.send(&url, put)?, &[201])?;
        progress.set(descriptor.size());
        Ok(())
    }

    /// Takes the address of the next request from a response.
    fn follow(&mut self, response: &Response) -> Attempt<()> {
        let location = self.session.location(response)?;
        std::fs::write(self.note, location.as_str())
            .at("write", self.note)
            .map_err(Error::from)?;
        self.location = Some(location);
        Ok(())
    }
}

/// The number of bytes that a registry says it has of an upload.
fn received(response: &Response) -> Option<u64> {
    let last: u64 = header(response, "range")?
        .strip_prefix("0-")?
        .parse()
        .ok()?;
    last.checked_add(1)
}
