//! The registry through which ggml finds the devices: one for each that the host offers.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{LazyLock, OnceLock};

use ggml_sys::backend::{
    API_VERSION, BufferType, DEVICE_TYPE_GPU, Device, DeviceCaps, DeviceFns, DeviceProps, Feature,
    GET_FEATURES, GetFeatures, Registry, RegistryFns,
};
use wire::boot::DEVICE_PREFIX;
use wire::message::{DeviceInfo, Hello, MemoryInfo, QueryMemory, VERSION, Welcome};

use crate::host_device::{HostDevice, buffer_type, name};
use crate::{backend, buffer, driver, query};

pub fn get() -> *mut Registry {
    static REGISTRY: LazyLock<AtomicPtr<Registry>> = LazyLock::new(|| AtomicPtr::new(register()));
    REGISTRY.load(Ordering::Relaxed)
}

/// Leaks an object that ggml keeps until the process ends.
fn leak<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

fn register() -> *mut Registry {
    let welcome: Welcome = driver().link.ask(
        &Hello {
            version: VERSION.into(),
        },
        &[],
    );
    let iface = RegistryFns {
        get_name: Some(registry_name),
        get_device_count: Some(device_count),
        get_device: Some(device),
        get_proc_address: Some(function),
    };
    let registry = leak(Registry {
        api_version: API_VERSION,
        iface,
        context: null_mut(),
    });
    let devices: Vec<_> = (0..welcome.count)
        .zip(welcome.devices)
        .map(|(number, info)| new_device(registry, number, info))
        .collect();
    // SAFETY: the registry was made above, and nothing else uses it yet.
    unsafe { (*registry).context = leak(devices).cast() };
    registry
}

fn new_device(reg: *mut Registry, number: u64, info: DeviceInfo) -> *mut Device {
    let iface = DeviceFns {
        get_name: Some(name),
        get_description: Some(description),
        get_memory: Some(memory),
        get_type: Some(device_type),
        get_props: Some(props),
        init_backend: Some(backend::init),
        get_buffer_type: Some(buffer_type),
        buffer_from_host_ptr: Some(buffer::from_host_pointer),
        supports_op: Some(query::supports_op),
        supports_buft: Some(supports_buffer_type),
        ..DeviceFns::default()
    };
    let device = leak(Device {
        iface,
        reg,
        context: null_mut(),
    });
    let buffer_type = leak(BufferType {
        iface: buffer::type_fns(&info),
        device,
        context: null_mut(),
    });
    let name = CString::new(format!("{DEVICE_PREFIX}{number}")).expect("it holds no zero");
    // SAFETY: the device was made above, and nothing else uses it yet.
    unsafe {
        (*device).context = leak(HostDevice {
            number,
            name,
            info,
            buffer_type,
        })
        .cast()
    };
    device
}

/// # Safety
/// `registry` must be ours.
unsafe fn devices(registry: *mut Registry) -> &'static [*mut Device] {
    // SAFETY: `register` put the list there, and it is never freed.
    unsafe { &*(*registry).context.cast::<Vec<*mut Device>>() }
}

/// The name of the GPU's back end and then its features; nothing if there is no GPU.
///
/// # Safety
/// `registry` must be ours.
unsafe fn feature_names(registry: *mut Registry) -> impl Iterator<Item = *const c_char> {
    // SAFETY: as the caller promises, and a registry of ours lists only our devices.
    let first = unsafe { HostDevice::of(devices(registry)[0]) };
    let names = first.info.feature_names.split_inclusive(|&byte| byte == 0);
    names.map_while(|name| {
        let name = CStr::from_bytes_with_nul(name).ok()?;
        (!name.is_empty()).then_some(name.as_ptr())
    })
}

unsafe extern "C" fn registry_name(registry: *mut Registry) -> *const c_char {
    // SAFETY: ggml's contract.
    let gpu = unsafe { feature_names(registry) }.next();
    gpu.unwrap_or(c"nearmetal".as_ptr())
}

unsafe extern "C" fn function(_: *mut Registry, name: *const c_char) -> *mut c_void {
    // SAFETY: ggml's contract.
    if unsafe { CStr::from_ptr(name) } == GET_FEATURES {
        features as GetFeatures as *mut c_void
    } else {
        null_mut()
    }
}

unsafe extern "C" fn features(registry: *mut Registry) -> *const Feature {
    static LIST: OnceLock<AtomicPtr<Feature>> = OnceLock::new();
    let list = LIST.get_or_init(|| {
        // SAFETY: ggml's contract.
        let names = unsafe { feature_names(registry) }.skip(1).chain([null()]);
        let value = c"1".as_ptr();
        let list = Vec::from_iter(names.map(|name| Feature { name, value }));
        list.leak().as_mut_ptr().into()
    });
    list.load(Ordering::Relaxed)
}

unsafe extern "C" fn device_count(registry: *mut Registry) -> usize {
    // SAFETY: ggml's contract.
    unsafe { devices(registry) }.len()
}

unsafe extern "C" fn device(registry: *mut Registry, index: usize) -> *mut Device {
    // SAFETY: ggml's contract.
    unsafe { devices(registry)[index] }
}

unsafe extern "C" fn description(device: *mut Device) -> *const c_char {
    // SAFETY: ggml's contract.
    let text = &unsafe { HostDevice::of(device) }.info.description;
    CStr::from_bytes_until_nul(text)
        .unwrap_or_default()
        .as_ptr()
}

unsafe extern "C" fn memory(device: *mut Device, free: *mut usize, total: *mut usize) {
    let size = |bytes: u64| bytes.try_into().unwrap_or(usize::MAX);
    // SAFETY: ggml's contract.
    unsafe {
        let memory: MemoryInfo = driver().link.ask(
            &QueryMemory {
                device: HostDevice::of(device).number,
            },
            &[],
        );
        (*free, *total) = (size(memory.free), size(memory.total));
    }
}

/// Always a GPU, whatever the host computes on: llama.cpp hands whole layers only to a GPU.
extern "C" fn device_type(_: *mut Device) -> u32 {
    DEVICE_TYPE_GPU
}

unsafe extern "C" fn props(device: *mut Device, props: *mut DeviceProps) {
    let caps = DeviceCaps {
        r#async: true,
        host_buffer: false,
        // SAFETY: ggml's contract.
        buffer_from_host_ptr: unsafe { HostDevice::of(device) }.info.maps_files != 0,
        events: false,
        mmap_support: true,
    };
    let (mut memory_free, mut memory_total) = (0, 0);
    // SAFETY: ggml's contract.
    unsafe {
        memory(device, &raw mut memory_free, &raw mut memory_total);
        props.write(DeviceProps {
            name: name(device),
            description: description(device),
            memory_free,
            memory_total,
            r#type: device_type(device),
            device_id: null(),
            caps,
        });
    }
}

unsafe extern "C" fn supports_buffer_type(device: *mut Device, candidate: *mut BufferType) -> bool {
    // SAFETY: ggml's contract.
    candidate == unsafe { buffer_type(device) }
}
