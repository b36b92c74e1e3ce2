//! Times our CUDA kernels without a guest, through a session and an executor, on Q4_K_M shapes with random weights.
//!
//! Usage: `decoder SHAPE CASE...`, on the cards of `NEARMETAL_TEST_CUDA`. A case is
//! `SEQUENCESxTOKENS@DEPTH`: `4x1@200` decodes four sequences, and `1x512@0` is a prompt.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../check/tests/graphs/builder.rs"]
mod builder;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/decoder/file.rs"]
mod file;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/session/guest.rs"]
mod guest;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/decoder/loaded.rs"]
mod loaded;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../lower/tests/decoder/model.rs"]
mod model;
#[allow(dead_code, reason = "the executor's tests use the rest")]
#[path = "../../executor/tests/executor/running.rs"]
mod running;

use std::time::Instant;

use control::Kernels;

use self::file::ModelFile;
use self::loaded::{Loaded, Token};
use self::model::Shape;
use self::running::Running;

const RUNS: usize = 15;

fn shape(name: &str) -> Shape {
    let (layers, [width, hidden, heads, kv_heads, words]) = match name {
        "1b" => (16, [2048, 8192, 32, 8, 128_256]),
        "3b" => (28, [3072, 8192, 24, 8, 128_256]),
        "7b" => (32, [4096, 11_008, 32, 32, 32_000]),
        "8b" => (32, [4096, 14_336, 32, 8, 128_256]),
        "70b" => (80, [8192, 28_672, 64, 8, 128_256]),
        _ => panic!("the shapes are 1b, 3b, 7b, 8b and 70b"),
    };
    Shape {
        layers,
        width,
        hidden,
        heads,
        kv_heads,
        head_width: width / heads,
        words,
        ..Shape::SMALL
    }
}

fn main() {
    let mut arguments = std::env::args().skip(1).filter(|it| it != "--bench");
    let name = arguments.next().expect("a shape is named");
    let parse = |case: String| -> [u64; 3] {
        let numbers = Vec::from_iter(
            case.split(['x', '@'])
                .map(|it| it.parse().expect("a number")),
        );
        numbers.try_into().expect("a case has three numbers")
    };
    let cases = Vec::from_iter(arguments.map(parse));
    let most = |of: fn(&[u64; 3]) -> u64| cases.iter().map(of).max().expect("a case is named");
    let shape = Shape {
        streams: most(|it| it[0]),
        cells: most(|it| it[1] + it[2]).next_multiple_of(256),
        ..shape(&name)
    };
    // A test's graph gives each intermediate a place of its own.
    let spare =
        most(|it| it[0] * it[1]) * shape.layers as u64 * 64 * (shape.width + shape.hidden / 4)
            + (64 << 20);
    let file = std::rc::Rc::new(ModelFile::random(shape, 4));
    for card in running::cards() {
        let executor = Running::start(Some(file.path()), Some(card.clone()));
        let mut loaded = Loaded::new(&file, Kernels::Auto, Some(executor), spare);
        println!("{name} on {card:?}");
        for &[sequences, count, depth] in &cases {
            let token = |position: u64| Token {
                word: (position % 4).try_into().expect("it is small"),
                position,
            };
            let tokens = Vec::from_iter((depth..depth + count).map(token));
            let picks =
                (1..=sequences).map(|it| i32::try_from(it * count - 1).expect("it is small"));
            let batch = vec![&tokens[..]; check::to_usize(sequences)];
            loaded.prepare(0, &batch, &Vec::from_iter(picks));
            let before = loaded.guest.session.meter();
            let mut times = [(); RUNS].map(|()| {
                let start = Instant::now();
                loaded.guest.run(0).expect("the graph runs");
                start.elapsed()
            });
            times.sort();
            let (after, seconds) = (loaded.guest.session.meter(), times[RUNS / 2].as_secs_f64());
            let bytes = (after.bytes_read - before.bytes_read) as f64 / RUNS as f64;
            println!(
                "  {sequences}x{count}@{depth}: {:.3} ms, {:.0} tok/s, {:.2} TB/s",
                1e3 * seconds,
                (sequences * count) as f64 / seconds,
                bytes / seconds / 1e12
            );
        }
    }
}
