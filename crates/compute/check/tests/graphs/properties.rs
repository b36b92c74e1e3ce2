//! Damages graphs at random, and compares what still passes with slow and plain definitions.

use std::collections::HashSet;

use check::{Extent, Layout, suits_repacked};
use ggml_sys::{Op, Type};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use wire::message::Handle;

use crate::builder::{Builder, buffers};
use crate::samples::sample;

fn number() -> impl Strategy<Value = u64> {
    let near_a_power = (0..64u32, 0..3u64).prop_map(|(power, off)| (1 << power) + off - 1);
    prop_oneof![0..12u64, near_a_power, any::<u64>()]
}

fn damage(graph: &mut Builder, (tensor, field, slot, value): (Index, u8, usize, u64)) {
    let tensor = tensor.get_mut(&mut graph.tensors);
    let low = u32::try_from(value & 0xffff_ffff).unwrap();
    match field {
        0..3 => tensor.ne[slot % 4] = value,
        3..5 => tensor.nb[slot % 4] = value,
        5..7 => tensor.params[slot] = low.cast_signed(),
        7 => tensor.r#type = low % 44,
        8 => tensor.op = low % 110,
        9 => tensor.src[slot % 10] = u16::try_from(low % 8).unwrap(),
        10 => tensor.address.offset = value,
        _ => tensor.address.buffer = Handle(value),
    }
}

fn offsets(layout: &Layout) -> Vec<u64> {
    (0..4).fold(vec![0], |starts, d| {
        let steps = |start: u64| (0..layout.ne[d]).map(move |i| start + i * layout.nb[d]);
        starts.into_iter().flat_map(steps).collect()
    })
}

fn overlap(a: Extent, b: Extent) -> bool {
    a.offset.max(b.offset) < (a.offset + a.size).min(b.offset + b.size)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(50_000) })]

    #[test]
    fn a_damaged_node_is_refused_or_stays_in_its_buffers(
        op in select(Op::ALL.iter().copied().filter(|&op| check::allows(op)).collect::<Vec<_>>()),
        changes in prop::collection::vec((any::<Index>(), 0..12u8, 0..16usize, number()), 1..5),
    ) {
        let mut graph = sample(op).unwrap();
        changes.into_iter().for_each(|change| damage(&mut graph, change));
        let Ok(graph) = graph.check() else { return Ok(()) };
        let tensors = graph.topology().tensors();
        for (tensor, extent) in tensors.iter().zip(graph.extents()) {
            prop_assert_eq!(extent.map_or(0, |extent| extent.size), tensor.layout.span());
            prop_assert!(!suits_repacked(tensor, tensors) || tensor.computes());
            if let Some(extent) = extent {
                let buffer = buffers(extent.buffer).unwrap();
                prop_assert!(extent.offset + extent.size <= buffer.size);
                prop_assert!(buffer.writable || !tensor.computes());
            }
        }
        for indices in &graph.slices()[0].indices {
            if let Ok(size) = u16::try_from(indices.extent().size) {
                // Passing and failing are both fine, so long as the check returns.
                let _ = indices.check(&vec![0; size.into()]);
            }
        }
    }

    #[test]
    fn a_result_never_overlaps_itself(ne in [1..4u64, 1..4, 1..4, 1..4], nb in [0..12u64, 0..12, 0..24, 0..48]) {
        let mut graph = Builder::default();
        let x = graph.leaf(Type::F32, &ne);
        let norm = graph.node(Op::Norm, &[x], Type::F32, &ne);
        graph[norm].nb = nb.map(|elements| 4 * elements);
        let Ok(graph) = graph.check() else { return Ok(()) };
        let layout = &graph.topology().tensors()[1].layout;
        let offsets = offsets(layout);
        prop_assert_eq!(offsets.iter().max().unwrap() + 4, layout.span());
        prop_assert_eq!(offsets.iter().collect::<HashSet<_>>().len(), offsets.len());
    }

    #[test]
    fn slices_end_exactly_where_indices_were_written(
        gathers in prop::collection::vec((0..40u64, 0..40u64, 1..6u64), 1..8),
    ) {
        let mut graph = Builder::default();
        let table = graph.weight(Type::I32, &[1, 4]);
        for (from, to, count) in gathers {
            let ids = graph.leaf(Type::I32, &[count]);
            let node = graph.node(Op::GetRows, &[table, ids], Type::I32, &[1, count]);
            (graph[ids].address.offset, graph[node].address.offset) = (4 * from, 4 * to);
        }
        let Ok(graph) = graph.check() else { return Ok(()) };
        let ids = |node: usize| graph.extents()[2 * node + 1].unwrap();
        let result = |node: usize| graph.extents()[2 * node + 2].unwrap();
        let mut before = 0..0;
        for slice in graph.slices() {
            let start = slice.nodes.start;
            prop_assert_eq!(start, before.end);
            prop_assert!(start == 0 || before.any(|node| overlap(result(node), ids(start))));
            for node in slice.nodes.clone() {
                prop_assert!(slice.indices.iter().any(|indices| indices.extent() == ids(node)));
                prop_assert!((start..=node).all(|writer| !overlap(result(writer), ids(node))));
            }
            before = slice.nodes.clone();
        }
        prop_assert_eq!(before.end, graph.extents().len() / 2);
    }
}
