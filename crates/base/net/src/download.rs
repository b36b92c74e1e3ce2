//! Downloads that resume, retry and check what they got.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use files::{At, rename_durably};
use hyper::Method;
use hyper::body::Body;

use crate::head::{Head, header};
use crate::{Call, Checksum, Error, Failure, Response, retry};

/// One URL, fetched to a file or to memory.
#[derive(Debug)]
#[must_use = "nothing is downloaded before `save` or `read`"]
pub struct Download {
    call: Call,
    label: Option<String>,
    checksum: Option<Checksum>,
    limit: u64,
}

impl From<Call> for Download {
    fn from(call: Call) -> Self {
        Self {
            call,
            label: None,
            checksum: None,
            limit: u64::MAX,
        }
    }
}

/// A response that was read into memory.
#[derive(Debug)]
pub struct Document {
    pub bytes: Vec<u8>,
    /// Where the server says that a paged answer goes on. It may name any host.
    pub next_page: Option<String>,
}

impl Download {
    pub fn new(url: impl Into<String>) -> Self {
        Call::new(url).into()
    }

    /// Shows the progress of [`save`](Self::save) under this text.
    pub fn label(mut self, text: impl Into<String>) -> Self {
        self.label = Some(text.into());
        self
    }

    /// The hash that [`save`](Self::save) and [`read`](Self::read) demand.
    ///
    /// Only a download with a hash resumes, as nothing else shows that its parts belong together.
    pub fn checksum(mut self, checksum: Option<Checksum>) -> Self {
        self.checksum = checksum;
        self
    }

    /// Sets the [`checksum`](Self::checksum) to a SHA-256.
    pub fn sha256(self, hex: impl AsRef<str>) -> Self {
        self.checksum(Some(Checksum::sha256(hex.as_ref())))
    }

    /// A token for the URL's host and port. No other server sees it, whatever the redirects.
    pub fn bearer(mut self, token: impl Into<String>) -> Self {
        let authorization = format!("Bearer {}", token.into());
        self.call = self.call.authorization(Some(authorization));
        self
    }

    /// The most bytes that [`save`](Self::save) writes.
    pub fn limit(mut self, bytes: u64) -> Self {
        self.limit = bytes;
        self
    }

    /// Downloads to `DEST.partial`, then renames it. A `dest` with the right hash is kept as it is.
    ///
    /// Processes that may save to the same place must hold a [`files::Lock`].
    pub fn save(self, dest: impl AsRef<Path>) -> Result<(), Error> {
        let dest = dest.as_ref();
        if self.checksum.is_some() && self.verify_file(dest).is_ok() {
            return Ok(());
        }
        files::create_parent(dest)?;
        let partial = partial_path(dest);
        retry(|| self.attempt(&partial), || length(&partial))?;
        Ok(rename_durably(&partial, dest)?)
    }

    /// Downloads at most `limit` bytes into memory.
    pub fn read(self, limit: u64) -> Result<Document, Error> {
        let attempt = || {
            let mut response = self.get(None)?;
            if response.status() != 200 {
                return Err(Failure::of_status(&self.call.url, &response));
            }
            let next_page = next_page(&response);
            let bytes = self.call.read(&mut response, limit)?;
            self.verify(&bytes[..], bytes.len() as u64, Path::new(&self.call.url))?;
            Ok(Document { bytes, next_page })
        };
        retry(attempt, || 0)
    }

    /// Downloads a part of the file into memory, or less if the file ends first. No hash is checked.
    ///
    /// A server that ignores `Range` is read from the start, and hung up on where `range` ends.
    pub fn read_range(&self, range: Range<u64>) -> Result<Vec<u8>, Error> {
        let wanted = format!("bytes={}-{}", range.start, range.end.saturating_sub(1));
        let attempt = || {
            let mut response = self.get(Some(&wanted))?;
            let mut position = match (response.status().as_u16(), range_start(&response)) {
                (200, _) => 0,
                (206, Some(start)) if start <= range.start => start,
                _ => return Err(Failure::of_status(&self.call.url, &response)),
            };
            let mut bytes = Vec::new();
            while position < range.end
                && let Some(chunk) = self.call.next_chunk(&mut response)?
            {
                let index = |offset: u64| {
                    let index = usize::try_from(offset.saturating_sub(position));
                    index.map_or(chunk.len(), |index| index.min(chunk.len()))
                };
                bytes.extend_from_slice(&chunk[index(range.start)..index(range.end)]);
                position += chunk.len() as u64;
            }
            Ok(bytes)
        };
        if range.is_empty() {
            return Ok(Vec::new());
        }
        retry(attempt, || 0)
    }

    /// Asks for the headers alone. A redirect is an answer, and is not followed.
    pub fn head(&self) -> Result<Head, Error> {
        head(&self.call.clone().without_redirects())
    }

    /// Asks for the headers alone, of the response that any redirects lead to.
    pub fn final_head(&self) -> Result<Head, Error> {
        head(&self.call)
    }

    /// Tries once to make `partial` the whole, verified file.
    fn attempt(&self, partial: &Path) -> Result<(), Failure> {
        let kept = self.checksum.as_ref().map_or(0, |_| length(partial));
        let rest = (kept > 0).then(|| format!("bytes={kept}-"));
        let response = self.get(rest.as_deref())?;
        let resumed = match response.status().as_u16() {
            // Also the answer of a server that ignores `Range`.
            200 => self.receive(response, partial, 0).map(|()| false)?,
            206 if range_start(&response) == Some(kept) => {
                self.receive(response, partial, kept).map(|()| kept > 0)?
            }
            // What we kept is all of the file, or of no use. The hash tells which.
            206 | 416 if kept > 0 => true,
            _ => return Err(Failure::of_status(&self.call.url, &response)),
        };
        match self.verify_file(partial) {
            Err(error @ Error::Hash { .. }) => {
                fs::remove_file(partial).at("remove", partial)?;
                // After a resume the fault may lie in the old part, so a fresh start can mend it.
                Err(if resumed {
                    Failure::Transient(error, Duration::ZERO)
                } else {
                    Failure::Final(error)
                })
            }
            result => Ok(result?),
        }
    }

    /// Asks for a `range`, or for the whole.
    fn get(&self, range: Option<&str>) -> Result<Response, Failure> {
        let ask = |call: Call, range| call.header("range", range);
        let call = range.into_iter().fold(self.call.clone(), ask);
        call.send(Method::GET)
    }

    /// Writes the body after the first `start` bytes of `partial`.
    fn receive(&self, mut response: Response, partial: &Path, start: u64) -> Result<(), Failure> {
        let mut file = File::options()
            .create(true)
            .append(true)
            .open(partial)
            .at("create", partial)?;
        if length(partial) != start {
            file.set_len(start).at("write", partial)?;
        }

        let total = start.saturating_add(response.body().size_hint().exact().unwrap_or(0));
        let label = self.label.as_deref();
        let mut task = label.map(|label| terminal::Progress::bytes(label, total));
        let mut done = start;
        while let Some(chunk) = self.call.next_chunk(&mut response)? {
            done += chunk.len() as u64;
            self.call.check_size(done, self.limit)?;
            file.write_all(&chunk).at("write", partial)?;
            if let Some(task) = &mut task {
                task.set(done);
            }
        }
        Ok(())
    }

    fn verify_file(&self, path: &Path) -> Result<(), Error> {
        self.verify(File::open(path).at("read", path)?, length(path), path)
    }

    /// Checks the hash of `input`. `source` names it if it cannot be read.
    fn verify(&self, input: impl Read, length: u64, source: &Path) -> Result<(), Error> {
        let Some(expected) = &self.checksum else {
            return Ok(());
        };
        match expected.mismatch(input, length).at("read", source)? {
            None => Ok(()),
            Some(found) => Err(Error::Hash {
                url: self.call.url.clone(),
                algorithm: expected.algorithm().name(),
                expected: expected.hex().to_owned(),
                found,
            }),
        }
    }
}

fn head(call: &Call) -> Result<Head, Error> {
    let attempt = || {
        let response = call.send(Method::HEAD)?;
        match response.status().as_u16() {
            200 | 300..400 => Ok(Head(response)),
            _ => Err(Failure::of_status(&call.url, &response)),
        }
    };
    retry(attempt, || 0)
}

/// The offset at which the body of a 206 response begins.
fn range_start(response: &Response) -> Option<u64> {
    let range = header(response, "content-range")?.strip_prefix("bytes ")?;
    range.split_once('-')?.0.parse().ok()
}

/// The address in a `Link: <…>; rel="next"` header.
fn next_page(response: &Response) -> Option<String> {
    header(response, "link")?.split('<').find_map(|link| {
        let (url, parameters) = link.split_once('>')?;
        parameters.contains("rel=\"next\"").then(|| url.to_owned())
    })
}

fn partial_path(dest: &Path) -> PathBuf {
    let mut path = dest.as_os_str().to_owned();
    path.push(".partial");
    path.into()
}

fn length(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}
