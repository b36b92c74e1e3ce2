//! ggml's buffers, and the layouts that repack weights.

use std::ptr::NonNull;

use ggml_sys::{Tensor, backend as sys};

use super::{alloc_size, call};
use crate::Ggml;

/// ggml's record of a buffer.
#[derive(Debug)]
pub struct GgmlBuffer {
    ggml: Ggml,
    raw: NonNull<sys::Buffer>,
}

/// A repacked layout. ggml's kernels know a repacked tensor by the type of its buffer, and never
/// look at where that buffer is, so one small buffer stands for all tensors of the layout.
#[derive(Debug)]
pub struct Repacking(pub(super) GgmlBuffer);

impl GgmlBuffer {
    pub(super) fn own(ggml: Ggml, raw: *mut sys::Buffer) -> Self {
        Self::of(ggml, raw).expect("ggml has a few bytes of memory")
    }

    pub(super) fn of(ggml: Ggml, raw: *mut sys::Buffer) -> Option<Self> {
        NonNull::new(raw).map(|raw| Self { ggml, raw })
    }

    /// The base address, which perhaps only the buffer's own back end can dereference.
    pub fn base(&self) -> *mut u8 {
        // SAFETY: the record is alive.
        unsafe { call!(self.raw(), get_base) }.cast()
    }

    pub fn raw(&self) -> *mut sys::Buffer {
        self.raw.as_ptr()
    }

    pub fn set_usage(&self, usage: u32) {
        // SAFETY: the record is ours, and no graph is running.
        unsafe { (*self.raw()).usage = usage }
    }
}

impl Drop for GgmlBuffer {
    fn drop(&mut self) {
        // SAFETY: the record is ours, and the graphs that point at it are dropped first.
        unsafe { (self.ggml.free_buffer)(self.raw()) }
    }
}

impl Repacking {
    /// A tensor like `plain` in this layout, with no data yet, and the bytes that it needs.
    pub fn tensor(&self, plain: &Tensor) -> (Tensor, u64) {
        let buffer = self.0.raw();
        let mut tensor = Tensor {
            r#type: plain.r#type,
            ne: plain.ne,
            nb: plain.nb,
            buffer,
            ..Tensor::ZERO
        };
        // SAFETY: the buffer is alive, and both functions look only at the type and the shape.
        let size = unsafe {
            if let Some(init) = (*buffer).iface.init_tensor {
                init(buffer, &raw mut tensor);
            }
            alloc_size((*buffer).buft, &raw const tensor)
        };
        (tensor, size)
    }

    /// # Safety
    /// `tensor` must come from [`Self::tensor`], be supported by some op, and point at as many
    /// writable bytes as it needs. `plain` must be all of its bytes in the ordinary layout.
    pub unsafe fn fill(&self, tensor: &mut Tensor, plain: &[u8]) {
        // SAFETY: as the caller promises.
        unsafe {
            call!(
                self.0.raw(),
                set_tensor,
                tensor,
                plain.as_ptr().cast(),
                0,
                plain.len()
            )
        }
    }
}
