//! Norms, sums, gates, RoPE, and the write to the KV cache.

use ggml_sys::Op;
use ggml_sys::Type::{F16, F32, I32, I64, Q8_0};

use crate::case::{Case, assert_same, variants};
use crate::products::{EPSILON, SWIGLU};
use crate::reference::{decode, encode, gated, rms_norm};
use crate::values::Values;

const BASE: f32 = 10_000.0;

/// Rotates the first `rotated` columns of each head of each token.
struct Rope {
    rotated: usize,
    is_neox: bool,
    positions: Vec<i32>,
    divisors: Vec<f32>,
}

impl Rope {
    fn new(values: &mut Values, width: usize, tokens: usize) -> Self {
        let pairs = values.rng.usize(1..=width / 2);
        Self {
            rotated: 2 * pairs,
            is_neox: values.rng.bool(),
            positions: (0..tokens).map(|_| values.rng.i32(-50..100_000)).collect(),
            divisors: (0..width / 2).map(|_| 1.0 + values.rng.f32()).collect(),
        }
    }

    fn node(&self, case: &mut Case, x: u16, shape: &[usize]) -> u16 {
        let positions = case.leaf(I32, &[self.positions.len()], &self.positions);
        let divisors = case.leaf(F32, &[self.divisors.len()], &self.divisors);
        let integers = [
            0,
            self.rotated.try_into().unwrap(),
            2 * i32::from(self.is_neox),
            0,
            4096,
        ];
        let floats = [BASE, 0.5, 0.0, 1.25, 32.0, 1.0].map(|it| it.to_bits().cast_signed());
        case.node(
            Op::Rope,
            &[x, positions, divisors],
            shape,
            &[&integers[..], &floats].concat(),
        )
    }

    fn apply(&self, row: &mut [f32], token: usize) {
        let (pairs, mut angle) = (self.rotated / 2, self.positions[token] as f32);
        for pair in 0..pairs {
            let (a, b) = if self.is_neox {
                (pair, pair + pairs)
            } else {
                (2 * pair, 2 * pair + 1)
            };
            let turned = 0.5 * (angle / self.divisors[pair]);
            let (cosine, sine) = (turned.cos() * 1.25, turned.sin() * 1.25);
            (row[a], row[b]) = (
                row[a] * cosine - row[b] * sine,
                row[a] * sine + row[b] * cosine,
            );
            angle *= BASE.powf(-2.0 / self.rotated as f32);
        }
    }
}

#[test]
fn any_chain_of_ops_equals_its_reference() {
    for seed in 0..150 {
        let (mut case, mut values) = (Case::default(), Values::new(seed));
        let shape @ [width, heads, tokens] = [150, 6, 30].map(|most| values.rng.usize(1..most));
        let mut rows = values.floats(width, heads * tokens);
        let mut last = case.leaf(F32, &shape, &rows);
        for _ in 0..values.rng.usize(1..5) {
            let before = last;
            match values.pick(&[Op::Add, Op::Mul, Op::Glu, Op::RmsNorm, Op::Rope]) {
                Op::Rope if width.is_multiple_of(2) => {
                    let rope = Rope::new(&mut values, width, tokens);
                    last = rope.node(&mut case, last, &shape);
                    for (number, row) in rows.chunks_mut(width).enumerate() {
                        rope.apply(row, number / heads);
                    }
                }
                Op::Rope | Op::RmsNorm => {
                    last = case.node(
                        Op::RmsNorm,
                        &[last],
                        &shape,
                        &[EPSILON.to_bits().cast_signed()],
                    );
                    rows = rows
                        .chunks(width)
                        .flat_map(|row| rms_norm(row, EPSILON))
                        .collect();
                }
                op => {
                    let [down, deep] = if op == Op::Glu {
                        [heads, tokens]
                    } else {
                        [heads, tokens].map(|all| values.pick(&[1, all]))
                    };
                    let others = values.floats(width, down * deep);
                    let operand = case.leaf(F32, &[width, down, deep], &others);
                    last = case.node(
                        op,
                        &[last, operand],
                        &shape,
                        if op == Op::Glu { &[SWIGLU] } else { &[] },
                    );
                    for (index, value) in rows.iter_mut().enumerate() {
                        let row = index / width;
                        let other = others
                            [(row / heads % deep * down + row % down) * width + index % width];
                        *value = match op {
                            Op::Add => *value + other,
                            Op::Mul => *value * other,
                            _ => gated(*value, other),
                        };
                    }
                }
            }
            // As ggml's allocator does, where nothing else reads the operand.
            if values.rng.bool() {
                case.graph[last].address = case.graph[before].address;
            }
        }
        case.assert_yields(&[(last, rows)], seed);
    }
}

#[test]
fn rotated_keys_go_to_their_cells_and_no_others() {
    for seed in 0..60 {
        let (mut case, mut values) = (Case::default(), Values::new(seed));
        let r#type = values.pick(&[F16, Q8_0]);
        let width = values.rng.usize(1..5) * if r#type == F16 { 18 } else { 32 };
        let (heads, tokens, cells) = (values.rng.usize(1..4), values.rng.usize(1..80), 90);
        let mut rows = values.floats(width, heads * tokens);
        let mut cached = values.rows(r#type, width * heads, cells);
        // In order, or scattered and with repeats, of which the last counts.
        let cell = |token| {
            if seed % 2 == 0 {
                token + 3
            } else {
                values.rng.usize(..cells)
            }
        };
        let chosen = Vec::from_iter((0..tokens).map(cell));
        let rope = Rope::new(&mut values, width, tokens);
        let x = case.leaf(F32, &[width, heads, tokens], &rows);
        let table = case.leaf(r#type, &[width * heads, cells], &cached);
        let ids = case.leaf(I64, &[tokens], &chosen);
        let rotated = rope.node(&mut case, x, &[width, heads, tokens]);
        let merged = case
            .graph
            .reshape(rotated, &[(width * heads) as u64, tokens as u64]);
        case.graph
            .in_place(Op::SetRows, &[merged, ids, table], table);

        for (token, row) in rows.chunks_mut(width * heads).enumerate() {
            row.chunks_mut(width)
                .for_each(|head| rope.apply(head, token));
            let bytes = encode(r#type, row);
            cached[chosen[token] * bytes.len()..][..bytes.len()].copy_from_slice(&bytes);
        }
        for variant in variants() {
            let found = decode(r#type, case.run(variant).unwrap().bytes(table));
            assert_same(&found, &decode(r#type, &cached), (seed, variant));
        }
    }
}

#[test]
fn a_cell_outside_the_cache_is_refused() {
    for cell in [5, -1, i64::MAX, i64::MIN] {
        let mut case = Case::default();
        let x = case.leaf(F32, &[8, 2], &[1f32; 16]);
        let table = case.leaf(F16, &[8, 5], &[0u16; 40]);
        let ids = case.leaf(I64, &[2], &[4, cell]);
        case.graph.in_place(Op::SetRows, &[x, ids, table], table);
        let refusal = case.run(variants()[0]).err().unwrap();
        assert_eq!((refusal.value, refusal.limit), (cell, 5));
    }
}
