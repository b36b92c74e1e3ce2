//! Attention. Its reference sees only one query and its keys, in no particular order. So a result
//! that equals it depends on no other query, and not on where the cells lie.

use ggml_sys::Op;
use ggml_sys::Type::{self, F16, F32, I32, Q8_0};
use half::f16;
use wire::message::Tensor;

use crate::case::{Case, variants};
use crate::reference::{Query, decode, encode};
use crate::values::Values;

/// Keys or values, with a cell's heads side by side as llama.cpp keeps them.
struct Cache {
    tensor: u16,
    floats: Vec<f32>,
    shape: [usize; 4],
}

impl Cache {
    fn new(
        case: &mut Case,
        values: &mut Values,
        magnitude: f32,
        [heads, cells, sequences]: [usize; 3],
    ) -> Self {
        let r#type: Type = values.pick(&[F16, Q8_0]);
        let width = if r#type == F16 {
            values.pick(&[1, 7, 16, 40, 64, 81])
        } else {
            values.pick(&[32, 96])
        };
        let rows = heads * cells * sequences;
        // Special values are kept rare, or they would reach every query.
        let is_special = std::mem::take(&mut values.is_special);
        let mut floats = Vec::from_iter(values.floats(width, rows).iter().map(|it| it * magnitude));
        values.is_special = is_special;
        for _ in 0..6 {
            let row = values.rng.usize(..rows);
            floats[row * width..][..width].copy_from_slice(&values.floats(width, 1));
        }
        let (bytes, shape) = (encode(r#type, &floats), [width, heads, cells, sequences]);
        let tensor = case.leaf(r#type, &shape, &bytes);
        case.graph[tensor].ne.swap(1, 2);
        case.graph[tensor].nb.swap(1, 2);
        Self {
            tensor,
            floats: decode(r#type, &bytes),
            shape,
        }
    }

    fn row(&self, head: usize, cell: usize, sequence: usize) -> &[f32] {
        let [width, heads, cells, sequences] = self.shape;
        &self.floats[((sequence % sequences * cells + cell) * heads + head) * width..][..width]
    }
}

/// Runs of hidden keys, some of them whole blocks, and now and then a query that sees none.
fn masks(values: &mut Values, keys: usize, rows: usize) -> Vec<u16> {
    let mut masks = Vec::new();
    while masks.len() < keys * rows {
        let value = values.pick(&[0.0, 0.0, -1.5, f32::NEG_INFINITY, f32::NEG_INFINITY]);
        let run = values.pick(&[1, 1, 3, 20, 50]);
        masks.extend([f16::from_f32(value).to_bits()].repeat(run));
    }
    masks.truncate(keys * rows);
    masks
}

#[test]
fn attention_equals_its_reference_and_is_near_the_textbooks() {
    for seed in 0..120 {
        let (mut case, mut values) = (Case::default(), Values::new(seed));
        let [kv_heads, group, sequences] = [4, 4, 3].map(|most| values.rng.usize(1..most));
        // The last query count is cut into chunks.
        let (heads, queries) = (kv_heads * group, values.pick(&[1, 1, 1, 2, 5, 11, 37, 131]));
        let (cells, streams) = (values.rng.usize(1..100), values.pick(&[1, sequences]));
        let magnitude = values.pick(&[1.0, 1.0, 129.0, 20_000.0]);
        let [k, v] = [1.0, magnitude]
            .map(|it| Cache::new(&mut case, &mut values, it, [kv_heads, cells, streams]));
        let (key_width, width) = (k.shape[0], v.shape[0]);
        let input = values.floats(key_width, queries * heads * sequences);
        let q = case.leaf(F32, &[key_width, queries, heads, sequences], &input);

        let mut src = [
            q,
            k.tensor,
            v.tensor,
            Tensor::ABSENT,
            Tensor::ABSENT,
            Tensor::ABSENT,
        ];
        let (mut keys, mut listed, mut mask, mut sinks) = (cells, None, None, None);
        if values.rng.u8(..3) == 0 {
            keys = values.rng.usize(1..70);
            let cell = |_| values.rng.i32(-9..cells.try_into().unwrap());
            src[5] = case.leaf(
                I32,
                &[keys, sequences],
                listed.insert(Vec::from_iter((0..keys * sequences).map(cell))),
            );
        }
        if values.rng.u8(..5) > 0 {
            src[3] = case.leaf(
                F16,
                &[keys, queries, 1, sequences],
                mask.insert(masks(&mut values, keys, queries * sequences)),
            );
        }
        if values.rng.u8(..3) == 0 {
            src[4] = case.leaf(F32, &[heads], sinks.insert(values.floats(heads, 1)));
        }
        let params @ [scale, max_bias, cap] = [
            0.3,
            values.pick(&[0.0, 0.0, 8.0]),
            values.pick(&[0.0, 0.0, 5.0]),
        ];
        let params = params.map(|it: f32| it.to_bits().cast_signed());
        let node = case.node(
            Op::FlashAttnExt,
            &src,
            &[width, heads, queries, sequences],
            &params,
        );

        let mut expected = Vec::new();
        for row in 0..sequences * queries * heads {
            let (sequence, query, head) =
                (row / heads / queries, row / heads % queries, row % heads);
            let sees = |key: usize| {
                let cell = listed
                    .as_ref()
                    .map_or(Ok(key), |it| it[sequence * keys + key].try_into())
                    .ok()?;
                let mask = mask.as_ref().map_or(0.0, |it| {
                    f16::from_bits(it[row / heads * keys + key]).to_f32()
                });
                let [key, value] = [&k, &v].map(|it| it.row(head / group, cell, sequence));
                (mask > f32::NEG_INFINITY).then_some((key, value, mask))
            };
            let whole = 1 << heads.ilog2();
            let power = if head < whole {
                head as f32 + 1.0
            } else {
                (head - whole) as f32 + 0.5
            };
            let mut query = Query {
                query: &input[((sequence * heads + head) * queries + query) * key_width..]
                    [..key_width],
                seen: (0..keys).filter_map(sees).collect(),
                slope: (-max_bias * power / whole as f32).exp2(),
                sink: sinks.as_ref().map_or(f32::NEG_INFINITY, |it| it[head]),
                width,
                scale,
                cap,
            };
            values.rng.shuffle(&mut query.seen);
            let result = query.attend();
            for (&found, ideal) in result
                .iter()
                .zip(query.ideal())
                .filter(|_| !values.is_special)
            {
                assert!(
                    (f64::from(found) - ideal).abs() < 1e-5 * f64::from(magnitude),
                    "{found} is not {ideal}: {seed}"
                );
            }
            expected.extend(result);
        }
        case.assert_yields(&[(node, expected)], seed);
    }
}

#[test]
fn a_block_without_cells_adds_nothing() {
    let mut case = Case::default();
    let q = case.leaf(F32, &[16], &[1f32; 16]);
    let cache = case.leaf(F16, &[16], &[f16::ONE.to_bits(); 16]);
    // The first node leaves its scores in the scratch space.
    let nodes = [0, -1].map(|last| {
        let cells = case.leaf(I32, &[32], &[[0; 16], [last; 16]]);
        let src = [q, cache, cache, Tensor::ABSENT, Tensor::ABSENT, cells];
        (case.node(Op::FlashAttnExt, &src, &[16], &[]), vec![1.0; 16])
    });
    case.assert_yields(&nodes, ());
}

#[test]
fn a_listed_cell_outside_the_cache_is_refused() {
    let mut case = Case::default();
    let q = case.leaf(F32, &[4], &[1f32; 4]);
    let cache = case.leaf(F16, &[4, 3], &[0u16; 12]);
    let cells = case.leaf(I32, &[3], &[-7, 2, 3]);
    case.node(
        Op::FlashAttnExt,
        &[q, cache, cache, Tensor::ABSENT, Tensor::ABSENT, cells],
        &[4],
        &[],
    );
    let refusal = case.run(variants()[0]).err().unwrap();
    assert_eq!((refusal.value, refusal.limit), (3, 3));
}
