//! Damages a node of each op at random, and runs whatever the checker lets through.

use std::cell::RefCell;
use std::collections::HashSet;

use check::Layout;
use control::Kernels;
use ggml_sys::{Op, Type};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};
use wire::message::{Fill, Tensor};

use crate::builder::{Builder, MEMORY};
use crate::guest::{Guest, SIZE, at};
use crate::samples::sample;

const CASES: u32 = 30_000;
/// A byte that repeats to a small number in every kind of float.
const FILL_BYTE: u8 = 0x2d;

#[derive(Clone, Debug)]
enum Change {
    /// Sets one length, or every length that equals it.
    Length {
        everywhere: bool,
        to: u64,
    },
    Stride(u64),
    Type(Type),
    Parameter(usize, i32),
    Operand(usize),
}

fn change() -> impl Strategy<Value = (Index, usize, Change)> {
    let length = prop_oneof![0..10u64, select(&[16, 31, 32, 33, 64, 256][..])];
    let change = prop_oneof![
        3 => (any::<bool>(), length).prop_map(|(everywhere, to)| Change::Length { everywhere, to }),
        2 => (0..80u64).prop_map(|elements| Change::Stride(4 * elements)),
        1 => select(Type::ALL).prop_map(Change::Type),
        2 => (0..8usize, -2..20).prop_map(|(number, value)| Change::Parameter(number, value)),
        1 => (0..7usize).prop_map(Change::Operand),
    ];
    (any::<Index>(), 0..4usize, change)
}

fn damage(graph: &mut Builder, (tensor, axis, change): (Index, usize, Change)) {
    let node = graph.last();
    let number = u16::try_from(tensor.index(graph.tensors.len())).unwrap();
    match change {
        Change::Length { everywhere, to } => {
            let from = graph[number].ne[axis];
            for other in 0..=node {
                if other == number || everywhere && graph[other].ne[axis] == from {
                    graph[other].ne[axis] = to;
                    make_dense(&mut graph[other]);
                }
            }
        }
        Change::Stride(bytes) => graph[number].nb[axis] = bytes,
        Change::Type(r#type) => {
            graph[number].r#type = r#type as u32;
            make_dense(&mut graph[number]);
        }
        Change::Parameter(number, value) => graph[node].params[number] = value,
        Change::Operand(slot) if number == node => graph[node].src[slot] = Tensor::ABSENT,
        Change::Operand(slot) => graph[node].src[slot] = number,
    }
}

fn make_dense(tensor: &mut Tensor) {
    let mut fresh = Builder::default();
    fresh.leaf(Type::from_raw(tensor.r#type).unwrap(), &tensor.ne);
    tensor.nb = fresh[0].nb;
}

fn span(tensor: &Tensor) -> u64 {
    Layout::check(tensor.r#type, tensor.ne, tensor.nb).map_or(0, |layout| layout.span())
}

/// Gives each tensor room for its new layout, with a gap after it. Returns the bytes taken.
fn lay_out(graph: &mut Builder) -> u64 {
    let mut next = 64;
    for tensor in &mut graph.tensors {
        tensor.address.offset = next;
        next += span(tensor).next_multiple_of(64) + 64;
    }
    let node = graph.last();
    if graph[node].op == Op::Cpy as u32 {
        graph[node].address = graph[1].address;
    }
    next
}

/// Returns whether the graph ran, and asserts that it wrote only to its result.
fn try_to_run(guest: &mut Guest, graph: &Builder, used: u64, index: i32) -> bool {
    if guest.define(0, graph).is_err() {
        return false;
    }
    let (start, size) = (at(MEMORY, 0), SIZE.min(2 * used));
    guest
        .send(Fill {
            to: start,
            size,
            value: FILL_BYTE.into(),
        })
        .unwrap();
    for tensor in graph.tensors.iter().filter(|tensor| span(tensor) > 0) {
        let count = |width| usize::try_from(span(tensor) / width).unwrap();
        match Type::from_raw(tensor.r#type) {
            Some(Type::I32) => guest.write(tensor.address, &vec![index; count(4)]).unwrap(),
            Some(Type::I64) => guest
                .write(tensor.address, &vec![i64::from(index); count(8)])
                .unwrap(),
            _ => {}
        }
    }
    let node = graph[graph.last()];
    let end = node.address.offset + span(&node);
    let outside = |guest: &mut Guest| {
        [(0, node.address.offset), (end, size - end)]
            .map(|(offset, size)| guest.read(at(MEMORY, offset), size).unwrap())
    };
    let before = outside(guest);
    let ran = guest.run(0).is_ok();
    assert!(
        before == outside(guest),
        "a kernel wrote outside its result"
    );
    ran
}

#[test]
fn a_damaged_node_is_refused_or_writes_only_its_result() {
    let ops: Vec<_> = Op::ALL
        .iter()
        .copied()
        .filter(|&op| check::allows(op) && !op.is_empty())
        .collect();
    let cases = (
        select(ops.clone()),
        prop::collection::vec(change(), 1..4),
        prop_oneof![Just(0), -2..12],
    );
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(CASES)
    };
    let guests =
        [Kernels::Auto, Kernels::Engine].map(|kernels| Guest::with(kernels, Vec::new()).unwrap());
    let (guests, ran) = (RefCell::new(guests), RefCell::new(Vec::new()));
    let outcome = TestRunner::new(config).run(&cases, |(op, changes, index)| {
        let mut graph = sample(op).unwrap();
        changes
            .into_iter()
            .for_each(|change| damage(&mut graph, change));
        let used = lay_out(&mut graph);
        let has_result = span(&graph[graph.last()]) > 0;
        let runs = |guest: &mut Guest| used <= SIZE && try_to_run(guest, &graph, used, index);
        let [ours, engines] = guests.borrow_mut().each_mut().map(runs);
        assert_eq!(ours, engines, "only one kind of kernels refused it");
        if ours && has_result {
            ran.borrow_mut().push(op);
        }
        Ok(())
    });
    outcome.unwrap();

    // Otherwise the changes are too harsh for this test to mean anything.
    let ran = ran.into_inner();
    assert!(ran.len() > CASES as usize / 10, "only {} ran", ran.len());
    assert_eq!(HashSet::<Op>::from_iter(ran), HashSet::from_iter(ops));
}
