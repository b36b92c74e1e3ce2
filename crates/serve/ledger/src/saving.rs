//! What the same tokens would have cost in the cloud, at the user's prices.

use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::{Figures, Money, Price, Query, Usage};

const DAY: Duration = Duration::from_secs(86_400);
const DAYS_PER_MONTH: f64 = 365.25 / 12.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prices {
    pub input: Price,
    pub output: Price,
    /// The monthly cost of running locally.
    pub local: Option<Money>,
}

/// The saving against the cloud. Only local tokens count: a remote's tokens save nothing.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Saving {
    /// The tokens that were answered here. This and the following keys come only with prices.
    pub local_tokens: u64,
    /// What those tokens would have cost at the given prices.
    pub cloud_cost: f64,
    /// How many months of local cost are charged.
    pub months: f64,
    /// The row's part of the local cost, by its share of the tokens.
    pub local_cost: Option<f64>,
    /// The cloud's cost less the local one.
    pub saving: Option<f64>,
    /// The volume at which cloud and local cost the same, at this mix of input and output.
    pub break_even_tokens_per_month: Option<f64>,
}

impl Prices {
    fn cloud_cost(&self, figures: &Figures) -> f64 {
        let (input, output) = local_tokens(figures);
        self.input.of(input) + self.output.of(output)
    }

    pub fn saving(&self, query: &Query, usage: &Usage) -> Saving {
        let (input, output) = local_tokens(&usage.total);
        let cloud_cost = self.cloud_cost(&usage.total);
        let months = months(query, usage);
        let local_cost = self.local.map(|Money(monthly)| monthly * months);
        let per_token = match input + output {
            0 if self.input == self.output => self.input.of(1),
            tokens => cloud_cost / tokens as f64,
        };
        Saving {
            local_tokens: input + output,
            cloud_cost,
            months,
            local_cost,
            saving: local_cost.map(|local| cloud_cost - local),
            break_even_tokens_per_month: self
                .local
                .map(|Money(monthly)| (monthly / per_token).round())
                .filter(|tokens| tokens.is_finite()),
        }
    }

    /// One group's part of a saving. It bears the local cost by its share of the tokens.
    pub fn part(&self, whole: &Saving, group: &Figures) -> Saving {
        let (input, output) = local_tokens(group);
        let share = (input + output) as f64 / whole.local_tokens.max(1) as f64;
        let cloud_cost = self.cloud_cost(group);
        let local_cost = whole.local_cost.map(|cost| cost * share);
        Saving {
            local_tokens: input + output,
            cloud_cost,
            local_cost,
            saving: local_cost.map(|local| cloud_cost - local),
            ..*whole
        }
    }
}

fn local_tokens(figures: &Figures) -> (u64, u64) {
    (
        figures.input_tokens - figures.remote_input_tokens,
        figures.output_tokens - figures.remote_output_tokens,
    )
}

/// The months to charge, for the query's period or else from the first request's day to the last's.
/// Up to 31 days count as one month, so that a short report does not make the machine look cheap.
fn months(query: &Query, usage: &Usage) -> f64 {
    let days = usage.days.as_ref();
    let start = query.since.or(days.map(|days| days.start));
    let now = query.since.map(|_| SystemTime::now());
    let end = query.until.or(now).or(days.map(|days| days.end));
    let length = |(start, end): (SystemTime, SystemTime)| end.duration_since(start).ok();
    match start.zip(end).and_then(length) {
        Some(length) if length > 31 * DAY => length.div_duration_f64(DAY) / DAYS_PER_MONTH,
        _ => 1.0,
    }
}
