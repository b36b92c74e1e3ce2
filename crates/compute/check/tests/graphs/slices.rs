//! Where graphs are cut, and what is checked before each slice.

use check::{Indices, Rule};
use ggml_sys::Op;
use ggml_sys::Type::{F32, I32};
use wire::message::MAX_TENSORS;
use zerocopy::{Immutable, IntoBytes};

use crate::builder::Builder;
use crate::samples::{decoder, sample};

fn last_indices(graph: &Builder) -> Indices {
    let graph = graph.check().unwrap();
    graph
        .slices()
        .last()
        .unwrap()
        .indices
        .last()
        .unwrap()
        .clone()
}

fn verdict<T: IntoBytes + Immutable>(indices: &Indices, values: &[T]) -> Result<(), Rule> {
    assert_eq!(indices.extent().size, size_of_val(values) as u64);
    indices
        .check(values.as_bytes())
        .map_err(|refusal| refusal.rule)
}

/// Each slice's node count and check count.
fn sizes(graph: &Builder) -> Vec<(usize, usize)> {
    let graph = graph.check().unwrap();
    graph
        .slices()
        .iter()
        .map(|slice| (slice.nodes.len(), slice.indices.len()))
        .collect()
}

#[test]
fn row_indices_stay_in_their_table() {
    let outside = |value| Err(Rule::Index { value, limit: 10 });
    let gather = last_indices(&sample(Op::GetRows).unwrap());
    assert_eq!(verdict(&gather, &[0, 9, 9]), Ok(()));
    assert_eq!(verdict(&gather, &[0, 9, 10]), outside(10));
    assert_eq!(verdict(&gather, &[-1, 0, 0]), outside(-1));

    let scatter = last_indices(&sample(Op::SetRows).unwrap());
    assert_eq!(verdict(&scatter, &[0i64, 1, 9]), Ok(()));
    assert_eq!(verdict(&scatter, &[0i64, 1 << 32, 9]), outside(1 << 32));

    let scan = last_indices(&sample(Op::SsmScan).unwrap());
    assert_eq!(verdict(&scan, &[9]), Ok(()));
    assert_eq!(verdict(&scan, &[10]), outside(10));
}

#[test]
fn only_the_sentinels_that_a_kernel_knows_pass() {
    let experts = last_indices(&sample(Op::MulMatId).unwrap());
    assert_eq!(verdict(&experts, &[-1, 9, 3, 3, 0, 0]), Ok(()));
    assert!(verdict(&experts, &[-2, 9, 3, 3, 0, 0]).is_err());

    let biases = last_indices(&sample(Op::AddId).unwrap());
    assert_eq!(verdict(&biases, &[-1; 16]), Ok(()));
    assert!(verdict(&biases, &[10; 16]).is_err());

    let keys = last_indices(&sample(Op::FlashAttnExt).unwrap());
    assert_eq!(verdict(&keys, &[i32::MIN, -1, 0, 1, 2, 9]), Ok(()));
    assert!(verdict(&keys, &[i32::MIN, -1, 0, 1, 2, 10]).is_err());
}

#[test]
fn ranked_experts_may_not_repeat() {
    let experts = last_indices(&decoder(1, true));
    assert_eq!(verdict(&experts, &[7, 0]), Ok(()));
    assert_eq!(verdict(&experts, &[-1, -1]), Ok(()));
    assert_eq!(verdict(&experts, &[7, 7]), Err(Rule::Repeated(7)));
}

#[test]
fn nan_is_not_sorted() {
    let scores = last_indices(&sample(Op::Argsort).unwrap());
    let mut values = [f32::NEG_INFINITY; 128];
    assert_eq!(verdict(&scores, &values), Ok(()));
    values[127] = f32::NAN;
    assert_eq!(verdict(&scores, &values), Err(Rule::Unordered));
}

#[test]
fn gaps_between_indices_are_not_read() {
    let mut graph = sample(Op::GetRows).unwrap();
    graph[1].nb[0] = 8;
    let gather = last_indices(&graph);
    assert_eq!(verdict(&gather, &[0, 99, 1, 99, 2]), Ok(()));
    assert!(verdict(&gather, &[0, 0, 1, 0, 99]).is_err());
}

#[test]
fn a_node_may_not_write_over_its_own_indices() {
    for (op, steering) in [(Op::GetRows, 1), (Op::MulMatId, 2), (Op::Argsort, 0)] {
        let graph = sample(op).unwrap();
        graph.refuses("aliasing:", |g| {
            g[steering].address = g[graph.last()].address
        });
    }
}

#[test]
fn a_dense_model_is_one_slice() {
    assert_eq!(sizes(&decoder(32, false)), [(1 + 32 * 5, 2)]);
}

#[test]
fn experts_are_cut_before_the_sort_and_after_it() {
    assert_eq!(
        sizes(&decoder(2, true)),
        [(7, 2), (2, 1), (8, 2), (2, 1), (2, 1)]
    );
}

#[test]
fn a_gpu_has_its_computed_experts_checked_too_and_skips_none() {
    let slices = decoder(2, true).check().unwrap().gpu_slices();
    assert_eq!(
        Vec::from_iter(slices.iter().map(|it| it.nodes.len())),
        [9, 10, 2]
    );
    let experts = slices[2].indices.last().unwrap();
    assert_eq!(verdict(experts, &[7, 7]), Ok(()));
    for id in [-1, 8] {
        assert!(matches!(
            verdict(experts, &[0, id]),
            Err(Rule::Index { .. })
        ));
    }
}

#[test]
fn a_write_through_another_tensor_forces_a_second_check() {
    let mut graph = sample(Op::GetRows).unwrap();
    let scribble = graph.node(Op::Sum, &[2], F32, &[1]);
    graph.node(Op::GetRows, &[0, 1], F32, &[32, 3]);
    graph[scribble].address = graph[1].address.plus(12);
    assert_eq!(sizes(&graph), [(3, 1)]);
    graph[scribble].address = graph[1].address.plus(8);
    assert_eq!(sizes(&graph), [(2, 1), (1, 1)]);
}

#[test]
fn the_largest_graph_may_be_cut_at_every_node() {
    let mut graph = Builder::default();
    let (table, mut ids) = (graph.leaf(I32, &[1, 4]), graph.leaf(I32, &[1]));
    while graph.tensors.len() < MAX_TENSORS {
        ids = graph.node(Op::GetRows, &[table, ids], I32, &[1]);
    }
    assert_eq!(sizes(&graph), vec![(1, 1); MAX_TENSORS - 2]);
}
