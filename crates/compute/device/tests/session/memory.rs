//! Buffers, and the quotas on what a guest may hold.

use std::collections::HashSet;

use device::MAX_BUFFERS;
use wire::message::{
    CopyBytes, Fill, GRAPH_SLOTS, Handle, MAX_TENSORS, MemoryInfo, QueryMemory, SetUsage,
};

use crate::builder::MEMORY;
use crate::guest::{Guest, PRODUCT, QUOTA, SIZE, assert_refused, at};

fn free_bytes(guest: &mut Guest) -> u64 {
    let memory: MemoryInfo = guest.ask(QueryMemory { device: 0 }, &[]).unwrap();
    assert_eq!(memory.total, QUOTA);
    memory.free
}

fn is_zero(guest: &mut Guest, buffer: Handle, size: u64) -> bool {
    guest
        .read(at(buffer, 0), size)
        .unwrap()
        .iter()
        .all(|&byte| byte == 0)
}

#[test]
fn bytes_are_written_filled_and_copied() {
    let mut guest = Guest::new();
    let start = at(MEMORY, 0);
    guest.write(start, b"abcdefg").unwrap();
    guest
        .send(CopyBytes {
            from: start,
            to: start.plus(1),
            size: 4,
        })
        .unwrap();
    guest
        .send(Fill {
            to: start.plus(5),
            size: 1,
            value: 0x100 + u64::from(b'-'),
        })
        .unwrap();
    assert_eq!(guest.read(start, 8).unwrap(), b"aabcd-g\0");
    guest
        .send(Fill {
            to: start,
            size: SIZE,
            value: 0,
        })
        .unwrap();
    assert!(is_zero(&mut guest, MEMORY, SIZE));
}

#[test]
fn new_memory_is_zero_whatever_was_there() {
    let mut guest = Guest::new();
    for size in [1, 1, 5000, 5000, 3 << 20, 3 << 20] {
        let buffer = guest.allocate(size);
        assert!(is_zero(&mut guest, buffer, size));
        guest
            .send(Fill {
                to: at(buffer, 0),
                size,
                value: 0xff,
            })
            .unwrap();
        assert!(!is_zero(&mut guest, buffer, size));
        guest.free(buffer).unwrap();
    }
}

#[test]
fn a_handle_is_never_used_twice() {
    let mut guest = Guest::new();
    let mut seen = HashSet::from([Handle::NONE, MEMORY]);
    let mut old = guest.allocate(8);
    for _ in 0..100 {
        assert!(seen.insert(old));
        guest.free(old).unwrap();
        let new = guest.allocate(8);
        assert_refused(guest.read(at(old, 0), 1), "rule on handle:");
        assert_refused(guest.free(old), "rule on handle:");
        old = new;
    }
}

#[test]
fn memory_has_a_quota() {
    let mut guest = Guest::new();
    let rest = free_bytes(&mut guest);
    assert_eq!(rest, QUOTA - SIZE);
    assert_eq!(guest.allocate(rest + 1), Handle::NONE);
    assert_eq!(guest.allocate(u64::MAX), Handle::NONE);
    let buffer = guest.allocate(rest);
    assert_eq!(free_bytes(&mut guest), 0);
    assert_eq!(guest.allocate(1), Handle::NONE);
    guest.free(buffer).unwrap();
    assert_eq!(free_bytes(&mut guest), rest);
    assert_ne!(guest.allocate(rest), Handle::NONE);
}

#[test]
fn buffers_have_a_quota() {
    let mut guest = Guest::new();
    for _ in 1..MAX_BUFFERS {
        assert_ne!(guest.allocate(0), Handle::NONE);
    }
    assert_eq!(guest.allocate(8), Handle::NONE);
    assert_eq!(free_bytes(&mut guest), QUOTA - SIZE);
    guest.free(MEMORY).unwrap();
    assert_ne!(guest.allocate(8), Handle::NONE);
}

#[test]
fn tensors_have_a_quota() {
    let mut guest = Guest::new();
    let mut graph = guest.product();
    let (leaf, node) = (graph[0], graph[2]);
    graph.tensors[2] = leaf;
    graph.tensors.resize(MAX_TENSORS - 1, leaf);
    graph.tensors.push(node);
    assert_eq!(guest.compute(&graph).unwrap(), PRODUCT);
    graph.tensors.push(leaf);
    assert_refused(guest.define(0, &graph), "rule on graph size:");
}

#[test]
fn cached_graphs_have_a_quota() {
    let mut guest = Guest::new();
    let mut graph = guest.product();
    let slots = u64::from(GRAPH_SLOTS);
    let mut results = Vec::new();
    for slot in 0..slots {
        graph[2].address.offset += 64;
        guest.define(slot, &graph).unwrap();
        results.push(graph[2]);
    }
    for (slot, result) in (0..).zip(results) {
        assert_eq!(guest.floats(result), [0.; 4]);
        guest.run(slot).unwrap();
        assert_eq!(guest.floats(result), PRODUCT);
    }
    for slot in [slots, 1 << 32, u64::MAX] {
        assert_refused(guest.define(slot, &graph), "past the limit of");
        assert_refused(guest.run(slot), "past the limit of");
    }
}

#[test]
fn a_usage_is_one_that_ggml_knows() {
    let mut guest = Guest::new();
    for usage in 0..3 {
        guest
            .send(SetUsage {
                buffer: MEMORY,
                usage,
            })
            .unwrap();
    }
    for usage in [3, 1 << 32] {
        assert_refused(
            guest.send(SetUsage {
                buffer: MEMORY,
                usage,
            }),
            "not a buffer usage",
        );
    }
}
