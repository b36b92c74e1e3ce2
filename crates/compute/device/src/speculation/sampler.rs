//! Predicts the guest's next tokens, by sampling as the guest does with the same random numbers.
//!
//! Only the default chain is followed. Penalties, or a grammar that rejects the first choice, make a
//! prediction wrong. No hint needs a check, as it affects only predictions.

use rand_mt::Mt;
use wire::message::{self, Candidate, Command, Draw, Request};

/// What the guest has said of its samplers.
#[derive(Debug, Default)]
pub struct Hints {
    /// A draw for each row of the latest logits.
    draws: Vec<Draw>,
    /// For a guest that sends a seed in place of draws: its settings and its random numbers.
    seeded: Option<(message::Sampler, Mt)>,
}

impl Hints {
    pub fn follow(&mut self, request: &Request) {
        let mut has_run = false;
        for command in request.commands().map_while(Result::ok) {
            match command {
                Command::ReadLogits(_, draws) => draws.clone_into(&mut self.draws),
                Command::Sampler(hint) => self.seeded = Some((hint, Mt::new(hint.seed))),
                Command::Run(_) => has_run = true,
                Command::Read(_) if std::mem::take(&mut has_run) => self.draw_from_seed(),
                _ => {}
            }
        }
    }

    /// The guest draws once for each graph whose output it reads. C++ takes two words, low first.
    fn draw_from_seed(&mut self) {
        self.draws.clear();
        if let Some((hint, generator)) = &mut self.seeded {
            let [_, random] = [(); 2].map(|()| generator.next_u32());
            self.draws.push(Draw {
                top_k: hint.top_k,
                top_p: hint.top_p,
                min_p: hint.min_p,
                temperature: hint.temperature,
                random,
            });
        }
    }

    pub fn draw(&self, row: usize) -> Draw {
        self.draws.get(row).copied().unwrap_or(Draw::GREEDY)
    }
}

/// The token that `draw` chooses. Tokens below the ranking are taken to have no chance.
pub fn choose(draw: Draw, ranking: &[Candidate]) -> u32 {
    let [top_p, min_p, temperature] =
        [draw.top_p, draw.min_p, draw.temperature].map(f32::from_bits);
    let mut best = ranking.to_vec();
    if let Ok(top_k @ 1..) = draw.top_k.try_into() {
        best.truncate(top_k);
    }
    let first = ranking[0];
    let weights = |best: &[Candidate], temperature: f32| {
        let weight = |it: &Candidate| ((it.logit() - first.logit()) / temperature).exp();
        Vec::from_iter(best.iter().map(weight).map(f64::from))
    };
    best.truncate(cumulative_index(&weights(&best, 1.0), top_p.into()) + 1);
    let floor = first.logit() + min_p.ln();
    best.retain(|it| it.logit() >= floor);
    let random = f64::from(draw.random) / 2f64.powi(32);
    let chosen = best.get(cumulative_index(&weights(&best, temperature), random));
    chosen.filter(|_| temperature > 0.0).unwrap_or(&first).token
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

#[cfg(test)]
mod tests {
    use wire::message::{Address, Fixed, Read, Run};

    use super::*;
    use crate::logits;

    fn tokens([top_p, min_p, temperature]: [f32; 3], top_k: u32) -> Vec<u32> {
        let ranking = logits::rank(&[0.1, 0.0, 0.4, 0.2, 0.3].map(|p: f32| p.ln().to_ne_bytes()));
        let mut tokens = Vec::from_iter((0..128).map(|step| {
            let draw = Draw {
                top_k,
                top_p: top_p.to_bits(),
                min_p: min_p.to_bits(),
                temperature: temperature.to_bits(),
                random: step << 25,
            };
            choose(draw, &ranking)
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

    #[test]
    fn a_seed_gives_a_draw_for_each_graph_that_is_read() {
        let hint = message::Sampler {
            seed: 5489,
            top_k: 7,
            top_p: 0,
            min_p: 0,
            temperature: 0,
        };
        let (from, mut bytes) = (Address::NONE, Vec::new());
        hint.encode(&[], |piece| bytes.extend(piece));
        for _ in 0..2 {
            Run { slot: 0 }.encode(&[], |piece| bytes.extend(piece));
            Read { from, size: 4 }.encode(&[], |piece| bytes.extend(piece));
            Read { from, size: 4 }.encode(&[], |piece| bytes.extend(piece));
        }
        let (mut request, mut hints) = (Request::default(), Hints::default());
        request.replace(bytes.len()).copy_from_slice(&bytes);
        hints.follow(&request);
        // The fourth word of `std::mt19937` with its default seed.
        assert_eq!(
            (hints.draw(0).top_k, hints.draw(0).random),
            (7, 3_586_334_585)
        );
        assert_eq!(hints.draw(1), Draw::GREEDY);
    }
}
