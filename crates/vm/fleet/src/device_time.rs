//! Divides a device's time among the requests that it worked for.
//!
//! A step of decoding computes one token for each request, so that time is split evenly among the requests
//! that were in the server. The time for prompts is kept apart, and each request takes its own tokens' part.

use std::time::Duration;

use control::Meter;

#[derive(Debug, Default)]
pub(crate) struct DeviceTimeSplit {
    /// Each request's number and time.
    members: Vec<(u64, Duration)>,
    joined: u64,
    /// The meter's readings when the members last changed.
    divided: Work,
    /// The work on prompts that no request has taken yet.
    unclaimed: Work,
}

#[derive(Clone, Copy, Debug, Default)]
struct Work {
    step_ns: u64,
    prompt_ns: u64,
    prompt_tokens: u64,
}

impl DeviceTimeSplit {
    /// Returns the new member's number.
    pub fn join(&mut self, meter: &Meter) -> u64 {
        self.divide(meter);
        self.joined += 1;
        self.members.push((self.joined, Duration::ZERO));
        self.joined
    }

    /// Returns the time of a member that has computed `prompt_tokens` of its prompt.
    pub fn leave(&mut self, member: u64, prompt_tokens: u64, meter: &Meter) -> Duration {
        self.divide(meter);
        let place = self.members.iter().position(|&(other, _)| other == member);
        let steps = place.map_or(Duration::ZERO, |place| self.members.remove(place).1);
        let unclaimed = &mut self.unclaimed;
        let tokens = match prompt_tokens {
            _ if self.members.is_empty() => unclaimed.prompt_tokens,
            ..=Meter::STEP_TOKENS => 0,
            own => own.min(unclaimed.prompt_tokens),
        };
        let share = (u128::from(unclaimed.prompt_ns) * u128::from(tokens))
            .checked_div(unclaimed.prompt_tokens.into());
        let share = share.and_then(|it| it.try_into().ok()).unwrap_or(0);
        unclaimed.prompt_ns -= share;
        unclaimed.prompt_tokens -= tokens;
        steps.saturating_add(Duration::from_nanos(share))
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    fn divide(&mut self, meter: &Meter) {
        // The device writes the meter, and is not trusted to count upwards.
        let advance = |divided: &mut u64, now: u64| {
            now.max(*divided) - std::mem::replace(divided, now.max(*divided))
        };
        let mut even_ns = advance(
            &mut self.divided.step_ns,
            meter.busy_ns.saturating_sub(meter.prompt_ns),
        );
        let prompt_ns = advance(&mut self.divided.prompt_ns, meter.prompt_ns);
        let prompt_tokens = advance(&mut self.divided.prompt_tokens, meter.prompt_tokens);
        let count = self.members.len() as u64;
        // Among more requests than this, the device cannot tell a step from a prompt.
        if (1..=Meter::STEP_TOKENS).contains(&count) {
            self.unclaimed.prompt_ns += prompt_ns;
            self.unclaimed.prompt_tokens += prompt_tokens;
        } else {
            even_ns = even_ns.saturating_add(prompt_ns);
        }
        for (_, time) in &mut self.members {
            *time += Duration::from_nanos(even_ns / count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meter(step_ns: u64, prompt_ns: u64, prompt_tokens: u64) -> Meter {
        Meter {
            busy_ns: step_ns + prompt_ns,
            prompt_ns,
            prompt_tokens,
            ..Meter::default()
        }
    }

    #[test]
    fn steps_are_split_among_those_who_were_there() {
        let (mut split, at) = (DeviceTimeSplit::default(), |ns| meter(ns, 0, 0));
        let first = split.join(&at(5));
        let second = split.join(&at(8));
        assert_eq!(split.leave(first, 0, &at(12)).as_nanos(), 3 + 2);
        assert_eq!(split.leave(second, 0, &at(13)).as_nanos(), 2 + 1);

        let third = split.join(&at(13));
        assert_eq!(split.leave(third, 0, &at(0)).as_nanos(), 0);
    }

    #[test]
    fn each_pays_for_its_own_prompt() {
        let mut split = DeviceTimeSplit::default();
        let [decoder, short, long] = [(); 3].map(|()| split.join(&meter(0, 0, 0)));
        let end = meter(30, 4000, 400);
        assert_eq!(split.leave(decoder, 5, &end).as_nanos(), 10);
        assert_eq!(split.leave(short, 100, &end).as_nanos(), 10 + 1000);
        assert_eq!(split.leave(long, 300, &end).as_nanos(), 10 + 3000);
    }
}
