//! Follows the life of llama.cpp's buffer of logits, so that [its rows](LogitRows) can be filled on demand.

use std::cell::{Cell, RefCell};
use std::ffi::CStr;

use ggml_sys::{Tensor, Type};
use wire::message::{Address, MAX_LOGIT_ROWS};

use crate::logit_rows::LogitRows;
use crate::sampler::{Raw, call};
use crate::{chain, driver};

thread_local! {
    /// The address of the context that has begun a batch, until its first logits are read. Later
    /// logits are copied at once, as llama.cpp may reorder rows between the graphs of a batch.
    static CONTEXT: Cell<Option<usize>> = const { Cell::new(None) };
    /// The address of the chain that last sampled each row.
    static CHAINS: RefCell<[usize; MAX_LOGIT_ROWS]> = const { RefCell::new([0; _]) };
}

/// Notes that `chain` samples the row of that number, as it is likely to in the next batch too.
pub fn assign(number: usize, chain: Raw) {
    CHAINS.with_borrow_mut(|chains| chains[number] = chain.addr());
}

/// Queues the read of a whole tensor, if that holds a batch's first logits. Returns whether it has.
///
/// # Safety
/// `data` must be where llama.cpp wants the tensor.
pub unsafe fn read_later(tensor: &Tensor, from: Address, data: *mut u32) -> bool {
    // SAFETY: ggml ends a name with a zero.
    let name = unsafe { CStr::from_ptr(tensor.name.as_ptr()) };
    let [columns, rows, ..] = tensor
        .ne
        .map(|count| count.try_into().unwrap_or(usize::MAX));
    let is_logits = name == c"result_output"
        && tensor.r#type == Type::F32 as u32
        && tensor.span() == Some(tensor.ne[0] * tensor.ne[1] * 4);
    let context = is_logits.then(|| CONTEXT.take()).flatten();
    let Some(context) = context.filter(|_| rows <= MAX_LOGIT_ROWS) else {
        return false;
    };
    let draws: Vec<_> =
        CHAINS.with_borrow(|it| it[..rows].iter().copied().map(chain::next_draw).collect());
    // SAFETY: the buffer lasts until the context's next batch or its end, and both drop the rows.
    let rows = unsafe { LogitRows::new(context, data, rows, columns) };
    driver().link.read_logits_later(from, rows, &draws)
}

/// Drops a context's logits. Call this before the context is freed.
pub fn forget(context: Raw) {
    let link = &mut driver().link;
    link.wait();
    link.drop_logits(context.addr());
}

/// `llama_context::output_reserve`, which begins a batch. It ends the last batch's outputs, and may
/// move the buffer.
///
/// # Safety
/// As for llama.cpp's.
#[unsafe(export_name = "_ZN13llama_context14output_reserveEi")]
unsafe extern "C-unwind" fn reserve(context: Raw, outputs: i32) -> u32 {
    // SAFETY: as the caller promises. Before it frees a buffer, it completes the queued reads.
    let reserved = unsafe {
        call!(
            c"_ZN13llama_context14output_reserveEi" as fn(Raw, i32) -> u32,
            context,
            outputs
        )
    };
    driver().link.drop_logits(context.addr());
    CONTEXT.set(Some(context.addr()));
    reserved
}

/// The place of an output's logits, which may not have been copied there. Null if there is none.
///
/// # Safety
/// `context` must be alive.
pub unsafe fn locate(context: Raw, output: i32) -> *const u32 {
    // SAFETY: as the caller promises.
    unsafe {
        call!(
            c"llama_get_logits_ith" as fn(Raw, i32) -> *const u32,
            context,
            output
        )
    }
}

/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_get_logits_ith(context: Raw, output: i32) -> *const u32 {
    // SAFETY: as the caller promises.
    let logits = unsafe { locate(context, output) };
    if let Some((rows, channel)) = driver().link.logits()
        && let Some(place) = rows.place(logits)
    {
        rows.copy(channel, place);
    }
    logits
}

/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
unsafe extern "C" fn llama_get_logits(context: Raw) -> Raw {
    // SAFETY: as the caller promises.
    let logits = unsafe { call!(c"llama_get_logits" as fn(Raw) -> Raw, context) };
    driver().link.copy_logits();
    logits
}
