//! Graphs that pass: a node for each op, and the skeletons of two kinds of model.

use ggml_sys::Op::{self, *};
use ggml_sys::Type::{self, F16, F32, I32, I64, Q4_K, Q8_0};
use wire::message::Tensor;

use crate::builder::Builder;

type Shape = (Type, &'static [u64]);

const X: Shape = (F32, &[8, 8, 2]);
const IMAGE: Shape = (F32, &[8, 8, 2, 1]);
const HEADS: Shape = (F32, &[64, 2, 4]);
const STATE: Shape = (F32, &[64 * 64 * 2, 2]);
const WKV: Shape = (F32, &[128, 4 + 64 * 2]);
const ONE: i32 = 1f32.to_bits().cast_signed();

/// A graph with a node of `op`, after its operands in slot order. `None` if `op` is not allowed.
#[rustfmt::skip]
pub fn sample(op: Op) -> Option<Builder> {
    let (operands, (r#type, shape), params): (&[Shape], Shape, &[i32]) = match op {
        None | Reshape | View | Permute | Transpose | Dup | Cont | Sqr | Sqrt | Log | Sin | Cos
        | Clamp | Unary | Scale | LeakyRelu | Fill | Tri | Cumsum | Norm | L2Norm | RmsNorm | Roll
        | Upscale | Repeat => (&[X], X, &[]),
        Add | Sub | Mul | Div => (&[X, (F32, &[8])], X, &[]),
        Cpy => (&[(F32, &[64, 2]), (Q8_0, &[64, 2])], (Q8_0, &[64, 2]), &[]),
        Set | Acc => (&[X, (F32, &[4, 2])], X, &[32, 256, 512, 464]),
        GetRows => (&[(Q8_0, &[32, 10]), (I32, &[3])], (F32, &[32, 3]), &[]),
        SetRows => (&[(F32, &[32, 3]), (I64, &[3])], (F16, &[32, 10]), &[]),
        AddId => (&[X, (F32, &[8, 10]), (I32, &[8, 2])], X, &[]),
        Glu => (&[X], (F32, &[4, 8, 2]), &[2]),
        Arange => (&[], (F32, &[1]), &[0, ONE, ONE]),
        TimestepEmbedding => (&[(F32, &[3])], (F32, &[8, 3]), &[8, 10_000]),
        Sum => (&[X], (F32, &[1]), &[]),
        SumRows | Mean => (&[X], (F32, &[1, 8, 2]), &[]),
        GroupNorm => (&[X], X, &[2]),
        Argmax => (&[(F32, &[8, 3])], (I32, &[3]), &[]),
        Argsort => (&[X], (I32, &[8, 8, 2]), &[]),
        TopK => (&[X], (I32, &[3, 8, 2]), &[]),
        MulMat => (&[(Q4_K, &[256, 8]), (F32, &[256, 5])], (F32, &[8, 5]), &[]),
        MulMatId => (&[(Q4_K, &[256, 8, 10]), (F32, &[256, 1, 3]), (I32, &[2, 3])], (F32, &[8, 2, 3]), &[]),
        OutProd | SolveTri => (&[X, X], X, &[]),
        Dsv4HcComb => (&[(F32, &[24, 2]), (F32, &[3]), (F32, &[24])], (F32, &[4, 4, 2]), &[0, 20]),
        Dsv4HcPre => (&[X, (F32, &[8, 2])], (F32, &[8, 2]), &[]),
        Dsv4HcPost => (&[(F32, &[8, 2]), X, (F32, &[8, 2]), X], X, &[]),
        SoftMax => (&[X, (F16, &[8, 8]), (F32, &[2])], X, &[]),
        Rope | RopeBack => (&[HEADS, (I32, &[4]), (F32, &[24])], HEADS, &[0, 48]),
        FlashAttnExt => (
            &[HEADS, (F16, &[64, 10, 2]), (Q8_0, &[32, 10, 2]), (F16, &[6, 2]), (F32, &[4]), (I32, &[6])],
            (F32, &[32, 4, 2]), &[],
        ),
        LightningIndexer => (&[HEADS, (F16, &[64, 1, 6]), (F32, &[2, 4]), (F16, &[6, 4])], (F32, &[6, 4]), &[]),
        TopKMask => (&[X, (I32, &[3, 8, 2]), X, (I32, &[2, 8]), (I32, &[1, 8, 2])], X, &[]),
        SsmConv => (&[X, (F32, &[4, 8])], (F32, &[8, 5, 2]), &[]),
        SsmScan => (
            &[(F32, &[16, 8, 8, 10]), X, (F32, &[8, 2]), (F32, &[1, 8]), (F32, &[16, 1, 2]), (F32, &[16, 1, 2]), (I32, &[1])],
            (F32, &[128 + 1024]), &[1],
        ),
        RwkvWkv6 => (&[HEADS, HEADS, HEADS, (F32, &[64, 2]), HEADS, STATE], WKV, &[]),
        RwkvWkv7 => (&[HEADS, HEADS, HEADS, HEADS, HEADS, HEADS, STATE], WKV, &[]),
        GatedLinearAttn => (&[HEADS, HEADS, HEADS, HEADS, STATE], WKV, &[]),
        GatedDeltaNet => (&[HEADS, HEADS, HEADS, HEADS, (F32, &[1, 2, 4]), (F32, &[64, 64, 2])], (F32, &[128, 68]), &[1]),
        Im2col => (&[(F16, &[3, 3, 2]), IMAGE], (F16, &[18, 6, 6]), &[1, 1, 0, 0, 1, 1, 1]),
        Im2col3d => (&[(F16, &[3, 3, 2]), IMAGE], (F16, &[18, 6, 6]), &[1, 1, 1, 0, 0, 0, 1, 1, 1, 1]),
        Col2im1d => (&[(F32, &[8, 3])], (F32, &[8, 2]), &[2, 2, 0]),
        Conv2d => (&[(F16, &[3, 3, 2, 5]), IMAGE], (F32, &[6, 6, 5]), &[1, 1, 0, 0, 1, 1]),
        Conv3d => (&[(F16, &[3, 3, 2]), IMAGE], (F32, &[6, 6]), &[1, 1, 1, 0, 0, 0, 1, 1, 1, 1, 1, 1]),
        Conv2dDw => (&[(F32, &[3, 3, 1, 2]), IMAGE], IMAGE, &[1, 1, 1, 1, 1, 1]),
        ConvTranspose1d => (&[X, (F32, &[3, 2])], (F32, &[12, 8]), &[2]),
        ConvTranspose2d => (&[(F16, &[2, 2, 5, 2]), IMAGE], (F32, &[16, 16, 5]), &[2]),
        Pool1d => (&[X], (F32, &[4, 8, 2]), &[0, 2, 2, 0]),
        Pool2d => (&[X], (F32, &[4, 4, 2]), &[0, 2, 2, 2, 2]),
        Concat => (&[X, X], (F32, &[8, 16, 2]), &[1]),
        Diag => (&[(F32, &[8, 1, 2])], X, &[]),
        Pad | PadReflect1d => (&[X], (F32, &[11, 8, 2]), &[1, 2]),
        _ => return Option::None,
    };
    let mut graph = Builder::default();
    let src: Vec<_> = operands.iter().map(|&(r#type, shape)| graph.leaf(r#type, shape)).collect();
    let node = graph.node(op, &src, r#type, shape);
    graph.params(params);
    if op == Cpy {
        graph[node].address = graph[1].address;
    }
    Some(graph)
}

/// A graph of one token through layers of attention and a product, with experts if asked.
pub fn decoder(layers: usize, experts: bool) -> Builder {
    const STREAM: &[u64] = &[256];
    let mut g = Builder::default();
    let (token, cell) = (g.leaf(I32, &[1]), g.leaf(I64, &[1]));
    let embeddings = g.weight(Q4_K, &[256, 100]);
    let mut x = g.node(GetRows, &[embeddings, token], F32, STREAM);
    for _ in 0..layers {
        let (scale, square) = (g.weight(F32, STREAM), g.weight(Q4_K, &[256, 256]));
        let norm = g.node(RmsNorm, &[x], F32, STREAM);
        x = g.node(Mul, &[norm, scale], F32, STREAM);
        x = g.node(MulMat, &[square, x], F32, STREAM);
        let cache = g.leaf(F16, &[256, 16]);
        g.in_place(SetRows, &[x, cell, cache], cache);
        x = g.node(
            FlashAttnExt,
            &[x, cache, cache, Tensor::ABSENT],
            F32,
            STREAM,
        );
        if experts {
            let (router, weights) = (g.weight(F32, &[256, 8]), g.weight(Q4_K, &[256, 256, 8]));
            let scores = g.node(MulMat, &[router, x], F32, &[8]);
            let ranking = g.node(Argsort, &[scores], I32, &[8]);
            let ids = g.head(ranking, 2);
            g.node(MulMatId, &[weights, x, ids], F32, &[256, 2]);
            g.node(MulMatId, &[weights, x, ids], F32, &[256, 2]);
        }
    }
    g
}

#[test]
fn every_allowed_op_has_a_sample_that_passes() {
    for &op in Op::ALL {
        let sample = sample(op);
        assert_eq!(sample.is_some(), check::allows(op), "{op}");
        if let Some(Err(refusal)) = sample.map(|graph| graph.check()) {
            panic!("{op}: {refusal}");
        }
    }
}
