//! The client's side of an exchange.

use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use api::{Dialect, Writer};
use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderValue};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use percent_encoding::{CONTROLS, utf8_percent_encode};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, Sleep, sleep};

use super::Interrupt;
use crate::failure::Failure;
use crate::shutdown::InFlight;
use crate::text::escape_controls;

const EVENT_STREAM: &str = "text/event-stream";

/// The silence after which a stream gets a comment. Proxies and clients give up on a silent connection,
/// nginx after 60 s. If the response has to begin for the comment, any later error is an event.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(20);
const COMMENT: &[u8] = b": waiting\n\n";
/// The time for which a client may hold its stream up, in all. It has a slot that others may want.
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
/// The part of each wait that is put down to our own runtime, and not to the client.
const SCHEDULING_DELAY: Duration = Duration::from_millis(10);

/// Whether the headers are those of a stream of server-sent events.
pub fn is_event_stream(headers: &HeaderMap) -> bool {
    let kind = headers.get(CONTENT_TYPE);
    kind.is_some_and(|kind| kind.as_bytes().starts_with(EVENT_STREAM.as_bytes()))
}

enum Chunk {
    More(Bytes),
    Last(Bytes),
}

enum Channel {
    Head(oneshot::Sender<Response>),
    Events(mpsc::Sender<Chunk>),
}

pub struct Reply {
    channel: Channel,
    dialect: Dialect,
    streams: bool,
    destination: Option<HeaderValue>,
    in_flight: InFlight,
    /// What is left of [`WRITE_TIMEOUT`].
    write_time_left: Duration,
    /// The keep-alive timer. It is reset only when it fires, so that a token costs no work on the timer.
    timer: Pin<Box<Sleep>>,
    last_sent: Instant,
}

impl Reply {
    /// A reply, and the receiver of its response. The client is taken to have left when the receiver is
    /// dropped, or later the response.
    pub fn new(
        dialect: Dialect,
        streams: bool,
        in_flight: InFlight,
    ) -> (Self, oneshot::Receiver<Response>) {
        let (head, response) = oneshot::channel();
        let reply = Self {
            channel: Channel::Head(head),
            dialect,
            streams,
            destination: None,
            in_flight,
            write_time_left: WRITE_TIMEOUT,
            timer: Box::pin(sleep(KEEP_ALIVE_INTERVAL)),
            last_sent: Instant::now(),
        };
        (reply, response)
    }

    /// Names the VM or remote that has answered.
    pub fn name(&mut self, destination: &str) {
        if !self.is_named() {
            let name = utf8_percent_encode(destination, CONTROLS).to_string();
            self.destination = name.try_into().ok();
        }
    }

    /// Whether a VM or a remote has begun to answer.
    pub fn is_named(&self) -> bool {
        self.destination.is_some()
    }

    pub fn is_interrupted(&self) -> bool {
        self.in_flight.is_interrupted()
    }

    /// Waits for `work` even if the client leaves, unless the gateway ends first.
    pub(super) async fn wait_ignoring_client<T>(
        &mut self,
        work: impl Future<Output = T>,
    ) -> Result<T, Interrupt> {
        tokio::select! {
            done = work => Ok(done),
            () = self.in_flight.interrupted() => Err(Failure::shutting_down().into()),
        }
    }

    /// Waits for `work`, unless the client leaves or the gateway ends first.
    pub(super) async fn wait<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Interrupt> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                () = self.in_flight.interrupted() => return Err(Failure::shutting_down().into()),
                () = self.channel.closed() => return Err(Interrupt::ClientLeft),
                done = &mut work => return Ok(done),
                () = &mut self.timer, if self.streams => {}
            }
            if self.last_sent.elapsed() >= KEEP_ALIVE_INTERVAL {
                self.send(COMMENT.into()).await?;
            }
            self.timer
                .as_mut()
                .reset(self.last_sent + KEEP_ALIVE_INTERVAL);
        }
    }

    pub fn has_begun(&self) -> bool {
        matches!(self.channel, Channel::Events(_))
    }

    /// Sends the head of a stream, unless that has been done.
    pub(super) fn begin(&mut self) -> Result<(), Interrupt> {
        if self.has_begun() {
            return Ok(());
        }
        let (events, chunks) = mpsc::channel(1);
        // The last of these keeps nginx from holding events back.
        let headers = [
            (CONTENT_TYPE.as_str(), EVENT_STREAM),
            (CACHE_CONTROL.as_str(), "no-cache"),
            ("x-accel-buffering", "no"),
        ];
        let head = std::mem::replace(&mut self.channel, Channel::Events(events));
        head.respond(self.destination.clone(), (headers, body(chunks)))
    }

    pub(super) async fn send(&mut self, events: Bytes) -> Result<(), Interrupt> {
        self.begin()?;
        if let Channel::Events(channel) = &self.channel
            && !events.is_empty()
        {
            let start = Instant::now();
            tokio::select! {
                biased;
                sent = channel.send_timeout(Chunk::More(events), self.write_time_left) => sent.map_err(|_| Interrupt::ClientLeft)?,
                () = self.in_flight.interrupted() => return Err(Failure::shutting_down().into()),
            }
            self.write_time_left = self
                .write_time_left
                .saturating_sub(start.elapsed().saturating_sub(SCHEDULING_DELAY));
            self.last_sent = Instant::now();
        }
        Ok(())
    }

    // From here on the request is in the ledger, and a client that has left changes nothing.

    pub async fn end(mut self, events: Bytes) {
        if let (Ok(()), Channel::Events(channel)) = (self.begin(), &self.channel) {
            drop(
                channel
                    .send_timeout(Chunk::Last(events), WRITE_TIMEOUT)
                    .await,
            );
        }
    }

    pub fn whole(self, json: Bytes) {
        let response = ([(CONTENT_TYPE, "application/json")], json);
        drop(self.channel.respond(self.destination, response));
    }

    pub async fn fail(self, failure: Failure, writer: Option<Box<dyn Writer>>) {
        let dialect = self.dialect;
        if self.has_begun() {
            let own = writer.and_then(|mut writer| writer.fail(&failure.body(dialect)["error"]));
            let events = own.unwrap_or_else(|| failure.event(dialect).into());
            self.end(escape_controls(events.into())).await;
        } else {
            let response = failure.respond(dialect);
            drop(self.channel.respond(self.destination, response));
        }
    }
}

impl Channel {
    async fn closed(&mut self) {
        match self {
            Self::Head(head) => head.closed().await,
            Self::Events(events) => events.closed().await,
        }
    }

    fn respond(
        self,
        destination: Option<HeaderValue>,
        with: impl IntoResponse,
    ) -> Result<(), Interrupt> {
        let destination = destination.map(|name| [("x-nearmetal-answered-by", name)]);
        let Self::Head(head) = self else {
            return Err(Interrupt::ClientLeft);
        };
        let response = (destination, with).into_response();
        head.send(response).map_err(|_| Interrupt::ClientLeft)
    }
}

/// A stream's body. Without its last chunk it breaks the connection, so that the stream cannot be taken
/// for a whole answer.
fn body(mut chunks: mpsc::Receiver<Chunk>) -> Body {
    let mut is_whole = false;
    Body::from_stream(futures_util::stream::poll_fn(move |context| {
        if is_whole {
            return Poll::Ready(None);
        }
        chunks.poll_recv(context).map(|chunk| {
            is_whole = matches!(chunk, Some(Chunk::Last(_)));
            Some(match chunk {
                Some(Chunk::More(bytes) | Chunk::Last(bytes)) => Ok(bytes),
                None => Err("the answer was cut off"),
            })
        })
    }))
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_client_that_stops_reading_is_dropped_and_sees_no_clean_end() {
        let shutdown = crate::shutdown::Shutdown::default();
        let (mut reply, response) = Reply::new(Dialect::OpenAi, true, shutdown.track());
        reply.send("one".into()).await.unwrap();
        let body = response.await.unwrap().into_body();
        assert!(matches!(
            reply.send("two".into()).await,
            Err(Interrupt::ClientLeft)
        ));
        drop(reply);
        assert!(body.collect().await.is_err());
    }
}
