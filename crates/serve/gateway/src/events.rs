//! Cuts a stream of server-sent events between events, so that an error can follow any piece.

use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::body::Body;

const MAX_EVENT_BYTES: usize = 8 << 20;
pub const END: &[u8] = b"\n\n";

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

    /// One or more whole events, as soon as they are there; `None` at a clean end.
    pub async fn next(&mut self) -> Result<Option<Bytes>, String> {
        while let Some(frame) = self.body.frame().await {
            let Ok(mut data) = frame.map_err(|cause| cause.to_string())?.into_data() else {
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
                return Err(format!(
                    "an event is over the limit of {MAX_EVENT_BYTES} bytes"
                ));
            }
        }
        if self.partial.trim_ascii().is_empty() {
            Ok(None)
        } else {
            Err("the stream ended inside an event".into())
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
        assert_eq!(
            events.next().await.unwrap_err(),
            "the stream ended inside an event"
        );
    }

    #[tokio::test]
    async fn an_endless_event_is_cut_off() {
        let mut events = events(std::iter::repeat("0123456789abcdef"));
        assert!(events.next().await.unwrap_err().contains("over the limit"));
    }
}
