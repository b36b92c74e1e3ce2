//! Ends a connection cleanly when a request is answered before all of its body has been read.
//!
//! Left to itself, hyper would close the connection without a word. A client that is still sending would
//! then lose the answer, and one that has finished would send its next request into a closed connection.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::http::header::{CONNECTION, EXPECT};
use axum::http::{HeaderValue, Request};
use axum::response::Response;
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::sync::oneshot;
use tokio::time::timeout;

/// The limits on the rest of a body, which is read because most clients read no answer until they have sent it.
const MAX_DISCARDED_BYTES: usize = 128 << 20;
const MAX_DISCARD_TIME: Duration = Duration::from_secs(60);

/// A request's body, which is given back if it is dropped before its end.
pub struct WatchedBody(Option<(Incoming, oneshot::Sender<Incoming>)>);

/// The part of a request's body that its handler has left unread, if any.
pub struct Unread {
    body: oneshot::Receiver<Incoming>,
    /// Whether the client sends its body only when it is told to.
    is_withheld: bool,
}

pub fn watch(request: Request<Incoming>) -> (Request<WatchedBody>, Unread) {
    let (sender, body) = oneshot::channel();
    let is_withheld = request.headers().contains_key(EXPECT);
    (
        request.map(|body| WatchedBody(Some((body, sender)))),
        Unread { body, is_withheld },
    )
}

impl Unread {
    /// If a part of the body is unread, discards that, and has `response` say that the connection will close.
    pub fn close_if_any(mut self, mut response: Response) -> Response {
        let Ok(body) = self.body.try_recv() else {
            return response;
        };
        response
            .headers_mut()
            .insert(CONNECTION, HeaderValue::from_static("close"));
        if !self.is_withheld {
            tokio::spawn(timeout(MAX_DISCARD_TIME, async {
                let mut body = Limited::new(body, MAX_DISCARDED_BYTES);
                while let Some(Ok(_)) = body.frame().await {}
            }));
        }
        response
    }
}

impl Body for WatchedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let Some((body, _)) = &mut self.0 else {
            return Poll::Ready(None);
        };
        let frame = ready!(Pin::new(body).poll_frame(context));
        self.0.take_if(|_| frame.is_none());
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.0
            .as_ref()
            .map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
    }
}

impl Drop for WatchedBody {
    fn drop(&mut self) {
        if let Some((body, sender)) = self.0.take().filter(|(body, _)| !body.is_end_stream()) {
            drop(sender.send(body));
        }
    }
}
