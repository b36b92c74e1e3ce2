//! The tables of functions that make a back end, from `ggml-backend-impl.h`.

use std::ffi::{c_char, c_int, c_void};

use crate::{Graph, Tensor};

pub const API_VERSION: c_int = 3;

pub type Status = c_int;
pub const STATUS_SUCCESS: Status = 0;

pub const DEVICE_TYPE_CPU: u32 = 0;
pub const DEVICE_TYPE_GPU: u32 = 1;

pub const USAGE_ANY: u32 = 0;
pub const USAGE_WEIGHTS: u32 = 1;
pub const USAGE_COMPUTE: u32 = 2;

/// An optional function that we neither give nor call.
pub type Unused = Option<unsafe extern "C" fn()>;

/// `struct ggml_backend_buffer_type_i`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct BufferTypeFns {
    pub get_name: Option<unsafe extern "C" fn(*mut BufferType) -> *const c_char>,
    pub alloc_buffer: Option<unsafe extern "C" fn(*mut BufferType, usize) -> *mut Buffer>,
    pub alloc_buffer_n: Unused,
    pub get_alignment: Option<unsafe extern "C" fn(*mut BufferType) -> usize>,
    pub get_max_size: Option<unsafe extern "C" fn(*mut BufferType) -> usize>,
    pub get_alloc_size: Option<unsafe extern "C" fn(*mut BufferType, *const Tensor) -> usize>,
    pub get_alloc_size_n: Unused,
    pub is_host: Unused,
}

/// `struct ggml_backend_buffer_type`.
#[derive(Debug)]
#[repr(C)]
pub struct BufferType {
    pub iface: BufferTypeFns,
    pub device: *mut Device,
    pub context: *mut c_void,
}

/// `struct ggml_backend_buffer_i`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct BufferFns {
    pub free_buffer: Option<unsafe extern "C" fn(*mut Buffer)>,
    pub get_base: Option<unsafe extern "C" fn(*mut Buffer) -> *mut c_void>,
    pub init_tensor: Option<unsafe extern "C" fn(*mut Buffer, *mut Tensor) -> Status>,
    pub memset_tensor: Option<unsafe extern "C" fn(*mut Buffer, *mut Tensor, u8, usize, usize)>,
    pub set_tensor:
        Option<unsafe extern "C" fn(*mut Buffer, *mut Tensor, *const c_void, usize, usize)>,
    pub get_tensor:
        Option<unsafe extern "C" fn(*mut Buffer, *const Tensor, *mut c_void, usize, usize)>,
    pub set_tensor_2d: Unused,
    pub get_tensor_2d: Unused,
    pub cpy_tensor: Option<unsafe extern "C" fn(*mut Buffer, *const Tensor, *mut Tensor) -> bool>,
    pub clear: Option<unsafe extern "C" fn(*mut Buffer, u8)>,
    pub reset: Unused,
    pub set_tensor_n: Unused,
    pub get_tensor_n: Unused,
    pub cpy_tensor_n: Unused,
}

/// `struct ggml_backend_buffer`.
#[derive(Debug)]
#[repr(C)]
pub struct Buffer {
    pub iface: BufferFns,
    pub buft: *mut BufferType,
    pub context: *mut c_void,
    pub size: usize,
    pub usage: u32,
}

/// `struct ggml_backend_graph_optimize_params`.
#[derive(Debug)]
#[repr(C)]
pub struct OptimizeParams {
    /// Keeps the first tensor allocated until the second has been computed.
    pub add_alloc_dep: Option<unsafe extern "C" fn(*mut c_void, *mut Tensor, *mut Tensor)>,
    pub user_data: *mut c_void,
}

/// `struct ggml_backend_i`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct BackendFns {
    pub get_name: Option<unsafe extern "C" fn(*mut Backend) -> *const c_char>,
    pub free: Option<unsafe extern "C" fn(*mut Backend)>,
    pub set_tensor_async:
        Option<unsafe extern "C" fn(*mut Backend, *mut Tensor, *const c_void, usize, usize)>,
    pub get_tensor_async:
        Option<unsafe extern "C" fn(*mut Backend, *const Tensor, *mut c_void, usize, usize)>,
    pub set_tensor_2d_async: Unused,
    pub get_tensor_2d_async: Unused,
    pub cpy_tensor_async: Option<
        unsafe extern "C" fn(*mut Backend, *mut Backend, *const Tensor, *mut Tensor) -> bool,
    >,
    pub synchronize: Option<unsafe extern "C" fn(*mut Backend)>,
    pub graph_plan_create: Unused,
    pub graph_plan_free: Unused,
    pub graph_plan_update: Unused,
    pub graph_plan_compute: Unused,
    pub graph_compute: Option<unsafe extern "C" fn(*mut Backend, *mut Graph) -> Status>,
    pub event_record: Unused,
    pub event_wait: Unused,
    pub graph_optimize: Option<unsafe extern "C" fn(*mut Backend, *mut Graph, *mut OptimizeParams)>,
}

/// `struct ggml_backend`.
#[derive(Debug)]
#[repr(C)]
pub struct Backend {
    pub guid: *const [u8; 16],
    pub iface: BackendFns,
    pub device: *mut Device,
    pub context: *mut c_void,
}

/// `struct ggml_backend_dev_caps`.
#[derive(Debug)]
#[repr(C)]
pub struct DeviceCaps {
    pub r#async: bool,
    pub host_buffer: bool,
    pub buffer_from_host_ptr: bool,
    pub events: bool,
    pub mmap_support: bool,
}

/// `struct ggml_backend_dev_props`.
#[derive(Debug)]
#[repr(C)]
pub struct DeviceProps {
    pub name: *const c_char,
    pub description: *const c_char,
    pub memory_free: usize,
    pub memory_total: usize,
    pub r#type: u32,
    pub device_id: *const c_char,
    pub caps: DeviceCaps,
}

/// `struct ggml_backend_device_i`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct DeviceFns {
    pub get_name: Option<unsafe extern "C" fn(*mut Device) -> *const c_char>,
    pub get_description: Option<unsafe extern "C" fn(*mut Device) -> *const c_char>,
    pub get_memory: Option<unsafe extern "C" fn(*mut Device, *mut usize, *mut usize)>,
    pub get_type: Option<unsafe extern "C" fn(*mut Device) -> u32>,
    pub get_props: Option<unsafe extern "C" fn(*mut Device, *mut DeviceProps)>,
    pub init_backend: Option<unsafe extern "C" fn(*mut Device, *const c_char) -> *mut Backend>,
    pub get_buffer_type: Option<unsafe extern "C" fn(*mut Device) -> *mut BufferType>,
    pub get_host_buffer_type: Option<unsafe extern "C" fn(*mut Device) -> *mut BufferType>,
    pub buffer_from_host_ptr:
        Option<unsafe extern "C" fn(*mut Device, *mut c_void, usize, usize) -> *mut Buffer>,
    pub supports_op: Option<unsafe extern "C" fn(*mut Device, *const Tensor) -> bool>,
    pub supports_buft: Option<unsafe extern "C" fn(*mut Device, *mut BufferType) -> bool>,
    pub offload_op: Option<unsafe extern "C" fn(*mut Device, *const Tensor) -> bool>,
    pub event_new: Unused,
    pub event_free: Unused,
    pub event_synchronize: Unused,
}

/// `struct ggml_backend_device`.
#[derive(Debug)]
#[repr(C)]
pub struct Device {
    pub iface: DeviceFns,
    pub reg: *mut Registry,
    pub context: *mut c_void,
}

/// `struct ggml_backend_reg_i`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct RegistryFns {
    pub get_name: Option<unsafe extern "C" fn(*mut Registry) -> *const c_char>,
    pub get_device_count: Option<unsafe extern "C" fn(*mut Registry) -> usize>,
    pub get_device: Option<unsafe extern "C" fn(*mut Registry, usize) -> *mut Device>,
    pub get_proc_address: Option<unsafe extern "C" fn(*mut Registry, *const c_char) -> *mut c_void>,
}

/// `struct ggml_backend_feature`. A list of them ends with a null name.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Feature {
    pub name: *const c_char,
    pub value: *const c_char,
}

pub type GetFeatures = unsafe extern "C" fn(*mut Registry) -> *const Feature;
pub const GET_FEATURES: &std::ffi::CStr = c"ggml_backend_get_features";

/// `struct ggml_backend_reg`.
#[derive(Debug)]
#[repr(C)]
pub struct Registry {
    pub api_version: c_int,
    pub iface: RegistryFns,
    pub context: *mut c_void,
}
