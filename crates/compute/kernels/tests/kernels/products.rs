//! Products of weights.

use ggml_sys::Op;
use ggml_sys::Type::{self, F32, I32};
use kernels::Format;

use crate::case::{Case, size, variants};
use crate::reference::{gated, rms_norm};
use crate::values::Values;

pub const SWIGLU: i32 = 2;
pub const EPSILON: f32 = 1e-5;

fn types() -> Vec<Type> {
    Type::ALL
        .iter()
        .copied()
        .filter(|&it| Format::of(it).is_some())
        .collect()
}

struct Weights {
    tensor: u16,
    format: Format,
    bytes: Vec<u8>,
    row_bytes: usize,
    rows: usize,
}

impl Weights {
    fn new(
        case: &mut Case,
        values: &mut Values,
        r#type: Type,
        shape @ [width, rows, planes]: [usize; 3],
    ) -> Self {
        let bytes = values.rows(r#type, width, rows * planes);
        Self {
            tensor: case.weight(r#type, &shape, &bytes),
            format: Format::of(r#type).unwrap(),
            row_bytes: bytes.len() / (rows * planes),
            bytes,
            rows,
        }
    }

    fn times(&self, plane: usize, token: &[f32]) -> Vec<f32> {
        let rows = self
            .bytes
            .chunks(self.row_bytes)
            .skip(plane * self.rows)
            .take(self.rows);
        rows.map(|row| self.format.reference(row, token)).collect()
    }

    fn times_all(&self, tokens: &[f32], width: usize) -> Vec<f32> {
        tokens
            .chunks(width)
            .flat_map(|token| self.times(0, token))
            .collect()
    }
}

#[test]
fn the_common_types_all_have_a_kernel() {
    use Type::{F16, MXFP4, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0};
    assert!(
        [Q4_K, Q5_K, Q6_K, Q4_0, Q5_0, Q8_0, MXFP4, F16]
            .iter()
            .all(|it| types().contains(it))
    );
}

#[test]
fn a_changed_tile_needs_a_new_layout_number() {
    let (mut digest, mut buffer) = (0u32, Vec::new());
    for r#type in types() {
        let block = size(r#type.block_bytes());
        let bytes = Vec::from_iter((0..=250).cycle().take(Format::ROWS * block));
        Format::of(r#type)
            .unwrap()
            .pack(bytes.chunks(block), &mut buffer);
        digest = buffer
            .iter()
            .fold(digest, |sum, word| sum.wrapping_mul(31).wrapping_add(*word));
    }
    assert_eq!((Format::LAYOUT, digest), (2, 1_367_911_160));
}

#[test]
fn a_product_equals_its_reference_for_every_type_and_number_of_tokens() {
    for r#type in types() {
        for (seed, tokens) in (0..).zip([1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 23, 1, 1, 1]) {
            let (mut case, mut values) = (Case::default(), Values::new(seed));
            let blocks = if r#type.is_quantized() {
                values.rng.usize(1..4)
            } else {
                values.rng.usize(1..90)
            };
            let (width, rows) = (
                blocks * size(r#type.block_elements()),
                values.rng.usize(1..70),
            );
            let weights = Weights::new(&mut case, &mut values, r#type, [width, rows, 1]);
            let mut input = values.floats(width, tokens);
            // Codes of 127 throughout bring partial sums nearest to overflow.
            if seed % 2 == 1 {
                input[..width].fill(values.pick(&[1.0, -1.0]));
            }
            let x = case.leaf(F32, &[width, tokens], &input);
            let product = case.node(Op::MulMat, &[weights.tensor, x], &[rows, tokens], &[]);
            let expected = weights.times_all(&input, width);
            assert!(values.is_special || expected.iter().all(|it| it.is_finite()));
            case.assert_yields(&[(product, expected)], (r#type, seed));
        }
    }
}

#[test]
fn a_prompt_of_several_slabs_equals_its_reference() {
    let (mut case, mut values) = (Case::default(), Values::new(0));
    let (width, rows, tokens) = (8192, 19, 67);
    let weights = Weights::new(&mut case, &mut values, Type::Q4_K, [width, rows, 1]);
    let input = values.floats(width, tokens);
    let x = case.leaf(F32, &[width, tokens], &input);
    let product = case.node(Op::MulMat, &[weights.tensor, x], &[rows, tokens], &[]);
    case.assert_yields(&[(product, weights.times_all(&input, width))], ());
}

#[test]
fn a_norm_a_gate_and_a_sum_equal_their_reference_around_products_of_mixed_types() {
    for seed in 0..24 {
        let (mut case, mut values) = (Case::default(), Values::new(seed));
        let (width, rows, tokens) = (256, values.rng.usize(1..50), values.rng.usize(1..11));
        let [gate, up, other] = [(); 3].map(|()| {
            let r#type = values.pick(&types());
            Weights::new(&mut case, &mut values, r#type, [width, rows, 1])
        });
        let (input, factors) = (values.floats(width, tokens), values.floats(width, 1));
        // A bias, or a residual.
        let addend_rows = values.pick(&[1, tokens]);
        let addends = values.floats(rows, addend_rows);
        let x = case.leaf(F32, &[width, tokens], &input);
        let factor = case.leaf(F32, &[width], &factors);
        let addend = case.leaf(F32, &[rows, addend_rows], &addends);
        let norm = case.node(
            Op::RmsNorm,
            &[x],
            &[width, tokens],
            &[EPSILON.to_bits().cast_signed()],
        );
        let scaled = case.node(Op::Mul, &[norm, factor], &[width, tokens], &[]);
        let pair = [&gate, &up]
            .map(|it| case.node(Op::MulMat, &[it.tensor, scaled], &[rows, tokens], &[]));
        let glu = case.node(Op::Glu, &pair, &[rows, tokens], &[SWIGLU]);
        let product = case.node(Op::MulMat, &[other.tensor, scaled], &[rows, tokens], &[]);
        let sum = case.node(Op::Add, &[product, addend], &[rows, tokens], &[]);
        if addend_rows == tokens {
            case.graph[sum].address = case.graph[addend].address;
        }

        let normed = input.chunks(width).flat_map(|row| rms_norm(row, EPSILON));
        let scaled = Vec::from_iter(normed.zip(factors.iter().cycle()).map(|(a, b)| a * b));
        let [gate, up, other] =
            [gate, up, other].map(|it| it.times_all(&scaled, width).into_iter());
        let expected = [
            (
                glu,
                gate.zip(up).map(|(gate, up)| gated(gate, up)).collect(),
            ),
            (
                sum,
                other
                    .zip(addends.iter().cycle())
                    .map(|(a, b)| a + b)
                    .collect(),
            ),
        ];
        case.assert_yields(&expected, seed);
    }
}

#[test]
fn expert_products_equal_their_reference() {
    for (seed, r#type) in (0..).zip(types().repeat(2)) {
        let (mut case, mut values) = (Case::default(), Values::new(seed));
        let (width, rows, experts) = (256, values.rng.usize(1..40), values.rng.usize(1..6));
        let (slots, tokens) = (values.rng.usize(1..4), values.rng.usize(1..14));
        let copies = values.pick(&[1, slots]);
        let weights = Weights::new(&mut case, &mut values, r#type, [width, rows, experts]);
        let input = values.floats(width, copies * tokens);
        let chosen = Vec::from_iter(
            (0..slots * tokens).map(|_| values.rng.i32(-1..experts.try_into().unwrap())),
        );
        let x = case.leaf(F32, &[width, copies, tokens], &input);
        let ids = case.leaf(I32, &[slots, tokens], &chosen);
        let product = case.node(
            Op::MulMatId,
            &[weights.tensor, x, ids],
            &[rows, slots, tokens],
            &[],
        );
        let row = |(number, &expert): (usize, &i32)| {
            let token = &input[(number / slots * copies + number % copies) * width..][..width];
            expert
                .try_into()
                .map_or(vec![0.0; rows], |expert| weights.times(expert, token))
        };
        case.assert_yields(
            &[(product, chosen.iter().enumerate().flat_map(row).collect())],
            (r#type, seed),
        );
    }
}

#[test]
fn an_expert_that_does_not_exist_is_refused() {
    for expert in [3, -2, i32::MAX, i32::MIN] {
        let mut case = Case::default();
        let weights = Weights::new(&mut case, &mut Values::new(0), Type::Q8_0, [32, 4, 3]);
        let x = case.leaf(F32, &[32], &[1f32; 32]);
        let ids = case.leaf(I32, &[2], &[2, expert]);
        case.node(Op::MulMatId, &[weights.tensor, x, ids], &[4, 2], &[]);
        let refusal = case.run(variants()[0]).err().unwrap();
        assert_eq!((refusal.value, refusal.limit), (expert.into(), 3));
    }
}
