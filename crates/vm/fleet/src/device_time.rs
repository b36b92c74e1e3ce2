//! Divides a device's time among the requests that it worked for.
//!
//! One graph computes for all of them, so each stretch of time is split evenly among the requests that
//! were in the server during it.

use std::time::Duration;

#[derive(Debug, Default)]
pub(crate) struct DeviceTimeSplit {
    /// Each request's number and time, the oldest first.
    members: Vec<(u64, Duration)>,
    joined: u64,
    /// The meter's reading when the members last changed.
    divided: Duration,
}

impl DeviceTimeSplit {
    /// `busy` is the meter's reading now. Returns the new member's number.
    pub fn join(&mut self, busy: Duration) -> u64 {
        self.divide(busy);
        self.joined += 1;
        self.members.push((self.joined, Duration::ZERO));
        self.joined
    }

    pub fn leave(&mut self, member: u64, busy: Duration) -> Duration {
        self.divide(busy);
        self.rank(member)
            .map_or(Duration::ZERO, |rank| self.members.remove(rank).1)
    }

    pub fn rank(&self, member: u64) -> Option<usize> {
        self.members.iter().position(|&(other, _)| other == member)
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    fn divide(&mut self, busy: Duration) {
        // The device writes the meter, and is not trusted to count upwards.
        let stretch = busy.saturating_sub(self.divided);
        self.divided += stretch;
        let count = u32::try_from(self.members.len()).unwrap_or(u32::MAX);
        for (_, time) in &mut self.members {
            *time += stretch / count;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_is_split_among_those_who_were_there() {
        let (mut shares, at) = (DeviceTimeSplit::default(), Duration::from_secs);
        let first = shares.join(at(5));
        let second = shares.join(at(8));
        assert_eq!(shares.rank(second), Some(1));
        assert_eq!(shares.leave(first, at(12)), at(3 + 2));
        assert_eq!(shares.rank(second), Some(0));
        assert_eq!(shares.leave(second, at(13)), at(2 + 1));

        let third = shares.join(at(13));
        assert_eq!(shares.leave(third, at(0)), at(0));
    }
}
