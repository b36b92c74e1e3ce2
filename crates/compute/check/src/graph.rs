//! A checked graph: a topology with an extent for each tensor, cut into slices.

use ggml_sys::Op;
use wire::message::{self, Address, Handle};

use crate::index::Constraint;
use crate::{BufferInfo, Extent, Refusal, Role, Rule, Slice, Tensor, Topology, View, slice};

/// The smallest page of any host. Memory is readable in whole pages.
const PAGE: u64 = 4096;

/// A graph that is safe to run, slice by slice, for as long as its buffers live.
#[derive(Debug)]
pub struct Graph {
    topology: Topology,
    extents: Vec<Option<Extent>>,
    slices: Vec<Slice>,
}

impl Graph {
    /// Writable buffers must share no memory with any other buffer.
    pub fn check(
        raw: &[message::Tensor],
        buffers: impl Fn(Handle) -> Option<BufferInfo>,
    ) -> Result<Self, Refusal> {
        let topology = Topology::check(raw)?;
        let mut checker = ExtentChecker {
            buffers,
            extents: Vec::with_capacity(raw.len()),
        };
        for (number, (raw, tensor)) in raw.iter().zip(topology.tensors()).enumerate() {
            checker
                .add(tensor, raw.address)
                .map_err(|rule| rule.at(number))?;
        }
        let slices = slice::cut(topology.tensors(), &checker.extents, Some)?;
        Ok(Self {
            topology,
            extents: checker.extents,
            slices,
        })
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// Each tensor's extent. A tensor without elements has none.
    pub fn extents(&self) -> &[Option<Extent>] {
        &self.extents
    }

    /// A tensor's layout and extent. `None` for a tensor without elements.
    pub fn view(&self, tensor: usize) -> Option<View> {
        Some(View {
            tensor,
            layout: self.topology.tensors()[tensor].layout,
            extent: self.extents[tensor]?,
        })
    }

    pub fn views(&self) -> impl Iterator<Item = Option<View>> {
        (0..self.extents.len()).map(|tensor| self.view(tensor))
    }

    pub fn slices(&self) -> &[Slice] {
        &self.slices
    }

    /// The slices for ggml's GPU kernels. Those sort any floats safely, but do not skip the expert -1.
    pub fn gpu_slices(&self) -> Vec<Slice> {
        let slices = slice::cut(self.topology.tensors(), &self.extents, Constraint::on_gpu);
        slices.expect("the CPU's slices, which ask more, have passed")
    }

    pub fn uses(&self, buffer: Handle) -> bool {
        self.extents
            .iter()
            .flatten()
            .any(|extent| extent.buffer == buffer)
    }
}

/// Checks each tensor's extent, and keeps the extents seen so far.
struct ExtentChecker<F> {
    buffers: F,
    extents: Vec<Option<Extent>>,
}

impl<F: Fn(Handle) -> Option<BufferInfo>> ExtentChecker<F> {
    fn add(&mut self, tensor: &Tensor, address: Address) -> Result<(), Rule> {
        if tensor.layout.is_empty() {
            self.extents.push(None);
            return Ok(());
        }
        let op = tensor.op;
        if let Some(need) = tensor.deferred.unmet {
            return Err(Rule::Operands { op, need });
        }

        let buffer = self.buffer(address.buffer)?;
        let span = tensor.layout.span();
        let extent = Extent::check(address, span, Some(buffer), tensor.computes())?;
        if !(buffer.page_offset + extent.offset).is_multiple_of(tensor.layout.alignment()) {
            return Err(Rule::Alignment(extent.offset));
        }
        self.extents.push(Some(extent));

        if let Some(root) = tensor.view_src
            && !self.extent(root).is_some_and(|root| root.contains(&extent))
        {
            return Err(Rule::View);
        }
        // Some back ends write a copy through its second operand.
        if let (Op::Cpy, Some(target)) = (op, tensor.src[1])
            && self.extent(target) != Some(extent)
        {
            return Err(Rule::Operand {
                op,
                role: Role::Src(1),
                need: "the extent of the result",
            });
        }
        if let Some((operand, size)) = tensor.deferred.overread
            && let Some(extent) = self.extent(operand)
        {
            self.readable(extent, size)?;
        }
        Ok(())
    }

    /// Checks that loading `size` bytes from the start of `extent` cannot fault.
    fn readable(&self, extent: Extent, size: u64) -> Result<(), Rule> {
        let buffer = self.buffer(extent.buffer)?;
        if buffer.page_offset + extent.offset + size
            > (buffer.page_offset + buffer.size).next_multiple_of(PAGE)
        {
            return Err(Rule::Extent {
                offset: extent.offset,
                size,
                buffer: buffer.size,
            });
        }
        Ok(())
    }

    fn buffer(&self, handle: Handle) -> Result<BufferInfo, Rule> {
        (self.buffers)(handle).ok_or(Rule::Handle(handle.0))
    }

    fn extent(&self, tensor: u16) -> Option<Extent> {
        self.extents[usize::from(tensor)]
    }
}
