//! Keeps a draft model's KV cache out of the guest's memory while a slot is saved or restored.
//!
//! The server would copy all of that cache into its memory, and from there to the slot's appendix. We give
//! it one byte to copy instead, and keep the cache in a [`Section`] of its own.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, PoisonError};

use crate::logits;
use crate::sampler::call;
use crate::slot_section::{Context, Section};

/// The size of what the server gets for the state. With none, it would restore nothing.
const PLACEHOLDER_BYTES: usize = 1;

static CONTEXT: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
static TO_RESTORE: Mutex<Option<Section>> = Mutex::new(None);

/// The draft model's context, which is alive.
pub fn context() -> Option<Context> {
    Some(CONTEXT.load(Ordering::Relaxed)).filter(|context| !context.is_null())
}

/// Notes the section for the restore that is under way. The server first empties the draft model's slot.
pub fn expect_restore(section: Section) {
    *TO_RESTORE.lock().unwrap_or_else(PoisonError::into_inner) = Some(section);
}

/// Whether a call is for the whole state of the draft model. A checkpoint has flags.
fn is_whole_state(called: Context, flags: u32) -> bool {
    context() == Some(called) && flags == 0
}

/// `common_speculative_init_result::context`.
///
/// # Safety
/// As for llama.cpp's.
#[unsafe(export_name = "_ZN30common_speculative_init_result7contextEv")]
unsafe extern "C" fn context_of(result: *mut c_void) -> Context {
    // SAFETY: as the caller promises.
    let context = unsafe {
        call!(
            c"_ZN30common_speculative_init_result7contextEv" as fn(*mut c_void) -> Context,
            result
        )
    };
    CONTEXT.store(context, Ordering::Relaxed);
    context
}

/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
unsafe extern "C" fn llama_free(context: Context) {
    let _ = CONTEXT.compare_exchange(context, null_mut(), Ordering::Relaxed, Ordering::Relaxed);
    logits::forget(context);
    // SAFETY: as the caller promises.
    unsafe { call!(c"llama_free" as fn(Context) -> (), context) }
}

/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
unsafe extern "C" fn llama_state_seq_get_size_ext(
    context: Context,
    slot: i32,
    flags: u32,
) -> usize {
    if is_whole_state(context, flags) {
        return PLACEHOLDER_BYTES;
    }
    // SAFETY: as the caller promises.
    unsafe {
        call!(
            c"llama_state_seq_get_size_ext" as fn(Context, i32, u32) -> usize,
            context,
            slot,
            flags
        )
    }
}

/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
unsafe extern "C" fn llama_state_seq_get_data_ext(
    context: Context,
    to: *mut u8,
    size: usize,
    slot: i32,
    flags: u32,
) -> usize {
    if is_whole_state(context, flags) {
        return size;
    }
    // SAFETY: as the caller promises.
    unsafe {
        call!(
            c"llama_state_seq_get_data_ext" as fn(Context, *mut u8, usize, i32, u32) -> usize,
            context,
            to,
            size,
            slot,
            flags
        )
    }
}

/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
unsafe extern "C" fn llama_state_seq_set_data_ext(
    context: Context,
    from: *const u8,
    size: usize,
    slot: i32,
    flags: u32,
) -> usize {
    // SAFETY: as the caller promises.
    unsafe {
        if is_whole_state(context, flags) {
            let section = TO_RESTORE
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .take();
            let restored = section.and_then(|it| it.restore(context, slot, &mut []));
            return restored.map_or(0, |()| size);
        }
        call!(
            c"llama_state_seq_set_data_ext" as fn(Context, *const u8, usize, i32, u32) -> usize,
            context,
            from,
            size,
            slot,
            flags
        )
    }
}
