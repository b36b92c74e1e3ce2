//! A GPU through its ggml back end.

use ggml_sys::{Tensor, Type};
use wire::message::MemoryInfo;

use super::stream::{Allocation, STAGING, Span, Stream};
use crate::backend::{Backend, GgmlBuffer, call};

/// Padding after each buffer, as kernels read up to 512 elements past a quantised row.
const SLACK: usize = 4096;

impl Allocation for GgmlBuffer {
    fn base(&self) -> *mut u8 {
        self.base()
    }

    fn record(&self) -> Option<&GgmlBuffer> {
        Some(self)
    }
}

/// A span as a tensor of bytes, since a back end copies only tensors.
fn tensor(span: Span) -> Tensor {
    let len = span.len as u64;
    Tensor {
        r#type: Type::I8 as u32,
        ne: [len, 1, 1, 1],
        nb: [1, len, len, len],
        buffer: span.record.expect("ggml has allocated it"),
        data: span.start.cast(),
        ..Tensor::ZERO
    }
}

impl Stream for Backend {
    fn memory(&self) -> Option<MemoryInfo> {
        Some(self.memory())
    }

    fn allocate(&self, len: usize) -> Option<Box<dyn Allocation>> {
        let record = self.allocate(len.checked_add(SLACK)?)?;
        // SAFETY: the buffer is alive.
        unsafe { call!(record.raw(), clear, 0) };
        Some(Box::new(record))
    }

    fn allocate_staging(&self) -> Option<Box<dyn Allocation>> {
        Some(Box::new(self.allocate_pinned(STAGING)?))
    }

    unsafe fn upload(&self, to: Span, from: *const u8) {
        // SAFETY: as the caller promises.
        unsafe {
            call!(
                self.stream,
                set_tensor_async,
                &mut tensor(to),
                from.cast(),
                0,
                to.len
            )
        }
    }

    unsafe fn download(&self, to: *mut u8, from: Span) {
        // SAFETY: as the caller promises.
        unsafe {
            call!(
                self.stream,
                get_tensor_async,
                &tensor(from),
                to.cast(),
                0,
                from.len
            )
        }
    }

    fn copy(&self, from: Span, to: Span) -> bool {
        let stream = self.stream;
        // SAFETY: both spans lie in buffers that are alive.
        unsafe {
            let copy = (*stream).iface.cpy_tensor_async;
            copy.is_some_and(|copy| copy(stream, stream, &tensor(from), &mut tensor(to)))
        }
    }

    fn fill(&self, to: Span, value: u8) {
        // A buffer fills itself apart from the stream.
        self.finish();
        let mut tensor = tensor(to);
        // SAFETY: the span lies in its buffer, which is alive.
        unsafe { call!(tensor.buffer, memset_tensor, &mut tensor, value, 0, to.len) }
    }

    fn finish(&self) {
        // SAFETY: the stream is alive.
        unsafe { call!(self.stream, synchronize) }
    }
}
