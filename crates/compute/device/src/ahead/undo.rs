//! Copies, on the card, of what a guess overwrites.

use check::Place;

use super::shape::Shape;
use super::step::Step;
use crate::buffers::{self, Buffers};
use crate::card::{Card, Memory};

const RESULT_BYTES: u64 = 16 << 20;
const ROW_BYTES: u64 = 48 << 20;

/// A token stores a row in every table, and a copy of each would take a twentieth of its time. So
/// the rows of this many tokens are saved at once.
const ROWS_AHEAD: u64 = 64;
const MAX_ROWS: usize = 2048;

#[derive(Debug)]
pub struct Undo {
    memory: Memory,
    /// Rows that nothing has written since they were saved: the next guess's, and those after them.
    windows: Vec<Saved>,
    /// All that the present guess overwrites.
    overwritten: Vec<Saved>,
}

#[derive(Clone, Copy, Debug)]
struct Saved {
    place: Place,
    /// Where the copy starts in the undo's memory.
    copy: u64,
}

impl Undo {
    pub fn new(card: &Card) -> Option<Self> {
        Some(Self {
            memory: Memory::new(&card.backend, (RESULT_BYTES + ROW_BYTES).try_into().ok()?)?,
            windows: Vec::new(),
            overwritten: Vec::new(),
        })
    }

    /// Saves what `step` will overwrite, but for its inputs. False if that is too much.
    pub fn save(&mut self, buffers: &mut Buffers, shape: &Shape, step: &Step) -> bool {
        let Some(rows) = rows(shape, step) else {
            return false;
        };
        let results: u64 = shape.results.iter().map(|place| place.size).sum();
        let ahead = ROW_BYTES / rows.iter().map(|(row, _)| row.size).sum::<u64>().max(1);
        if results > RESULT_BYTES || ahead == 0 {
            return false;
        }
        let starts = |(window, (row, _)): (&Saved, &(Place, _))| {
            window.place.part(0, row.size) == Some(*row)
        };
        if self.windows.len() != rows.len() || !self.windows.iter().zip(&rows).all(starts) {
            let windows = windows(&rows, ahead.min(ROWS_AHEAD));
            self.windows = self.copy_out(buffers, windows, RESULT_BYTES);
        }
        self.overwritten = self.copy_out(buffers, shape.results.iter().copied(), 0);
        let saved = |(window, &(place, _)): (&Saved, _)| Saved { place, ..*window };
        self.overwritten
            .extend(self.windows.iter().zip(&rows).map(saved));
        true
    }

    /// The guess stands, so each window moves on by the row that it wrote.
    pub fn keep(&mut self) {
        let rows = &self.overwritten[self.overwritten.len() - self.windows.len()..];
        let rest = |(window, row): (&Saved, &Saved)| {
            Some(Saved {
                place: window.place.part(row.place.size, u64::MAX)?,
                copy: window.copy + row.place.size,
            })
        };
        let windows: Option<_> = self.windows.iter().zip(rows).map(rest).collect();
        self.windows = windows.unwrap_or_default();
    }

    pub fn restore(&mut self, buffers: &mut Buffers) {
        for saved in std::mem::take(&mut self.overwritten) {
            self.copy(buffers, saved, false);
        }
    }

    /// To be called before anything but a guess changes the card's memory.
    pub fn forget(&mut self) {
        self.windows.clear();
    }

    fn copy_out(
        &self,
        buffers: &mut Buffers,
        places: impl IntoIterator<Item = Place>,
        mut copy: u64,
    ) -> Vec<Saved> {
        let save = |place: Place| {
            let saved = Saved { place, copy };
            self.copy(buffers, saved, true);
            copy += place.size;
            saved
        };
        places.into_iter().map(save).collect()
    }

    fn copy(&self, buffers: &mut Buffers, saved: Saved, out: bool) {
        let start = usize::try_from(saved.copy).expect("it lies in memory");
        let copy = self
            .memory
            .span(start..start + buffers::range(saved.place).len());
        let (card, live) = buffers
            .on_card(saved.place)
            .expect("a shape's places are on the card");
        let (from, to) = if out { (live, copy) } else { (copy, live) };
        card.copy(from, to);
    }
}

/// Each row that `step` stores, with the rest of its table from there on. `None` if one is outside
/// its table, or if there are too many, as in a transposed cache.
fn rows(shape: &Shape, step: &Step) -> Option<Vec<(Place, Place)>> {
    let mut rows = Vec::new();
    for table in &shape.tables {
        for &id in step.writes[table.input].1.as_chunks().0 {
            let start = u64::from_ne_bytes(id).checked_mul(table.row_bytes)?;
            let rest = table.place.part(start, u64::MAX)?;
            rows.push((rest.part(0, table.row_bytes)?, rest));
            if rows.len() > MAX_ROWS {
                return None;
            }
        }
    }
    Some(rows)
}

/// Each row with up to `count - 1` after it. Windows that would overlap are cut to one row, since a
/// row that is stored through one would leave the other's copy stale.
fn windows(rows: &[(Place, Place)], count: u64) -> Vec<Place> {
    let window = |(row, rest): &(Place, Place)| rest.part(0, count * row.size).unwrap_or(*row);
    let mut sorted: Vec<_> = rows.iter().map(window).collect();
    sorted.sort_by_key(|place| (place.buffer.0, place.offset));
    if sorted.windows(2).any(|pair| pair[0].overlaps(&pair[1])) {
        return rows.iter().map(|&(row, _)| row).collect();
    }
    rows.iter().map(window).collect()
}
