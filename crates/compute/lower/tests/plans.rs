//! What a graph is lowered to, and where its plan's preemption points are.

#[expect(dead_code, reason = "the checker's tests use the rest")]
#[path = "../../check/tests/graphs/builder.rs"]
mod builder;

use builder::Builder;
use ggml_sys::Type::{F16, F32, I32, I64, Q4_0};
use ggml_sys::{FLAG_OUTPUT, Op};
use lower::{Action, Kernel, Output, Plan, Segment};

const WIDTH: u64 = 64;
const HEADS: u64 = 2;
const HEAD: u64 = WIDTH / HEADS;
const CELLS: u64 = 256;

/// One layer of a Llama, in the order in which llama.cpp lists its nodes.
struct Layer {
    graph: Builder,
    /// The first norm's output, its three products, and the attention's projection.
    normed: u16,
    qkv: [u16; 3],
    rotated_query: u16,
    projected: u16,
    residual: u16,
}

impl Layer {
    fn new(tokens: u64) -> Self {
        let (mut g, rows) = (Builder::default(), [WIDTH, tokens]);
        let (x, positions, cells) = (
            g.leaf(F32, &rows),
            g.leaf(I32, &[tokens]),
            g.leaf(I64, &[tokens]),
        );
        let norm = |g: &mut Builder, x| {
            let (norm, factors) = (
                g.node(Op::RmsNorm, &[x], F32, &rows),
                g.weight(F32, &[WIDTH]),
            );
            g.node(Op::Mul, &[norm, factors], F32, &rows)
        };
        let product = |g: &mut Builder, x| {
            let weights = g.weight(Q4_0, &[WIDTH, WIDTH]);
            g.node(Op::MulMat, &[weights, x], F32, &rows)
        };
        let rope = |g: &mut Builder, x| {
            let heads = g.reshape(x, &[HEAD, HEADS, tokens]);
            let rotated = g.node(Op::Rope, &[heads, positions], F32, &[HEAD, HEADS, tokens]);
            g.params(&[0, 32]);
            rotated
        };
        let by_head = |g: &mut Builder, x, rows| {
            let view = g.reshape(x, &[HEAD, HEADS, rows]);
            g[view].ne.swap(1, 2);
            g[view].nb.swap(1, 2);
            view
        };
        let normed = norm(&mut g, x);
        let q = product(&mut g, normed);
        let rotated_query = rope(&mut g, q);
        let (v, k) = (product(&mut g, normed), product(&mut g, normed));
        let rotated_key = rope(&mut g, k);
        let [keys, values] = [rotated_key, v].map(|new| {
            let (cache, new) = (g.leaf(F16, &[WIDTH, CELLS]), g.reshape(new, &rows));
            g.in_place(Op::SetRows, &[new, cells, cache], cache);
            by_head(&mut g, cache, CELLS)
        });
        let queries = by_head(&mut g, rotated_query, tokens);
        let attended = g.node(
            Op::FlashAttnExt,
            &[queries, keys, values],
            F32,
            &[HEAD, HEADS, tokens],
        );
        let merged = g.reshape(attended, &rows);
        let projected = product(&mut g, merged);
        let residual = g.node(Op::Add, &[projected, x], F32, &rows);
        let input = norm(&mut g, residual);
        let pair = [product(&mut g, input), product(&mut g, input)];
        let gated = g.node(Op::Glu, &pair, F32, &rows);
        g.params(&[2]);
        let down = product(&mut g, gated);
        g.node(Op::Add, &[down, residual], F32, &rows);
        g.count_uses();
        Self {
            graph: g,
            normed,
            qkv: [q, k, v],
            rotated_query,
            projected,
            residual,
        }
    }

    fn plan(&self, supports: Option<fn(&Kernel) -> bool>) -> Plan {
        let graph = self.graph.check().unwrap();
        Plan::new(&graph, graph.slices(), supports)
    }

    fn steps(&self) -> Vec<String> {
        describe(&self.plan(Some(|_| true)))
    }
}

/// Each step in a few words: its number of row ops, and what follows them.
fn describe(plan: &Plan) -> Vec<String> {
    let steps = plan.steps().iter().map(|step| match &step.action {
        Action::Engine(_) => "engine".into(),
        Action::Whole => "whole".into(),
        Action::Kernel(Kernel::Attention(_)) => "attention".into(),
        Action::Kernel(Kernel::Rows(rows)) => match rows.output {
            Output::Tensor(_) => format!("{} store", rows.pipeline.ops.len()),
            Output::Cache { .. } => format!("{} cache", rows.pipeline.ops.len()),
        },
        Action::Kernel(Kernel::Projection(project)) => {
            let products = project
                .products
                .iter()
                .map(|it| match (it.gate, it.addend) {
                    (Some(_), _) => " gated",
                    (_, Some(_)) => " summed",
                    _ => " plain",
                });
            format!("{}{}", project.input.ops.len(), String::from_iter(products))
        }
    });
    steps.collect()
}

fn segments(plan: &Plan, budget: u64) -> Vec<Segment> {
    let (section, mut segments) = (&plan.sections()[0], Vec::new());
    while !plan.is_done(section, segments.last()) {
        segments.push(plan.next_segment(section, segments.last(), budget));
    }
    segments
}

#[test]
fn a_llama_layer_is_eight_steps() {
    let steps = [
        "2 plain plain plain",
        "1 store",
        "1 cache",
        "0 cache",
        "attention",
        "0 summed",
        "2 gated",
        "0 summed",
    ];
    assert_eq!(Layer::new(1).steps(), steps);
    assert_eq!(Layer::new(40).steps(), steps);
}

#[test]
fn a_tensor_that_is_read_elsewhere_is_stored() {
    let changes: [fn(&mut wire::message::Tensor); 2] =
        [|it| it.uses += 1, |it| it.flags |= FLAG_OUTPUT];
    for change in changes {
        let mut layer = Layer::new(3);
        change(&mut layer.graph[layer.normed]);
        change(&mut layer.graph[layer.projected]);
        let steps = layer.steps();
        assert_eq!(steps[..2], ["2 store", "0 plain plain plain"]);
        assert_eq!(steps[6..8], ["0 plain", "1 store"]);
    }
}

#[test]
fn a_use_count_that_is_too_low_hides_no_reader() {
    let mut layer = Layer::new(3);
    layer
        .graph
        .node(Op::Sqr, &[layer.projected], F32, &[WIDTH, 3]);
    assert_eq!(layer.steps()[5..7], ["0 plain", "1 store"]);
}

#[test]
fn a_product_is_not_moved_past_a_node_whose_memory_it_takes() {
    let mut layer = Layer::new(3);
    let [q, _, v] = layer.qkv;
    // The rotation is the last to read the query, so the query's memory is free for the value.
    let (from, to) = (layer.graph[v].address, layer.graph[q].address);
    for tensor in layer
        .graph
        .tensors
        .iter_mut()
        .filter(|it| it.address == from)
    {
        tensor.address = to;
    }
    let steps = layer.steps();
    let rotation = steps.iter().position(|it| it == "1 store").unwrap();
    assert!(steps[rotation + 1].starts_with("0 plain"), "{steps:?}");
}

#[test]
fn a_result_that_partly_overlaps_an_operand_has_no_kernel() {
    let mut layer = Layer::new(3);
    layer.graph[layer.residual].address = layer.graph[0].address;
    assert_eq!(layer.steps()[5], "0 summed");
    layer.graph[layer.residual].address.offset += 4;
    assert_eq!(layer.steps()[5..7], ["0 plain", "engine"]);

    let mut layer = Layer::new(3);
    let attention = layer
        .graph
        .tensors
        .iter()
        .position(|it| it.op == Op::FlashAttnExt as u32)
        .unwrap();
    layer.graph.tensors[attention].address = layer.graph[layer.rotated_query].address;
    layer.graph.tensors.truncate(attention + 1);
    assert_eq!(layer.steps()[4], "engine");
}

#[test]
fn what_an_executor_lacks_is_left_to_the_engine() {
    let layer = Layer::new(3);
    let steps = describe(&layer.plan(Some(|it| !matches!(it, Kernel::Attention(_)))));
    assert_eq!(steps[3..6], ["0 cache", "engine", "0 summed"]);

    let (plan, mut next) = (layer.plan(None), 0);
    for step in plan.steps() {
        let Action::Engine(nodes) = &step.action else {
            panic!("{step:?}")
        };
        assert_eq!(std::mem::replace(&mut next, nodes.end), nodes.start);
    }
    assert_eq!(
        next,
        layer
            .graph
            .tensors
            .iter()
            .filter(|it| it.is_node != 0)
            .count()
    );
}

#[test]
fn fusing_changes_nothing_that_is_metered() {
    let layer = Layer::new(5);
    let (fused, plain) = (layer.plan(Some(|_| true)), layer.plan(None));
    assert_eq!((fused.bytes(), fused.tokens()), (plain.bytes(), 5));
    assert!(fused.bytes() > 7 * WIDTH * WIDTH / 2 + 4 * WIDTH * CELLS);
}

#[test]
fn preemption_points_fall_after_products_and_between_attention_chunks() {
    let plan = Layer::new(200).plan(Some(|_| true));
    assert_eq!(segments(&plan, u64::MAX).len(), 1);
    let all = segments(&plan, 0);
    let cuts = Vec::from_iter(all.iter().map(|it| (it.steps.clone(), it.chunk.clone())));
    let chunks = [0..64, 64..128, 128..200].map(|chunk| (4..5, Some(chunk)));
    assert_eq!(cuts[..2], [(0..1, None), (1..4, None)]);
    assert_eq!(cuts[2..5], chunks);
    assert_eq!(cuts[5..], [(5..6, None), (6..7, None), (7..8, None)]);
    assert_eq!(all.iter().map(|it| it.bytes).sum::<u64>(), plan.bytes());
}
