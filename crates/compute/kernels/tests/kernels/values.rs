//! Random test data.

use fastrand::Rng;
use ggml_sys::Type;
use half::{bf16, f16};
use zerocopy::IntoBytes;

use crate::case::size;

const SPECIALS: [f32; 10] = [
    f32::INFINITY,
    f32::NEG_INFINITY,
    f32::NAN,
    f32::MAX,
    f32::MIN_POSITIVE,
    1e-42,
    -1e-45,
    3e-6,
    -0.0,
    6e4,
];

pub struct Values {
    pub rng: Rng,
    /// Whether to give values that no sound model has. True for one seed in three.
    pub is_special: bool,
}

impl Values {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            is_special: seed % 3 == 2,
        }
    }

    pub fn pick<T: Copy>(&mut self, all: &[T]) -> T {
        all[self.rng.usize(..all.len())]
    }

    /// Random rows. With specials, one in four has a special value; some are denormals or zeros.
    pub fn floats(&mut self, width: usize, rows: usize) -> Vec<f32> {
        let mut values = Vec::new();
        for _ in 0..rows {
            let scale = if self.is_special {
                self.pick(&[1.0, 1.0, 1.0, 300.0, 1e-40, 1e-36, 0.0])
            } else {
                1.0
            };
            values.extend((0..width).map(|_| (self.rng.f32() * 4.0 - 2.0) * scale));
            if self.is_special && self.rng.u8(..4) == 0 {
                let at = values.len() - 1 - self.rng.usize(..width);
                values[at] = self.pick(&SPECIALS);
            }
        }
        values
    }

    /// Random blocks, as any bytes are valid. Scales are finite unless the seed has specials.
    pub fn rows(&mut self, r#type: Type, width: usize, rows: usize) -> Vec<u8> {
        let floats = |values: &mut Self| values.floats(width, rows).into_iter();
        let scales: &[usize] = match r#type {
            Type::F32 => return Vec::from_iter(floats(self)).as_bytes().into(),
            Type::F16 => {
                return floats(self)
                    .flat_map(|it| f16::from_f32(it).to_le_bytes())
                    .collect();
            }
            Type::BF16 => {
                return floats(self)
                    .flat_map(|it| bf16::from_f32(it).to_le_bytes())
                    .collect();
            }
            Type::MXFP4 => &[],
            Type::Q4_1 | Type::Q5_1 | Type::Q4_K | Type::Q5_K => &[0, 2],
            Type::Q2_K => &[80, 82],
            Type::Q3_K => &[108],
            Type::Q6_K => &[208],
            _ => &[0],
        };
        let mut bytes =
            vec![0; rows * width / size(r#type.block_elements()) * size(r#type.block_bytes())];
        self.rng.fill(&mut bytes);
        for block in bytes.chunks_mut(size(r#type.block_bytes())) {
            // The extremes, which bring partial sums nearest to overflow.
            if self.rng.u8(..8) == 0 {
                block.fill(self.pick(&[0x00, 0xff, 0x80, 0x7f, 0x77]));
            }
            for &at in scales {
                let scale = f16::from_f32(self.floats(1, 1)[0] / 64.0);
                block[at..at + 2].copy_from_slice(&scale.to_le_bytes());
            }
            if r#type == Type::MXFP4 {
                block[0] = if self.is_special {
                    self.pick(&[0, 1, 2, 127, 254, 255])
                } else {
                    self.rng.u8(120..130)
                };
            }
        }
        bytes
    }
}
