//! A graph's tensors, checked without their addresses.

use ggml_sys::{FLAG_COMPUTE, FLAG_INPUT, FLAG_OUTPUT, MAX_OP_PARAMS, MAX_SRC, Op};
use wire::message::{self, MAX_TENSORS};

use crate::ops::{self, DeferredChecks};
use crate::{Layout, Refusal, Rule};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tensor {
    pub layout: Layout,
    /// [`Op::None`] for a leaf, and for a node that is skipped or has no elements.
    pub op: Op,
    pub params: [i32; MAX_OP_PARAMS],
    pub flags: u32,
    pub uses: u32,
    /// The operands' indices in the list, all before this tensor's own.
    pub src: [Option<u16>; MAX_SRC],
    pub view_src: Option<u16>,
    pub is_node: bool,
    /// Whether this is a leaf that an earlier graph computed.
    pub is_result: bool,
    pub(crate) deferred: DeferredChecks,
}

/// A list of tensors whose layouts, ops and operands have passed the checks.
#[derive(Debug)]
pub struct Topology(Vec<Tensor>);

impl Topology {
    pub fn check(raw: &[message::Tensor]) -> Result<Self, Refusal> {
        if raw.len() > MAX_TENSORS {
            return Err(Rule::TooMany(raw.len()).at(MAX_TENSORS));
        }
        let mut tensors = Vec::with_capacity(raw.len());
        for (tensor, raw) in raw.iter().enumerate() {
            tensors.push(Tensor::check(raw, &tensors).map_err(|rule| rule.at(tensor))?);
        }
        Ok(Self(tensors))
    }

    pub fn tensors(&self) -> &[Tensor] {
        &self.0
    }
}

impl Tensor {
    fn check(raw: &message::Tensor, earlier: &[Self]) -> Result<Self, Rule> {
        let reference = |number: u16| match number {
            message::Tensor::ABSENT => Ok(None),
            _ if usize::from(number) < earlier.len() => Ok(Some(number)),
            _ => Err(Rule::Reference(number)),
        };
        let is_node = raw.is_node != 0;
        let mut tensor = Self {
            layout: Layout::check(raw.r#type, raw.ne, raw.nb)?,
            op: Op::None,
            params: [0; MAX_OP_PARAMS],
            flags: raw.flags & (FLAG_INPUT | FLAG_OUTPUT | FLAG_COMPUTE),
            uses: raw.uses,
            src: [None; MAX_SRC],
            view_src: reference(raw.view_src)?,
            is_node,
            is_result: !is_node && raw.op != Op::None as u32,
            deferred: DeferredChecks::default(),
        };
        if !is_node || raw.flags & FLAG_COMPUTE == 0 {
            return Ok(tensor);
        }
        let op = Op::from_raw(raw.op).ok_or(Rule::UnknownOp(raw.op))?;
        if !ops::allows(op) {
            return Err(Rule::NotAllowed(op));
        }
        // No kernel runs for a node without elements, but ggml's planner would read its operands.
        if op == Op::None || tensor.layout.is_empty() {
            return Ok(tensor);
        }
        tensor.op = op;
        tensor.params = raw.params;
        for (src, &number) in tensor.src.iter_mut().zip(&raw.src) {
            *src = reference(number)?;
        }
        tensor.deferred = ops::check(&tensor, earlier)?;
        Ok(tensor)
    }

    pub fn computes(&self) -> bool {
        !self.op.is_empty()
    }
}
