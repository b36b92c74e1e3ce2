//! Devices that lie, flood, stall, send NaN or die. Beside each, an honest VM must get its usual bits.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use control::Terms;
use executor::Error;
use executor::protocol::{Answer, Command, DATA_BYTES, MAX_BUFFERS, MAX_PLANS, Span};
use lower::Model;
use lower::step::Step;

use crate::fixture::{BUFFER, Fixture, WORDS, command, step};
use crate::running::{Running, TERMS, all_hardware};

/// Runs `attack` again and again on each hardware, while an honest VM answers.
fn beside_an_honest_vm(attack: impl Fn(&Fixture, &Running) + Sync) {
    let fixture = Fixture::new();
    for gpu in all_hardware() {
        let executor = Running::start(Some(fixture.file.path()), gpu.clone());
        let honest = fixture.device(executor.join(TERMS));
        let (expected, is_done) = (honest.answer(7, 20, 6), AtomicBool::new(false));
        std::thread::scope(|scope| {
            let hostile = scope.spawn(|| {
                (0..3).for_each(|_| attack(&fixture, &executor));
                is_done.store(true, Ordering::SeqCst);
            });
            while !hostile.is_finished() {
                assert!(honest.answer(7, 20, 6) == expected, "{gpu:?}");
            }
        });
        assert!(is_done.into_inner() && honest.answer(7, 20, 6) == expected);
    }
}

fn changed(change: impl FnOnce(&mut Step)) -> Command {
    let mut step = step(0, 0..2);
    change(&mut step);
    command(step)
}

#[test]
fn a_command_that_lies_is_refused_by_name_and_ends_only_its_vm() {
    let span = |buffer, offset, len| Span {
        buffer,
        offset,
        len,
    };
    let (past, start) = (span(0, BUFFER.len - 1, 2), span(0, 0, 2));
    let heads = Box::new(Fixture::new().model.heads);
    let cases = [
        (
            Command::Read {
                from: span(1, 0, 2),
                to: 0,
            },
            "a buffer that the VM does not have",
        ),
        (
            Command::Free { buffer: usize::MAX },
            "a buffer that the VM does not have",
        ),
        (Command::Read { from: past, to: 0 }, "outside its buffer"),
        (
            Command::Write {
                to: span(0, usize::MAX, 2),
                from: 0,
            },
            "outside its buffer",
        ),
        (Command::Fill { to: past, value: 1 }, "outside its buffer"),
        (
            Command::Write {
                to: start,
                from: DATA_BYTES - 1,
            },
            "outside the mailbox",
        ),
        (
            Command::Read {
                from: start,
                to: usize::MAX,
            },
            "outside the mailbox",
        ),
        (
            Command::Copy {
                from: start,
                to: span(0, 1, 2),
            },
            "overlap",
        ),
        (
            Command::Copy {
                from: start,
                to: span(0, 8, 4),
            },
            "differ in length",
        ),
        (
            Command::Shift {
                keys: span(0, 0, 128),
                heads,
                positions: vec![0; 2],
            },
            "does not fit its table",
        ),
        (
            Command::Step {
                plan: 1,
                buffer: 0,
                step: step(0, 0..1),
            },
            "a plan that the VM does not have",
        ),
        (
            Command::Step {
                plan: 0,
                buffer: 1,
                step: step(0, 0..1),
            },
            "a buffer that the VM does not have",
        ),
        (changed(|it| it.cache.offset = 16), "outside its buffer"),
        (
            changed(|it| it.cache.pitch = u64::MAX - 15),
            "outside its buffer",
        ),
        (changed(|it| it.cache.rows += 1), "outside its buffer"),
        (
            changed(|it| (it.cache.rows, it.cache.pitch) = (4, 514)),
            "not aligned",
        ),
        (changed(|it| it.sequences.clear()), "no token"),
        (
            changed(|it| it.sequences.push(Default::default())),
            "without tokens",
        ),
        (
            changed(|it| it.sequences[0].rows[0].end = 129),
            "keys outside",
        ),
        (
            changed(|it| it.sequences[0].tokens[0].row = 128),
            "a token outside",
        ),
        (
            changed(|it| it.sequences[0].tokens[0].word = WORDS),
            "vocabulary",
        ),
        (changed(|it| it.sequences[0].tokens[1].keys = 3), "too many"),
        (changed(|it| it.sequences[0].tokens[1].keys = 0), "no keys"),
    ];
    beside_an_honest_vm(|fixture, executor| {
        for (command, words) in &cases {
            let client = fixture.device(executor.join(TERMS)).client;
            let text = client.ask(command).unwrap_err().to_string();
            assert!(
                text.starts_with("refused: ") && text.contains(words),
                "{text:?} lacks {words:?}"
            );
            assert!(matches!(client.ask(&Command::Describe), Err(Error::Ended)));
        }
        let client = fixture.device(executor.join(TERMS)).client;
        assert!(
            client
                .exchange(&[0xff; 9])
                .unwrap_err()
                .to_string()
                .contains("malformed")
        );
    });
}

#[test]
fn a_plan_that_lies_is_declined_or_has_passes_of_its_own() {
    type Change = fn(&mut Model);
    let cases: [(Change, &str); 9] = [
        (|it| it.embeddings.file = 1, "outside its file"),
        (|it| it.embeddings.offset = u64::MAX - 1, "outside its file"),
        (|it| it.layers[1].norm.gains.offset += 2, "outside its file"),
        (|it| it.embeddings.r#type = 99, "outside its file"),
        (
            |it| it.layers[0].projections[1].weights.rows = 32,
            "do not fit",
        ),
        (|it| it.layers[0].rest = None, "do not fit"),
        (|it| it.heads.kv_count = 0, "do not fit"),
        (|it| it.heads.rotation.pairs = 64, "do not fit"),
        (
            |it| it.layers = vec![it.layers[0]; 200],
            "more weights than its files",
        ),
    ];
    beside_an_honest_vm(|fixture, executor| {
        let device = fixture.device(executor.join(TERMS));
        let plan = |change: Change| {
            let mut model = fixture.model.clone();
            change(&mut model);
            device.client.ask(&Command::Plan(model.into())).unwrap()
        };
        for (change, words) in cases {
            let answer = plan(change);
            assert!(
                matches!(&answer, Answer::Declined(text) if text.contains(words)),
                "{answer:?} lacks {words:?}"
            );
        }
        assert_eq!(plan(|it| it.layers[0].scale = f32::NAN), Answer::Number(1));
        for position in 0..8 {
            let step = step(0, position..position + 1);
            device
                .client
                .ask(&Command::Step {
                    plan: 1,
                    buffer: 0,
                    step,
                })
                .unwrap();
        }
        assert_eq!(device.client.take_usage().shared, 0);
        let taken = (0..MAX_PLANS).filter(|_| matches!(plan(|_| ()), Answer::Number(_)));
        assert_eq!(taken.count(), MAX_PLANS - 2);
    });
}

#[test]
fn nan_stays_in_the_vm_that_sends_it() {
    beside_an_honest_vm(|fixture, executor| {
        let device = fixture.device(executor.join(TERMS));
        let mut shared = 0;
        for positions in [100..101, 60..70, 20..60].into_iter().cycle() {
            (device.client.queue(&Command::Fill {
                to: BUFFER,
                value: 0xff,
            }))
            .unwrap();
            let output = device.run(step(0, positions)).unwrap();
            assert!(f32::from_ne_bytes(output[..4].try_into().unwrap()).is_nan());
            shared += device.client.take_usage().shared;
            if shared == 6 {
                break;
            }
        }
    });
}

#[test]
fn a_flood_of_commands_rings_or_buffers_is_bounded() {
    beside_an_honest_vm(|fixture, executor| {
        let terms = Terms {
            memory_quota: 4 << 20,
            ..TERMS
        };
        let link = executor.join(terms);
        let mut doorbell = link.doorbell.try_clone().unwrap();
        let client = fixture.device(link).client;
        client.queue(&command(step(0, 0..1))).unwrap();
        for _ in 0..5000 {
            client
                .queue(&Command::Fill {
                    to: BUFFER,
                    value: 1,
                })
                .unwrap();
        }
        let allocate = |size| client.ask(&Command::Allocate { size }).unwrap();
        assert_eq!(
            [4 << 20, usize::MAX].map(allocate),
            [Answer::Nothing, Answer::Nothing]
        );
        let made = (0..100).filter(|_| allocate(64) != Answer::Nothing);
        assert_eq!(made.count(), MAX_BUFFERS - 1);
        // Its link is closed for that.
        let rings = std::iter::repeat_with(|| doorbell.write(&[1; 4096]));
        rings
            .filter_map(Result::err)
            .find(|it| it.kind() != std::io::ErrorKind::WouldBlock);
        assert!(matches!(client.ask(&Command::Describe), Err(Error::Ended)));
    });
}

#[test]
fn commands_that_follow_a_lone_step_may_take_many_slices() {
    let fixture = Fixture::new();
    for gpu in all_hardware() {
        let executor = Running::start(Some(fixture.file.path()), gpu);
        let device = fixture.device(executor.join(TERMS));
        let expected = device.run(step(0, 0..1)).unwrap();
        device.client.queue(&command(step(0, 0..1))).unwrap();
        for _ in 0..50_000 {
            device
                .client
                .queue(&Command::Fill {
                    to: BUFFER,
                    value: 0,
                })
                .unwrap();
        }
        assert!(device.run(step(0, 0..1)).unwrap() == expected);
    }
}

#[test]
fn a_token_that_would_hold_the_executor_for_minutes_is_refused() {
    let (fixture, keys) = (Fixture::new(), 1 << 22);
    fixture.file.as_file().set_len(1 << 20).unwrap();
    let executor = Running::start(Some(fixture.file.path()), None);
    let client = fixture.device(executor.join(TERMS)).client;
    let mut model = Model {
        output: None,
        ..fixture.model.clone()
    };
    model.layers.truncate(1);
    (
        model.heads.count,
        model.heads.width,
        model.heads.rotation.pairs,
    ) = (3000, 2, 1);
    let layer = &mut model.layers[0];
    (layer.rest, layer.head_norms) = (None, None);
    for (linear, rows) in layer.projections.iter_mut().zip([6000, 2, 2]) {
        linear.weights.rows = rows;
    }
    let allocate = Command::Allocate {
        size: 8 * keys as usize,
    };
    for command in [allocate, Command::Plan(model.into())] {
        assert_eq!(client.ask(&command).unwrap(), Answer::Number(1));
    }
    let mut step = step(0, keys - 1..keys);
    (step.cache.pitch, step.cache.rows) = (4 * u64::from(keys), keys);
    let error = client.ask(&Command::Step {
        plan: 1,
        buffer: 1,
        step,
    });
    assert!(error.unwrap_err().to_string().contains("too much work"));
}

#[test]
fn a_device_that_stalls_dies_or_scribbles_in_mid_step_harms_no_other() {
    beside_an_honest_vm(|fixture, executor| {
        let stalled = fixture.device(executor.join(TERMS));
        stalled.answer(1, 1, 2);
        for scribbles in [false, true] {
            let link = executor.join(TERMS);
            let (doorbell, memory) = (
                link.doorbell.try_clone().unwrap(),
                link.memory.try_clone().unwrap(),
            );
            let device = fixture.device(link);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    let mut random = fastrand::Rng::new();
                    for _ in 0..20 {
                        // Its own words of the header, or its message.
                        let at = [random.u64(..32), 4096 + random.u64(..512)][random.usize(..2)];
                        if scribbles {
                            memory.write_all_at(&[random.u8(..)], at).unwrap();
                        }
                        std::thread::sleep(Duration::from_millis(1));
                    }
                    drop(doorbell.shutdown(Shutdown::Both));
                });
                while device.run(step(2, 0..120)).is_ok() {}
            });
        }
    });
}

#[test]
fn memory_is_zeroed_before_it_changes_hands() {
    let fixture = Fixture::new();
    for gpu in all_hardware() {
        let executor = Running::start(Some(fixture.file.path()), gpu);
        for _ in 0..3 {
            let device = fixture.device(executor.join(TERMS));
            let read = || {
                (device.client.ask(&Command::Read {
                    from: BUFFER,
                    to: 0,
                }))
                .unwrap();
                device.data(BUFFER.len)
            };
            assert!(read() == [0; BUFFER.len]);
            (device.client.queue(&Command::Fill {
                to: BUFFER,
                value: 0x5a,
            }))
            .unwrap();
            assert!(read() == [0x5a; BUFFER.len]);
        }
    }
}
