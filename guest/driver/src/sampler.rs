//! Records the settings of llama.cpp's sampler, by interposing five of its functions.
//!
//! A device that knows the settings and the seed can predict the server's next token, and start on
//! it. Each function only records its arguments, and calls the real function.

use std::ffi::{CStr, c_char, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use wire::message::Sampler;

use crate::{driver, shortlist, top_k};

pub type Raw = *mut c_void;

/// The settings of the sampler that was made last.
fn settings() -> MutexGuard<'static, Sampler> {
    static SETTINGS: Mutex<Sampler> = Mutex::new(Sampler::GREEDY);
    SETTINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Calls llama.cpp's own function of that name and type. If that throws, a caller that is `extern "C"` aborts.
macro_rules! call {
    ($name:literal as fn($($type:ty),*) -> $result:ty, $($argument:expr),*) => {{
        use std::sync::LazyLock;
        static REAL: LazyLock<unsafe extern "C-unwind" fn($($type),*) -> $result> =
            // SAFETY: that is the function's type.
            LazyLock::new(|| unsafe { $crate::symbol(libc::RTLD_NEXT, $name) });
        REAL($($argument),*)
    }};
}
pub(crate) use call;

/// # Safety
/// `sampler` must outlive the result.
pub unsafe fn name<'a>(sampler: Raw) -> &'a CStr {
    // SAFETY: that is the function's type, and a live sampler keeps its name.
    unsafe {
        CStr::from_ptr(call!(
            c"llama_sampler_name" as fn(Raw) -> *const c_char,
            sampler
        ))
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_top_k(k: i32) -> Raw {
    settings().top_k = k.try_into().unwrap_or(0);
    // SAFETY: that is the function's type, and with a k above 0 it makes a top-k sampler.
    unsafe {
        let sampler = call!(c"llama_sampler_init_top_k" as fn(i32) -> Raw, k);
        if let Ok(k @ 1..) = k.try_into() {
            top_k::note(sampler, k);
            shortlist::note_top_k(sampler, k);
        }
        sampler
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_top_p(p: f32, least: usize) -> Raw {
    settings().top_p = p.to_bits();
    // SAFETY: that is the function's type.
    unsafe {
        call!(
            c"llama_sampler_init_top_p" as fn(f32, usize) -> Raw,
            p,
            least
        )
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_min_p(p: f32, least: usize) -> Raw {
    settings().min_p = p.to_bits();
    // SAFETY: that is the function's type.
    unsafe {
        call!(
            c"llama_sampler_init_min_p" as fn(f32, usize) -> Raw,
            p,
            least
        )
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_temp_ext(temperature: f32, range: f32, power: f32) -> Raw {
    settings().temperature = temperature.to_bits();
    // SAFETY: that is the function's type.
    unsafe {
        call!(
            c"llama_sampler_init_temp_ext" as fn(f32, f32, f32) -> Raw,
            temperature,
            range,
            power
        )
    }
}

/// Sends the sampler hint. The server resets, which picks the seed, just before a prompt's end.
///
/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_reset(sampler: Raw) {
    const NO_SEED: u32 = u32::MAX;
    // SAFETY: those are the functions' types, and a non-null sampler is alive and has a name.
    let seed = unsafe {
        call!(c"llama_sampler_reset" as fn(Raw) -> (), sampler);
        if sampler.is_null() || name(sampler) != c"chain" {
            return;
        }
        call!(c"llama_sampler_get_seed" as fn(Raw) -> u32, sampler)
    };
    let hint = match seed {
        NO_SEED => Sampler::GREEDY,
        _ => Sampler {
            seed,
            ..*settings()
        },
    };
    driver().link.queue(&hint, &[]);
}
