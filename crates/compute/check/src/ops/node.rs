//! The helpers that each op's rule is written with.

use std::ops::{Deref, RangeBounds};

use ggml_sys::{MAX_DIMS, MAX_SRC, Op, Type};

use crate::index::Constraint;
use crate::{Layout, Role, Rule, Tensor};

/// The most working memory, in bytes, that a node's shapes may make its threads share.
pub const MAX_SCRATCH: u64 = 2 << 30;
/// The most working memory, in bytes, that a node's shapes may add for each thread.
pub const MAX_THREAD_SCRATCH: u64 = 64 << 20;

/// The most that a kernel may count in an `int`, with room to round up to a share per thread.
pub const MAX_COUNT: u64 = 1 << 30;
/// The most elements that are checked before each run, for one node.
const MAX_INDICES: u64 = 1 << 28;

pub type CheckResult = Result<(), Rule>;

/// The checks that must wait until a node has addresses, or until it has data.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeferredChecks {
    /// What the node lacks in order to run. See [`Node::need_to_run`].
    pub unmet: Option<&'static str>,
    /// An operand, and what the kernel assumes of its values.
    pub trusts: Option<(u16, Constraint)>,
    /// An operand, and how many bytes from its start the kernel loads.
    pub overread: Option<(u16, u64)>,
}

/// A node that is being checked. A rule must take every operand that the node has.
pub struct Node<'a> {
    pub tensor: &'a Tensor,
    pub earlier: &'a [Tensor],
    /// The result. It has elements, and no two of them share a byte if a kernel writes them.
    pub dst: Operand<'a>,
    taken: [bool; MAX_SRC],
    deferred: DeferredChecks,
}

impl<'a> Node<'a> {
    pub fn new(tensor: &'a Tensor, earlier: &'a [Tensor]) -> Result<Self, Rule> {
        let layout = &tensor.layout;
        let dst = Operand {
            layout,
            op: tensor.op,
            role: Role::Dst,
        };
        if tensor.computes() && !dst.countable()?.is_disjoint() {
            return Err(Rule::Strides {
                ne: layout.ne,
                nb: layout.nb,
            });
        }
        Ok(Self {
            tensor,
            earlier,
            dst,
            taken: [false; MAX_SRC],
            deferred: DeferredChecks::default(),
        })
    }

    pub fn finish(self) -> Result<DeferredChecks, Rule> {
        let mut slots = self.tensor.src.iter().zip(self.taken);
        self.need(
            slots.all(|(src, taken)| taken || src.is_none()),
            "fewer operands",
        )?;
        Ok(self.deferred)
    }

    /// An operand that must be there, and have elements.
    pub fn src(&mut self, slot: usize) -> Result<Operand<'a>, Rule> {
        self.src_or_empty(slot)?.non_empty()
    }

    pub fn src_or_empty(&mut self, slot: usize) -> Result<Operand<'a>, Rule> {
        self.optional_or_empty(slot)?
            .ok_or(self.lacks("more operands"))
    }

    /// An operand that has elements if it is there.
    pub fn optional(&mut self, slot: usize) -> Result<Option<Operand<'a>>, Rule> {
        self.optional_or_empty(slot)?
            .map(Operand::non_empty)
            .transpose()
    }

    pub fn optional_or_empty(&mut self, slot: usize) -> Result<Option<Operand<'a>>, Rule> {
        self.ignore(slot);
        let operand = |number| {
            let tensor = &self.earlier[usize::from(number)];
            Operand {
                layout: &tensor.layout,
                op: self.tensor.op,
                role: Role::Src(slot),
            }
            .countable()
        };
        self.tensor.src[slot].map(operand).transpose()
    }

    /// Takes a slot that no kernel looks at.
    pub fn ignore(&mut self, slot: usize) {
        self.taken[slot] = true;
    }

    /// Requires a result with this type and shape, and a new tensor's strides.
    pub fn yields(&self, r#type: Type, ne: [u64; MAX_DIMS]) -> CheckResult {
        self.dst.of(&[r#type])?.shaped(ne)?.dense()?;
        Ok(())
    }

    /// A parameter that lies in `range`, and is not negative.
    pub fn param(&self, number: usize, range: impl RangeBounds<u64>) -> Result<u64, Rule> {
        u64::try_from(self.tensor.params[number])
            .ok()
            .filter(|value| range.contains(value))
            .ok_or(self.bad_param(number))
    }

    /// A parameter that is one of `values`.
    pub fn choice(&self, number: usize, values: &[i32]) -> Result<i32, Rule> {
        Some(self.tensor.params[number])
            .filter(|value| values.contains(value))
            .ok_or(self.bad_param(number))
    }

    pub fn flag(&self, number: usize) -> Result<bool, Rule> {
        Ok(self.choice(number, &[0, 1])? == 1)
    }

    pub fn signed(&self, number: usize) -> i64 {
        self.tensor.params[number].into()
    }

    pub fn float(&self, number: usize) -> f32 {
        f32::from_bits(self.tensor.params[number].cast_unsigned())
    }

    fn bad_param(&self, number: usize) -> Rule {
        Rule::Parameter {
            op: self.tensor.op,
            number,
            value: self.tensor.params[number],
        }
    }

    pub fn need(&self, holds: bool, need: &'static str) -> CheckResult {
        if holds { Ok(()) } else { Err(self.lacks(need)) }
    }

    fn lacks(&self, need: &'static str) -> Rule {
        Rule::Operands {
            op: self.tensor.op,
            need,
        }
    }

    /// Like [`Self::need`], but a topology passes even if the condition fails.
    ///
    /// llama.cpp chooses a device for each weight by asking about a made-up node, and some such
    /// nodes could never run. Declining one would leave its weight in the guest.
    pub fn need_to_run(&mut self, holds: bool, need: &'static str) {
        if !holds {
            self.deferred.unmet = Some(need);
        }
    }

    /// Records that the values of `operand` must be checked before every run.
    pub fn trusts(&mut self, operand: Operand, values: Constraint) -> CheckResult {
        operand.has(operand.elements() <= MAX_INDICES, "at most 2^28 elements")?;
        self.deferred.trusts = self.number(operand).map(|number| (number, values));
        Ok(())
    }

    /// Notes that the kernel loads `bytes` from the start of `operand`, and discards those that
    /// lie past its end.
    pub fn overreads(&mut self, operand: Operand, bytes: u64) {
        self.deferred.overread = self.number(operand).map(|number| (number, bytes));
    }

    fn number(&self, operand: Operand) -> Option<u16> {
        match operand.role {
            Role::Src(slot) => self.tensor.src[slot],
            Role::Dst => None,
        }
    }
}

/// Checks the bytes of working memory that a kernel's threads share.
pub fn scratch(bytes: u64) -> CheckResult {
    at_most(bytes, MAX_SCRATCH)
}

/// Checks the floats of working memory that each of a kernel's threads has.
pub fn thread_scratch(floats: u64) -> CheckResult {
    at_most(floats.saturating_mul(4), MAX_THREAD_SCRATCH)
}

pub fn at_most(bytes: u64, limit: u64) -> CheckResult {
    if bytes > limit {
        return Err(Rule::Scratch { bytes, limit });
    }
    Ok(())
}

/// A product of sizes that no one layout bounds. On overflow it matches no real size.
pub fn product<const N: usize>(factors: [u64; N]) -> u64 {
    factors.into_iter().fold(1, u64::saturating_mul)
}

/// An operand or a result. Each method returns it or an error, so that checks chain.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    layout: &'a Layout,
    op: Op,
    role: Role,
}

impl Deref for Operand<'_> {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        self.layout
    }
}

impl Operand<'_> {
    pub fn has(self, holds: bool, need: &'static str) -> Result<Self, Rule> {
        if !holds {
            return Err(Rule::Operand {
                op: self.op,
                role: self.role,
                need,
            });
        }
        Ok(self)
    }

    fn non_empty(self) -> Result<Self, Rule> {
        self.has(!self.is_empty(), "elements")
    }

    /// Bounds the rows and the row length, which nearly every kernel counts in an `int`.
    fn countable(self) -> Result<Self, Rule> {
        self.has(
            self.ne[0].max(self.rows()) <= MAX_COUNT,
            "at most 2^30 rows and columns",
        )
    }

    /// Bounds the number of elements, for kernels that count them in an `int`.
    pub fn small(self) -> Result<Self, Rule> {
        self.has(self.elements() <= MAX_COUNT, "at most 2^30 elements")
    }

    /// Bounds the span, for kernels that keep strides or offsets in an `int`.
    pub fn small_span(self) -> Result<Self, Rule> {
        self.has(i32::try_from(self.span()).is_ok(), "a span under 2 GiB")
    }

    pub fn of(self, types: &[Type]) -> Result<Self, Rule> {
        self.such(|r#type| types.contains(&r#type))
    }

    pub fn such(self, suits: impl Fn(Type) -> bool) -> Result<Self, Rule> {
        self.has(suits(self.r#type), "another type")
    }

    pub fn f32(self) -> Result<Self, Rule> {
        self.of(&[Type::F32])
    }

    pub fn i32(self) -> Result<Self, Rule> {
        self.of(&[Type::I32])
    }

    pub fn shaped(self, ne: [u64; MAX_DIMS]) -> Result<Self, Rule> {
        self.has(self.ne == ne, "another shape")
    }

    /// Requires the type and shape of `other`.
    pub fn like(self, other: Self) -> Result<Self, Rule> {
        self.of(&[other.r#type])?.shaped(other.ne)
    }

    /// Requires at most `count` dimensions.
    pub fn dimensions(self, count: usize) -> Result<Self, Rule> {
        self.has(self.ne[count..].iter().all(|&n| n == 1), "fewer dimensions")
    }

    /// Requires a shape that broadcasts to `other`, from dimension `first` up.
    pub fn tiles(self, other: Self, first: usize) -> Result<Self, Rule> {
        let divides = |d: usize| other.ne[d].is_multiple_of(self.ne[d]);
        self.has((first..MAX_DIMS).all(divides), "a shape that broadcasts")
    }

    /// Requires `nb[0]` to be one block, as some kernels assert. Implies [`Self::packed`].
    pub fn unit_stride(self) -> Result<Self, Rule> {
        self.has(self.has_unit_stride(), "a first stride of one element")
    }

    /// Requires contiguous rows, for kernels that take a row as an array.
    pub fn packed(self) -> Result<Self, Rule> {
        self.has(self.has_packed_rows(), "contiguous rows")
    }

    /// Requires contiguous planes, for kernels that take a plane as an array.
    pub fn packed_planes(self) -> Result<Self, Rule> {
        self.has(self.has_packed_planes(), "contiguous planes")
    }

    /// Requires every row, in any plane, to lie at a multiple of `nb[1]`.
    pub fn even_rows(self) -> Result<Self, Rule> {
        self.packed()?
            .has(self.is_even_from(1), "evenly spaced rows")
    }

    /// Requires contiguous elements, for kernels that take the whole tensor as an array.
    pub fn contiguous(self) -> Result<Self, Rule> {
        self.has(self.is_contiguous(), "contiguous elements")
    }

    /// Requires a new tensor's strides, for kernels that use a dimension of 1's stride as a size.
    pub fn dense(self) -> Result<Self, Rule> {
        self.has(self.is_dense(), "the strides of a new tensor")
    }
}
