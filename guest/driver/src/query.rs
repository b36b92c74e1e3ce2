//! Queries about one node. ggml asks them of every layer of every graph, so answers are cached.

use std::sync::LazyLock;

use ggml_sys::backend::{BufferType, Device};
use ggml_sys::{Op, Tensor, Type};
use rustc_hash::FxHashMap;
use wire::message::{AllocSize, Fixed, SupportsOp};
use zerocopy::IntoBytes;

use crate::host_device::HostDevice;
use crate::{Driver, driver, from_ggml};

/// The most cached answers. Each prompt length brings new shapes, which would fill the guest.
const MAX_CACHED: usize = 2048;

/// Answers by the query's kind, device and tensors.
#[derive(Default)]
pub struct QueryCache {
    tables: FxHashMap<(u32, u64), Table>,
}

type Table = FxHashMap<Box<[u8]>, u64>;

/// # Safety
/// The operands of `tensor` must be alive.
unsafe fn ask<Q: Fixed>(question: &Q, device: u64, tensor: &Tensor) -> u64 {
    let Driver {
        link,
        encoder,
        cache,
        ..
    } = &mut *driver();
    // SAFETY: as the caller promises.
    let tail = unsafe { encoder.query(tensor) }.as_bytes();
    let table = cache.tables.entry((Q::KIND, device)).or_default();
    if let Some(&answer) = table.get(tail) {
        return answer;
    }
    if table.len() == MAX_CACHED {
        table.clear();
    }
    let answer = link.ask(question, tail);
    table.insert(tail.into(), answer);
    answer
}

pub unsafe extern "C" fn supports_op(device: *mut Device, tensor: *const Tensor) -> bool {
    // SAFETY: ggml's contract.
    unsafe {
        let (device, tensor) = (HostDevice::of(device).number, &*tensor);
        Op::from_raw(tensor.op).is_some_and(Op::is_empty)
            || ask(&SupportsOp { device }, device, tensor) != 0
    }
}

pub unsafe extern "C" fn alloc_size(buffer_type: *mut BufferType, tensor: *const Tensor) -> usize {
    // SAFETY: that is the function's type in the pinned ggml.
    static MAY_EXPAND: LazyLock<extern "C" fn(u32) -> bool> =
        LazyLock::new(|| unsafe { from_ggml(c"ggml_op_alloc_size_may_expand") });
    // SAFETY: ggml's contract.
    let size = unsafe {
        let (device, tensor) = (HostDevice::of((*buffer_type).device).number, &*tensor);
        // ggml lets a back end pad only these tensors, which are a minority.
        let may_pad =
            MAY_EXPAND(tensor.op) || Type::from_raw(tensor.r#type).is_some_and(Type::is_quantized);
        let plain = tensor.span().filter(|_| !may_pad);
        plain.unwrap_or_else(|| ask(&AllocSize { device }, device, tensor))
    };
    size.try_into().unwrap_or(usize::MAX)
}
