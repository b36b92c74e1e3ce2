//! Values in tensor data that a kernel trusts. They can be checked only just before it runs.

use ggml_sys::Type;

use crate::{Extent, Layout, Refusal, Rule, to_usize};

/// The most experts among which [`Constraint::DistinctExperts`] can look for repeats.
pub(crate) const MAX_DISTINCT: u64 = 64 * SEEN_WORDS as u64;
const SEEN_WORDS: usize = 32;

/// A constraint that a kernel assumes of every element of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Constraint {
    /// A row index, under this limit.
    Rows(u64),
    /// A row index under this limit, or negative for none.
    RowsOrNone(u64),
    /// An expert's index under this limit, or -1 for none.
    Experts(u64),
    /// Like `Experts`, and no row names an expert twice.
    DistinctExperts(u64),
    /// Floats without a NaN, which may lead `std::sort` out of its array.
    Ordered,
}

impl Constraint {
    /// What ggml's GPU kernels assume in its place.
    pub(crate) fn on_gpu(self) -> Option<Self> {
        match self {
            Self::Experts(limit) | Self::DistinctExperts(limit) => Some(Self::Rows(limit)),
            Self::Ordered => None,
            other => Some(other),
        }
    }
}

/// A tensor whose values decide where a kernel reads or writes.
#[derive(Clone, Debug)]
pub struct Indices {
    /// The first node that reads the indices.
    pub(crate) node: usize,
    pub(crate) extent: Extent,
    pub(crate) layout: Layout,
    pub(crate) values: Constraint,
}

impl Indices {
    pub fn extent(&self) -> Extent {
        self.extent
    }

    /// Checks the values. Reads each element once, and allocates nothing.
    ///
    /// `bytes` must be device memory, which the guest cannot change before the slice has run.
    ///
    /// # Panics
    /// If `bytes` is shorter than [`Self::extent`].
    pub fn check(&self, bytes: &[u8]) -> Result<(), Refusal> {
        let [_, rows, planes, cubes] = self.layout.ne.map(to_usize);
        let [_, row_stride, plane_stride, cube_stride] = self.layout.nb.map(to_usize);
        for cube in 0..cubes {
            for plane in 0..planes {
                for row in 0..rows {
                    let start = cube * cube_stride + plane * plane_stride + row * row_stride;
                    self.check_row(&bytes[start..])
                        .map_err(|rule| rule.at(self.node))?;
                }
            }
        }
        Ok(())
    }

    fn check_row(&self, row: &[u8]) -> Result<(), Rule> {
        match self.values {
            Constraint::Rows(limit) => self.integers(row, |value| within(value, 0, limit)),
            Constraint::RowsOrNone(limit) => {
                self.integers(row, |value| within(value, i64::MIN, limit))
            }
            Constraint::Experts(limit) => self.integers(row, |value| within(value, -1, limit)),
            Constraint::DistinctExperts(limit) => {
                let mut seen = [0u64; SEEN_WORDS];
                self.integers(row, |value| {
                    within(value, -1, limit)?;
                    if let Ok(expert) = usize::try_from(value) {
                        let (word, bit) = (&mut seen[expert / 64], 1 << (expert % 64));
                        if *word & bit != 0 {
                            return Err(Rule::Repeated(value));
                        }
                        *word |= bit;
                    }
                    Ok(())
                })
            }
            Constraint::Ordered => self.elements(row, |bytes| {
                if f32::from_ne_bytes(bytes).is_nan() {
                    return Err(Rule::Unordered);
                }
                Ok(())
            }),
        }
    }

    fn integers(
        &self,
        row: &[u8],
        mut check: impl FnMut(i64) -> Result<(), Rule>,
    ) -> Result<(), Rule> {
        if self.layout.r#type == Type::I64 {
            self.elements(row, |bytes| check(i64::from_ne_bytes(bytes)))
        } else {
            self.elements(row, |bytes| check(i32::from_ne_bytes(bytes).into()))
        }
    }

    fn elements<const SIZE: usize>(
        &self,
        row: &[u8],
        check: impl FnMut([u8; SIZE]) -> Result<(), Rule>,
    ) -> Result<(), Rule> {
        let (elements, _) = row.as_chunks();
        let count = to_usize(self.layout.ne[0]);
        if self.layout.has_packed_rows() {
            return elements[..count].iter().copied().try_for_each(check);
        }
        let step = to_usize(self.layout.nb[0]) / SIZE;
        (0..count).map(|i| elements[i * step]).try_for_each(check)
    }
}

fn within(value: i64, least: i64, limit: u64) -> Result<(), Rule> {
    if value < least || value >= limit.cast_signed() {
        return Err(Rule::Index { value, limit });
    }
    Ok(())
}
