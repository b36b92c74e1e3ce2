//! Limits the time and the memory that llama.cpp spends on a grammar, to read it or for one token.
//!
//! llama.cpp follows every parse of the text at once, while all slots wait. If a grammar's alternatives
//! begin alike and then nest, the parses double with each character. That search has no way to stop,
//! but it allocates at every step. So we replace C++'s `operator new`, and throw from there. The server
//! catches the exception, and fails that request alone.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use wire::boot::{GRAMMAR_TOO_COMPLEX, MAX_GRAMMAR_BYTES};

use crate::driver;
use crate::sampler::{Raw, call};

const MAX_CPU_TIME: Duration = Duration::from_secs(5);
/// After a call that fails or takes this long, the device gets an empty request. So the host's watchdog sees
/// progress, however many slots have a slow grammar.
const SLOW_CALL: Duration = Duration::from_millis(100);

/// The limits are checked after this many bytes, or after 256 small allocations.
const CHECK_BYTES: usize = 256 * LEAST_BYTES;
/// What a smaller allocation counts as, towards the next check.
const LEAST_BYTES: usize = 256;

/// What one call into the grammar's code has used.
#[derive(Clone, Copy, Default)]
struct Usage {
    /// The thread's CPU time at the first check. Most calls end before that, and never read the clock.
    start: Option<Duration>,
    cpu_time: Duration,
    live_bytes: usize,
    unchecked_bytes: usize,
    is_over: bool,
}

impl Usage {
    /// Counts an allocation. Returns whether the call must end.
    fn allocate(&mut self, bytes: usize) -> bool {
        let bytes = footprint(bytes);
        self.live_bytes += bytes;
        self.unchecked_bytes += bytes.max(LEAST_BYTES);
        if self.unchecked_bytes < CHECK_BYTES {
            return false;
        }
        // This also lets the exception allocate its message.
        self.unchecked_bytes = 0;
        let now = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        self.cpu_time = now.saturating_sub(*self.start.get_or_insert(now));
        self.is_over |= self.cpu_time > MAX_CPU_TIME || self.live_bytes > MAX_GRAMMAR_BYTES;
        self.is_over
    }
}

/// About the memory that `malloc` takes for `bytes`. It is capped, so that no sum overflows.
fn footprint(bytes: usize) -> usize {
    bytes.min(MAX_GRAMMAR_BYTES) + 24
}

/// The threads that are in the grammar's code. While there are none, an allocation does not look up
/// `USAGE`, which takes a call.
static LIMITED_THREADS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static USAGE: Cell<Option<Usage>> = const { Cell::new(None) };
    /// The grammar that this thread has applied last, which may since have been freed.
    pub static LAST_APPLIED: Cell<Raw> = const { Cell::new(std::ptr::null_mut()) };
}

/// Changes this thread's usage, if the thread is in the grammar's code.
fn with_usage<T>(change: impl FnOnce(&mut Usage) -> T) -> Option<T> {
    if LIMITED_THREADS.load(Relaxed) == 0 {
        return None;
    }
    let mut usage = USAGE.get()?;
    let result = change(&mut usage);
    USAGE.set(Some(usage));
    Some(result)
}

/// Runs `work`, and throws if that passes a limit.
fn limited<T>(work: impl FnOnce() -> T) -> T {
    struct Scope;
    impl Drop for Scope {
        fn drop(&mut self) {
            LIMITED_THREADS.fetch_sub(1, Relaxed);
            if USAGE
                .take()
                .is_some_and(|usage| usage.is_over || usage.cpu_time > SLOW_CALL)
            {
                driver().link.exchange();
            }
        }
    }

    LIMITED_THREADS.fetch_add(1, Relaxed);
    USAGE.set(Some(Usage::default()));
    let (result, usage) = {
        let _scope = Scope;
        (work(), USAGE.get())
    };
    // The parser catches every exception, and would report a mistake of syntax.
    if usage.is_some_and(|usage| usage.is_over) {
        throw();
    }
    result
}

/// Throws a `std::runtime_error`.
fn throw() -> ! {
    let message = format!(
        "{GRAMMAR_TOO_COMPLEX}: it takes over {} s or {} MiB at one step, as alternatives that begin alike and then nest can",
        MAX_CPU_TIME.as_secs(),
        MAX_GRAMMAR_BYTES >> 20
    );
    let message = CString::new(message).expect("it has no NUL");
    // SAFETY: that is the type of `std::__throw_runtime_error`, which copies the message.
    unsafe {
        call!(
            c"_ZSt21__throw_runtime_errorPKc" as fn(*const c_char) -> !,
            message.as_ptr()
        )
    }
}

/// `operator new`.
#[unsafe(export_name = "_Znwm")]
extern "C-unwind" fn new(bytes: usize) -> *mut c_void {
    if with_usage(|usage| usage.allocate(bytes)) == Some(true) {
        throw();
    }
    // SAFETY: always sound. glibc gives a pointer of its own for no bytes too, as C++ requires.
    let memory = unsafe { libc::malloc(bytes) };
    if memory.is_null() {
        // SAFETY: that is the type of `std::__throw_bad_alloc`.
        unsafe { call!(c"_ZSt17__throw_bad_allocv" as fn() -> !,) }
    }
    memory
}

/// `operator delete` with a size, which is the form that containers call.
///
/// # Safety
/// `memory` must be null, or from [`new`] and no longer in use.
#[unsafe(export_name = "_ZdlPvm")]
unsafe extern "C" fn delete(memory: *mut c_void, bytes: usize) {
    with_usage(|usage| usage.live_bytes = usage.live_bytes.saturating_sub(footprint(bytes)));
    // SAFETY: as the caller promises, so it is null or from `malloc`.
    unsafe { libc::free(memory) }
}

/// `llama_grammar_init_impl`, which parses a grammar and finds the parses of the empty text.
///
/// # Safety
/// As for llama.cpp's.
#[unsafe(export_name = "_Z23llama_grammar_init_implPK11llama_vocabPKcS3_bPS3_mPKim")]
unsafe extern "C-unwind" fn init(
    vocabulary: Raw,
    text: Raw,
    root: Raw,
    is_lazy: bool,
    patterns: Raw,
    n_patterns: usize,
    tokens: Raw,
    n_tokens: usize,
) -> Raw {
    // SAFETY: as the caller promises.
    limited(|| unsafe {
        call!(
            c"_Z23llama_grammar_init_implPK11llama_vocabPKcS3_bPS3_mPKim"
                as fn(Raw, Raw, Raw, bool, Raw, usize, Raw, usize) -> Raw,
            vocabulary,
            text,
            root,
            is_lazy,
            patterns,
            n_patterns,
            tokens,
            n_tokens
        )
    })
}

/// `llama_grammar_apply_impl`, which rejects the candidates that cannot come next.
///
/// # Safety
/// As for llama.cpp's.
#[unsafe(export_name = "_Z24llama_grammar_apply_implRK13llama_grammarP22llama_token_data_array")]
pub unsafe extern "C-unwind" fn apply(grammar: Raw, candidates: Raw) {
    LAST_APPLIED.set(grammar);
    // SAFETY: as the caller promises.
    limited(|| unsafe {
        call!(
            c"_Z24llama_grammar_apply_implRK13llama_grammarP22llama_token_data_array"
                as fn(Raw, Raw) -> (),
            grammar,
            candidates
        );
    });
}

/// `llama_grammar_accept_impl`, which advances every parse by a token.
///
/// # Safety
/// As for llama.cpp's.
#[unsafe(export_name = "_Z25llama_grammar_accept_implR13llama_grammari")]
unsafe extern "C-unwind" fn accept(grammar: Raw, token: i32) {
    // SAFETY: as the caller promises.
    limited(|| unsafe {
        call!(
            c"_Z25llama_grammar_accept_implR13llama_grammari" as fn(Raw, i32) -> (),
            grammar,
            token
        );
    });
}
