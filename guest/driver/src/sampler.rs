//! Calls to the functions of llama.cpp that the driver interposes, and the types of its samplers.

use std::ffi::c_void;

pub type Raw = *mut c_void;

/// `llama_token_data`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct TokenData {
    pub token: u32,
    pub logit_bits: u32,
    pub probability_bits: u32,
}

/// `llama_token_data_array`.
#[repr(C)]
pub struct TokenDataArray {
    pub data: *mut TokenData,
    pub size: usize,
    pub selected: i64,
    pub sorted: bool,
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
