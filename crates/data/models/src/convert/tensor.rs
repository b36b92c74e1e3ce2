//! One tensor of the GGUF, and how its data is rewritten.

use std::iter::zip;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{Error, rope, safetensors};
use crate::gguf::{TensorSpec, TensorType};

/// The tensor types that the converter writes without the quantiser.
#[derive(Clone, Copy, Debug)]
pub(super) enum Precision {
    F16,
    Bf16,
    F32,
}

pub(super) struct Tensor<'a> {
    pub(super) name: String,
    /// The dimensions, with the length of a row last.
    pub(super) shape: Vec<u64>,
    pub(super) precision: Precision,
    pub(super) data: Data<'a>,
}

pub(super) enum Data<'a> {
    /// The same rows of each source in turn. A stack of experts has a source for each.
    Stored(Vec<&'a safetensors::Tensor>, Rows),
    /// A table, and then the table again with a vector added to each row.
    Doubled(&'a safetensors::Tensor, Vec<f32>),
    Computed(Vec<f32>),
}

#[derive(Clone, Copy)]
pub(super) enum Rows {
    InOrder,
    Rotary { head_size: u64 },
    Only([u64; 2]),
    Range { start: u64, count: u64 },
}

impl Precision {
    pub(super) fn named(tag: &str) -> Option<Self> {
        let mut all = [Self::F16, Self::Bf16, Self::F32].into_iter();
        all.find(|precision| precision.tensor_type().name == tag)
    }

    /// The engine's `enum llama_ftype`.
    pub(super) fn file_type(self) -> u32 {
        match self {
            Self::F16 => 1,
            Self::Bf16 => 32,
            Self::F32 => 0,
        }
    }

    fn tensor_type(self) -> TensorType {
        match self {
            Self::F16 => TensorType::F16,
            Self::Bf16 => TensorType::BF16,
            Self::F32 => TensorType::F32,
        }
    }

    /// The values as bytes of this type. `None` if a value is out of F16's range.
    fn encode(self, values: &[f32]) -> Option<Vec<u8>> {
        fn bytes<T, const N: usize>(values: &[T], one: impl Fn(&T) -> [u8; N]) -> Vec<u8> {
            values.iter().map(one).collect::<Vec<_>>().into_flattened()
        }
        match self {
            Self::F32 => Some(bytes(values, |value| value.to_le_bytes())),
            Self::Bf16 => Some(bytes(values, |&value| bf16::from_f32(value).to_le_bytes())),
            Self::F16 => {
                let mut halves = vec![f16::ZERO; values.len()];
                halves.convert_from_f32_slice(values);
                let finite = halves.iter().all(|half| half.is_finite());
                finite.then(|| bytes(&halves, |half| half.to_le_bytes()))
            }
        }
    }
}

impl Rows {
    /// Which of a source's `count` rows to write, in order.
    fn indices(self, count: u64) -> Vec<u64> {
        match self {
            Self::InOrder => (0..count).collect(),
            Self::Rotary { head_size } => (0..count)
                .map(|row| rope::source_row(row, head_size))
                .collect(),
            Self::Only(rows) => rows.to_vec(),
            Self::Range { start, count } => (start..start + count).collect(),
        }
    }
}

impl Tensor<'_> {
    pub(super) fn spec(&self) -> TensorSpec {
        TensorSpec {
            name: self.name.clone(),
            dims: self.shape.iter().rev().copied().collect(),
            tensor_type: self.precision.tensor_type(),
        }
    }

    /// Passes the converted data to `sink`, a row at a time.
    pub(super) fn emit(
        &self,
        mut sink: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut write = |values: &[f32]| {
            let too_large = || Error::Range(self.name.clone());
            sink(&self.precision.encode(values).ok_or_else(too_large)?)
        };
        match &self.data {
            Data::Computed(values) => write(values),
            Data::Stored(sources, rows) => sources
                .iter()
                .try_for_each(|source| each_row(source, *rows, |row| write(row))),
            Data::Doubled(source, shift) => {
                each_row(source, Rows::InOrder, |row| write(row))?;
                each_row(source, Rows::InOrder, |row| {
                    zip(&mut *row, shift).for_each(|(value, shift)| *value += shift);
                    write(row)
                })
            }
        }
    }
}

fn each_row(
    source: &safetensors::Tensor,
    rows: Rows,
    mut take: impl FnMut(&mut [f32]) -> Result<(), Error>,
) -> Result<(), Error> {
    // A vector counts as rows of one element, so that a bias is reordered with its matrix.
    let width = source.shape.get(1).copied().unwrap_or(1);
    let mut values = vec![0.0; usize::try_from(width).expect("it is a row of a real file")];
    for index in rows.indices(source.shape[0]) {
        source.read_row(index, &mut values)?;
        take(&mut values)?;
    }
    Ok(())
}
