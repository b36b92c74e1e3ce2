//! Buffers. Their bytes are on the host: here a buffer is a handle, and a base address from which
//! ggml counts offsets and through which nothing ever reads.

use std::ffi::{c_char, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::LazyLock;

use ggml_sys::Tensor;
use ggml_sys::backend::{
    Buffer, BufferFns, BufferType, BufferTypeFns, Device, STATUS_SUCCESS, Status, USAGE_ANY,
    USAGE_WEIGHTS,
};
use wire::message::{
    Address, Allocate, CopyBytes, DeviceInfo, Fill, Free, Handle, Load, MapFile, SetUsage,
};

use crate::host_device::{self, HostDevice};
use crate::slots::Slots;
use crate::{Driver, driver, from_ggml, mapping, query};

/// A base address that no CPU can read, so a stray access faults instead of reading garbage.
const NOWHERE: usize = 1 << 62;

struct Context {
    handle: Handle,
    base: *mut c_void,
    /// The usage that the device was last told.
    usage: u32,
}

pub fn type_fns(info: &DeviceInfo) -> BufferTypeFns {
    BufferTypeFns {
        get_name: Some(type_name),
        alloc_buffer: Some(allocate),
        get_alignment: Some(alignment),
        get_max_size: Some(max_size),
        get_alloc_size: (info.pads_tensors != 0).then_some(query::alloc_size),
        ..BufferTypeFns::default()
    }
}

/// The device address of `tensor`, or `Address::NONE` if it is in no buffer of ours.
///
/// # Safety
/// The tensor's buffer, if any, must be alive.
pub unsafe fn address(tensor: &Tensor) -> Address {
    // SAFETY: as the caller promises.
    match unsafe { context(tensor.buffer) } {
        Some(context) => Address {
            buffer: context.handle,
            offset: tensor.data.addr().wrapping_sub(context.base.addr()) as u64,
        },
        None => Address::NONE,
    }
}

/// # Safety
/// `buffer` must be null or alive, and the result must not be kept past ggml's call.
unsafe fn context<'a>(buffer: *mut Buffer) -> Option<&'a mut Context> {
    // SAFETY: as the caller promises; and a buffer that is freed by our function has our context.
    unsafe {
        let buffer = buffer.as_ref()?;
        let ours = std::ptr::fn_addr_eq(
            buffer.iface.free_buffer?,
            free as unsafe extern "C" fn(*mut Buffer),
        );
        ours.then(|| &mut *buffer.context.cast())
    }
}

/// Has ggml make a buffer, since ggml frees it with C++'s `delete`.
///
/// # Safety
/// `buffer_type` must be ours.
unsafe fn new_buffer(
    buffer_type: *mut BufferType,
    handle: Handle,
    base: *mut c_void,
    size: usize,
) -> *mut Buffer {
    type Init = unsafe extern "C" fn(*mut BufferType, BufferFns, *mut c_void, usize) -> *mut Buffer;
    // SAFETY: that is the function's type in the pinned ggml.
    static INIT: LazyLock<Init> =
        LazyLock::new(|| unsafe { from_ggml(c"ggml_backend_buffer_init") });
    if handle == Handle::NONE {
        return null_mut();
    }
    let fns = BufferFns {
        free_buffer: Some(free),
        get_base: Some(get_base),
        init_tensor: Some(init_tensor),
        memset_tensor: Some(memset_tensor),
        set_tensor: Some(set_tensor),
        get_tensor: Some(get_tensor),
        cpy_tensor: Some(copy_tensor),
        clear: Some(clear),
        ..BufferFns::default()
    };
    let context = Box::into_raw(Box::new(Context {
        handle,
        base,
        usage: USAGE_ANY,
    }));
    // SAFETY: the function only stores its arguments.
    unsafe { INIT(buffer_type, fns, context.cast(), size) }
}

unsafe extern "C" fn allocate(buffer_type: *mut BufferType, size: usize) -> *mut Buffer {
    // SAFETY: ggml's contract.
    unsafe {
        let device = HostDevice::of((*buffer_type).device).number;
        let handle = driver().link.ask(
            &Allocate {
                device,
                size: size as u64,
            },
            &[],
        );
        new_buffer(buffer_type, handle, without_provenance_mut(NOWHERE), size)
    }
}

/// Makes a buffer of guest memory. For a range of the model's mapping, the host maps the same range
/// of the same file, so the weights never enter the guest. Any other memory is uploaded.
pub unsafe extern "C" fn from_host_pointer(
    device: *mut Device,
    data: *mut c_void,
    size: usize,
    _: usize,
) -> *mut Buffer {
    // SAFETY: ggml's contract, by which `size` bytes at `data` are readable.
    unsafe {
        let number = HostDevice::of(device).number;
        let link = &mut driver().link;
        let handle = if let Some((file, offset)) = mapping::find(data.addr(), size) {
            link.ask(
                &MapFile {
                    device: number,
                    file,
                    offset,
                    size: size as u64,
                },
                &[],
            )
        } else {
            let buffer = link.ask(
                &Allocate {
                    device: number,
                    size: size as u64,
                },
                &[],
            );
            if buffer != Handle::NONE {
                link.write(
                    Address { buffer, offset: 0 },
                    std::slice::from_raw_parts(data.cast(), size),
                );
            }
            buffer
        };
        new_buffer(host_device::buffer_type(device), handle, data, size)
    }
}

unsafe extern "C" fn type_name(buffer_type: *mut BufferType) -> *const c_char {
    // SAFETY: ggml's contract.
    unsafe { host_device::name((*buffer_type).device) }
}

unsafe extern "C" fn alignment(buffer_type: *mut BufferType) -> usize {
    // SAFETY: ggml's contract.
    unsafe { HostDevice::of((*buffer_type).device) }
        .info
        .alignment
        .try_into()
        .unwrap_or(usize::MAX)
}

unsafe extern "C" fn max_size(buffer_type: *mut BufferType) -> usize {
    // SAFETY: ggml's contract.
    unsafe { HostDevice::of((*buffer_type).device) }
        .info
        .max_buffer_size
        .try_into()
        .unwrap_or(usize::MAX)
}

unsafe extern "C" fn free(buffer: *mut Buffer) {
    // SAFETY: `new_buffer` boxed the context, and ggml frees a buffer once.
    let context = unsafe { Box::from_raw((*buffer).context.cast::<Context>()) };
    let mut driver = driver();
    driver.link.queue(
        &Free {
            buffer: context.handle,
        },
        &[],
    );
    // The device drops the graphs that use the buffer. Frees are rare, so we forget all graphs.
    driver.slots = Slots::default();
}

unsafe extern "C" fn get_base(buffer: *mut Buffer) -> *mut c_void {
    // SAFETY: ggml's contract.
    unsafe { context(buffer) }.map_or(null_mut(), |context| context.base)
}

/// Sends the buffer's usage if it has changed. ggml sets it without telling the back end, so we
/// look whenever ggml places or loads a tensor.
unsafe extern "C" fn init_tensor(buffer: *mut Buffer, _: *mut Tensor) -> Status {
    // SAFETY: ggml's contract.
    if let (usage, Some(context)) = unsafe { ((*buffer).usage, context(buffer)) }
        && context.usage != usage
    {
        context.usage = usage;
        driver().link.queue(
            &SetUsage {
                buffer: context.handle,
                usage: usage.into(),
            },
            &[],
        );
    }
    STATUS_SUCCESS
}

unsafe extern "C" fn memset_tensor(
    _: *mut Buffer,
    tensor: *mut Tensor,
    value: u8,
    offset: usize,
    size: usize,
) {
    // SAFETY: ggml's contract.
    let to = unsafe { address(&*tensor) }.plus(offset);
    driver().link.queue(
        &Fill {
            to,
            size: size as u64,
            value: value.into(),
        },
        &[],
    );
}

unsafe extern "C" fn clear(buffer: *mut Buffer, value: u8) {
    // SAFETY: ggml's contract.
    if let (size, Some(context)) = unsafe { ((*buffer).size, context(buffer)) } {
        let to = Address {
            buffer: context.handle,
            offset: 0,
        };
        driver().link.queue(
            &Fill {
                to,
                size: size as u64,
                value: value.into(),
            },
            &[],
        );
    }
}

/// Writes a tensor, for buffers and back ends alike. The bytes are copied at once, so none waits.
pub unsafe extern "C" fn set_tensor<T>(
    _: *mut T,
    tensor: *mut Tensor,
    data: *const c_void,
    offset: usize,
    size: usize,
) {
    if size == 0 {
        return;
    }
    // SAFETY: ggml's contract, by which `size` bytes at `data` are readable.
    unsafe {
        let (buffer, to) = ((*tensor).buffer, address(&*tensor).plus(offset));
        if (*buffer).usage == USAGE_WEIGHTS {
            init_tensor(buffer, tensor);
            if let Some((file, offset)) = mapping::find(data.addr(), size) {
                let load = Load {
                    to,
                    file,
                    offset,
                    size: size as u64,
                };
                return driver().link.queue(&load, &[]);
            }
        }
        let Driver { link, image, .. } = &mut *driver();
        if !image
            .as_mut()
            .is_some_and(|image| image.divert(to, data.addr(), size))
        {
            link.write(to, std::slice::from_raw_parts(data.cast(), size));
        }
    }
}

unsafe extern "C" fn get_tensor(
    _: *mut Buffer,
    tensor: *const Tensor,
    data: *mut c_void,
    offset: usize,
    size: usize,
) {
    let Driver { link, image, .. } = &mut *driver();
    // SAFETY: ggml's contract.
    let from = unsafe { address(&*tensor) }.plus(offset);
    if image
        .as_mut()
        .is_some_and(|image| image.divert(from, data.addr(), size))
    {
        return;
    }
    // SAFETY: ggml's contract, by which `size` bytes at `data` are ours until we return.
    unsafe { link.read_later(from, data.cast(), size) };
    link.wait();
}

unsafe extern "C" fn copy_tensor(_: *mut Buffer, from: *const Tensor, to: *mut Tensor) -> bool {
    // SAFETY: ggml's contract.
    let (size, from, to) = unsafe { ((*from).span(), address(&*from), address(&*to)) };
    let Some(size) = size.filter(|_| from.buffer != Handle::NONE) else {
        return false;
    };
    driver().link.queue(&CopyBytes { from, to, size }, &[]);
    true
}
