//! Our CUDA kernels behind a real session: on a card, or on the emulated ones of `tests/cuda`.

#![cfg(target_os = "linux")]

#[allow(dead_code, reason = "the checker's tests use the rest")]
#[path = "../../../check/tests/graphs/builder.rs"]
mod builder;
#[allow(dead_code, reason = "the session's tests use the rest")]
#[path = "../session/guest.rs"]
mod guest;
#[path = "../../../lower/tests/decoder/model.rs"]
mod model;

mod accuracy;
mod hostile;
mod invariance;
mod loaded;

use control::GpuLibrary;

use self::loaded::{Loaded, Token};
use self::model::Shape;

/// Room for the intermediates of a test's graph.
const SPARE: u64 = 96 << 20;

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

fn random_model(shape: Shape, card: &GpuLibrary) -> Loaded {
    let mut loaded = Loaded::empty(shape, Some(card), SPARE);
    loaded.randomize(u64::MAX);
    loaded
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
