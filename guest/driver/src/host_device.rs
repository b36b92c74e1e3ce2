//! The driver's record of one of the host's devices, which is the context of ggml's device.

use std::ffi::{CString, c_char};

use ggml_sys::backend::{BufferType, Device};
use wire::message::DeviceInfo;

pub struct HostDevice {
    pub number: u64,
    pub name: CString,
    pub info: DeviceInfo,
    pub buffer_type: *mut BufferType,
}

impl HostDevice {
    /// # Safety
    /// `device` must be one of ours.
    pub unsafe fn of(device: *mut Device) -> &'static Self {
        // SAFETY: the registry made the device and its record, and frees neither.
        unsafe { &*(*device).context.cast() }
    }
}

pub unsafe extern "C" fn name(device: *mut Device) -> *const c_char {
    // SAFETY: ggml's contract.
    unsafe { HostDevice::of(device) }.name.as_ptr()
}

pub unsafe extern "C" fn buffer_type(device: *mut Device) -> *mut BufferType {
    // SAFETY: ggml's contract.
    unsafe { HostDevice::of(device) }.buffer_type
}
