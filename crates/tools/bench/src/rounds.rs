//! Takes the samples: each part in rounds, and in each round every side.
//!
//! The parts do not mix, as a new prompt would push the cached prompt out of its slot.

use std::thread;
use std::time::Duration;

use vmm::blocking;

use crate::sampler::SideSampler;
use crate::samples::{Samples, Sides};
use crate::side::Servers;
use crate::system::GatewayThreads;
use crate::{Error, Workload};

/// The pause before a sample. ggml's threads spin for a while after their work, on the cores that the
/// other side needs.
const PAUSE: Duration = Duration::from_millis(200);

/// The most tokens that a cache hit recomputes. A server computes the end of a cached prompt again, to
/// have logits to sample from.
const MAX_RECOMPUTED: u32 = 8;

/// The sides that are sampled. A side without servers takes no part.
#[derive(Debug, Default)]
pub struct Participants {
    pub native: Servers,
    pub vm: Servers,
    /// The baselines for several VMs, which only decode. The batched ones have the clients of all the VMs.
    pub one_vm: Servers,
    pub batched: Servers,
    pub native_batched: Servers,
}

/// Whether the server says that it computed a prompt that it should have had in its cache.
pub fn missed_cache(prompt_tokens: u32, cached_tokens: Option<u32>) -> bool {
    cached_tokens.is_some_and(|cached| prompt_tokens.saturating_sub(cached) > MAX_RECOMPUTED)
}

impl Participants {
    /// Takes all samples. It must be called on the gateway's runtime.
    pub async fn sample(self, workload: Workload) -> Result<Samples, Error> {
        let gateway = GatewayThreads::find();
        blocking(move || self.take(workload, &gateway)).await
    }

    fn take(&self, workload: Workload, gateway: &GatewayThreads) -> Result<Samples, Error> {
        let in_one = Workload {
            clients: workload.clients * workload.vms,
            ..workload
        };
        // In this order, the VMs are next to both sides that they are chiefly compared with.
        let samplers = [
            SideSampler::new(&self.native, workload, gateway)?,
            SideSampler::new(&self.vm, workload, gateway)?,
            SideSampler::new(&self.one_vm, workload, gateway)?,
            SideSampler::new(&self.batched, in_one, gateway)?,
            SideSampler::new(&self.native_batched, in_one, gateway)?,
        ];
        let all = samplers.each_ref().map(Option::as_ref);
        let (sides, rounds) = ([all[0], all[1]], workload.rounds);
        let greedy = |side: Option<&SideSampler>| side.map_or(Ok(Vec::new()), SideSampler::greedy);
        let greedy = [greedy(sides[0])?, greedy(sides[1])?].into();
        let [native, vm, one_vm, batched, native_batched] =
            alternate("Decode", all, rounds, |side, _| side.decode())?;
        let first_token = alternate("First token", sides, rounds, |side, _| side.first_token())?;
        let prompt = match workload.prompt_tokens {
            0 => Sides::default(),
            _ => alternate("Prompt", sides, rounds, SideSampler::prompt)?.into(),
        };
        Ok(Samples {
            decode: Sides { native, vm },
            one_vm,
            batched,
            native_batched,
            first_token: first_token.into(),
            prompt,
            greedy,
        })
    }
}

/// Samples each side in each round. Round 0 warms up, and is dropped. The order is reversed each round,
/// so that a trend favours no side.
pub fn alternate<S: ?Sized, T, const N: usize>(
    label: &str,
    sides: [Option<&S>; N],
    rounds: u32,
    mut sample: impl FnMut(&S, u32) -> Result<T, Error>,
) -> Result<[Vec<T>; N], Error> {
    let mut task = terminal::Progress::steps(label, u64::from(rounds) + 1);
    let mut samples: [Vec<T>; N] = std::array::from_fn(|_| Vec::new());
    for round in 0..=rounds {
        let mut order: Vec<_> = sides.into_iter().zip(&mut samples).collect();
        if round.is_multiple_of(2) {
            order.reverse();
        }
        for (side, samples) in order {
            let Some(side) = side else { continue };
            thread::sleep(PAUSE);
            let taken = sample(side, round)?;
            samples.extend((round > 0).then_some(taken));
        }
        task.advance(1);
    }
    Ok(samples)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sides_take_turns_to_go_first_after_a_warm_up() {
        let mut order = String::new();
        let sides = [Some(&'A'), None, Some(&'B')];
        let samples = alternate("test", sides, 2, |&side, round| {
            order.push(side);
            Ok(round)
        })
        .unwrap();
        assert_eq!(order, "BAABBA");
        assert_eq!(samples, [vec![1, 2], vec![], vec![1, 2]]);
    }
}
