//! The guest's buffers, by handle, and the quotas on them.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use check::{BufferInfo, Extent, Rule, View};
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
    fn record(&self) -> &GgmlBuffer {
        match self {
            Self::Host { record, .. } | Self::File { record, .. } => record,
            Self::Gpu(memory) => &memory.record,
        }
    }

    fn pointer(&self, extent: Extent) -> *mut u8 {
        let start = match self {
            Self::Host { region, .. } => region.base(),
            Self::File { weights, range, .. } => weights.region.base().wrapping_add(range.start),
            Self::Gpu(memory) => memory.record.base(),
        };
        start.wrapping_add(range(extent).start)
    }
}

#[derive(Debug)]
pub struct Buffers {
    table: HashMap<Handle, Allocation>,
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
    pub is_on_gpu: bool,
    /// The file that the buffer is a range of, and the range's offset.
    pub file: Option<(Rc<Weights>, u64)>,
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
            last_handle: 0,
            gpu,
            quotas: [host_quota, gpu_quota].map(|total| MemoryInfo { free: total, total }),
        }
    }

    pub fn memory(&self, backend: &Backend) -> MemoryInfo {
        let quota = self.quotas[usize::from(backend.is_gpu())];
        if !backend.is_gpu() {
            return quota;
        }
        let real = backend.memory();
        MemoryInfo {
            free: real.free.min(quota.free),
            total: real.total.min(quota.total),
        }
    }

    pub fn allocate(&mut self, backend: &Backend, size: u64) -> Result<Handle, AllocError> {
        let side = usize::from(backend.is_gpu());
        let MemoryInfo { free, total: quota } = self.quotas[side];
        let len = usize::try_from(size).ok().filter(|_| size <= free);
        let len = len.ok_or(AllocError::Quota { size, quota })?;
        let handle = self.insert(if backend.is_gpu() {
            Allocation::Gpu(GpuMemory::new(backend, len).ok_or(AllocError::Gpu(size))?)
        } else {
            let region = Region::zeroed(len).map_err(|cause| AllocError::Host { size, cause })?;
            Allocation::Host {
                record: backend.wrap(&region),
                region,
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
            usage: buffer.record().usage(),
            is_on_gpu: matches!(buffer, Allocation::Gpu(_)),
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
        self.table.get(&handle).map(Allocation::record)
    }

    pub fn set_usage(&mut self, handle: Handle, usage: u32) -> Result<(), Rule> {
        match self.table.get_mut(&handle).ok_or(Rule::Handle(handle.0))? {
            Allocation::Host { record, region } => {
                record.set_usage(usage);
                // A KV cache has no usage. With huge pages, its first token would take one in each layer.
                if usage != USAGE_ANY {
                    region.prefer_huge_pages();
                }
            }
            Allocation::File { record, .. } => record.set_usage(usage),
            Allocation::Gpu(memory) => memory.record.set_usage(usage),
        }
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

    /// Describes a buffer, but only if the kernels of `backend` can reach it.
    pub fn info_for(&self, backend: &Backend, handle: Handle) -> Option<BufferInfo> {
        let on_gpu = matches!(self.table.get(&handle)?, Allocation::Gpu(_));
        self.info(handle).filter(|_| on_gpu == backend.is_gpu())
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
                let [from, to] = [source, target].map(|at| self.table[&at.buffer].pointer(at));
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
    pub fn bind(&self, backend: &Backend, tensor: &mut Tensor, extent: Option<Extent>) {
        /// An address that is not mapped, and not null, which ggml takes for "unallocated".
        const NOWHERE: usize = 128;
        if let Some(extent) = extent {
            let buffer = &self.table[&extent.buffer];
            (tensor.buffer, tensor.data) = (buffer.record().raw(), buffer.pointer(extent).cast());
            return;
        }
        tensor.data = std::ptr::without_provenance_mut(NOWHERE);
        if let Some(gpu) = self.gpu.as_ref().filter(|_| backend.is_gpu()) {
            tensor.buffer = gpu.placeholder().raw();
        }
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
