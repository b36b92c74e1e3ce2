use std::ffi::CStr;
use std::ptr::null_mut;

pub fn text(name: &CStr) -> Option<String> {
    let bytes = read::<256>(name)?;
    Some(
        CStr::from_bytes_until_nul(&bytes)
            .ok()?
            .to_str()
            .ok()?
            .into(),
    )
}

/// An integer value. One of 32 bits fills the low half, as every Mac is little-endian.
pub fn number(name: &CStr) -> Option<u64> {
    read(name).map(u64::from_le_bytes)
}

/// The value's bytes, padded with zeros.
fn read<const N: usize>(name: &CStr) -> Option<[u8; N]> {
    let (mut value, mut length) = ([0; N], N);
    let out = value.as_mut_ptr().cast();
    // SAFETY: the name is a C string, at most `length` bytes are written, and nothing is set.
    let status = unsafe { libc::sysctlbyname(name.as_ptr(), out, &raw mut length, null_mut(), 0) };
    (status == 0).then_some(value)
}
