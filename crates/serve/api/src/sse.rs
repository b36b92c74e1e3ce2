//! Server-sent events. A stream is cut between events, so that an error can follow any piece.

use std::ops::Range;

use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::body::Body;

const MAX_EVENT_BYTES: usize = 8 << 20;
const END: &[u8] = b"\n\n";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The connection has failed.
    #[error("{0}")]
    Read(String),
    #[error("an event is over the limit of {MAX_EVENT_BYTES} bytes")]
    TooLarge,
    #[error("the stream ended inside an event")]
    Truncated,
}

/// The events of a piece that have data: each one's place in the piece, and its data.
pub fn split(piece: &[u8]) -> impl Iterator<Item = (Range<usize>, &[u8])> {
    let (mut event_start, mut line_start, mut data) = (0, 0, None);
    memchr::memchr_iter(b'\n', piece).filter_map(move |line_end| {
        let line = &piece[std::mem::replace(&mut line_start, line_end + 1)..line_end];
        if !line.is_empty() {
            data = line.strip_prefix(b"data:").or(data);
            return None;
        }
        let event = std::mem::replace(&mut event_start, line_start)..line_start;
        Some((event, data.take()?.trim_ascii()))
    })
}

#[derive(Debug)]
pub struct Events<B> {
    body: B,
    partial: BytesMut,
}

impl<B: Body<Data = Bytes, Error: ToString> + Unpin> Events<B> {
    pub fn new(body: B) -> Self {
        Self {
            body,
            partial: BytesMut::new(),
        }
    }

    /// Takes the event that the stream ended in, as if it were whole.
    pub(crate) fn finish_event(&mut self) -> Bytes {
        [&self.partial.split(), END].concat().into()
    }

    /// The next piece: one or more whole events, as soon as they are there; `None` at a clean end.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        while let Some(frame) = self.body.frame().await {
            let Ok(mut data) = frame
                .map_err(|cause| Error::Read(cause.to_string()))?
                .into_data()
            else {
                continue;
            };
            // Some servers end their lines with CRLF.
            if memchr::memchr(b'\r', &data).is_some() {
                data = data.iter().copied().filter(|&byte| byte != b'\r').collect();
            }
            if self.partial.is_empty() && data.ends_with(END) {
                return Ok(Some(data));
            }
            let searched = self.partial.len().saturating_sub(END.len() - 1);
            self.partial.extend_from_slice(&data);
            if let Some(last) = self.partial[searched..]
                .windows(END.len())
                .rposition(|pair| pair == END)
            {
                return Ok(Some(
                    self.partial.split_to(searched + last + END.len()).freeze(),
                ));
            }
            if self.partial.len() > MAX_EVENT_BYTES {
                return Err(Error::TooLarge);
            }
        }
        if self.partial.trim_ascii().is_empty() {
            Ok(None)
        } else {
            Err(Error::Truncated)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;

    fn events(
        chunks: impl Iterator<Item = &'static str> + Send + 'static,
    ) -> Events<axum::body::Body> {
        Events::new(axum::body::Body::from_stream(futures_util::stream::iter(
            chunks.map(Ok::<_, Infallible>),
        )))
    }

    #[tokio::test]
    async fn pieces_end_between_events() {
        let mut events =
            events(["data: a\r\n\r", "\ndata: b\n\ndata", ": c\n\n", "data: d"].into_iter());
        assert_eq!(
            events.next().await.unwrap().unwrap(),
            "data: a\n\ndata: b\n\n"
        );
        assert_eq!(events.next().await.unwrap().unwrap(), "data: c\n\n");
        assert_eq!(events.next().await.unwrap_err(), Error::Truncated);
    }

    #[tokio::test]
    async fn an_endless_event_is_cut_off() {
        let mut events = events(std::iter::repeat("0123456789abcdef"));
        assert!(
            events
                .next()
                .await
                .is_err_and(|error| error == Error::TooLarge)
        );
    }
}
