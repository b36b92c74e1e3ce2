//! Watches llama.cpp set up its sampler, by standing in for five of its functions.
//!
//! A device that knows the settings and the seed can tell which token the server is about to
//! choose, and start on it. Each function only takes note, and calls the real one.

use std::ffi::{CStr, c_char, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use wire::message::Sampler;

use crate::{driver, shortlist, symbol, top_k};

pub type Raw = *mut c_void;

/// Those of the sampler that was made last.
fn settings() -> MutexGuard<'static, Sampler> {
    static SETTINGS: Mutex<Sampler> = Mutex::new(Sampler::GREEDY);
    SETTINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// # Safety
/// `F` must be the type of llama.cpp's function.
pub unsafe fn real<F>(name: &CStr) -> F {
    // SAFETY: as the caller promises.
    unsafe { symbol(libc::RTLD_NEXT, name) }
}

#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_top_k(k: i32) -> Raw {
    settings().top_k = k.try_into().unwrap_or(0);
    // SAFETY: that is its type, and with a k above 0 it makes a top-k sampler.
    unsafe {
        let sampler = real::<extern "C" fn(i32) -> Raw>(c"llama_sampler_init_top_k")(k);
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
    // SAFETY: that is its type.
    unsafe { real::<extern "C" fn(f32, usize) -> Raw>(c"llama_sampler_init_top_p")(p, least) }
}

#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_min_p(p: f32, least: usize) -> Raw {
    settings().min_p = p.to_bits();
    // SAFETY: that is its type.
    unsafe { real::<extern "C" fn(f32, usize) -> Raw>(c"llama_sampler_init_min_p")(p, least) }
}

#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init_temp_ext(temperature: f32, range: f32, power: f32) -> Raw {
    type Init = extern "C" fn(f32, f32, f32) -> Raw;
    settings().temperature = temperature.to_bits();
    // SAFETY: that is its type.
    unsafe { real::<Init>(c"llama_sampler_init_temp_ext")(temperature, range, power) }
}

/// The server calls this just before it computes the end of a prompt, and it picks the seed.
///
/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_reset(sampler: Raw) {
    type Of<T> = unsafe extern "C" fn(Raw) -> T;
    const NO_SEED: u32 = u32::MAX;
    // SAFETY: those are their types, and a sampler that is not null is alive and has a name.
    let seed = unsafe {
        real::<Of<()>>(c"llama_sampler_reset")(sampler);
        let name = real::<Of<*const c_char>>(c"llama_sampler_name");
        if sampler.is_null() || CStr::from_ptr(name(sampler)) != c"chain" {
            return;
        }
        real::<Of<u32>>(c"llama_sampler_get_seed")(sampler)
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
