//! Real graphs, mutated, through the checker and into the real CPU kernels: ours, and the engine's.

#![no_main]

use std::cell::RefCell;
use std::sync::atomic::{AtomicU8, Ordering};

use control::Kernels;
use fuzz::{Case, Guest, Pool, mutate, signature};
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};

/// libFuzzer sees no coverage in ggml, so it is told of each node signature that ran.
#[unsafe(link_section = "__libfuzzer_extra_counters")]
#[used]
static SIGNATURES: [AtomicU8; 1 << 13] = [const { AtomicU8::new(0) }; 1 << 13];

thread_local! {
    static GUESTS: RefCell<[Guest; 2]> = RefCell::new([Kernels::Auto, Kernels::Engine].map(Guest::start));
    static POOL: RefCell<Pool> = RefCell::default();
}

fuzz_target!(|bytes: &[u8]| {
    if let Some(case) = Case::decode(bytes)
        && GUESTS.with_borrow_mut(|guests| {
            guests
                .each_mut()
                .map(|guest| guest.play(&case))
                .contains(&true)
        })
        && let Some(topology) = case.topology()
    {
        for node in topology.tensors().iter().filter(|node| node.computes()) {
            SIGNATURES[signature(node, topology.tensors()) as usize % SIGNATURES.len()]
                .store(1, Ordering::Relaxed);
        }
        POOL.with_borrow_mut(|pool| pool.add(&case, &mut fastrand::Rng::new()));
    }
});

fuzz_mutator!(
    |bytes: &mut [u8], size: usize, max_size: usize, seed: u32| {
        let mut rng = fastrand::Rng::with_seed(seed.into());
        let pooled = POOL.with_borrow(|pool| pool.pick(&mut rng));
        let mutant = pooled
            .filter(|_| rng.u8(..4) != 0)
            .or_else(|| Case::decode(&bytes[..size]))
            // Now and then, libFuzzer's own mutations find what ours never make.
            .filter(|_| rng.u8(..32) != 0)
            .map(|case| mutate(&case, &mut rng).encode())
            .filter(|mutant| mutant.len() <= max_size);
        match mutant {
            Some(mutant) => {
                bytes[..mutant.len()].copy_from_slice(&mutant);
                mutant.len()
            }
            None => fuzzer_mutate(bytes, size, size.clamp(1, max_size)),
        }
    }
);
