//! Downloads that resume, retry and check what they got.

use std::fmt;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ureq::RequestBuilder;
use ureq::typestate::WithoutBody;

use crate::atomic::create_parent;
use crate::http::{self, Failure, Response};
use crate::{At, Error, rename_durably, sha256};

/// Attempts in a row that may fail without getting further than before.
const ATTEMPTS: u32 = 4;
/// The hub's limits are for five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// One URL, fetched to a file or to memory.
#[must_use = "nothing is downloaded before `save` or `read`"]
pub struct Download {
    url: String,
    label: Option<String>,
    sha256: Option<String>,
    token: Option<String>,
    stall_timeout: Duration,
}

/// A response that was read into memory.
#[derive(Debug)]
pub struct Document {
    pub bytes: Vec<u8>,
    /// Where the server says that a paged answer goes on. It may name any host.
    pub next_page: Option<String>,
}

/// A response without its body.
#[derive(Debug)]
pub struct Head(Response);

impl Head {
    pub fn get(&self, header: &str) -> Option<&str> {
        http::header(&self.0, header)
    }

    pub fn redirects(&self) -> bool {
        self.0.status().is_redirection()
    }
}

impl Download {
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            label: None,
            sha256: None,
            token: None,
            stall_timeout: STALL_TIMEOUT,
        }
    }

    /// Shows the progress of [`save`](Self::save) under this text.
    pub fn label(mut self, text: impl Into<String>) -> Self {
        self.label = Some(text.into());
        self
    }

    /// The hash that [`save`](Self::save) demands.
    ///
    /// Only a download with a hash resumes, as nothing else shows that its parts belong together.
    pub fn sha256(mut self, hex: impl Into<String>) -> Self {
        self.sha256 = Some(hex.into().to_ascii_lowercase());
        self
    }

    /// A token for the URL's host. No other host sees it, whatever the redirects.
    pub fn bearer(mut self, token: impl Into<String>) -> Self {
        self.token = Some(token.into());
        self
    }

    /// How long the server may be silent before an attempt fails. A minute unless set.
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.stall_timeout = timeout;
        self
    }

    /// Downloads to `DEST.partial`, then renames it. A `dest` with the right hash is kept as it is.
    ///
    /// Processes that may save to the same place must hold a [`Lock`](crate::Lock).
    pub fn save(self, dest: impl AsRef<Path>) -> Result<(), Error> {
        let dest = dest.as_ref();
        if self.sha256.is_some() && self.verify(dest).is_ok() {
            return Ok(());
        }
        create_parent(dest)?;
        let partial = partial_path(dest);
        retry(|| self.attempt(&partial), || length(&partial))?;
        rename_durably(&partial, dest)
    }

    /// Downloads at most `limit` bytes into memory.
    pub fn read(self, limit: u64) -> Result<Document, Error> {
        let attempt = || {
            let response = self.request(0)?;
            if response.status() != 200 {
                return Err(Failure::of_status(&self.url, &response));
            }
            let next_page = http::next_page(&response);
            let mut bytes = Vec::new();
            let body = response.into_body().into_reader();
            body.take(limit.saturating_add(1))
                .read_to_end(&mut bytes)
                .map_err(|cause| Failure::broken(&self.url, cause))?;
            if bytes.len() as u64 > limit {
                let url = self.url.clone();
                return Err(Error::TooLarge { url, limit }.into());
            }
            Ok(Document { bytes, next_page })
        };
        retry(attempt, || 0)
    }

    /// Asks for the headers alone. A redirect is an answer, and is not followed.
    pub fn head(&self) -> Result<Head, Error> {
        self.ask_head(0)
    }

    /// Asks how many bytes a download would bring, which the server need not say.
    pub fn size(&self) -> Result<Option<u64>, Error> {
        let head = self.ask_head(http::AGENT.config().max_redirects())?;
        Ok(head.get("content-length").and_then(|it| it.parse().ok()))
    }

    fn ask_head(&self, redirects: u32) -> Result<Head, Error> {
        let attempt = || {
            let request = http::AGENT.head(&self.url).config();
            let response = self.send(request.max_redirects(redirects).build())?;
            match response.status().as_u16() {
                200 | 300..400 => Ok(Head(response)),
                _ => Err(Failure::of_status(&self.url, &response)),
            }
        };
        retry(attempt, || 0)
    }

    /// Tries once to make `partial` the whole, verified file.
    fn attempt(&self, partial: &Path) -> Result<(), Failure> {
        let kept = self.sha256.as_ref().map_or(0, |_| length(partial));
        let response = self.request(kept)?;
        let resumed = match response.status().as_u16() {
            // Also the answer of a server that ignores `Range`.
            200 => self.receive(response, partial, 0).map(|()| false)?,
            206 if http::range_start(&response) == Some(kept) => {
                self.receive(response, partial, kept).map(|()| kept > 0)?
            }
            // What we kept is all of the file, or of no use. The hash tells which.
            206 | 416 if kept > 0 => true,
            _ => return Err(Failure::of_status(&self.url, &response)),
        };
        match self.verify(partial) {
            Err(error @ Error::Hash { .. }) => {
                fs::remove_file(partial).at("remove", partial)?;
                // After a resume the fault may lie in the old part, so a fresh start can mend it.
                Err(if resumed {
                    Failure::Transient(error)
                } else {
                    Failure::Final(error)
                })
            }
            result => Ok(result?),
        }
    }

    fn request(&self, from: u64) -> Result<Response, Failure> {
        let mut request = http::AGENT.get(&self.url);
        if from > 0 {
            request = request.header("range", format!("bytes={from}-"));
        }
        self.send(request)
    }

    fn send(&self, request: RequestBuilder<WithoutBody>) -> Result<Response, Failure> {
        let mut request = request
            .config()
            .timeout_per_read(Some(self.stall_timeout))
            .timeout_per_write(Some(self.stall_timeout))
            .build();
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        request
            .call()
            .map_err(|cause| Failure::of_request(&self.url, cause))
    }

    /// Writes the body after the first `start` bytes of `partial`.
    fn receive(&self, response: Response, partial: &Path, start: u64) -> Result<(), Failure> {
        let mut file = File::options()
            .create(true)
            .append(true)
            .open(partial)
            .at("create", partial)?;
        if length(partial) != start {
            file.set_len(start).at("write", partial)?;
        }

        let total = start.saturating_add(response.body().content_length().unwrap_or(0));
        let label = self.label.as_deref();
        let mut task = label.map(|label| progress::Task::bytes(label, total));
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 1 << 18];
        let mut done = start;
        loop {
            let count = body
                .read(&mut buffer)
                .map_err(|cause| Failure::broken(&self.url, cause))?;
            if count == 0 {
                return Ok(());
            }
            file.write_all(&buffer[..count]).at("write", partial)?;
            done += count as u64;
            if let Some(task) = &mut task {
                task.set(done);
            }
        }
    }

    fn verify(&self, path: &Path) -> Result<(), Error> {
        let Some(expected) = &self.sha256 else {
            return Ok(());
        };
        let found = sha256(path)?;
        if found != *expected {
            return Err(Error::Hash {
                url: self.url.clone(),
                expected: expected.clone(),
                found,
            });
        }
        Ok(())
    }
}

// Not derived, to keep the token out of logs.
impl fmt::Debug for Download {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("Download")
            .field("url", &self.url)
            .finish_non_exhaustive()
    }
}

/// Repeats `attempt` through transient failures, for as long as `progress` keeps setting records.
fn retry<T>(
    attempt: impl Fn() -> Result<T, Failure>,
    progress: impl Fn() -> u64,
) -> Result<T, Error> {
    let mut record = progress();
    let mut failures = 0;
    loop {
        let (error, wait) = match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Final(error)) => return Err(error),
            Err(Failure::Later(error, wait)) if wait > LONGEST_WAIT => return Err(error),
            Err(Failure::Later(error, wait)) => (error, wait),
            Err(Failure::Transient(error)) => (error, Duration::ZERO),
        };
        let reached = progress();
        failures = if reached > record { 0 } else { failures + 1 };
        record = record.max(reached);
        if failures == ATTEMPTS {
            return Err(error);
        }
        if !wait.is_zero() {
            let seconds = wait.as_secs();
            progress::note(format_args!(
                "{error}; trying again in {seconds} s, as asked"
            ));
        }
        std::thread::sleep(wait + FIRST_PAUSE * (1 << failures));
    }
}

fn partial_path(dest: &Path) -> PathBuf {
    let mut path = dest.as_os_str().to_owned();
    path.push(".partial");
    path.into()
}

fn length(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}
