//! The guest's buffers, by handle, and the quotas on them.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use check::{BufferInfo, Extent, Rule, View};
use control::turn::Resource;
use ggml_sys::Tensor;
use ggml_sys::backend::USAGE_ANY;
use kernels::Binding;
use wire::message::{Address, Handle, MemoryInfo};

use crate::Error;
use crate::backend::{Backend, GgmlBuffer};
use crate::gpu::{Gpu, GpuMemory, GpuSpan};
use crate::region::{Region, range};
use crate::weights::Weights;

/// The most buffers of one guest. A model needs about a dozen.
pub const MAX_BUFFERS: usize = 4096;

#[derive(Debug)]
enum Allocation {
    Host {
        record: GgmlBuffer,
        region: Region,
    },
    File {
        record: GgmlBuffer,
        weights: Rc<Weights>,
        range: Range<usize>,
    },
    Gpu(GpuMemory),
}

impl Allocation {
    fn in_host(backend: &Backend, len: usize) -> std::io::Result<Self> {
        let region = Region::zeroed(len)?;
        let record = backend.wrap(&region);
        Ok(Self::Host { record, region })
    }

    fn record(&self) -> Option<&GgmlBuffer> {
        match self {
            Self::Host { record, .. } | Self::File { record, .. } => Some(record),
            Self::Gpu(memory) => memory.record(),
        }
    }

    fn resource(&self) -> Resource {
        match self {
            Self::Host { .. } | Self::File { .. } => Resource::Cpu,
            Self::Gpu(_) => Resource::Gpu,
        }
    }

    fn pointer(&self, extent: Extent) -> *mut u8 {
        let start = match self {
            Self::Host { region, .. } => region.base(),
            Self::File { weights, range, .. } => weights.region.base().wrapping_add(range.start),
            Self::Gpu(memory) => memory.base(),
        };
        start.wrapping_add(range(extent).start)
    }
}

#[derive(Debug)]
pub struct Buffers {
    table: HashMap<Handle, Allocation>,
    /// ggml's hint of what a buffer is for, where the guest has given one.
    usages: HashMap<Handle, u32>,
    last_handle: u64,
    gpu: Option<Gpu>,
    /// The quotas on the host's memory and on the GPU's, with what is left of each.
    quotas: [MemoryInfo; 2],
}

/// The description from which a buffer can be recreated.
#[derive(Debug)]
pub struct BufferSpec {
    pub handle: Handle,
    pub size: u64,
    pub usage: u32,
    pub resource: Resource,
    /// The file that the buffer is a range of, and the range's offset.
    pub file: Option<(Rc<Weights>, u64)>,
}

impl BufferSpec {
    pub fn start(&self) -> Address {
        Address {
            buffer: self.handle,
            offset: 0,
        }
    }
}

/// A failed allocation. This is the one refusal that a guest survives, as ggml expects.
#[derive(Debug, thiserror::Error)]
pub enum AllocError {
    #[error("the guest has its quota of {MAX_BUFFERS} buffers")]
    Count,
    #[error(
        "{size} more bytes are past the quota of {quota} on device memory; lower --ctx or raise --device-memory"
    )]
    Quota { size: u64, quota: u64 },
    #[error("the host has no {size} bytes for the device: {cause}")]
    Host { size: u64, cause: std::io::Error },
    #[error(
        "the GPU is out of memory for {0} more bytes; lower --ctx, stop another VM, or set --device-memory to leave more of the model on the CPU"
    )]
    Gpu(u64),
}

impl Buffers {
    pub fn new(host_quota: u64, gpu: Option<Gpu>, gpu_quota: u64) -> Self {
        Self {
            table: HashMap::new(),
            usages: HashMap::new(),
            last_handle: 0,
            gpu,
            quotas: [host_quota, gpu_quota].map(|total| MemoryInfo { free: total, total }),
        }
    }

    /// Zeroed buffers in the host's memory, with the handles and sizes of the wanted ones. They count
    /// in full against the process's own limit, and not against the guest's quota.
    pub fn empty_copies(
        &self,
        cpu: &Backend,
        is_wanted: impl Fn(Handle) -> bool,
    ) -> Result<Self, Error> {
        let mut copies = Self::new(0, None, 0);
        for buffer in self.list().iter().filter(|it| is_wanted(it.handle)) {
            let copy = Allocation::in_host(cpu, check::to_usize(buffer.size));
            let copy = copy.map_err(Error::io("make room on the host for a graph of the GPU's"))?;
            copies.table.insert(buffer.handle, copy);
        }
        Ok(copies)
    }

    fn gpu_for(&self, resource: Resource) -> Option<&Gpu> {
        self.gpu.as_ref().filter(|_| resource == Resource::Gpu)
    }

    pub fn memory(&self, resource: Resource) -> MemoryInfo {
        let Some(gpu) = self.gpu_for(resource) else {
            return self.quotas[0];
        };
        let (real, quota) = (gpu.stream.memory(), self.quotas[1]);
        MemoryInfo {
            free: real.free.min(quota.free),
            total: real.total.min(quota.total),
        }
    }

    pub fn allocate(
        &mut self,
        resource: Resource,
        cpu: &Backend,
        size: u64,
    ) -> Result<Handle, AllocError> {
        let side = usize::from(resource == Resource::Gpu);
        let MemoryInfo { free, total: quota } = self.quotas[side];
        let len = usize::try_from(size).ok().filter(|_| size <= free);
        let len = len.ok_or(AllocError::Quota { size, quota })?;
        let handle = self.insert(match self.gpu_for(resource) {
            Some(gpu) => Allocation::Gpu(gpu.allocate(len).ok_or(AllocError::Gpu(size))?),
            None => {
                Allocation::in_host(cpu, len).map_err(|cause| AllocError::Host { size, cause })?
            }
        })?;
        self.quotas[side].free -= size;
        Ok(handle)
    }

    /// Makes a buffer of part of a file. `range` must lie in the file, and `backend` be the CPU's.
    pub fn map(
        &mut self,
        backend: &Backend,
        weights: &Rc<Weights>,
        range: Range<usize>,
    ) -> Result<Handle, AllocError> {
        self.insert(Allocation::File {
            record: backend.wrap(&weights.region),
            weights: Rc::clone(weights),
            range,
        })
    }

    fn insert(&mut self, buffer: Allocation) -> Result<Handle, AllocError> {
        if self.table.len() == MAX_BUFFERS {
            // The GPU may still be zeroing it.
            self.finish();
            return Err(AllocError::Count);
        }
        self.last_handle += 1;
        self.table.insert(Handle(self.last_handle), buffer);
        Ok(Handle(self.last_handle))
    }

    /// Describes all buffers, the oldest first.
    pub fn list(&self) -> Vec<BufferSpec> {
        let describe = |(&handle, buffer): (&Handle, &Allocation)| BufferSpec {
            handle,
            size: self.info(handle).map_or(0, |info| info.size),
            usage: self.usage(handle),
            resource: buffer.resource(),
            file: match buffer {
                Allocation::File { weights, range, .. } => {
                    Some((Rc::clone(weights), range.start as u64))
                }
                _ => None,
            },
        };
        let mut list: Vec<_> = self.table.iter().map(describe).collect();
        list.sort_by_key(|buffer| buffer.handle.0);
        list
    }

    pub fn last_handle(&self) -> Handle {
        Handle(self.last_handle)
    }

    /// Marks the handles up to `last` as used. No handle is ever used twice.
    pub fn skip_to(&mut self, last: Handle) -> Result<(), Error> {
        if !(self.last_handle..u64::MAX / 2).contains(&last.0) {
            return Err(Error::Saved);
        }
        self.last_handle = last.0;
        Ok(())
    }

    /// Frees a buffer. The caller first drops every graph that uses it.
    pub fn free(&mut self, handle: Handle) -> Result<(), Rule> {
        self.finish();
        self.usages.remove(&handle);
        match self.table.remove(&handle).ok_or(Rule::Handle(handle.0))? {
            Allocation::Host { region, .. } => self.quotas[0].free += region.len() as u64,
            Allocation::Gpu(memory) => self.quotas[1].free += memory.len() as u64,
            Allocation::File { .. } => {}
        }
        Ok(())
    }

    /// Waits until the GPU, if there is one, has finished its queued work.
    pub fn finish(&mut self) {
        self.gpu.iter_mut().for_each(Gpu::finish);
    }

    pub fn gpu(&mut self) -> Option<&mut Gpu> {
        self.gpu.as_mut()
    }

    pub fn record(&self, handle: Handle) -> Option<&GgmlBuffer> {
        self.table.get(&handle)?.record()
    }

    pub fn usage(&self, handle: Handle) -> u32 {
        self.usages.get(&handle).copied().unwrap_or(USAGE_ANY)
    }

    pub fn set_usage(&mut self, handle: Handle, usage: u32) -> Result<(), Rule> {
        let buffer = self.table.get(&handle).ok_or(Rule::Handle(handle.0))?;
        if let Some(record) = buffer.record() {
            record.set_usage(usage);
        }
        // A KV cache has no usage. With huge pages, its first token would take one in each layer.
        if let Allocation::Host { region, .. } = buffer
            && usage != USAGE_ANY
        {
            region.prefer_huge_pages();
        }
        self.usages.insert(handle, usage);
        Ok(())
    }

    fn info(&self, handle: Handle) -> Option<BufferInfo> {
        let (size, writable, page_offset) = match self.table.get(&handle)? {
            Allocation::Host { region, .. } => (region.len(), true, 0),
            Allocation::File { range, .. } => (range.len(), false, range.start % 4096),
            Allocation::Gpu(memory) => (memory.len(), true, 0),
        };
        Some(BufferInfo {
            size: size as u64,
            writable,
            page_offset: page_offset as u64,
        })
    }

    /// Describes a buffer, but only if that hardware can reach it.
    pub fn info_for(&self, resource: Resource, handle: Handle) -> Option<BufferInfo> {
        let is_there = self.table.get(&handle)?.resource() == resource;
        self.info(handle).filter(|_| is_there)
    }

    /// The address of an extent, for the hardware that holds it.
    pub fn pointer(&self, extent: Extent) -> *mut u8 {
        self.table[&extent.buffer].pointer(extent)
    }

    pub fn extent(&self, address: Address, size: u64, write: bool) -> Result<Extent, Rule> {
        Extent::check(address, size, self.info(address.buffer), write)
    }

    /// The GPU and the span of an extent. `None` for an extent in the host's memory.
    pub fn on_gpu(&mut self, extent: Extent) -> Option<(&mut Gpu, GpuSpan)> {
        match self.table.get(&extent.buffer)? {
            Allocation::Gpu(memory) => Some((self.gpu.as_mut()?, memory.span(range(extent)))),
            _ => None,
        }
    }

    /// # Panics
    /// If the extent's buffer has been freed.
    pub fn bytes(&mut self, extent: Extent) -> Cow<'_, [u8]> {
        let all = match &self.table[&extent.buffer] {
            Allocation::Host { region, .. } => region.bytes(),
            Allocation::File { weights, range, .. } => &weights.region.bytes()[range.clone()],
            Allocation::Gpu(memory) => {
                let gpu = self.gpu.as_mut().expect("a buffer is on the GPU");
                return gpu.read(memory.span(range(extent)));
            }
        };
        all[range(extent)].into()
    }

    pub fn read(&mut self, from: Address, size: u64) -> Result<Cow<'_, [u8]>, Rule> {
        Ok(self.bytes(self.extent(from, size, false)?))
    }

    pub fn write(&mut self, to: Address, bytes: &[u8]) -> Result<(), Rule> {
        let extent = self.extent(to, bytes.len() as u64, true)?;
        match self.on_gpu(extent) {
            Some((gpu, span)) => gpu.write(span, bytes),
            None => self.region(extent)?.bytes_mut()[range(extent)].copy_from_slice(bytes),
        }
        Ok(())
    }

    /// Has `produce` write `size` bytes: in place, or for a GPU into a copy.
    pub fn write_with<T>(
        &mut self,
        to: Address,
        size: usize,
        produce: impl FnOnce(&mut [u8]) -> T,
    ) -> Result<T, Rule> {
        let extent = self.extent(to, size as u64, true)?;
        let Some((gpu, span)) = self.on_gpu(extent) else {
            return Ok(produce(
                &mut self.region(extent)?.bytes_mut()[range(extent)],
            ));
        };
        let mut bytes = vec![0; size];
        let produced = produce(&mut bytes);
        gpu.write(span, &bytes);
        Ok(produced)
    }

    /// The parts of a buffer's `range` that may hold anything but zeros.
    pub fn touched(&self, handle: Handle, range: Range<u64>) -> Vec<Range<u64>> {
        let Some(Allocation::Host { region, .. }) = self.table.get(&handle) else {
            return vec![range];
        };
        let clip =
            |run: Range<usize>| range.start.max(run.start as u64)..range.end.min(run.end as u64);
        let runs = platform::touched_pages(region.bytes()).into_iter();
        runs.map(clip).filter(|run| !run.is_empty()).collect()
    }

    pub fn fill(&mut self, to: Address, size: u64, value: u8) -> Result<(), Error> {
        let extent = self.extent(to, size, true)?;
        if let Some((gpu, span)) = self.on_gpu(extent) {
            gpu.fill(span, value);
            return Ok(());
        }
        let region = self.region(extent)?;
        if value == 0 && size == region.len() as u64 {
            return region.clear().map_err(Error::io("clear a buffer"));
        }
        region.bytes_mut()[range(extent)].fill(value);
        Ok(())
    }

    pub fn copy(&mut self, from: Address, to: Address, size: u64) -> Result<(), Rule> {
        let source = self.extent(from, size, false)?;
        let target = self.extent(to, size, true)?;
        let span = self.on_gpu(source).map(|(_, span)| span);
        match (span, self.on_gpu(target)) {
            (Some(from), Some((gpu, to))) => gpu.copy(from, to),
            (None, None) => {
                let [from, to] = [source, target].map(|at| self.pointer(at));
                // SAFETY: both ranges are checked, the second is writable, and `copy` allows an overlap.
                unsafe { std::ptr::copy(from, to, range(target).len()) };
            }
            _ => {
                let bytes = self.bytes(source).into_owned();
                self.write(to, &bytes)?;
            }
        }
        Ok(())
    }

    fn region(&mut self, extent: Extent) -> Result<&mut Region, Rule> {
        match self.table.get_mut(&extent.buffer) {
            Some(Allocation::Host { region, .. }) => Ok(region),
            _ => Err(Rule::ReadOnly),
        }
    }

    /// Points `tensor` at its extent. A tensor without elements has none.
    pub fn bind(&self, resource: Resource, tensor: &mut Tensor, extent: Option<Extent>) {
        /// An address that is not mapped, and not null, which ggml takes for "unallocated".
        const NOWHERE: *mut u8 = std::ptr::without_provenance_mut(128);
        let record = match extent {
            Some(extent) => self.record(extent.buffer),
            None => self.gpu_for(resource).and_then(Gpu::placeholder),
        };
        tensor.buffer = record.map_or(std::ptr::null_mut(), GgmlBuffer::raw);
        tensor.data = extent.map_or(NOWHERE, |it| self.pointer(it)).cast();
    }

    /// The addresses at which our kernels find a view of the host's memory.
    pub fn binding(&self, view: &View) -> Binding {
        let buffer = &self.table[&view.extent.buffer];
        let packed = match buffer {
            Allocation::File { weights, range, .. } => {
                weights.strips(range.start as u64 + view.extent.offset, &view.layout)
            }
            _ => None,
        };
        Binding {
            data: buffer.pointer(view.extent),
            packed: packed.map(std::ptr::from_ref),
        }
    }

    /// The repacked copy of `plain`, if `extent` is in a file that has such a copy.
    pub fn repacked(&self, backend: &Backend, extent: Extent, plain: &Tensor) -> Option<Tensor> {
        let Allocation::File { weights, range, .. } = &self.table[&extent.buffer] else {
            return None;
        };
        weights.repacked(backend, range.start as u64 + extent.offset, plain)
    }
}
