//! Indices that live in tensor data, and so are checked at every run.

use ggml_sys::Op;
use ggml_sys::Type::{F32, I32, I64};

use crate::builder::Builder;
use crate::guest::{Guest, assert_refused};

/// Three rows of two.
const TABLE: [f32; 6] = [10., 11., 20., 21., 30., 31.];

/// Asserts that the graph in slot 0, which has run, is refused when `input` holds `values`, and
/// that its result stays as it was.
#[track_caller]
fn next_run_refuses(guest: &mut Guest, graph: &Builder, input: u16, values: &[i32], words: &str) {
    let before = guest.floats(graph[graph.last()]);
    guest.write(graph[input].address, values).unwrap();
    assert_refused(guest.run(0), &format!("rule on index: {words}"));
    assert_eq!(guest.floats(graph[graph.last()]), before);
}

fn gather(guest: &mut Guest, rows: [i32; 2]) -> Builder {
    let mut graph = Builder::default();
    let table = guest.input(&mut graph, F32, &[2, 3], &TABLE);
    let ids = guest.input(&mut graph, I32, &[2], &rows);
    graph.node(Op::GetRows, &[table, ids], F32, &[2, 2]);
    graph
}

#[test]
fn a_gather_stays_in_its_table() {
    let mut guest = Guest::new();
    let graph = gather(&mut guest, [2, 0]);
    assert_eq!(guest.compute(&graph).unwrap(), [30., 31., 10., 11.]);
    for row in [3, -1, i32::MAX, i32::MIN] {
        let graph = gather(&mut guest, [0, row]);
        assert_refused(
            guest.compute(&graph),
            &format!("rule on index: {row} is outside 0..3"),
        );
    }
}

#[test]
fn a_cached_graph_has_its_indices_checked_again() {
    let mut guest = Guest::new();
    let graph = gather(&mut guest, [2, 0]);
    guest.compute(&graph).unwrap();
    guest.write(graph[1].address, &[1, 1]).unwrap();
    guest.run(0).unwrap();
    assert_eq!(guest.floats(graph[2]), [20., 21., 20., 21.]);
    next_run_refuses(&mut guest, &graph, 1, &[0, 3], "3 is outside 0..3");
    assert_eq!(guest.session.meter().graphs_defined, 1);
}

#[test]
fn a_scatter_stays_in_its_table() {
    let mut guest = Guest::new();
    let mut graph = Builder::default();
    let table = guest.input(&mut graph, F32, &[2, 3], &TABLE);
    let row = guest.input(&mut graph, F32, &[2], &[7f32, 8.]);
    let ids = guest.input(&mut graph, I64, &[1], &[2i64]);
    graph.in_place(Op::SetRows, &[row, ids, table], table);
    assert_eq!(guest.compute(&graph).unwrap(), [10., 11., 20., 21., 7., 8.]);
    // Each pair is the two halves of one index.
    next_run_refuses(&mut guest, &graph, ids, &[3, 0], "3 is outside 0..3");
    next_run_refuses(&mut guest, &graph, ids, &[-1, -1], "-1 is outside 0..3");
    next_run_refuses(
        &mut guest,
        &graph,
        ids,
        &[0, 1],
        "4294967296 is outside 0..3",
    );
}

#[test]
fn indices_that_an_earlier_node_computed_are_checked() {
    let mut guest = Guest::new();
    let mut graph = Builder::default();
    let table = guest.input(&mut graph, F32, &[2, 3], &TABLE);
    let scores = guest.input(&mut graph, F32, &[4], &[0f32, 9., 0., 0.]);
    let best = graph.node(Op::Argmax, &[scores], I32, &[1]);
    graph.node(Op::GetRows, &[table, best], F32, &[2]);
    assert_eq!(guest.compute(&graph).unwrap(), [20., 21.]);
    guest
        .write(graph[scores].address, &[0f32, 0., 0., 9.])
        .unwrap();
    assert_refused(guest.run(0), "rule on index: 3 is outside 0..3");
}

#[test]
fn indices_that_an_unrelated_node_overwrites_are_checked() {
    let mut guest = Guest::new();
    let mut graph = Builder::default();
    let table = guest.input(&mut graph, F32, &[2, 3], &TABLE);
    let ids = guest.input(&mut graph, I32, &[1], &[0]);
    let smuggled = guest.input(&mut graph, I32, &[1], &[2]);
    let copy = graph.node(Op::Dup, &[smuggled], I32, &[1]);
    graph[copy].address = graph[ids].address;
    graph.node(Op::GetRows, &[table, ids], F32, &[2]);
    assert_eq!(guest.compute(&graph).unwrap(), [30., 31.]);
    next_run_refuses(
        &mut guest,
        &graph,
        smuggled,
        &[1 << 20],
        "1048576 is outside 0..3",
    );
}

#[test]
fn a_node_cannot_overwrite_its_own_indices() {
    let mut guest = Guest::new();
    let mut graph = gather(&mut guest, [2, 0]);
    guest.compute(&graph).unwrap();
    graph[2].address = graph[1].address;
    assert_refused(guest.define(0, &graph), "rule on aliasing:");
}

#[test]
fn expert_ids_name_experts() {
    let mut guest = Guest::new();
    let mut graph = Builder::default();
    let experts = guest.input(&mut graph, F32, &[2, 1, 3], &TABLE);
    let token = guest.input(&mut graph, F32, &[2], &[1f32, 2.]);
    let ids = guest.input(&mut graph, I32, &[2], &[2, 0]);
    graph.node(Op::MulMatId, &[experts, token, ids], F32, &[1, 2]);
    assert_eq!(guest.compute(&graph).unwrap(), [92., 32.]);
    next_run_refuses(&mut guest, &graph, ids, &[0, 3], "3 is outside 0..3");
    next_run_refuses(&mut guest, &graph, ids, &[-2, 0], "-2 is outside 0..3");
}

#[test]
fn the_ids_of_expert_biases_name_experts() {
    let mut guest = Guest::new();
    let mut graph = Builder::default();
    let token = guest.input(&mut graph, F32, &[2], &[1f32, 2.]);
    let biases = guest.input(&mut graph, F32, &[2, 3], &TABLE);
    let ids = guest.input(&mut graph, I32, &[1], &[1]);
    graph.node(Op::AddId, &[token, biases, ids], F32, &[2]);
    assert_eq!(guest.compute(&graph).unwrap(), [21., 23.]);
    next_run_refuses(&mut guest, &graph, ids, &[3], "3 is outside 0..3");
}
