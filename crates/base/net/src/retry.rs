//! Which failures of a download deserve another attempt, and when.

use std::time::Duration;

use crate::{Error, Response};

/// Attempts in a row that may fail without getting further than before.
const ATTEMPTS: u32 = 4;
/// The hub's limits are for five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const FIRST_PAUSE: Duration = Duration::from_millis(200);

/// How one attempt failed.
#[derive(Debug)]
pub enum Failure {
    /// With the time that the server has asked us to wait, or zero.
    Transient(Error, Duration),
    Final(Error),
}

impl Failure {
    pub fn of_status(url: &str, response: &Response) -> Self {
        let (url, status) = (url.to_owned(), response.status().as_u16());
        let error = Error::Status { url, status };
        match status {
            408 | 429 | 500.. => Self::Transient(error, asked_wait(response).unwrap_or_default()),
            _ => Self::Final(error),
        }
    }
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Final(error.into())
    }
}

/// From the hub's `RateLimit: "api";r=0;t=55`, or else from `Retry-After`.
fn asked_wait(response: &Response) -> Option<Duration> {
    let header = |name| response.headers().get(name)?.to_str().ok();
    let reset = header("ratelimit").and_then(|limit| Some(limit.split_once("r=0;t=")?.1));
    let seconds = reset.or(header("retry-after"))?.trim().parse().ok()?;
    Some(Duration::from_secs(seconds))
}

/// Repeats `attempt` through transient failures, for as long as `progress` keeps setting records.
pub fn retry<T>(
    attempt: impl Fn() -> Result<T, Failure>,
    progress: impl Fn() -> u64,
) -> Result<T, Error> {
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
            tracing::info!("{error}; trying again in {seconds} s, as asked");
        }
        std::thread::sleep(wait + FIRST_PAUSE * (1 << failures));
    }
}
