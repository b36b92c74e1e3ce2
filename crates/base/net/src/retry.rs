//! Which failures of a transfer deserve another attempt, and when.

use std::fmt::Display;
use std::time::{Duration, SystemTime};

use crate::{Error, Response};

/// Attempts in a row that may fail without getting further than before.
const ATTEMPTS: u32 = 4;
/// The hub's limits are for five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// The wait after a 429 that names none.
const RATE_LIMIT_WAIT: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(200);

/// How one attempt failed.
#[derive(Debug)]
pub enum Failure<E = Error> {
    /// With the time that the server has asked us to wait, or zero.
    Transient(E, Duration),
    Final(E),
}

impl<E> Failure<E> {
    /// A failure that is transient or final by the status of `response`.
    pub fn by_status(error: E, response: &Response) -> Self {
        match response.status().as_u16() {
            429 => Self::Transient(error, asked_wait(response).unwrap_or(RATE_LIMIT_WAIT)),
            408 | 500.. => Self::Transient(error, asked_wait(response).unwrap_or_default()),
            _ => Self::Final(error),
        }
    }

    pub fn map<F>(self, convert: impl FnOnce(E) -> F) -> Failure<F> {
        match self {
            Self::Transient(error, wait) => Failure::Transient(convert(error), wait),
            Self::Final(error) => Failure::Final(convert(error)),
        }
    }
}

impl Failure {
    pub(crate) fn of_status(url: &str, response: &Response) -> Self {
        let (url, status) = (url.to_owned(), response.status().as_u16());
        Self::by_status(Error::Status { url, status }, response)
    }
}

impl<E> From<E> for Failure<E> {
    fn from(error: E) -> Self {
        Self::Final(error)
    }
}

impl From<files::Error> for Failure {
    fn from(error: files::Error) -> Self {
        Self::Final(error.into())
    }
}

/// From the hub's `RateLimit: "api";r=0;t=55`, or else from `Retry-After`, in seconds or as a date.
fn asked_wait(response: &Response) -> Option<Duration> {
    let header = |name| response.headers().get(name)?.to_str().ok();
    let reset = header("ratelimit").and_then(|limit| Some(limit.split_once("r=0;t=")?.1));
    let text = reset.or(header("retry-after"))?.trim();
    let until = |time: SystemTime| time.duration_since(SystemTime::now()).unwrap_or_default();
    let seconds = text.parse().ok().map(Duration::from_secs);
    seconds.or_else(|| httpdate::parse_http_date(text).ok().map(until))
}

/// Repeats `attempt` through transient failures, for as long as `progress` keeps setting records.
pub fn retry<T, E: Display>(
    mut attempt: impl FnMut() -> Result<T, Failure<E>>,
    progress: impl Fn() -> u64,
) -> Result<T, E> {
    let mut record = progress();
    let mut failures = 0;
    loop {
        let (error, wait) = match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Final(error)) => return Err(error),
            Err(Failure::Transient(error, wait)) if wait > LONGEST_WAIT => return Err(error),
            Err(Failure::Transient(error, wait)) => (error, wait),
        };
        let reached = progress();
        failures = if reached > record { 0 } else { failures + 1 };
        record = record.max(reached);
        if failures == ATTEMPTS {
            return Err(error);
        }
        if !wait.is_zero() {
            let seconds = wait.as_secs();
            tracing::info!("{error}; trying again in {seconds} s");
        }
        std::thread::sleep(wait + FIRST_PAUSE * (1 << failures));
    }
}
