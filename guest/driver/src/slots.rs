//! The guest's LRU record of which graph the device holds in which slot.

use wire::message::GRAPH_SLOTS;

#[derive(Clone, Copy, Default)]
struct Slot {
    /// ggml's uid of the graph. Zero matches nothing.
    uid: u64,
    last_use: u64,
}

#[derive(Default)]
pub struct Slots {
    slots: [Slot; GRAPH_SLOTS as usize],
    clock: u64,
}

#[derive(Debug, PartialEq)]
pub enum Lookup {
    Hit(u64),
    /// The caller must define the graph in this slot.
    Miss(u64),
}

impl Slots {
    pub fn lookup(&mut self, uid: u64) -> Lookup {
        self.clock += 1;
        let hit = self
            .slots
            .iter()
            .position(|slot| uid != 0 && slot.uid == uid);
        let oldest = || {
            (0..self.slots.len())
                .min_by_key(|&index| self.slots[index].last_use)
                .unwrap_or(0)
        };
        let index = hit.unwrap_or_else(oldest);
        self.slots[index] = Slot {
            uid,
            last_use: self.clock,
        };
        if hit.is_some() {
            Lookup::Hit(index as u64)
        } else {
            Lookup::Miss(index as u64)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Lookup::{Hit, Miss};
    use super::*;

    #[test]
    fn the_graph_that_was_used_longest_ago_makes_room() {
        let mut slots = Slots::default();
        for slot in 0..u64::from(GRAPH_SLOTS) {
            assert_eq!(slots.lookup(100 + slot), Miss(slot));
        }
        assert_eq!(
            [slots.lookup(100), slots.lookup(7), slots.lookup(101)],
            [Hit(0), Miss(1), Miss(2)]
        );
    }

    #[test]
    fn a_graph_without_a_uid_is_always_sent() {
        let mut slots = Slots::default();
        assert_eq!([slots.lookup(0), slots.lookup(0)], [Miss(0), Miss(1)]);
    }
}
