//! Takes one row through a chain of ops, in a thread's scratch space.

use lower::{Pipeline, Rope, Rotation, RowOp};
use zerocopy::transmute_mut;

use crate::math;
use crate::memory::{Bindings, Row};
use crate::simd::{LANES, Lanes, Simd, padded};

#[derive(Debug, Default)]
pub struct Scratch {
    /// The current row. Its last vector is padded with zeros.
    row: Vec<Lanes>,
    /// Each pair's cosine and sine.
    rotations: Vec<[f32; 2]>,
}

/// Runs a pipeline on one row after another.
pub struct RowCursor<'a> {
    pipeline: &'a Pipeline,
    memory: &'a Bindings,
    scratch: &'a mut Scratch,
    /// The op and the plane for which `rotations` were computed. A token's heads share them.
    rotations_for: Option<(usize, usize)>,
}

impl<'a> RowCursor<'a> {
    pub fn new(pipeline: &'a Pipeline, memory: &'a Bindings, scratch: &'a mut Scratch) -> Self {
        let width = memory.tensor(&pipeline.input).ne[0];
        scratch.row.resize(width.div_ceil(LANES), Lanes::default());
        Self {
            pipeline,
            memory,
            scratch,
            rotations_for: None,
        }
    }

    #[inline(always)]
    pub fn run<S: Simd>(&mut self, s: S, index: Row) -> &[Lanes] {
        let Scratch { row, rotations } = &mut *self.scratch;
        let operand = |view| self.memory.tensor(view).elements::<f32>(index);
        let input = operand(&self.pipeline.input);
        for (lanes, values) in row.iter_mut().zip(input.chunks(LANES)) {
            lanes.0 = padded(values, 0.0);
        }
        for (number, op) in self.pipeline.ops.iter().enumerate() {
            match op {
                RowOp::Add(view) => {
                    for (value, other) in floats(row).iter_mut().zip(operand(view)) {
                        *value += other;
                    }
                }
                RowOp::Multiply(view) => {
                    for (value, other) in floats(row).iter_mut().zip(operand(view)) {
                        *value *= other;
                    }
                }
                RowOp::Gate(view) => {
                    for (lanes, other) in row.iter_mut().zip(operand(view).chunks(LANES)) {
                        lanes.0 = s.store(math::gated(
                            s,
                            s.load(&lanes.0),
                            s.load(&padded(other, 0.0)),
                        ));
                    }
                }
                RowOp::RmsNorm { epsilon } => normalize(s, row, input.len(), *epsilon),
                RowOp::Rope(rope) => {
                    if self.rotations_for.replace((number, index[1])) != Some((number, index[1])) {
                        find_rotations(rope, self.memory, index[1], rotations);
                    }
                    rotate(
                        &rope.rotation,
                        &mut floats(row)[rope.start..][..2 * rope.rotation.pairs],
                        rotations,
                    );
                }
            }
        }
        row
    }
}

#[inline(always)]
fn floats(row: &mut [Lanes]) -> &mut [f32] {
    transmute_mut!(row)
}

#[inline(always)]
fn normalize<S: Simd>(s: S, row: &mut [Lanes], width: usize, epsilon: f32) {
    let mut squares = s.splat(0.0);
    for lanes in &*row {
        squares = s.mul_add(s.load(&lanes.0), s.load(&lanes.0), squares);
    }
    let sum: f32 = s.store(squares).iter().sum();
    let factor = 1.0 / (sum / width as f32 + epsilon).sqrt();
    for value in &mut floats(row)[..width] {
        *value *= factor;
    }
}

fn find_rotations(rope: &Rope, memory: &Bindings, plane: usize, rotations: &mut Vec<[f32; 2]>) {
    let divisors = rope
        .divisors
        .as_ref()
        .map(|view| memory.tensor(view).elements::<f32>([0; 3]));
    let mut angle = memory.tensor(&rope.positions).integer([0; 3], plane) as f32;
    let rope = &rope.rotation;
    let [low, high] = rope.ramp;
    rotations.clear();
    for pair in 0..rope.pairs {
        let unstretched = divisors.map_or(angle, |divisors| angle / divisors[pair]);
        let mut stretched = rope.stretch * unstretched;
        if rope.extrapolation != 0.0 {
            let height = (pair as f32 - low) / (high - low).max(0.001);
            let kept = (1.0 - height.clamp(0.0, 1.0)) * rope.extrapolation;
            stretched = stretched * (1.0 - kept) + unstretched * kept;
        }
        let (sine, cosine) = stretched.sin_cos();
        rotations.push([cosine * rope.magnitude, sine * rope.magnitude]);
        angle *= rope.ratio;
    }
}

#[inline(always)]
fn rotate(rope: &Rotation, values: &mut [f32], rotations: &[[f32; 2]]) {
    let rotate_pair = |x: &mut f32, y: &mut f32, &[cosine, sine]: &[f32; 2]| {
        (*x, *y) = (*x * cosine - *y * sine, *x * sine + *y * cosine);
    };
    if rope.is_interleaved {
        for ([x, y], by) in values.as_chunks_mut().0.iter_mut().zip(rotations) {
            rotate_pair(x, y, by);
        }
    } else {
        let (xs, ys) = values.split_at_mut(rope.pairs);
        for ((x, y), by) in xs.iter_mut().zip(ys).zip(rotations) {
            rotate_pair(x, y, by);
        }
    }
}
