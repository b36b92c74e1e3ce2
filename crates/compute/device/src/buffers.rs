//! The guest's buffers, by handle, and the quotas on them.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use check::{BufferInfo, Place, Rule, View};
use ggml_sys::Tensor;
use kernels::Binding;
use wire::message::{Address, Handle, Memory};

use crate::Error;
use crate::backend::{self, Backend};
use crate::card::{self, Card, Span};
use crate::region::Region;
use crate::weights::Weights;

/// A model needs about a dozen.
pub const MAX_BUFFERS: usize = 4096;

#[derive(Debug)]
enum Buffer {
    Own {
        record: backend::Buffer,
        region: Region,
    },
    File {
        record: backend::Buffer,
        weights: Rc<Weights>,
        range: Range<usize>,
    },
    Card(card::Memory),
}

impl Buffer {
    fn record(&self) -> &backend::Buffer {
        match self {
            Self::Own { record, .. } | Self::File { record, .. } => record,
            Self::Card(memory) => &memory.record,
        }
    }

    fn pointer(&self, place: Place) -> *mut u8 {
        let start = match self {
            Self::Own { region, .. } => region.base(),
            Self::File { weights, range, .. } => weights.region.base().wrapping_add(range.start),
            Self::Card(memory) => memory.record.base(),
        };
        start.wrapping_add(range(place).start)
    }
}

#[derive(Debug)]
pub struct Buffers {
    table: HashMap<Handle, Buffer>,
    last_handle: u64,
    card: Option<Card>,
    /// What is left of the quotas on the host's memory and on the card's.
    quotas: [Memory; 2],
}

/// What it takes to make a buffer again.
#[derive(Debug)]
pub struct Listed {
    pub handle: Handle,
    pub size: u64,
    pub usage: u32,
    pub is_on_card: bool,
    /// The file that it is a range of, and where that starts.
    pub file: Option<(Rc<Weights>, u64)>,
}

/// Why there is no new buffer. This is the one refusal that a guest survives, as ggml expects to.
#[derive(Debug, thiserror::Error)]
pub enum NoRoom {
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
    Card(u64),
}

impl Buffers {
    pub fn new(host_quota: u64, card: Option<Card>, card_quota: u64) -> Self {
        Self {
            table: HashMap::new(),
            last_handle: 0,
            card,
            quotas: [host_quota, card_quota].map(|total| Memory { free: total, total }),
        }
    }

    pub fn memory(&self, backend: &Backend) -> Memory {
        let quota = self.quotas[usize::from(backend.is_card())];
        if !backend.is_card() {
            return quota;
        }
        let real = backend.memory();
        Memory {
            free: real.free.min(quota.free),
            total: real.total.min(quota.total),
        }
    }

    pub fn allocate(&mut self, backend: &Backend, size: u64) -> Result<Handle, NoRoom> {
        let side = usize::from(backend.is_card());
        let Memory { free, total: quota } = self.quotas[side];
        let len = usize::try_from(size).ok().filter(|_| size <= free);
        let len = len.ok_or(NoRoom::Quota { size, quota })?;
        let handle = self.insert(if backend.is_card() {
            Buffer::Card(card::Memory::new(backend, len).ok_or(NoRoom::Card(size))?)
        } else {
            let region = Region::zeroed(len).map_err(|cause| NoRoom::Host { size, cause })?;
            Buffer::Own {
                record: backend.wrap(&region),
                region,
            }
        })?;
        self.quotas[side].free -= size;
        Ok(handle)
    }

    /// `range` must lie in the file, and `backend` be the CPU's.
    pub fn map(
        &mut self,
        backend: &Backend,
        weights: &Rc<Weights>,
        range: Range<usize>,
    ) -> Result<Handle, NoRoom> {
        self.insert(Buffer::File {
            record: backend.wrap(&weights.region),
            weights: Rc::clone(weights),
            range,
        })
    }

    fn insert(&mut self, buffer: Buffer) -> Result<Handle, NoRoom> {
        if self.table.len() == MAX_BUFFERS {
            return Err(NoRoom::Count);
        }
        self.last_handle += 1;
        self.table.insert(Handle(self.last_handle), buffer);
        Ok(Handle(self.last_handle))
    }

    /// The oldest first.
    pub fn list(&self) -> Vec<Listed> {
        let describe = |(&handle, buffer): (&Handle, &Buffer)| Listed {
            handle,
            size: self.info(handle).map_or(0, |info| info.size),
            usage: buffer.record().usage(),
            is_on_card: matches!(buffer, Buffer::Card(_)),
            file: match buffer {
                Buffer::File { weights, range, .. } => {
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

    /// Counts the handles up to `last` as used. None is ever used twice.
    pub fn skip_to(&mut self, last: Handle) -> Result<(), Error> {
        if !(self.last_handle..u64::MAX / 2).contains(&last.0) {
            return Err(Error::Saved);
        }
        self.last_handle = last.0;
        Ok(())
    }

    /// The caller first drops every graph that uses it.
    pub fn free(&mut self, handle: Handle) -> Result<(), Rule> {
        self.finish();
        match self.table.remove(&handle).ok_or(Rule::Handle(handle.0))? {
            Buffer::Own { region, .. } => self.quotas[0].free += region.len() as u64,
            Buffer::Card(memory) => self.quotas[1].free += memory.len() as u64,
            Buffer::File { .. } => {}
        }
        Ok(())
    }

    /// Waits until the card, if there is one, has done all that it was sent.
    pub fn finish(&mut self) {
        self.card.iter_mut().for_each(Card::finish);
    }

    pub fn card(&mut self) -> Option<&mut Card> {
        self.card.as_mut()
    }

    pub fn record(&self, handle: Handle) -> Option<&backend::Buffer> {
        self.table.get(&handle).map(Buffer::record)
    }

    pub fn set_usage(&mut self, handle: Handle, usage: u32) -> Result<(), Rule> {
        match self.table.get_mut(&handle).ok_or(Rule::Handle(handle.0))? {
            Buffer::Own { record, .. } | Buffer::File { record, .. } => record.set_usage(usage),
            Buffer::Card(memory) => memory.record.set_usage(usage),
        }
        Ok(())
    }

    fn info(&self, handle: Handle) -> Option<BufferInfo> {
        let (size, writable, skew) = match self.table.get(&handle)? {
            Buffer::Own { region, .. } => (region.len(), true, 0),
            Buffer::File { range, .. } => (range.len(), false, range.start % 4096),
            Buffer::Card(memory) => (memory.len(), true, 0),
        };
        Some(BufferInfo {
            size: size as u64,
            writable,
            skew: skew as u64,
        })
    }

    /// A back end knows only the buffers that its kernels can reach.
    pub fn info_for(&self, backend: &Backend, handle: Handle) -> Option<BufferInfo> {
        let on_card = matches!(self.table.get(&handle)?, Buffer::Card(_));
        self.info(handle).filter(|_| on_card == backend.is_card())
    }

    pub fn place(&self, address: Address, size: u64, write: bool) -> Result<Place, Rule> {
        Place::check(address, size, self.info(address.buffer), write)
    }

    /// `None` for a place in the host's memory.
    pub fn on_card(&mut self, place: Place) -> Option<(&mut Card, Span)> {
        match self.table.get(&place.buffer)? {
            Buffer::Card(memory) => Some((self.card.as_mut()?, memory.span(range(place)))),
            _ => None,
        }
    }

    /// # Panics
    /// If its buffer has been freed.
    pub fn bytes(&mut self, place: Place) -> Cow<'_, [u8]> {
        let all = match &self.table[&place.buffer] {
            Buffer::Own { region, .. } => region.bytes(),
            Buffer::File { weights, range, .. } => &weights.region.bytes()[range.clone()],
            Buffer::Card(memory) => {
                let card = self.card.as_mut().expect("a buffer is on it");
                return card.read(memory.span(range(place)));
            }
        };
        all[range(place)].into()
    }

    pub fn read(&mut self, from: Address, size: u64) -> Result<Cow<'_, [u8]>, Rule> {
        Ok(self.bytes(self.place(from, size, false)?))
    }

    pub fn write(&mut self, to: Address, bytes: &[u8]) -> Result<(), Rule> {
        let place = self.place(to, bytes.len() as u64, true)?;
        match self.on_card(place) {
            Some((card, span)) => card.write(span, bytes),
            None => self.region(place)?.bytes_mut()[range(place)].copy_from_slice(bytes),
        }
        Ok(())
    }

    pub fn fill(&mut self, to: Address, size: u64, value: u8) -> Result<(), Error> {
        let place = self.place(to, size, true)?;
        if let Some((card, span)) = self.on_card(place) {
            card.fill(span, value);
            return Ok(());
        }
        let region = self.region(place)?;
        if value == 0 && size == region.len() as u64 {
            return region.clear().map_err(Error::io("clear a buffer"));
        }
        region.bytes_mut()[range(place)].fill(value);
        Ok(())
    }

    pub fn copy(&mut self, from: Address, to: Address, size: u64) -> Result<(), Rule> {
        let (source, target) = (self.place(from, size, false)?, self.place(to, size, true)?);
        let span = self.on_card(source).map(|(_, span)| span);
        match (span, self.on_card(target)) {
            (Some(from), Some((card, to))) => card.copy(from, to),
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

    fn region(&mut self, place: Place) -> Result<&mut Region, Rule> {
        match self.table.get_mut(&place.buffer) {
            Some(Buffer::Own { region, .. }) => Ok(region),
            _ => Err(Rule::ReadOnly),
        }
    }

    /// Points `tensor` at its place. One without elements has none.
    pub fn bind(&self, backend: &Backend, tensor: &mut Tensor, place: Option<Place>) {
        /// Not null, which ggml takes for "unallocated", and not mapped.
        const NOWHERE: usize = 128;
        if let Some(place) = place {
            let buffer = &self.table[&place.buffer];
            (tensor.buffer, tensor.data) = (buffer.record().raw(), buffer.pointer(place).cast());
            return;
        }
        tensor.data = std::ptr::without_provenance_mut(NOWHERE);
        if let Some(card) = self.card.as_ref().filter(|_| backend.is_card()) {
            tensor.buffer = card.nothing().raw();
        }
    }

    /// Where our kernels find a view of the host's memory.
    pub fn binding(&self, view: &View) -> Binding {
        let buffer = &self.table[&view.place.buffer];
        let packed = match buffer {
            Buffer::File { weights, range, .. } => {
                weights.strips(range.start as u64 + view.place.offset, &view.layout)
            }
            _ => None,
        };
        Binding {
            data: buffer.pointer(view.place),
            packed: packed.map(std::ptr::from_ref),
        }
    }

    /// The repacked copy of `plain`, if it is at `place` in a file that has one.
    pub fn repacked(&self, backend: &Backend, place: Place, plain: &Tensor) -> Option<Tensor> {
        let Buffer::File { weights, range, .. } = &self.table[&place.buffer] else {
            return None;
        };
        weights.repacked(backend, range.start as u64 + place.offset, plain)
    }
}

pub fn range(place: Place) -> Range<usize> {
    let index = |bytes: u64| usize::try_from(bytes).expect("a place lies in memory");
    index(place.offset)..index(place.end())
}
