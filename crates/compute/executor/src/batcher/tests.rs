//! The batcher in simulated time.

use control::turn::Demand;

use super::*;

const PASS: Duration = Duration::from_millis(40);
const SIZE: PassSize = PassSize {
    tokens: 32,
    chunk: 8,
    multiply_adds: 1 << 30,
};

/// A VM that sends such a step again and again.
#[derive(Clone, Copy)]
struct Guest {
    tokens: usize,
    /// The milliseconds from an answer to its next step.
    gap: u64,
    shares: u64,
    plan: usize,
    bytes_per_s: u64,
    keys: u64,
    multiply_adds: u64,
}

const USUAL: Guest = Guest {
    tokens: 1,
    gap: 2,
    shares: 1,
    plan: 0,
    bytes_per_s: 0,
    keys: 1,
    multiply_adds: 1,
};

/// Each guest's tokens in 40 seconds, which are 1,000 passes without a pause.
fn simulate<const N: usize>(guests: [Guest; N]) -> [usize; N] {
    let start = Instant::now();
    let (mut now, mut batcher) = (start, Batcher::new(SIZE, false, start));
    let (mut due, mut left, mut done) = ([Some(start); N], [0; N], [0; N]);
    for ((id, guest), due) in (0..).zip(guests).zip(&mut due) {
        let demand = Demand {
            shares: guest.shares,
            ..Demand::default()
        };
        batcher.join(
            id,
            &Terms {
                demand,
                memory_quota: 0,
                bytes_per_s: guest.bytes_per_s,
            },
            now,
        );
        // They start out of step.
        *due = Some(start + Duration::from_millis(7 * id));
    }
    while now < start + 1000 * PASS {
        for (index, guest) in guests.iter().enumerate() {
            if due[index].take_if(|it| *it <= now).is_some() {
                left[index] = guest.tokens;
                batcher.submit(
                    index as u64,
                    Work {
                        plan: guest.plan,
                        tokens: guest.tokens,
                        bytes: 1000,
                        keys: guest.keys,
                        multiply_adds: guest.multiply_adds,
                    },
                    now,
                );
            }
        }
        match batcher.decide(now) {
            Decision::Wait(until) => now = due.into_iter().flatten().chain(until).min().unwrap(),
            Decision::Run(pass) => {
                assert!((1..=SIZE.tokens).contains(&pass.iter().map(|it| it.1).sum()));
                now += PASS;
                batcher.ran(&pass, now - PASS, now);
                for (id, count) in pass {
                    let index = check::to_usize(id);
                    (left[index], done[index]) = (left[index] - count, done[index] + count);
                    if left[index] == 0 {
                        batcher.answered(id, now);
                        due[index] = Some(now + Duration::from_millis(guests[index].gap));
                    }
                }
            }
        }
    }
    done
}

#[test]
fn a_lone_vm_never_waits_and_four_are_each_as_fast() {
    assert_eq!(simulate([Guest { gap: 0, ..USUAL }]), [1000]);
    let [alone] = simulate([USUAL]);
    let four = simulate([USUAL; 4]);
    assert!(
        four.iter().all(|&it| it + 3 >= alone),
        "{four:?} against {alone}"
    );
}

#[test]
fn deep_tokens_are_spread_over_passes() {
    let prompt = Guest {
        tokens: 512,
        gap: 0,
        ..USUAL
    };
    assert_eq!(simulate([prompt]), [32_000]);
    assert_eq!(
        simulate([Guest {
            keys: 1 << 22,
            ..prompt
        }]),
        [4000]
    );
    assert_eq!(
        simulate([Guest {
            multiply_adds: 1 << 29,
            ..prompt
        }]),
        [2000]
    );
    assert_eq!(
        simulate([Guest {
            multiply_adds: 1 << 35,
            tokens: 4,
            ..prompt
        }]),
        [1000]
    );
}

#[test]
fn a_slow_guest_holds_nobody_up() {
    let [alone] = simulate([USUAL]);
    for gap in [11, 30, 500, 100_000] {
        let [quick, slow] = simulate([USUAL, Guest { gap, ..USUAL }]);
        assert!(
            100 * quick >= 98 * alone && slow > 0,
            "{quick} against {alone}, at {gap} ms"
        );
    }
    // One that is just in time costs a quarter of a pass at most.
    let [quick, _] = simulate([USUAL, Guest { gap: 9, ..USUAL }]);
    assert!(quick >= 800);
}

#[test]
fn speeds_follow_the_shares() {
    for shares in [[3, 1], [3, 2], [1, 10]] {
        let [first, second] = simulate(shares.map(|shares| Guest { shares, ..USUAL }));
        let ratio = (first as f64 / second as f64) / (shares[0] as f64 / shares[1] as f64);
        assert!(
            (0.97..1.03).contains(&ratio),
            "{first} to {second} for {shares:?}"
        );
    }
}

#[test]
fn a_prompt_goes_in_small_chunks_only_beside_decoding() {
    let prompt = Guest {
        tokens: 512,
        gap: 0,
        ..USUAL
    };
    assert_eq!(simulate([prompt]), [1000 * SIZE.tokens]);
    let ([alone], [decoded, read]) = (simulate([USUAL]), simulate([USUAL, prompt]));
    assert!(
        decoded + 3 >= alone && read.abs_diff(decoded * SIZE.chunk) < 50,
        "{decoded}, {read}"
    );
    let [first, second] = simulate([prompt; 2]);
    assert!(first.abs_diff(second) <= 2 * SIZE.tokens && first + second == 1000 * SIZE.tokens);
}

#[test]
fn nobody_starves_in_a_full_pass_or_with_another_plan() {
    let wide = simulate(
        [Guest {
            tokens: 16,
            ..USUAL
        }; 5],
    );
    assert!(wide.iter().all(|&it| it > 16 * 370), "{wide:?}");
    let apart = simulate([USUAL, USUAL, Guest { plan: 1, ..USUAL }]);
    assert!(apart.iter().all(|it| (470..=501).contains(it)), "{apart:?}");
}

#[test]
fn a_bandwidth_limit_counts_what_a_step_would_read_alone_and_slows_no_other() {
    let ([alone], [free, limited]) = (
        simulate([USUAL]),
        simulate([
            USUAL,
            Guest {
                bytes_per_s: 5000,
                ..USUAL
            },
        ]),
    );
    assert!(
        free + 3 >= alone && (195..=201).contains(&limited),
        "{free}, {limited}"
    );
}
