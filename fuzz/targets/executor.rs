//! A hostile device's messages, into a real executor. An honest VM beside it must keep its bits.
//!
//! It computes on the CPU, or on the driver that `NEARMETAL_FUZZ_CUDA` names.

#![no_main]

#[allow(dead_code, reason = "the executor's tests use the rest")]
#[path = "../../crates/compute/executor/tests/executor/fixture.rs"]
mod fixture;
#[allow(dead_code, reason = "the executor's tests use the rest")]
#[path = "../../crates/compute/executor/tests/executor/running.rs"]
mod running;

use std::mem::ManuallyDrop;

use control::Terms;
use executor::protocol::{Command, Span};
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};

use self::fixture::{BUFFER, Device, Fixture, command, step};
use self::running::{Running, TERMS};

const PROMPT: u32 = 20;

struct Target {
    fixture: Fixture,
    executor: Running,
    honest: Device,
    /// The output of the step after the honest VM's prompt, which reads all of that from its cache.
    expected: Vec<u8>,
}

thread_local! {
    static TARGET: ManuallyDrop<Target> = {
        let (fixture, gpu) = (Fixture::new(), std::env::var("NEARMETAL_FUZZ_CUDA").ok());
        let executor = Running::start(Some(fixture.file.path()), gpu.as_deref().map(running::driver));
        let honest = fixture.device(executor.join(TERMS));
        let expected = honest.answer(7, PROMPT, 1).remove(1);
        // The executor has mapped it.
        std::fs::remove_file(fixture.file.path()).unwrap();
        ManuallyDrop::new(Target { fixture, executor, honest, expected })
    };
}

fuzz_target!(|message: &[u8]| {
    TARGET.with(|target| {
        let link = target.executor.join(Terms {
            memory_quota: 16 << 20,
            ..TERMS
        });
        let fixture = &target.fixture;
        std::thread::scope(|scope| {
            scope.spawn(|| drop(fixture.device(link).client.exchange(message)));
            // The first may share the hostile VM's pass. The second comes after whatever that has done.
            target.check();
        });
        target.check();
    })
});

impl Target {
    fn check(&self) {
        assert!(self.honest.run(step(7, PROMPT..PROMPT + 1)).unwrap() == self.expected);
    }
}

/// An honest command, for libFuzzer to damage.
fn seed(fixture: &Fixture, rng: &mut fastrand::Rng) -> Command {
    let span = |offset| Span {
        offset,
        len: 256,
        ..BUFFER
    };
    let mut tokens = |most| {
        let first = rng.u32(..100);
        step(0, first..first + rng.u32(1..most))
    };
    let (short, mut long) = (tokens(4), tokens(28));
    match rng.u8(..14) {
        0 => Command::Describe,
        1 => Command::Allocate { size: BUFFER.len },
        2 => Command::Free { buffer: 0 },
        3 => Command::Write {
            to: span(0),
            from: 64,
        },
        4 => Command::Read {
            from: span(128),
            to: 0,
        },
        5 => Command::Fill {
            to: BUFFER,
            value: rng.u8(..),
        },
        6 => Command::Clear { buffer: 0 },
        7 => Command::Copy {
            from: span(0),
            to: span(256),
        },
        8 => Command::Touched { buffer: 0 },
        9 => Command::Plan(fixture.model.clone().into()),
        10 => Command::Shift {
            keys: span(0),
            heads: fixture.model.heads.into(),
            positions: vec![-3, 0],
        },
        11 => Command::Step {
            plan: 1,
            buffer: 0,
            step: short,
        },
        12 => command(short),
        _ => {
            long.sequences[0].rows.insert(0, 120..125);
            long.sequences.extend(short.sequences);
            command(long)
        }
    }
}

fuzz_mutator!(
    |bytes: &mut [u8], size: usize, max_size: usize, seed_number: u32| {
        let mut rng = fastrand::Rng::with_seed(seed_number.into());
        let added = TARGET.with(|it| postcard::to_stdvec(&seed(&it.fixture, &mut rng)).unwrap());
        let start = if rng.bool() { size } else { 0 };
        match bytes[..max_size].get_mut(start..start + added.len()) {
            Some(room) if rng.u8(..8) == 0 => {
                room.copy_from_slice(&added);
                start + added.len()
            }
            _ => fuzzer_mutate(bytes, size, max_size),
        }
    }
);
