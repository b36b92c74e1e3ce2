//! A guest that lies to a device that has an executor.

use ggml_sys::Op;
use wire::message::Tensor;

use crate::file::ModelFile;
use crate::guest::assert_refused;
use crate::loaded::Loaded;
use crate::model::{Pass, PassGraph, Shape};
use crate::running::{all_hardware, cards};
use crate::{assert_close, random_model, text};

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
    for gpu in all_hardware() {
        let mut loaded = random_model(Shape::SMALL, gpu.as_ref());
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
        for (value, words) in [
            (1.0, "a mask of other values"),
            (f32::NEG_INFINITY, "attends to nothing"),
        ] {
            let it = loaded.prepare_with(PASS, &text(0..2), &[0, 1], &[1], |_, _| value);
            assert_refused(loaded.run(&it), words);
        }
    }
}

#[test]
fn any_position_and_any_bits_in_the_weights_let_the_kernels_end() {
    for card in cards() {
        let mut loaded = random_model(Shape::SMALL, Some(&card));
        let it = loaded.prepare(0, &[&text(0..2)], &[1]);
        loaded
            .guest
            .write(it.graph[it.positions].address, &[i32::MIN, i32::MAX])
            .unwrap();
        assert!(loaded.run(&it).unwrap().iter().all(|it| it.is_finite()));
        // These are the bits that mark a vector as unwritten.
        let file = ModelFile::random(Shape::SMALL, 1);
        for tensor in file.weights() {
            file.write(tensor, &vec![u8::MAX; check::to_usize(tensor.nb[2])]);
        }
        let mut loaded = Loaded::in_executor(&file.into(), Some(&card));
        let it = loaded.prepare(0, &[&text(0..2)], &[1]);
        assert!(loaded.run(&it).unwrap().iter().all(|it| it.is_nan()));
    }
}

#[test]
fn a_graph_that_is_no_decoder_runs_in_the_device_and_the_cache_moves_there_and_back() {
    for card in all_hardware() {
        let shape = Shape {
            types: [ggml_sys::Type::F32; 2],
            ..Shape::SMALL
        };
        let mut ours = random_model(shape, card.as_ref());
        let [expected, found] = [&mut ours.reference(), &mut ours].map(|loaded| {
            let mut results = loaded.logits(0, &text(0..2));
            // Slot 1 keeps its graph while the cache is away.
            for (position, is_new) in [(2, true), (4, false)] {
                let mut it = loaded.prepare(0, &[&text(position..position + 1)], &[0]);
                let squares =
                    it.graph
                        .node(Op::Sqr, &[it.logits], ggml_sys::Type::F32, &[shape.words]);
                if is_new {
                    loaded.guest.define(1, &it.graph).unwrap();
                }
                loaded.guest.run(1).unwrap();
                results.extend(loaded.guest.floats(it.graph[squares]));
                let next = loaded.prepare(0, &[&text(position + 1..position + 2)], &[0]);
                loaded.guest.run(0).unwrap();
                results.extend(loaded.guest.floats(next.graph[next.logits]));
            }
            results
        });
        assert_close(&found, &expected, Some(&card));
        assert_eq!(ours.guest.session.meter().graphs_moved, 2);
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
    let mut loaded = random_model(shape, Some(&cards()[0]));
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
