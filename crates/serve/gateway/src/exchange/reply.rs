//! The client's side of an exchange.

use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use axum::body::Body;
use axum::http::HeaderValue;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use percent_encoding::{CONTROLS, utf8_percent_encode};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, Sleep, sleep};

use super::Break;
use crate::failure::{Dialect, Failure};

pub const EVENT_STREAM: &str = "text/event-stream";

/// The silence after which a stream gets a comment. Proxies and clients give up on a silent connection,
/// nginx after 60 s. If the response has to begin for the comment, any later error is an event.
const MAX_SILENCE: Duration = Duration::from_secs(20);
const COMMENT: &[u8] = b": waiting\n\n";
/// The time after which a client that reads nothing is dropped, as it holds a slot that others may want.
const MAX_STALL: Duration = Duration::from_secs(60);

enum Piece {
    More(Bytes),
    Last(Bytes),
}

enum Channel {
    Head(oneshot::Sender<Response>),
    Events(mpsc::Sender<Piece>),
}

pub struct Reply {
    channel: Channel,
    dialect: Dialect,
    streams: bool,
    destination: Option<HeaderValue>,
    /// The keep-alive timer. It is reset only when it fires, so that a token costs no work on the timer.
    alarm: Pin<Box<Sleep>>,
    last_sent: Instant,
}

impl Reply {
    /// A reply, and the receiver of its response. The client is taken to have left when the receiver is
    /// dropped, or later the response.
    pub fn new(dialect: Dialect, streams: bool) -> (Self, oneshot::Receiver<Response>) {
        let (head, response) = oneshot::channel();
        let reply = Self {
            channel: Channel::Head(head),
            dialect,
            streams,
            destination: None,
            alarm: Box::pin(sleep(MAX_SILENCE)),
            last_sent: Instant::now(),
        };
        (reply, response)
    }

    /// Names the VM or remote that has answered.
    pub fn name(&mut self, destination: &str) {
        let name = utf8_percent_encode(destination, CONTROLS).to_string();
        self.destination = name.try_into().ok();
    }

    /// Waits for `work`, unless the client leaves first.
    pub(super) async fn wait<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Break> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                () = self.channel.closed() => return Err(Break::Gone),
                done = &mut work => return Ok(done),
                () = &mut self.alarm, if self.streams => {}
            }
            if self.last_sent.elapsed() >= MAX_SILENCE {
                self.send(COMMENT.into()).await?;
            }
            self.alarm.as_mut().reset(self.last_sent + MAX_SILENCE);
        }
    }

    pub fn has_begun(&self) -> bool {
        matches!(self.channel, Channel::Events(_))
    }

    /// Sends the head of a stream, unless that has been done.
    pub(super) fn begin(&mut self) -> Result<(), Break> {
        if self.has_begun() {
            return Ok(());
        }
        let (events, pieces) = mpsc::channel(1);
        // The last of these keeps nginx from holding events back.
        let headers = [
            (CONTENT_TYPE.as_str(), EVENT_STREAM),
            (CACHE_CONTROL.as_str(), "no-cache"),
            ("x-accel-buffering", "no"),
        ];
        let head = std::mem::replace(&mut self.channel, Channel::Events(events));
        head.respond(self.destination.take(), (headers, body(pieces)))
    }

    pub(super) async fn send(&mut self, events: Bytes) -> Result<(), Break> {
        self.pass(Piece::More(events)).await
    }

    async fn pass(&mut self, piece: Piece) -> Result<(), Break> {
        self.begin()?;
        if let Channel::Events(events) = &self.channel {
            (events.send_timeout(piece, MAX_STALL).await).map_err(|_| Break::Gone)?;
        }
        self.last_sent = Instant::now();
        Ok(())
    }

    // From here on the request is in the ledger, and a client that has left changes nothing.

    pub async fn end(mut self, events: Bytes) {
        drop(self.pass(Piece::Last(events)).await);
    }

    pub fn whole(self, json: Bytes) {
        let response = ([(CONTENT_TYPE, "application/json")], json);
        drop(self.channel.respond(self.destination, response));
    }

    pub async fn fail(self, failure: Failure) {
        let dialect = self.dialect;
        if self.has_begun() {
            self.end(failure.event(dialect).into()).await;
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
    ) -> Result<(), Break> {
        let destination = destination.map(|name| [("x-nearmetal-answered-by", name)]);
        let Self::Head(head) = self else {
            return Err(Break::Gone);
        };
        let response = (destination, with).into_response();
        head.send(response).map_err(|_| Break::Gone)
    }
}

/// A stream's body. Without its last chunk it breaks the connection, so that the stream cannot be taken
/// for a whole answer.
fn body(mut pieces: mpsc::Receiver<Piece>) -> Body {
    let mut is_whole = false;
    Body::from_stream(futures_util::stream::poll_fn(move |context| {
        if is_whole {
            return Poll::Ready(None);
        }
        pieces.poll_recv(context).map(|piece| {
            is_whole = matches!(piece, Some(Piece::Last(_)));
            Some(match piece {
                Some(Piece::More(bytes) | Piece::Last(bytes)) => Ok(bytes),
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
        let (mut reply, response) = Reply::new(Dialect::OpenAi, true);
        reply.send("one".into()).await.unwrap();
        let body = response.await.unwrap().into_body();
        assert!(matches!(reply.send("two".into()).await, Err(Break::Gone)));
        drop(reply);
        assert!(body.collect().await.is_err());
    }
}
