//! The guest's half of the device: a ggml back end that computes nothing itself.
//!
//! llama.cpp sees a GPU. What it asks of that GPU is queued in the mailbox, and the doorbell rings
//! only when it needs an answer. For a decoded token that is once: inputs, "run slot N", logits.
//!
//! Every `extern "C"` function here is called by ggml, which passes only objects that are alive
//! and that this back end made or was given. That is "ggml's contract" in the safety comments.

// A guest is Linux whatever its host is. For a Mac, the engine crate cross-compiles this.
#![cfg(target_os = "linux")]

mod backend;
mod buffer;
mod causal_mask;
mod chain;
mod draft;
mod encode;
mod grammar_filter;
mod grammar_leak;
mod grammar_limit;
mod host_device;
mod http;
mod link;
mod logit_rows;
mod logits;
mod mapping;
mod mask;
mod prefix_tree;
mod query;
mod registry;
mod sampler;
mod shortlist;
mod slot_file;
mod slot_section;
mod slots;
mod state_image;
mod threads;
mod top_k;

use std::ffi::{CStr, c_void};
use std::fmt::Display;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{LazyLock, Mutex, MutexGuard, Once};

use ggml_sys::backend::Registry;

/// The driver's state. llama.cpp computes from one thread, so one lock is enough.
struct Driver {
    link: link::Link,
    encoder: encode::Encoder,
    slots: slots::Slots,
    cache: query::QueryCache,
    /// The slot's state that is being saved or restored, if any.
    image: Option<state_image::StateImage>,
}

fn driver() -> MutexGuard<'static, Driver> {
    static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(|| {
        Mutex::new(Driver {
            link: link::Link::open(),
            encoder: encode::Encoder::default(),
            slots: slots::Slots::default(),
            cache: query::QueryCache::default(),
            image: None,
        })
    });
    DRIVER.lock().unwrap_or_else(|error| fatal(error))
}

/// Ends the server. Most of ggml's calls cannot fail, and going on would give wrong text.
fn fatal(cause: impl Display) -> ! {
    // One write, as another thread writes the server's own log.
    let line = format!("\nnearmetal driver: error: {cause}\n");
    eprint!("{line}");
    // SAFETY: always sound. `exit` would run destructors that call back into the broken driver.
    unsafe { libc::_exit(1) }
}

/// A function of the ggml that loaded us.
///
/// # Safety
/// `F` must be the function's type.
unsafe fn from_ggml<F>(name: &CStr) -> F {
    // SAFETY: as the caller promises.
    unsafe { symbol(libc::RTLD_DEFAULT, name) }
}

/// # Safety
/// `scope` must be a handle that `dlsym` takes, and `F` the function's type.
unsafe fn symbol<F>(scope: *mut c_void, name: &CStr) -> F {
    // SAFETY: as the caller promises, and the name is a C string.
    let function = unsafe { libc::dlsym(scope, name.as_ptr()) };
    if function.is_null() {
        fatal(format_args!("this program has no {name:?}"));
    }
    // SAFETY: as the caller promises.
    unsafe { std::mem::transmute_copy(&function) }
}

fn inherited(variable: &str) -> OwnedFd {
    let number = std::env::var(variable)
        .ok()
        .and_then(|text| text.parse().ok());
    let number = number
        .filter(|&number| number > 2)
        .unwrap_or_else(|| fatal(format_args!("{variable} names no descriptor")));
    // SAFETY: whoever started the server left this descriptor for us alone, and we take it once.
    unsafe { OwnedFd::from_raw_fd(number) }
}

/// ggml's entry point into a back end.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_init() -> *mut Registry {
    static START: Once = Once::new();
    START.call_once(|| {
        // Only C++'s exceptions may unwind through the driver.
        std::panic::set_hook(Box::new(|panic| fatal(panic)));
        http::start_link();
    });
    registry::get()
}
