//! How much a VM can work on at once.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    /// Tokens of context for each request.
    pub ctx: u32,
    /// The number of slots, and so of requests at once.
    pub parallel: u16,
}

impl Default for Capacity {
    /// A coding agent's first request fits, and there are as many slots as llama-server has.
    fn default() -> Self {
        Self {
            ctx: 32 << 10,
            parallel: 4,
        }
    }
}

impl Capacity {
    /// The least that is chosen, however short memory is.
    pub const LEAST: Self = Self {
        ctx: 4096,
        parallel: 1,
    };

    /// The default of a record or a snapshot that names none.
    pub fn stored_default() -> Self {
        Self::LEAST
    }

    /// This capacity, with no more context than a model was `trained` for.
    #[must_use]
    pub fn within(self, trained: Option<u64>) -> Self {
        let trained = trained.filter(|&tokens| tokens > 0);
        let trained = trained.map_or(Self::LEAST.ctx, |it| it.try_into().unwrap_or(u32::MAX));
        Self {
            ctx: self.ctx.min(trained),
            ..self
        }
    }

    /// The capacities from this one down to `least`. Slots go first: without them a request waits, but
    /// without context it fails.
    pub fn down_to(self, least: Self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), move |&Self { ctx, parallel }| {
            if parallel > least.parallel {
                return Some(Self {
                    ctx,
                    parallel: parallel - 1,
                });
            }
            let halved = (ctx.next_power_of_two() / 2).max(least.ctx);
            (ctx > least.ctx).then_some(Self {
                ctx: halved,
                parallel,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_are_given_up_before_context() {
        let all = Capacity::default()
            .within(Some(20_000))
            .down_to(Capacity::LEAST);
        let all = Vec::from_iter(all.map(|it| format!("{}x{}", it.parallel, it.ctx)));
        assert_eq!(
            all.join(" "),
            "4x20000 3x20000 2x20000 1x20000 1x16384 1x8192 1x4096"
        );
    }
}
