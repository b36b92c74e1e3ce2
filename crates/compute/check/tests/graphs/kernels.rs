//! Nodes that ggml's constructors would build, and that its kernels cannot run safely.

use check::{Topology, suits_repacked};
use ggml_sys::Op;
use ggml_sys::Type::{F16, F32, I32, Q4_K, Q8_0};

use crate::builder::{Builder, FILE, SIZE};
use crate::samples::{decoder, sample};

fn node(op: Op) -> Builder {
    sample(op).unwrap()
}

#[test]
fn a_patch_ends_inside_its_result() {
    for op in [Op::Set, Op::Acc] {
        node(op).refuses("a window inside", |g| g[2].params[3] += 4);
        node(op).refuses("parameter:", |g| g[2].params[0] = -32);
    }
}

#[test]
fn a_quantized_row_fits_the_working_memory() {
    node(Op::Cpy).refuses("no shorter", |g| {
        (g[0].ne, g[0].nb) = ([128, 1, 1, 1], [4, 512, 512, 512]);
    });
}

#[test]
fn scattered_blocks_keep_their_shape() {
    let mut graph = Builder::default();
    let blocks = graph.leaf(Q8_0, &[64, 2]);
    let half = graph.head(blocks, 32);
    let copy = graph.node(Op::Cont, &[half], Q8_0, &[32, 2]);
    graph.refuses("scattered blocks", |g| g[copy].ne = [64, 1, 1, 1]);
}

#[test]
fn the_stride_of_a_single_row_counts_where_a_kernel_steps_by_it() {
    let mut graph = Builder::default();
    let x = graph.leaf(F32, &[8, 1, 4]);
    graph.node(Op::LeakyRelu, &[x], F32, &[8, 1, 4]);
    graph.refuses("evenly spaced rows", |g| g[x].nb[1] = 1 << 20);

    node(Op::Pool2d).refuses("evenly spaced planes", |g| g[0].nb[2] = 4);
    node(Op::SsmScan).refuses("strides of a new tensor", |g| g[0].nb[3] *= 2);
}

#[test]
fn a_hadamard_product_is_square() {
    node(Op::MulMat).refuses("a square shape", |g| g.params(&[0, 1]));
}

#[test]
fn working_memory_is_bounded() {
    let mut graph = Builder::default();
    let (weights, x) = (graph.leaf(Q4_K, &[1 << 20]), graph.leaf(F32, &[1 << 20]));
    let product = graph.node(Op::MulMat, &[weights, x], F32, &[1]);
    graph.refuses("scratch:", |g| {
        (g[x].ne[1], g[x].nb[1]) = (1 << 16, 0);
        (g[product].ne[1], g[product].nb) = (1 << 16, [4, 4, 1 << 18, 1 << 18]);
    });
}

#[test]
fn parameters_cannot_divide_by_zero_or_reach_an_assertion() {
    node(Op::GroupNorm).refuses("parameter:", |g| g.params(&[0]));
    node(Op::Col2im1d).refuses("parameter:", |g| g.params(&[0]));
    node(Op::Unary).refuses("parameter:", |g| g.params(&[22]));
    node(Op::RmsNorm).refuses("epsilon", |g| g.params(&[f32::NAN.to_bits().cast_signed()]));
    node(Op::Rope).refuses("parameter:", |g| g.params(&[0, 66]));
    node(Op::Arange).refuses("each step", |g| g.params(&[0, 0, 0]));
}

#[test]
fn a_mask_covers_every_key() {
    node(Op::SoftMax).refuses("each key", |g| g[1].ne[1] = 7);
    node(Op::FlashAttnExt).refuses("each key", |g| g[3].ne[0] = 5);
}

#[test]
fn a_partial_rotation_reads_past_its_factors_only_on_their_page() {
    let mut graph = node(Op::Rope);
    graph[2].address.offset = SIZE - 32 * 4;
    graph.refuses("extent:", |g| g[2].address.offset += 4);
    graph[2].address.buffer = FILE;
    graph[2].address.offset = SIZE - 24 * 4;
    graph.check().unwrap();
}

#[test]
fn the_loaders_probes_pass_as_topologies_but_never_run() {
    let probe = |op, words, change: fn(&mut Builder)| {
        let mut graph = node(op);
        graph.refuses(words, change);
        change(&mut graph);
        Topology::check(&graph.tensors).unwrap();
    };
    probe(Op::Rope, "a pair to rotate", |g| g.params(&[0, 0]));
    probe(Op::RwkvWkv6, "bonus", |g| g[3].ne[1] = 1);
    probe(Op::Mul, "F32 with F32", |g| g[1].r#type = F16 as u32);
}

fn last_suits_repacked(graph: &Builder) -> bool {
    let graph = graph.check().unwrap();
    let tensors = graph.topology().tensors();
    suits_repacked(tensors.last().unwrap(), tensors)
}

#[test]
fn repacked_products_take_contiguous_aligned_rows() {
    let product = |shape: [u64; 3], gap| {
        let mut graph = Builder::default();
        let weights = graph.weight(Q4_K, &[256, 8]);
        let x = graph.leaf(F32, &shape);
        graph[x].nb[1] += gap;
        graph.node(Op::MulMat, &[weights, x], F32, &[8, shape[1], shape[2]]);
        last_suits_repacked(&graph)
    };
    assert!(product([256, 5, 1], 0) && product([256, 8, 2], 0) && product([256, 3, 1], 64));
    assert!(!product([256, 5, 1], 64) && !product([256, 5, 2], 0));
}

#[test]
fn repacked_experts_are_only_for_ids_that_cannot_repeat() {
    assert!(last_suits_repacked(&decoder(1, true)));
    assert!(!last_suits_repacked(&node(Op::MulMatId)));

    let mut graph = Builder::default();
    let (weights, x) = (graph.weight(Q4_K, &[256, 8, 4]), graph.leaf(F32, &[256]));
    let only = graph.leaf(I32, &[1]);
    graph.node(Op::MulMatId, &[weights, x, only], F32, &[8]);
    assert!(last_suits_repacked(&graph));
}
