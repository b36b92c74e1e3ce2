//! Decoders behind a real session and a real executor: on the CPU, and on a card or on the emulated ones of `tests/cuda`.

#![cfg(target_os = "linux")]

#[allow(dead_code, reason = "the checker's tests use the rest")]
#[path = "../../../check/tests/graphs/builder.rs"]
mod builder;
#[allow(dead_code, reason = "the session's tests use the rest")]
#[path = "../session/guest.rs"]
mod guest;
#[path = "../../../lower/tests/decoder/model.rs"]
mod model;
#[allow(dead_code, reason = "the executor's tests use the rest")]
#[path = "../../../executor/tests/executor/running.rs"]
mod running;

mod accuracy;
mod file;
mod hostile;
mod invariance;
mod loaded;
mod on_cpu;

use control::CudaDriver;

use self::file::ModelFile;
use self::loaded::{Loaded, Token};
use self::model::{Pass, Shape};

/// Qwen's extras, at sizes that leave a block, a strip and a pass over the heads unfilled.
const ODD: Shape = Shape {
    width: 320,
    hidden: 192,
    heads: 3,
    kv_heads: 1,
    head_width: 128,
    types: [ggml_sys::Type::Q5_0, ggml_sys::Type::Q8_0],
    is_tied: true,
    has_biases: true,
    has_head_norms: true,
    has_scaled_rope: true,
    ..Shape::SMALL
};

fn random_model(shape: Shape, gpu: Option<&CudaDriver>) -> Loaded {
    Loaded::in_executor(&ModelFile::random(shape, u64::MAX).into(), gpu)
}

/// Gives the KV cache random values, as if a long prompt had been read.
fn fill_cache(loaded: &mut Loaded) {
    let mut random = fastrand::Rng::with_seed(2);
    for &table in &loaded.model.cache {
        let table = loaded.model.leaves[table];
        let values =
            (0..table.ne[0] * table.ne[1]).map(|_| half::f16::from_f32(4.0 * random.f32() - 2.0));
        let bits = Vec::from_iter(values.map(half::f16::to_bits));
        loaded.guest.write(table.address, &bits).unwrap();
    }
}

fn text(positions: std::ops::Range<u64>) -> Vec<Token> {
    let token = |position: u64| Token {
        word: (position * position * 7 % Shape::SMALL.words)
            .try_into()
            .unwrap(),
        position,
    };
    positions.map(token).collect()
}

/// Runs two sequences of `count` tokens. They have every third cell each, backwards, with gaps in their lists,
/// and attend within a window.
fn run_with_listed_cells(loaded: &mut Loaded, count: u64) -> Vec<f32> {
    let cell = |sequence: u64, key: u64| 3 * (80 - key) + sequence;
    let listed = |sequence, key| match key % 7 == 3 || key > 80 {
        true => -1,
        false => i32::try_from(cell(sequence, key)).unwrap(),
    };
    let lists = Vec::from_iter((0..2).flat_map(|it| (0..256).map(move |key| listed(it, key))));
    let mask = |token: Token, key: u64| match token.position.checked_sub(key) {
        Some(..50) => 0.0,
        _ => f32::NEG_INFINITY,
    };
    let pass = Pass {
        sequences: 2,
        per_sequence: count,
        keys: 256,
        outputs: 3,
        stream: None,
    };
    let tokens = [text(60..60 + count), text(5..5 + count)].concat();
    let rows = Vec::from_iter(
        (0..)
            .zip(&tokens)
            .map(|(index, it)| cell(index / count, it.position)),
    );
    let it = loaded.prepare_with(pass, &tokens, &rows, &[5, 0, 2], mask);
    loaded
        .guest
        .write(it.graph[it.cells.unwrap()].address, &lists)
        .unwrap();
    loaded.run(&it).unwrap()
}

/// Asserts that the error is under 0.5% of the expected values, in the Euclidean norm.
#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], case: impl std::fmt::Debug) {
    assert_eq!(found.len(), expected.len());
    let squares = |of: &dyn Fn(usize) -> f32| {
        (0..found.len())
            .map(|it| f64::from(of(it)).powi(2))
            .sum::<f64>()
    };
    let error = (squares(&|it| found[it] - expected[it]) / squares(&|it| expected[it])).sqrt();
    assert!(error < 0.005, "the error is {error} for {case:?}");
}
