//! The checker's errors.

use std::fmt;

use ggml_sys::Op;

/// A rule that one tensor broke. Each message begins with the rule's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rule {
    #[error("graph size: {0} tensors are over the limit of {max}", max = wire::message::MAX_TENSORS)]
    TooMany(usize),
    #[error("type: {0} is not a type")]
    Type(u32),
    #[error("op: {0} is not an op")]
    UnknownOp(u32),
    #[error("allow-list: {0} is not on it")]
    NotAllowed(Op),
    #[error("reference: tensor {0} does not come before it")]
    Reference(u16),
    #[error("shape: {0:?} is too large, or not whole blocks")]
    Shape([u64; 4]),
    #[error("strides: {nb:?} do not fit the shape {ne:?}")]
    Strides { ne: [u64; 4], nb: [u64; 4] },
    #[error("handle: {0:#x} names no buffer")]
    Handle(u64),
    #[error("extent: {size} bytes at {offset} leave a buffer of {buffer}")]
    Extent { offset: u64, size: u64, buffer: u64 },
    #[error("alignment: offset {0} does not suit the type")]
    Alignment(u64),
    #[error("view: it does not lie in the tensor that it views")]
    View,
    #[error("read-only: it writes to weights that a file backs")]
    ReadOnly,
    #[error("operands: {op} needs {need}")]
    Operands { op: Op, need: &'static str },
    #[error("operands: {op} needs {role} to have {need}")]
    Operand {
        op: Op,
        role: Role,
        need: &'static str,
    },
    #[error("parameter: {op} cannot take {value} as number {number}")]
    Parameter { op: Op, number: usize, value: i32 },
    #[error("scratch: {bytes} bytes of working memory are over the limit of {limit}")]
    Scratch { bytes: u64, limit: u64 },
    #[error("aliasing: it writes over its own indices")]
    Aliasing,
    #[error("index: {value} is outside 0..{limit}")]
    Index { value: i64, limit: u64 },
    #[error("index: one token names expert {0} twice")]
    Repeated(i64),
    #[error("order: NaN cannot be sorted")]
    Unordered,
}

impl Rule {
    pub(crate) fn at(self, tensor: usize) -> Refusal {
        Refusal { tensor, rule: self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Src(usize),
    Dst,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Src(slot) => write!(f, "operand {slot}"),
            Self::Dst => f.write_str("its result"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("tensor {tensor} breaks the rule on {rule}")]
pub struct Refusal {
    /// The tensor's index in the list that the guest sent.
    pub tensor: usize,
    pub rule: Rule,
}
