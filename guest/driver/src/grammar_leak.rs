//! Frees the grammar that `common_sampler_init` leaks.
//!
//! That function throws if the grammar rejects the start of the answer. A client could repeat such a
//! request until the guest's memory is gone.

use std::cell::Cell;

use crate::chain;
use crate::sampler::{Raw, call};

thread_local! {
    /// The grammar's sampler that the running `common_sampler_init` has made, or null.
    static UNOWNED: Cell<Raw> = const { Cell::new(std::ptr::null_mut()) };
}

/// `llama_sampler_init_grammar`.
///
/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn llama_sampler_init_grammar(
    vocabulary: Raw,
    text: Raw,
    root: Raw,
) -> Raw {
    // SAFETY: as the caller promises.
    let sampler = unsafe {
        call!(
            c"llama_sampler_init_grammar" as fn(Raw, Raw, Raw) -> Raw,
            vocabulary,
            text,
            root
        )
    };
    UNOWNED.set(sampler);
    sampler
}

/// `common_sampler_init`. This also has the new chain recorded.
///
/// # Safety
/// As for llama.cpp's.
#[unsafe(export_name = "_Z19common_sampler_initPK11llama_modelR22common_params_sampling")]
unsafe extern "C-unwind" fn init_samplers(model: Raw, settings: Raw) -> Raw {
    struct FreeUnowned;
    impl Drop for FreeUnowned {
        fn drop(&mut self) {
            // SAFETY: it is null, or a sampler whose only pointer the exception has dropped.
            unsafe { call!(c"llama_sampler_free" as fn(Raw) -> (), UNOWNED.take()) }
        }
    }

    UNOWNED.take();
    let on_exception = FreeUnowned;
    // SAFETY: as the caller promises.
    let samplers = unsafe {
        chain::record(|| {
            call!(
                c"_Z19common_sampler_initPK11llama_modelR22common_params_sampling"
                    as fn(Raw, Raw) -> Raw,
                model,
                settings
            )
        })
    };
    std::mem::forget(on_exception);
    samplers
}
