//! Decides when a pass runs, and whose tokens it has. It does no I/O and reads no clock.
//!
//! - After a pass, the next waits briefly for the VMs that have just been answered. A VM that comes too late is
//!   then not waited for, for twice as many passes each time.
//! - A VM with a third of the greatest `--shares` is in every third pass.
//! - A pass has whole steps of decoding, and a chunk of each prompt, but fewer tokens of a very long context.
//!   The VM that was served longest ago goes first.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use control::turn::ANTICIPATION;
use control::{Meter, RateLimiter, Terms};

/// A pass waits for this fraction of the last pass's time, up to [`MAX_WAIT`].
const WAIT_FRACTION: u32 = 4;
const MAX_WAIT: Duration = Duration::from_millis(20);
/// A VM that is always late is waited for once in 2 to this power of passes.
const MAX_STRIKES: u32 = 6;
/// The least time for which a VM still counts as decoding after its last step.
const RECENT: Duration = Duration::from_millis(50);
/// The most keys that one VM's tokens have in a pass, together. The keys' lists and masks take the executor's memory.
const MAX_KEYS: u64 = 1 << 24;

#[derive(Clone, Copy, Debug)]
pub struct PassSize {
    /// The most tokens of a pass.
    pub tokens: usize,
    /// The most tokens of one prompt while another VM decodes.
    pub chunk: usize,
    /// The most multiply-adds that one VM's attention adds to a pass, unless a single token has more.
    pub multiply_adds: u64,
}

/// A step that waits to be computed.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// Only steps of the same plan can share a pass.
    pub plan: usize,
    pub tokens: usize,
    /// The bytes that the step would read alone.
    pub bytes: u64,
    /// The keys that the step's deepest token attends to.
    pub keys: u64,
    /// The cost of that token's attention.
    pub multiply_adds: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Decision {
    /// Each VM of the pass, and how many of its tokens.
    Run(Vec<(u64, usize)>),
    /// Decide again at this time, or when a VM has something new.
    Wait(Option<Instant>),
}

#[derive(Debug)]
pub struct Batcher {
    size: PassSize,
    /// Whether guests need the cores that a pass would take, so that waiting for them costs nothing.
    no_spare_cpu: bool,
    members: BTreeMap<u64, Member>,
    /// The places in all passes so far.
    served: u64,
    /// The last pass's end and length.
    ended: Instant,
    length: Duration,
}

#[derive(Debug)]
struct Member {
    shares: u64,
    /// It earns its shares in each pass. A place in a pass costs the greatest shares.
    credit: u64,
    limiter: Option<RateLimiter>,
    work: Option<Work>,
    is_prompt: bool,
    /// Its last place in a pass, counting through all passes.
    served: u64,
    answered: Instant,
    decoded: Option<Instant>,
    is_expected: bool,
    /// Whether it has made a request since the last pass. Then it is not late.
    has_asked: bool,
    strikes: u32,
    /// The passes for which it is still not waited for.
    skips: u32,
}

impl Member {
    fn ready(&self, now: Instant) -> Option<Instant> {
        let unfinished = self.work.filter(|it| it.tokens > 0);
        unfinished.map(|_| self.limiter.as_ref().map_or(now, |it| it.ready().max(now)))
    }
}

impl Batcher {
    pub fn new(size: PassSize, no_spare_cpu: bool, now: Instant) -> Self {
        Self {
            size,
            no_spare_cpu,
            members: BTreeMap::new(),
            served: 0,
            ended: now,
            length: Duration::ZERO,
        }
    }

    pub fn join(&mut self, id: u64, terms: &Terms, now: Instant) {
        let member = Member {
            shares: terms.demand.shares.clamp(1, u16::MAX.into()),
            credit: 0,
            limiter: RateLimiter::new(terms.bytes_per_s, now),
            work: None,
            is_prompt: false,
            served: 0,
            answered: now,
            decoded: None,
            is_expected: false,
            has_asked: false,
            strikes: 0,
            skips: 0,
        };
        self.members.insert(id, member);
    }

    pub fn leave(&mut self, id: u64) {
        self.members.remove(&id);
    }

    /// Notes that a VM has had its reply, and so may soon ask again.
    pub fn answered(&mut self, id: u64, now: Instant) {
        self.note_arrival(id, now);
        let member = self.member(id);
        (member.answered, member.is_expected) = (now, member.skips == 0);
    }

    pub fn submit(&mut self, id: u64, work: Work, now: Instant) {
        self.note_arrival(id, now);
        let member = self.member(id);
        member.is_prompt = work.tokens as u64 > Meter::STEP_TOKENS;
        (member.work, member.is_expected) = (Some(work), false);
    }

    /// Forgives a VM that asks again in time.
    fn note_arrival(&mut self, id: u64, now: Instant) {
        let least = self.members.values().map(|it| it.shares).min().unwrap_or(0);
        let patience = self.patience(&self.members[&id], least);
        let member = self.member(id);
        member.has_asked = member.work.take().is_none();
        if member.has_asked && now < member.answered + patience {
            (member.strikes, member.skips) = (0, 0);
        }
    }

    fn member(&mut self, id: u64) -> &mut Member {
        self.members.get_mut(&id).expect("it has joined")
    }

    /// How long a pass waits for `member`, if those that are ready have up to `top` shares. Without the longer
    /// wait for greater shares, VMs would alternate whatever their shares.
    fn patience(&self, member: &Member, top: u64) -> Duration {
        let usual = (self.length / WAIT_FRACTION).min(MAX_WAIT);
        match self.no_spare_cpu || member.shares > top {
            true => usual.max(ANTICIPATION),
            false => usual,
        }
    }

    pub fn decide(&mut self, now: Instant) -> Decision {
        let is_ready = |it: &Member| it.ready(now) == Some(now);
        let ready = self.members.values().filter(|it| is_ready(it));
        let Some(top) = ready.map(|it| it.shares).max() else {
            return Decision::Wait(self.members.values().filter_map(|it| it.ready(now)).min());
        };
        let expected = self.members.values().filter(|it| it.is_expected);
        let deadline = expected.map(|it| self.ended + self.patience(it, top)).max();
        if deadline.is_some_and(|it| now < it) {
            return Decision::Wait(deadline);
        }
        for member in self.members.values_mut() {
            member.skips = member.skips.saturating_sub(1);
            let [is_expected, has_asked] =
                [&mut member.is_expected, &mut member.has_asked].map(std::mem::take);
            if is_expected && !has_asked {
                member.strikes = MAX_STRIKES.min(member.strikes + 1);
                member.skips = 1 << member.strikes;
            }
            if is_ready(member) {
                member.credit = (member.credit + member.shares).min(2 * top - 1);
            }
        }
        Decision::Run(self.fill(top, now))
    }

    /// How many VMs are in the middle of an answer.
    pub fn decoding(&self, now: Instant) -> usize {
        let recent = RECENT.max(4 * self.length);
        let is_decoding = |it: &&Member| match it.work {
            Some(_) => !it.is_prompt,
            None => it.decoded.is_some_and(|time| now < time + recent),
        };
        self.members.values().filter(is_decoding).count()
    }

    fn fill(&mut self, top: u64, now: Instant) -> Vec<(u64, usize)> {
        let chunk = match self.decoding(now) {
            0 => self.size.tokens,
            _ => self.size.chunk,
        };
        let is_due = |it: &Member| it.ready(now) == Some(now) && it.credit >= top;
        let mut due = Vec::from_iter(self.members.iter_mut().filter(|(_, it)| is_due(it)));
        due.sort_by_key(|(_, it)| it.served);
        let (mut pass, mut room, mut plan) = (Vec::new(), self.size.tokens, None);
        for (&id, member) in due {
            let work = member.work.expect("it is ready");
            let affordable =
                (MAX_KEYS / work.keys).min(self.size.multiply_adds / work.multiply_adds);
            let most = work.tokens.min(check::to_usize(affordable).max(1));
            let count = match member.is_prompt {
                true => most.min(chunk).min(room),
                false => most,
            };
            if *plan.get_or_insert(work.plan) == work.plan && (1..=room).contains(&count) {
                (member.credit, room) = (member.credit - top, room - count);
                pass.push((id, count));
            }
        }
        pass
    }

    /// Notes that a pass has run from `start` until now.
    pub fn ran(&mut self, pass: &[(u64, usize)], start: Instant, now: Instant) {
        (self.ended, self.length) = (now, now - start);
        for &(id, count) in pass {
            self.served += 1;
            let (served, member) = (self.served, self.member(id));
            let work = member.work.as_mut().expect("it was in the pass");
            work.tokens -= count;
            member.served = served;
            member.decoded = (!member.is_prompt).then_some(now);
            if let Some(limiter) = member.limiter.as_mut().filter(|_| work.tokens == 0) {
                limiter.charge(work.bytes, start, Duration::MAX);
            }
        }
    }
}

#[cfg(test)]
mod tests;
