//! The ggml back end that does the computing.

mod buffer;

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::path::Path;
use std::ptr::null;

use control::turn::Resource;
use ggml_sys::backend::{self as sys, BufferType, OptimizeParams, STATUS_SUCCESS};
use ggml_sys::{Graph, Tensor};
use wire::message::{DeviceInfo, MemoryInfo};

use crate::{Error, Ggml};
pub use buffer::{GgmlBuffer, Repacking};
use weights::Region;

/// Calls a function that every back end must have.
macro_rules! call {
    ($object:expr, $function:ident $(, $argument:expr)*) => {
        (*$object).iface.$function.expect(concat!("ggml requires ", stringify!($function)))($object $(, $argument)*)
    };
}
pub(crate) use call;

/// Padding after each of a GPU's buffers, as kernels read up to 512 elements past a quantised row.
pub const SLACK: usize = 4096;

#[derive(Debug)]
pub struct Backend {
    ggml: Ggml,
    device: *mut sys::Device,
    pub stream: *mut sys::Backend,
    plain: *mut BufferType,
    /// The layouts into which this CPU's kernels want weights rearranged, best first.
    repackings: Vec<Repacking>,
    /// On a CPU: the most threads, and the function that sets the thread count.
    threads: Option<(u16, SetThreads)>,
    /// On a GPU that computes from the host's memory: the size of the largest tensor in a mapped file.
    largest_mapped: Option<usize>,
}

type SetThreads = unsafe extern "C" fn(*mut sys::Backend, c_int);

impl Backend {
    pub fn cpu(ggml: Ggml, threads: u16) -> Self {
        // SAFETY: `ggml.cpu` is a live device, and these are the types of its named functions.
        unsafe {
            let stream = call!(ggml.cpu, init_backend, null());
            let named = |name: &CStr| call!((*ggml.cpu).reg, get_proc_address, name.as_ptr());
            let set_threads: Option<SetThreads> =
                std::mem::transmute(named(c"ggml_backend_set_n_threads"));
            let extra_types: Option<
                unsafe extern "C" fn(*mut sys::Device) -> *const *mut BufferType,
            > = std::mem::transmute(named(c"ggml_backend_dev_get_extra_bufts"));
            let set_threads = set_threads.expect("a CPU has threads");
            set_threads(stream, threads.into());
            let list = extra_types.expect("a CPU lists its layouts")(ggml.cpu);
            let types = (0..)
                .map(|index| *list.add(index))
                .take_while(|r#type| !r#type.is_null());
            let repackings = types
                .map(|r#type| Repacking(GgmlBuffer::own(ggml, call!(r#type, alloc_buffer, 64))))
                .collect();
            Self {
                ggml,
                device: ggml.cpu,
                stream,
                plain: call!(ggml.cpu, get_buffer_type),
                repackings,
                threads: Some((threads, set_threads)),
                largest_mapped: None,
            }
        }
    }

    /// Makes a CPU use ggml's reference kernels. The other kernels are chosen by the batch size and
    /// the thread count, and each rounds in its own way.
    pub fn use_reference_kernels(&self) {
        const NAME: &CStr = c"ggml_backend_cpu_set_use_ref";
        assert!(!self.is_gpu());
        // SAFETY: the device is alive, that is the function's type, and no graph is running.
        unsafe {
            let set: Option<unsafe extern "C" fn(*mut sys::Backend, bool)> =
                std::mem::transmute(call!((*self.device).reg, get_proc_address, NAME.as_ptr()));
            set.expect("a CPU has reference kernels")(self.stream, true);
        }
    }

    /// Caps the thread count for the graphs that follow.
    pub fn limit_threads(&self, most: u16) {
        if let Some((own, set)) = self.threads {
            // SAFETY: the function came with this stream, and no graph is running on it.
            unsafe { set(self.stream, most.clamp(1, own).into()) };
        }
    }

    pub fn gpu(ggml: Ggml, library: &Path, largest_tensor_bytes: u64) -> Result<Self, Error> {
        let device = ggml.gpu(library)?;
        // SAFETY: the device is alive.
        let stream = unsafe { call!(device, init_backend, null()) };
        if stream.is_null() {
            return Err(Error::NoGpu(library.into()));
        }
        let mut props = MaybeUninit::<sys::DeviceProps>::zeroed();
        // SAFETY: the device is alive, and zeros are valid for any property that it leaves out.
        let (plain, caps) = unsafe {
            call!(device, get_props, props.as_mut_ptr());
            (call!(device, get_buffer_type), props.assume_init().caps)
        };
        Ok(Self {
            ggml,
            device,
            stream,
            plain,
            repackings: Vec::new(),
            threads: None,
            largest_mapped: (caps.buffer_from_host_ptr)
                .then(|| check::to_usize(largest_tensor_bytes)),
        })
    }

    pub fn is_gpu(&self) -> bool {
        self.device != self.ggml.cpu
    }

    /// Whether it is a GPU that computes from the host's memory. Of ggml's back ends, that is Metal.
    pub fn is_unified(&self) -> bool {
        self.largest_mapped.is_some()
    }

    pub fn resource(&self) -> Resource {
        if self.is_gpu() {
            Resource::Gpu
        } else {
            Resource::Cpu
        }
    }

    /// The device's name, as llama.cpp's `--device` takes it.
    pub fn name(&self) -> &CStr {
        // SAFETY: the device is alive, and keeps its name.
        unsafe { CStr::from_ptr(call!(self.device, get_name)) }
    }

    pub fn description(&self) -> &CStr {
        // SAFETY: the device is alive, and keeps its description.
        unsafe { CStr::from_ptr(call!(self.device, get_description)) }
    }

    pub fn memory(&self) -> MemoryInfo {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the device is alive, and only writes the two figures.
        unsafe { call!(self.device, get_memory, &raw mut free, &raw mut total) };
        MemoryInfo {
            free: free as u64,
            total: total as u64,
        }
    }

    /// Allocates the device's own memory, without clearing it.
    pub fn allocate(&self, size: usize) -> Option<GgmlBuffer> {
        // SAFETY: the buffer type is alive.
        GgmlBuffer::of(self.ggml, unsafe { call!(self.plain, alloc_buffer, size) })
    }

    /// Allocates host memory that the device can reach without the CPU, or failing that any.
    pub fn allocate_pinned(&self, size: usize) -> Option<GgmlBuffer> {
        // SAFETY: both devices, and their buffer types, are alive.
        GgmlBuffer::of(self.ggml, unsafe {
            let pinned = (*self.device).iface.get_host_buffer_type;
            let r#type = pinned
                .map(|get| get(self.device))
                .filter(|r#type| !r#type.is_null())
                .unwrap_or_else(|| call!(self.ggml.cpu, get_buffer_type));
            call!(r#type, alloc_buffer, size)
        })
    }

    pub fn info(&self) -> DeviceInfo {
        // SAFETY: the buffer type and the stream are alive.
        unsafe {
            DeviceInfo {
                description: padded(self.description().to_bytes()),
                feature_names: padded(&self.feature_names()),
                alignment: call!(self.plain, get_alignment) as u64,
                max_buffer_size: (self.max_buffer_size())
                    .map_or(usize::MAX, |size| size.saturating_sub(SLACK))
                    as u64,
                pads_tensors: (*self.plain).iface.get_alloc_size.is_some().into(),
                optimizes: (*self.stream).iface.graph_optimize.is_some().into(),
                maps_files: (!self.is_gpu() || self.is_unified()).into(),
            }
        }
    }

    fn max_buffer_size(&self) -> Option<usize> {
        // SAFETY: the buffer type is alive.
        unsafe { (*self.plain).iface.get_max_size.map(|get| get(self.plain)) }
    }

    /// A GPU back end's name and features, by which llama.cpp's tests know its tolerances and gaps.
    fn feature_names(&self) -> Vec<u8> {
        let mut names = Vec::new();
        if !self.is_gpu() {
            return names;
        }
        // SAFETY: the registry is alive and keeps its strings, and that is the function's type.
        unsafe {
            let registry = (*self.device).reg;
            names.extend(CStr::from_ptr(call!(registry, get_name)).to_bytes_with_nul());
            let lookup = (*registry).iface.get_proc_address;
            let get: Option<sys::GetFeatures> = lookup.and_then(|lookup| {
                std::mem::transmute::<*mut c_void, _>(lookup(registry, sys::GET_FEATURES.as_ptr()))
            });
            let mut feature = get.map_or(null(), |get| get(registry));
            while !feature.is_null() && !(*feature).name.is_null() {
                if CStr::from_ptr((*feature).value) == c"1" {
                    names.extend(CStr::from_ptr((*feature).name).to_bytes_with_nul());
                }
                feature = feature.add(1);
            }
        }
        names
    }

    pub fn repackings(&self) -> &[Repacking] {
        &self.repackings
    }

    /// Describes `region` to ggml, which neither touches nor frees it.
    pub fn wrap(&self, region: &Region) -> GgmlBuffer {
        // SAFETY: the device is alive, and a region is aligned to a page.
        GgmlBuffer::own(self.ggml, unsafe {
            call!(
                self.ggml.cpu,
                buffer_from_host_ptr,
                region.base().cast(),
                region.bytes().len(),
                0
            )
        })
    }

    /// Lets this hardware read `range` of a mapped file in place. `None` if a GPU cannot.
    ///
    /// Metal keeps all of the range in memory. It covers a range that is past its limit on a buffer with
    /// several, which overlap by the largest tensor, and it does not check that they fit in its table.
    pub fn map(&self, file: &Region, range: Range<usize>) -> Option<GgmlBuffer> {
        const MAX_PARTS: usize = 64;
        /// More than Metal adds to a range or to an overlap, as it rounds them to pages.
        const ROUNDING: usize = 64 << 10;
        let Some(largest) = self.largest_mapped else {
            return Some(self.wrap(file));
        };
        let (bytes, limit) = (&file.bytes()[range], self.max_buffer_size()?);
        let step = limit.saturating_sub(largest).saturating_sub(ROUNDING);
        if bytes.len() + ROUNDING > limit.max(step.saturating_mul(MAX_PARTS)) {
            return None;
        }
        let start = bytes.as_ptr().cast_mut().cast();
        // SAFETY: the device is alive, and the pages around `bytes` are mapped. The checker lets no graph
        // write to a file.
        unsafe {
            let raw = call!(
                self.device,
                buffer_from_host_ptr,
                start,
                bytes.len(),
                largest
            );
            let record = GgmlBuffer::of(self.ggml, raw)?;
            // Metal returns a failure as a record without a context, which it would crash on freeing.
            if (*raw).context.is_null() {
                (*raw).iface.free_buffer = None;
                return None;
            }
            Some(record)
        }
    }

    /// Whether a tensor of `size` bytes can be read from a mapped file. Metal would compute without one
    /// that lies in none of its buffers, and report success.
    pub fn can_read_mapped(&self, size: u64) -> bool {
        (self.largest_mapped).is_none_or(|largest| size <= largest as u64)
    }

    /// # Safety
    /// `node` must have the operands that its op needs, alive.
    pub unsafe fn supports(&self, node: *const Tensor) -> bool {
        // SAFETY: as the caller promises. No data is read.
        unsafe { call!(self.device, supports_op, node) }
    }

    /// # Safety
    /// As for [`Self::supports`].
    pub unsafe fn alloc_size(&self, tensor: *const Tensor) -> u64 {
        // SAFETY: as the caller promises.
        unsafe { alloc_size(self.plain, tensor) }
    }

    /// Lets the back end reorder the nodes. Returns which tensors must outlive which nodes.
    ///
    /// # Safety
    /// The graph's tensors must be alive, and have the operands that their ops need.
    pub unsafe fn optimize(&self, graph: &mut Graph) -> Vec<[*mut Tensor; 2]> {
        unsafe extern "C" fn add(list: *mut c_void, tensor: *mut Tensor, until: *mut Tensor) {
            // SAFETY: this is the list below, which outlives the call.
            unsafe { (*list.cast::<Vec<[*mut Tensor; 2]>>()).push([tensor, until]) }
        }
        let mut list = Vec::new();
        let mut params = OptimizeParams {
            add_alloc_dep: Some(add),
            user_data: (&raw mut list).cast(),
        };
        // SAFETY: as the caller promises. No data is read.
        unsafe {
            if let Some(optimize) = (*self.stream).iface.graph_optimize {
                optimize(self.stream, graph, &raw mut params);
            }
        }
        list
    }

    /// Runs a graph. On the CPU this returns when the graph has finished, and on a GPU at once.
    ///
    /// # Safety
    /// `graph` must be a slice of a checked graph whose buffers are alive and whose indices have
    /// passed, and no reference into those buffers may exist.
    pub unsafe fn compute(&self, graph: &mut Graph) -> Result<(), Error> {
        // Metal looks for a failure only as it is waited for, and only in the latest graph. From then on
        // it refuses every graph.
        if self.is_unified() {
            self.synchronize();
        }
        // SAFETY: as the caller promises.
        match unsafe { call!(self.stream, graph_compute, graph) } {
            STATUS_SUCCESS => Ok(()),
            _ if self.is_unified() => Err(Error::GpuFailed),
            status => Err(Error::Compute(status)),
        }
    }

    /// Waits for all that has been sent to a GPU.
    pub fn synchronize(&self) {
        // SAFETY: the stream is alive.
        unsafe { call!(self.stream, synchronize) }
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        // SAFETY: we made the stream, and nothing uses it after this.
        unsafe { call!(self.stream, free) }
    }
}

/// `text` padded with zeros, and truncated if need be so that it ends with a zero.
pub fn padded<const N: usize>(text: &[u8]) -> [u8; N] {
    let (mut field, len) = ([0; N], text.len().min(N - 1));
    field[..len].copy_from_slice(&text[..len]);
    field
}

/// # Safety
/// `type` and `tensor` must be alive.
unsafe fn alloc_size(r#type: *mut BufferType, tensor: *const Tensor) -> u64 {
    // SAFETY: as the caller promises.
    unsafe {
        match (*r#type).iface.get_alloc_size {
            Some(get) => get(r#type, tensor) as u64,
            None => (*tensor).span().expect("its type was checked"),
        }
    }
}
