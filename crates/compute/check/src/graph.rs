//! An outline with a place in memory for each tensor, cut into slices.

use ggml_sys::Op;
use wire::message::{self, Address, Handle};

use crate::{BufferInfo, Outline, Place, Refusal, Role, Rule, Slice, Tensor, View, slice};

/// The smallest page of any host. Memory is readable in whole pages.
const PAGE: u64 = 4096;

/// A graph that is safe to run, slice by slice, for as long as its buffers live.
#[derive(Debug)]
pub struct Graph {
    outline: Outline,
    places: Vec<Option<Place>>,
    slices: Vec<Slice>,
}

impl Graph {
    /// Writable buffers must share no memory with any other buffer.
    pub fn check(
        raw: &[message::Tensor],
        buffers: impl Fn(Handle) -> Option<BufferInfo>,
    ) -> Result<Self, Refusal> {
        let outline = Outline::check(raw)?;
        let mut memory = Memory {
            buffers,
            places: Vec::with_capacity(raw.len()),
        };
        for (number, (raw, tensor)) in raw.iter().zip(outline.tensors()).enumerate() {
            memory
                .admit(tensor, raw.address)
                .map_err(|rule| rule.at(number))?;
        }
        let slices = slice::cut(outline.tensors(), &memory.places)?;
        Ok(Self {
            outline,
            places: memory.places,
            slices,
        })
    }

    pub fn outline(&self) -> &Outline {
        &self.outline
    }

    /// One for each tensor. A tensor without elements has none.
    pub fn places(&self) -> &[Option<Place>] {
        &self.places
    }

    /// `None` for a tensor without elements.
    pub fn view(&self, tensor: usize) -> Option<View> {
        Some(View {
            tensor,
            layout: self.outline.tensors()[tensor].layout,
            place: self.places[tensor]?,
        })
    }

    pub fn slices(&self) -> &[Slice] {
        &self.slices
    }

    /// All the nodes as one slice, with only those indices that no node before their reader writes.
    ///
    /// This is for a GPU, which would lose most of its speed if it stopped for the others. It is
    /// safe only where an index that is out of range can reach nothing but the guest's own memory.
    pub fn uncut(&self) -> Slice {
        slice::whole(self.outline.tensors(), &self.places)
    }

    pub fn uses(&self, buffer: Handle) -> bool {
        self.places
            .iter()
            .flatten()
            .any(|place| place.buffer == buffer)
    }
}

/// The places of the tensors seen so far.
struct Memory<F> {
    buffers: F,
    places: Vec<Option<Place>>,
}

impl<F: Fn(Handle) -> Option<BufferInfo>> Memory<F> {
    fn admit(&mut self, tensor: &Tensor, address: Address) -> Result<(), Rule> {
        if tensor.layout.is_empty() {
            self.places.push(None);
            return Ok(());
        }
        let op = tensor.op;
        if let Some(need) = tensor.caveats.unmet {
            return Err(Rule::Operands { op, need });
        }

        let buffer = self.buffer(address.buffer)?;
        let span = tensor.layout.span();
        let place = Place::check(address, span, Some(buffer), tensor.computes())?;
        if !(buffer.skew + place.offset).is_multiple_of(tensor.layout.alignment()) {
            return Err(Rule::Alignment(place.offset));
        }
        self.places.push(Some(place));

        if let Some(root) = tensor.view_src
            && !self.place(root).is_some_and(|root| root.contains(&place))
        {
            return Err(Rule::View);
        }
        // Some back ends write a copy through its second operand.
        if let (Op::Cpy, Some(target)) = (op, tensor.src[1])
            && self.place(target) != Some(place)
        {
            return Err(Rule::Operand {
                op,
                role: Role::Src(1),
                need: "the place of the result",
            });
        }
        if let Some((operand, size)) = tensor.caveats.overread
            && let Some(place) = self.place(operand)
        {
            self.readable(place, size)?;
        }
        Ok(())
    }

    /// Checks that loading `size` bytes from the start of `place` cannot fault.
    fn readable(&self, place: Place, size: u64) -> Result<(), Rule> {
        let buffer = self.buffer(place.buffer)?;
        if buffer.skew + place.offset + size > (buffer.skew + buffer.size).next_multiple_of(PAGE) {
            return Err(Rule::Extent {
                offset: place.offset,
                size,
                buffer: buffer.size,
            });
        }
        Ok(())
    }

    fn buffer(&self, handle: Handle) -> Result<BufferInfo, Rule> {
        (self.buffers)(handle).ok_or(Rule::Handle(handle.0))
    }

    fn place(&self, tensor: u16) -> Option<Place> {
        self.places[usize::from(tensor)]
    }
}
