//! A guest's queries, which are checked like its other commands.

use ggml_sys::{Op, Type};
use wire::message::{
    Address, AllocSize, Allocate, Define, Hello, MapFile, Optimize, Optimized, QueryMemory,
    SupportsOp, Tensor, VERSION, Welcome,
};
use zerocopy::IntoBytes;

use crate::builder::Builder;
use crate::guest::{Guest, assert_refused, encode};
use crate::samples::sample;

fn topology(graph: Builder) -> Vec<Tensor> {
    let nowhere = |tensor| Tensor {
        address: Address::NONE,
        ..tensor
    };
    graph.tensors.into_iter().map(nowhere).collect()
}

fn supports(guest: &mut Guest, tensors: &[Tensor]) -> u64 {
    guest.ask(SupportsOp { device: 0 }, tensors).unwrap()
}

#[test]
fn only_our_version_is_welcome() {
    let mut guest = Guest::new();
    let version = VERSION.into();
    let Welcome { count, devices } = guest.ask(Hello { version }, &[]).unwrap();
    assert_eq!(count, 1);
    assert!(devices[0].alignment.is_power_of_two());
    assert!(devices[0].description[0] != 0 && devices[0].description[63] == 0);
    for version in [0, version + 1, version + (1 << 32)] {
        assert_refused(
            guest.send(Hello { version }),
            &format!("speaks version {version} "),
        );
    }
}

#[test]
fn there_is_one_device() {
    let mut guest = Guest::new();
    for device in [1, 1 << 32] {
        for request in [
            encode(QueryMemory { device }, &[]),
            encode(Allocate { device, size: 8 }, &[]),
            encode(
                MapFile {
                    device,
                    file: 0,
                    offset: 0,
                    size: 0,
                },
                &[],
            ),
            encode(Define { device, slot: 0 }, &[]),
            encode(SupportsOp { device }, &[]),
            encode(AllocSize { device }, &[]),
            encode(Optimize { device }, &[]),
        ] {
            assert_refused(
                guest.request(&request),
                &format!("there is no device {device}"),
            );
        }
    }
}

#[test]
fn every_allowed_op_is_supported() {
    let mut guest = Guest::new();
    for (op, graph) in Op::ALL.iter().filter_map(|&op| Some((op, sample(op)?))) {
        assert_eq!(supports(&mut guest, &topology(graph)), 1, "{op}");
    }
    assert_eq!(guest.session.meter().ops_declined, 0);
}

#[test]
fn a_node_that_would_be_refused_is_declined() {
    let mut guest = Guest::new();
    let product = topology(guest.product());
    let changes: [fn(&mut Tensor); 4] = [
        |node| node.op = Op::Custom as u32,
        |node| node.op = u32::MAX,
        |node| node.ne[0] += 1,
        // ggml's own answer would follow a null pointer.
        |node| node.src[1] = Tensor::ABSENT,
    ];
    for change in changes {
        let mut tensors = product.clone();
        change(&mut tensors[2]);
        assert_eq!(supports(&mut guest, &tensors), 0);
    }
    assert_eq!(guest.session.meter().ops_declined, 4);
    assert_refused(guest.send(SupportsOp { device: 0 }), "holds no tensor");
}

#[test]
fn a_tensor_needs_its_own_bytes() {
    let mut guest = Guest::new();
    let mut graph = Builder::default();
    graph.leaf(Type::Q4_K, &[512, 3]);
    let mut tensors = topology(graph);
    let query = AllocSize { device: 0 };
    assert_eq!(guest.ask::<u64>(query, &tensors).unwrap(), 2 * 144 * 3);
    tensors[0].r#type = 99;
    assert_refused(guest.ask::<u64>(query, &tensors), "rule on type:");
    assert_refused(guest.send(query), "holds no tensor");
}

#[test]
fn the_cpu_keeps_the_order_of_nodes() {
    let mut guest = Guest::new();
    let mut graph = guest.product();
    let bias = graph.leaf(Type::F32, &[2]);
    let sum = graph.node(Op::Add, &[2, bias], Type::F32, &[2, 2]);
    let mut tensors = topology(graph);
    let query = Optimize { device: 0 };
    assert_eq!(
        guest.request(&encode(query, tensors.as_bytes())).unwrap(),
        [
            Optimized { dependencies: 0 }.as_bytes(),
            [2, sum].as_bytes()
        ]
        .concat()
    );
    tensors[2].src[0] = sum;
    assert_refused(
        guest.request(&encode(query, tensors.as_bytes())),
        "rule on reference:",
    );
}
