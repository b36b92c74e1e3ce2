//! The guest's buffers, by handle, and the quotas on them.

mod contents;
mod placement;

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use check::{BufferInfo, Extent, Rule, View};
use control::turn::Resource;
use ggml_sys::Tensor;
use ggml_sys::backend::USAGE_ANY;
use kernels::Binding;
use weights::{Region, Weights, range};
use wire::message::{Address, Handle, MemoryInfo};

use crate::backend::{Backend, GgmlBuffer};
use crate::error::{AllocError, MAX_BUFFERS};
use crate::remote::{Remote, RemoteMemory, Span};
use crate::{Error, pack};

#[derive(Debug)]
struct Buffer {
    /// The hardware that the guest has asked for it on.
    resource: Resource,
    /// ggml's hint of what the buffer is for.
    usage: u32,
    allocation: Allocation,
}

#[derive(Debug)]
enum Allocation {
    Host {
        record: GgmlBuffer,
        region: Region,
    },
    File {
        record: GgmlBuffer,
        number: usize,
        weights: Rc<Weights>,
        range: Range<usize>,
    },
    Remote(RemoteMemory),
}

impl Buffer {
    fn size(&self) -> u64 {
        let size = match &self.allocation {
            Allocation::Host { region, .. } => region.bytes().len(),
            Allocation::File { range, .. } => range.len(),
            Allocation::Remote(memory) => memory.len(),
        };
        size as u64
    }

    /// Whether it takes the host's memory, in this process or in the executor.
    fn is_on_host(&self) -> bool {
        match self.allocation {
            Allocation::Host { .. } => true,
            Allocation::File { .. } => false,
            Allocation::Remote(_) => self.resource == Resource::Cpu,
        }
    }

    fn record(&self) -> Option<&GgmlBuffer> {
        match &self.allocation {
            Allocation::Host { record, .. } | Allocation::File { record, .. } => Some(record),
            Allocation::Remote(memory) => memory.record(),
        }
    }

    fn pointer(&self, extent: Extent) -> *mut u8 {
        let start = match &self.allocation {
            Allocation::Host { region, .. } => region.base(),
            Allocation::File { weights, range, .. } => {
                weights.region.base().wrapping_add(range.start)
            }
            Allocation::Remote(memory) => memory.whole().start(),
        };
        start.wrapping_add(range(extent).start)
    }

    fn apply_usage(&self) {
        if let Some(record) = self.record() {
            record.set_usage(self.usage);
        }
        // A KV cache has no usage. With huge pages, its first token would take one in each layer.
        if let Allocation::Host { region, .. } = &self.allocation
            && self.usage != USAGE_ANY
        {
            region.prefer_huge_pages();
        }
    }
}

#[derive(Debug)]
pub struct Buffers {
    table: HashMap<Handle, Buffer>,
    last_handle: u64,
    remote: Option<Remote>,
    cpu: Rc<Backend>,
    /// The quotas on the host's memory and on the GPU's.
    quotas: [u64; 2],
    moves: u64,
}

/// The description from which a buffer can be recreated.
#[derive(Debug)]
pub struct BufferSpec {
    pub handle: Handle,
    pub size: u64,
    pub usage: u32,
    pub resource: Resource,
    /// The number of the file that the buffer is a range of, and the range's offset.
    pub file: Option<(usize, u64)>,
}

impl Buffers {
    pub fn new(cpu: Rc<Backend>, remote: Option<Remote>, quotas: [u64; 2]) -> Self {
        Self {
            table: HashMap::new(),
            last_handle: 0,
            remote,
            cpu,
            quotas,
            moves: 0,
        }
    }

    fn remote_for(&self, resource: Resource) -> Option<&Remote> {
        self.remote.as_ref().filter(|it| it.resource == resource)
    }

    /// A quota, and what is left of it.
    fn quota(&self, resource: Resource) -> MemoryInfo {
        let counts = |it: &&Buffer| match resource {
            Resource::Cpu => it.is_on_host(),
            Resource::Gpu => {
                it.resource == resource && !matches!(it.allocation, Allocation::File { .. })
            }
        };
        let used: u64 = self.table.values().filter(counts).map(Buffer::size).sum();
        let total = self.quotas[resource as usize];
        MemoryInfo {
            free: total.saturating_sub(used),
            total,
        }
    }

    fn check_quota(&self, resource: Resource, size: u64) -> Result<(), AllocError> {
        let MemoryInfo { free, total: quota } = self.quota(resource);
        (size <= free)
            .then_some(())
            .ok_or(AllocError::Quota { size, quota })
    }

    pub fn memory(&self, resource: Resource) -> MemoryInfo {
        let quota = self.quota(resource);
        let real = self.remote_for(resource).and_then(|it| it.stream.memory());
        real.map_or(quota, |real| MemoryInfo {
            free: real.free.min(quota.free),
            total: real.total.min(quota.total),
        })
    }

    pub fn allocate(&mut self, resource: Resource, size: u64) -> Result<Handle, AllocError> {
        self.check_quota(resource, size)?;
        // The executor's last buffers are left for the undo log, and for a cache that is moved there.
        let has_room = self.in_executor().count() < executor::protocol::MAX_BUFFERS / 2;
        let allocation = match self.remote_for(resource).filter(|_| has_room) {
            Some(remote) => {
                let memory = remote.allocate(check::to_usize(size));
                Allocation::Remote(memory.ok_or(AllocError::remote(resource, size))?)
            }
            None => self.allocate_here(size, 0)?,
        };
        self.insert(resource, allocation)
    }

    /// Memory of this process, of which the host's quota has `counted` bytes already.
    fn allocate_here(&self, size: u64, counted: u64) -> Result<Allocation, AllocError> {
        self.check_quota(Resource::Cpu, size - counted)?;
        let region = Region::zeroed(check::to_usize(size));
        let region = region.map_err(|cause| AllocError::Host { size, cause })?;
        let record = self.cpu.wrap(&region);
        Ok(Allocation::Host { record, region })
    }

    /// Makes a buffer of part of a file, which has that number. `range` must lie in the file.
    pub fn map(
        &mut self,
        (resource, backend): (Resource, &Backend),
        (number, weights): (usize, Rc<Weights>),
        range: Range<usize>,
    ) -> Result<Handle, AllocError> {
        let record = backend.map(&weights.region, range.clone());
        let record = record.ok_or(AllocError::Map(range.len() as u64))?;
        self.insert(
            resource,
            Allocation::File {
                record,
                number,
                weights,
                range,
            },
        )
    }

    fn insert(&mut self, resource: Resource, allocation: Allocation) -> Result<Handle, AllocError> {
        if self.table.len() == MAX_BUFFERS {
            // The GPU may still be zeroing it.
            self.finish();
            return Err(AllocError::Count);
        }
        self.last_handle += 1;
        let buffer = Buffer {
            resource,
            usage: USAGE_ANY,
            allocation,
        };
        self.table.insert(Handle(self.last_handle), buffer);
        Ok(Handle(self.last_handle))
    }

    /// Describes all buffers, the oldest first.
    pub fn list(&self) -> Vec<BufferSpec> {
        let describe = |(&handle, buffer): (&Handle, &Buffer)| BufferSpec {
            handle,
            size: buffer.size(),
            usage: buffer.usage,
            resource: buffer.resource,
            file: match &buffer.allocation {
                Allocation::File { number, range, .. } => Some((*number, range.start as u64)),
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
        self.table
            .remove(&handle)
            .map(drop)
            .ok_or(Rule::Handle(handle.0))
    }

    /// Waits until the GPU or the executor, if there is one, has finished its queued work.
    pub fn finish(&mut self) {
        self.remote.iter_mut().for_each(Remote::finish);
    }

    /// Fails if the GPU has failed in any of its work.
    pub fn check(&self) -> Result<(), Error> {
        self.remote.iter().try_for_each(|it| it.stream.check())
    }

    pub fn remote(&mut self) -> Option<&mut Remote> {
        self.remote.as_mut()
    }

    pub fn record(&self, handle: Handle) -> Option<&GgmlBuffer> {
        self.table.get(&handle)?.record()
    }

    pub fn usage(&self, handle: Handle) -> u32 {
        self.table.get(&handle).map_or(USAGE_ANY, |it| it.usage)
    }

    pub fn set_usage(&mut self, handle: Handle, usage: u32) -> Result<(), Error> {
        let buffer = self.table.get_mut(&handle).ok_or(Rule::Handle(handle.0))?;
        buffer.usage = usage;
        buffer.apply_usage();
        match usage {
            USAGE_ANY => Ok(()),
            _ => self.move_to_device(handle),
        }
    }

    fn info(&self, handle: Handle) -> Option<BufferInfo> {
        let buffer = self.table.get(&handle)?;
        let (writable, page_offset) = match &buffer.allocation {
            Allocation::File { range, .. } => (false, range.start as u64 % 4096),
            _ => (true, 0),
        };
        Some(BufferInfo {
            size: buffer.size(),
            writable,
            page_offset,
        })
    }

    /// Describes a buffer, but only if that hardware can reach it.
    pub fn info_for(&self, resource: Resource, handle: Handle) -> Option<BufferInfo> {
        let is_there = self.table.get(&handle)?.resource == resource;
        self.info(handle).filter(|_| is_there)
    }

    /// The number of the file that an extent is of, and its offset there.
    pub fn in_file(&self, extent: Extent) -> Option<(usize, u64)> {
        match &self.table.get(&extent.buffer)?.allocation {
            Allocation::File { number, range, .. } => {
                Some((*number, range.start as u64 + extent.offset))
            }
            _ => None,
        }
    }

    /// The address of an extent, for the hardware that holds it.
    fn pointer(&self, extent: Extent) -> *mut u8 {
        self.table[&extent.buffer].pointer(extent)
    }

    pub fn extent(&self, address: Address, size: u64, write: bool) -> Result<Extent, Rule> {
        Extent::check(address, size, self.info(address.buffer), write)
    }

    /// The span of an extent, and whose memory that is. `None` for an extent in this process.
    pub fn remote_span(&mut self, extent: Extent) -> Option<(&mut Remote, Span)> {
        match &self.table.get(&extent.buffer)?.allocation {
            Allocation::Remote(memory) => Some((self.remote.as_mut()?, memory.span(range(extent)))),
            _ => None,
        }
    }

    /// Points `tensor` at its extent. A tensor without elements has none.
    pub fn bind(&self, resource: Resource, tensor: &mut Tensor, extent: Option<Extent>) {
        /// An address that is not mapped, and not null, which ggml takes for "unallocated".
        const NOWHERE: *mut u8 = std::ptr::without_provenance_mut(128);
        let record = match extent {
            Some(extent) => self.record(extent.buffer),
            None => self.remote_for(resource).and_then(Remote::placeholder),
        };
        tensor.buffer = record.map_or(std::ptr::null_mut(), GgmlBuffer::raw);
        tensor.data = extent.map_or(NOWHERE, |it| self.pointer(it)).cast();
    }

    /// The addresses at which our kernels find a view of the host's memory.
    pub fn binding(&self, view: &View) -> Binding {
        let buffer = &self.table[&view.extent.buffer];
        let packed = match &buffer.allocation {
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
        let Allocation::File { weights, range, .. } = &self.table[&extent.buffer].allocation else {
            return None;
        };
        pack::find(
            weights.pack.as_ref()?,
            backend,
            range.start as u64 + extent.offset,
            plain,
        )
    }
}
