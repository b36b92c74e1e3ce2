//! Rows of logits that are still in the device's reply.
//!
//! Most tokens are sampled from a row's ranking alone. So a row is copied to llama.cpp's buffer only
//! when someone asks for it, or before the next reply replaces it. Until then the first word of its
//! place holds its number in the reply, which moves with it if llama.cpp reorders its outputs.

use wire::channel::Channel;
use wire::message::Ranking;
use zerocopy::{FromZeros, IntoBytes};

pub struct LogitRows {
    /// The address of the context that owns the buffer.
    pub context: usize,
    buffer: *mut u32,
    columns: usize,
    /// For each place in the buffer: the number of its row, once that has been copied.
    copied: Vec<Option<usize>>,
    /// The offset of the first row in the reply.
    start: usize,
}

// SAFETY: the caller of `new` lends the buffer to whichever thread has the driver's lock.
unsafe impl Send for LogitRows {}

/// A row's place in llama.cpp's buffer.
#[derive(Clone, Copy)]
pub struct Place(usize);

impl LogitRows {
    /// # Safety
    /// `buffer` must have room for the rows while `self` lives, and only be reordered by whole rows.
    pub unsafe fn new(context: usize, buffer: *mut u32, rows: usize, columns: usize) -> Self {
        Self {
            context,
            buffer,
            columns,
            copied: vec![None; rows],
            start: 0,
        }
    }

    pub fn rows(&self) -> usize {
        self.copied.len()
    }

    /// The size of the logits, without their rankings.
    pub fn bytes(&self) -> usize {
        self.offset(self.rows(), 0) - self.start
    }

    fn offset(&self, row: usize, token: usize) -> usize {
        self.start + (row * self.columns + token) * size_of::<u32>()
    }

    fn pointer(&self, Place(place): Place) -> *mut u32 {
        self.buffer.wrapping_add(place * self.columns)
    }

    /// Notes that the reply has come, with the logits at `start`.
    pub fn arrive(&mut self, start: usize) {
        self.start = start;
        for (place, number) in (0..self.rows()).map(Place).zip(0..) {
            // SAFETY: the place is in the buffer.
            unsafe { *self.pointer(place) = number };
        }
    }

    /// The place that begins at `logits`, if it is one of ours.
    pub fn place(&self, logits: *const u32) -> Option<Place> {
        let mut places = (0..self.rows()).map(Place);
        places.find(|&place| self.pointer(place).cast_const() == logits)
    }

    /// The number in the reply, and so in the graph's batch, of the row at `place`.
    pub fn number(&self, place: Place) -> usize {
        // SAFETY: the place is in the buffer.
        self.copied[place.0].unwrap_or_else(|| unsafe { *self.pointer(place) } as usize)
    }

    /// `None` once the row has been copied, as its reader may have changed it.
    pub fn ranking(&self, channel: &Channel, place: Place) -> Option<Ranking> {
        self.copied[place.0].is_none().then(|| {
            let mut ranking = Ranking::new_zeroed();
            let offset = self.offset(self.rows(), 0) + self.number(place) * size_of::<Ranking>();
            channel.read(offset, ranking.as_mut_bytes());
            ranking
        })
    }

    /// The bits of one logit. `None` for a token that is not in the vocabulary.
    pub fn logit(&self, channel: &Channel, place: Place, token: usize) -> Option<u32> {
        (token < self.columns).then(|| {
            let mut bits = 0u32;
            channel.read(self.offset(self.number(place), token), bits.as_mut_bytes());
            bits
        })
    }

    pub fn copy(&mut self, channel: &Channel, place: Place) {
        let number = self.number(place);
        if self.copied[place.0].replace(number).is_none() {
            // SAFETY: the place is in the buffer, and nobody has been given it yet.
            let row = unsafe { std::slice::from_raw_parts_mut(self.pointer(place), self.columns) };
            channel.read(self.offset(number, 0), row.as_mut_bytes());
        }
    }

    pub fn copy_all(mut self, channel: &Channel) {
        for place in (0..self.rows()).map(Place) {
            self.copy(channel, place);
        }
    }
}
