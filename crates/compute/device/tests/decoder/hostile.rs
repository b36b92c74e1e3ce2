//! A guest that lies to our CUDA kernels.

use ggml_sys::Op;
use wire::message::Tensor;

use crate::guest::assert_refused;
use crate::loaded::cards;
use crate::model::{Pass, PassGraph, Shape};
use crate::{SPARE, assert_close, random_model, text};

const PASS: Pass = Pass {
    sequences: 1,
    per_sequence: 2,
    keys: 256,
    outputs: 1,
    stream: None,
};

#[test]
fn every_index_is_checked_before_each_run() {
    type Input = fn(&PassGraph) -> u16;
    let cases: [(Input, &[i32], &str); 6] = [
        (|it| it.words, &[0, 75], "75 is outside 0..75"),
        (|it| it.words, &[-1], "-1 is outside 0..75"),
        (|it| it.rows, &[512, 0], "512 is outside 0..512"),
        (|it| it.rows, &[0, 1], "4294967296 is outside 0..512"),
        (|it| it.cells.unwrap(), &[0, 256], "256 is outside 0..256"),
        (|it| it.picks, &[2], "2 is outside 0..2"),
    ];
    for card in cards() {
        let mut loaded = random_model(Shape::SMALL, &card);
        for (input, values, words) in cases {
            let it = loaded.prepare_with(PASS, &text(0..2), &[0, 1], &[1], |_, _| 0.0);
            loaded
                .guest
                .write(it.graph[it.cells.unwrap()].address, &[0i32; 256])
                .unwrap();
            loaded.run(&it).unwrap();
            loaded
                .guest
                .write(it.graph[input(&it)].address, values)
                .unwrap();
            assert_refused(loaded.run(&it), words);
        }
    }
}

#[test]
fn any_position_and_any_bits_in_the_weights_let_the_kernels_end() {
    for card in cards() {
        let mut loaded = random_model(Shape::SMALL, &card);
        let it = loaded.prepare(0, &[&text(0..2)], &[1]);
        loaded
            .guest
            .write(it.graph[it.positions].address, &[i32::MIN, i32::MAX])
            .unwrap();
        assert!(loaded.run(&it).unwrap().iter().all(|it| it.is_finite()));
        // These are the bits that mark a vector as unwritten.
        for tensor in loaded.weights() {
            let ones = vec![u8::MAX; check::to_usize(tensor.nb[2])];
            loaded.guest.write(tensor.address, &ones).unwrap();
        }
        assert!(loaded.run(&it).unwrap().iter().all(|it| it.is_nan()));
    }
}

#[test]
fn a_graph_that_is_no_decoder_runs_on_the_cpu() {
    for card in cards() {
        let shape = Shape {
            types: [ggml_sys::Type::F32; 2],
            ..Shape::SMALL
        };
        let mut ours = random_model(shape, &card);
        let [expected, found] = [&mut ours.reference(SPARE), &mut ours].map(|loaded| {
            let mut it = loaded.prepare(0, &[&text(0..3)], &[2]);
            it.graph
                .node(Op::Sqr, &[it.logits], ggml_sys::Type::F32, &[shape.words]);
            let squares = loaded.guest.compute(&it.graph).unwrap();
            // The cache that it wrote is the GPU's.
            let next = loaded.prepare(0, &[&text(3..4)], &[0]);
            loaded.guest.run(0).unwrap();
            [squares, loaded.guest.floats(next.graph[next.logits])].concat()
        });
        assert_close(&found, &expected, &card);
        assert_eq!(ours.guest.session.meter().graphs_moved, 1);
    }
}

/// Whatever still reaches the kernels must stay in its memory, which an emulated card ends with a fault.
#[test]
fn a_damaged_decoder_is_refused_or_runs_to_its_end() {
    const CASES: usize = 800;
    let shape = Shape {
        width: 64,
        hidden: 64,
        heads: 2,
        kv_heads: 1,
        words: 64,
        types: [ggml_sys::Type::Q8_0; 2],
        has_biases: true,
        has_head_norms: true,
        ..Shape::SMALL
    };
    let mut loaded = random_model(shape, &cards()[0]);
    let tokens = [0, 1].map(|position| crate::Token { word: 1, position });
    let honest = loaded.prepare(0, &[&tokens], &[1]).graph;
    let (mut random, mut refused) = (fastrand::Rng::with_seed(3), 0);
    for _ in 0..CASES {
        let mut graph = honest.clone();
        let [number, other] = [(); 2].map(|()| random.u16(..=graph.last()));
        damage(&mut graph[number], honest[other], other, &mut random);
        let outcome = loaded
            .guest
            .define(0, &graph)
            .and_then(|()| loaded.guest.run(0));
        refused += usize::from(outcome.is_err());
    }
    let meter = loaded.guest.session.meter();
    assert!(
        refused > 100 && meter.graphs_moved > 20 && meter.graphs_run - meter.graphs_moved > 50,
        "{refused}, {meter:?}"
    );
}

fn damage(tensor: &mut Tensor, other: Tensor, its_number: u16, random: &mut fastrand::Rng) {
    let axis = random.usize(..4);
    match random.u8(..6) {
        0 => tensor.ne[axis] = other.ne[random.usize(..4)],
        1 => tensor.nb[axis] = other.nb[random.usize(..4)],
        2 => (tensor.ne, tensor.nb) = (other.ne, other.nb),
        3 => tensor.src[random.usize(..2)] = its_number,
        4 => tensor.address = other.address,
        _ => tensor.address.offset += 2 * random.u64(..16),
    }
}
