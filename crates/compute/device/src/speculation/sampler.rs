//! Predicts the guest's next token, by sampling as the guest does with the same random numbers.
//!
//! Only the default chain is followed. Penalties or a grammar make some predictions wrong.

use rand_mt::Mt;
use wire::message;

/// The most candidates kept. Tokens of lower rank are almost never chosen.
const MAX_CANDIDATES: usize = 256;

#[derive(Debug)]
pub struct SamplerReplica {
    top_k: usize,
    top_p: f32,
    min_p: f32,
    temperature: f32,
    random: Mt,
    /// The random number for the latest logits, from 0 to 1.
    draw: f64,
}

impl SamplerReplica {
    /// `hint` needs no check, as it affects only predictions.
    pub fn new(hint: message::Sampler) -> Self {
        let top_k = usize::try_from(hint.top_k).ok().filter(|&k| k > 0);
        Self {
            top_k: top_k.map_or(MAX_CANDIDATES, |k| k.min(MAX_CANDIDATES)),
            top_p: f32::from_bits(hint.top_p),
            min_p: f32::from_bits(hint.min_p),
            temperature: f32::from_bits(hint.temperature),
            random: Mt::new(hint.seed),
            draw: 0.0,
        }
    }

    /// Draws a number whenever the guest gets logits. C++ makes a `double` of two words, low first.
    pub fn advance(&mut self) {
        let [low, high] = [(); 2].map(|()| f64::from(self.random.next_u32()));
        self.draw = (high + low / 2f64.powi(32)) / 2f64.powi(32);
    }

    pub fn choose(&self, logits: &[[u8; 4]]) -> i32 {
        let mut best = top_tokens(logits, self.top_k);
        let Some(&(most, first)) = best.first() else {
            return 0;
        };
        let weights = |best: &[(f32, i32)], temperature: f32| {
            let weight = |&(logit, _): &(f32, _)| f64::from(((logit - most) / temperature).exp());
            best.iter().map(weight).collect::<Vec<_>>()
        };
        best.truncate(cumulative_index(&weights(&best, 1.0), self.top_p.into()) + 1);
        best.retain(|&(logit, _)| logit >= most + self.min_p.ln());
        let chosen = cumulative_index(&weights(&best, self.temperature), self.draw);
        best.get(chosen)
            .filter(|_| self.temperature > 0.0)
            .map_or(first, |&(_, token)| token)
    }
}

/// The index at which the running sum of `weights` reaches `share` of their total.
fn cumulative_index(weights: &[f64], share: f64) -> usize {
    let mut left = share * weights.iter().sum::<f64>();
    let falls_short = |weight: &&f64| {
        left -= **weight;
        left > 0.0
    };
    weights.iter().take_while(falls_short).count()
}

/// The `count` highest logits with their tokens, the highest first.
pub fn top_tokens(logits: &[[u8; 4]], count: usize) -> Vec<(f32, i32)> {
    let (mut best, mut floor) = (Vec::with_capacity(count + 1), f32::NEG_INFINITY);
    for (logit, token) in logits
        .iter()
        .map(|&bytes| f32::from_ne_bytes(bytes))
        .zip(0..)
    {
        if logit > floor {
            let rank = best.partition_point(|&(other, _)| other >= logit);
            best.insert(rank, (logit, token));
            best.truncate(count);
            floor = best.get(count - 1).map_or(floor, |&(last, _)| last);
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens([top_p, min_p, temperature]: [f32; 3], top_k: u32) -> Vec<i32> {
        let mut sampler = SamplerReplica::new(message::Sampler {
            seed: 1,
            top_k,
            top_p: top_p.to_bits(),
            min_p: min_p.to_bits(),
            temperature: temperature.to_bits(),
        });
        let logits = [0.1, f32::NAN, 0.4, 0.2, 0.3].map(|p: f32| p.ln().to_ne_bytes());
        let mut tokens = Vec::from_iter((0..200).map(|_| {
            sampler.advance();
            sampler.choose(&logits)
        }));
        tokens.sort_unstable();
        tokens.dedup();
        tokens
    }

    #[test]
    fn each_setting_narrows_the_choice() {
        assert_eq!(tokens([1.0, 0.0, 1.0], 0), [0, 2, 3, 4]);
        assert_eq!(tokens([1.0, 0.0, 1.0], 3), [2, 3, 4]);
        assert_eq!(tokens([0.6, 0.0, 1.0], 0), [2, 4]);
        assert_eq!(tokens([1.0, 0.3, 1.0], 0), [2, 3, 4]);
        assert_eq!(tokens([1.0, 0.0, 0.0], 0), [2]);
        assert_eq!(tokens([f32::NAN; 3], u32::MAX), [2]);
    }
}
