//! A request's body.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

/// The most of a file that is read at once.
const READ_BYTES: u64 = 128 << 10;

/// Bytes, or a part of a file, which is read as it is sent.
#[derive(Clone, Debug, Default)]
pub struct Payload {
    bytes: Bytes,
    part: Option<(Arc<File>, Range<u64>)>,
    sent: Option<Arc<AtomicU64>>,
}

impl From<Bytes> for Payload {
    fn from(bytes: Bytes) -> Self {
        Self {
            bytes,
            ..Self::default()
        }
    }
}

impl Payload {
    pub fn of_file(file: Arc<File>, range: Range<u64>) -> Self {
        Self {
            part: Some((file, range)),
            ..Self::default()
        }
    }

    /// The bytes that are left to send.
    pub fn size(&self) -> u64 {
        let part = self.part.as_ref();
        part.map_or(self.bytes.len() as u64, |(_, it)| it.end - it.start)
    }

    /// Returns a function that tells how many bytes have been sent.
    pub(crate) fn count_sent(&mut self) -> impl Fn() -> u64 + use<> {
        let sent = Arc::clone(self.sent.insert(Arc::default()));
        move || sent.load(Ordering::Relaxed)
    }

    fn next_chunk(&mut self) -> io::Result<Bytes> {
        let count = self.size().min(READ_BYTES);
        let Some((file, range)) = &mut self.part else {
            return Ok(std::mem::take(&mut self.bytes));
        };
        let mut chunk = vec![0; count.try_into().expect("it is small")];
        file.read_exact_at(&mut chunk, range.start)?;
        range.start += count;
        Ok(chunk.into())
    }
}

impl Body for Payload {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if self.is_end_stream() {
            return Poll::Ready(None);
        }
        let chunk = self.next_chunk();
        if let (Some(sent), Ok(chunk)) = (&self.sent, &chunk) {
            sent.fetch_add(chunk.len() as u64, Ordering::Relaxed);
        }
        Poll::Ready(Some(chunk.map(Frame::data)))
    }

    fn is_end_stream(&self) -> bool {
        self.size() == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.size())
    }
}
