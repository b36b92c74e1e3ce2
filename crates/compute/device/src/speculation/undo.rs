//! The undo log: copies of the memory that a speculative step overwrites, each beside its original.

use check::{Extent, to_usize};

use super::effects::GraphEffects;
use super::step::DecodeStep;
use crate::buffers::Buffers;
use crate::remote::{Remote, RemoteMemory};

const RESULT_BYTES: u64 = 16 << 20;
const ROW_BYTES: u64 = 48 << 20;

/// How many tokens' rows are saved at once. A token stores a row in every table, and copying each
/// row alone would take a twentieth of the token's time.
const TOKENS_PER_COPY: u64 = 64;
const MAX_ROWS: usize = 2048;

#[derive(Debug)]
pub struct UndoLog {
    memory: RemoteMemory,
    /// The same offsets in this process, where the results are if an executor computes.
    local: Vec<u8>,
    /// Saved rows that nothing has written since: the next prediction's, and the rows after them.
    windows: Vec<Saved>,
    /// All that the current prediction overwrites.
    overwritten: Vec<Saved>,
}

#[derive(Clone, Copy, Debug)]
struct Saved {
    extent: Extent,
    /// The copy's offset in the undo log's memory.
    copy: u64,
}

impl UndoLog {
    pub fn new(gpu: &Remote) -> Option<Self> {
        Some(Self {
            memory: gpu.allocate((RESULT_BYTES + ROW_BYTES).try_into().ok()?)?,
            local: Vec::new(),
            windows: Vec::new(),
            overwritten: Vec::new(),
        })
    }

    /// Saves what `step` will overwrite, except its inputs. False if that does not fit.
    pub fn save(
        &mut self,
        buffers: &mut Buffers,
        effects: &GraphEffects,
        step: &DecodeStep,
    ) -> bool {
        let Some(rows) = rows(effects, step) else {
            return false;
        };
        let results: u64 = effects.results.iter().map(|extent| extent.size).sum();
        let max_tokens = ROW_BYTES / rows.iter().map(|(row, _)| row.size).sum::<u64>().max(1);
        if results > RESULT_BYTES || max_tokens == 0 {
            return false;
        }
        let starts = |(window, (row, _)): (&Saved, &(Extent, _))| {
            window.extent.part(0, row.size) == Some(*row)
        };
        if self.windows.len() != rows.len() || !self.windows.iter().zip(&rows).all(starts) {
            let windows = windows(&rows, max_tokens.min(TOKENS_PER_COPY));
            self.windows = self.copy_out(buffers, windows, RESULT_BYTES);
        }
        self.overwritten = self.copy_out(buffers, effects.results.iter().copied(), 0);
        let saved = |(window, &(extent, _)): (&Saved, _)| Saved { extent, ..*window };
        self.overwritten
            .extend(self.windows.iter().zip(&rows).map(saved));
        true
    }

    /// Keeps what the prediction wrote, or what replaces that: each window advances past its row.
    pub fn commit(&mut self) {
        let rows = &self.overwritten[self.overwritten.len() - self.windows.len()..];
        let rest = |(window, row): (&Saved, &Saved)| {
            Some(Saved {
                extent: window.extent.part(row.extent.size, u64::MAX)?,
                copy: window.copy + row.extent.size,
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

    /// Drops the saved rows. Call this before anything but speculation changes the GPU's memory.
    pub fn invalidate(&mut self) {
        self.windows.clear();
    }

    fn copy_out(
        &mut self,
        buffers: &mut Buffers,
        extents: impl IntoIterator<Item = Extent>,
        mut copy: u64,
    ) -> Vec<Saved> {
        let save = |extent: Extent| {
            let saved = Saved { extent, copy };
            self.copy(buffers, saved, true);
            copy += extent.size;
            saved
        };
        extents.into_iter().map(save).collect()
    }

    fn copy(&mut self, buffers: &mut Buffers, Saved { extent, copy }: Saved, out: bool) {
        let range = to_usize(copy)..to_usize(copy + extent.size);
        if let Some((remote, live)) = buffers.remote_span(extent) {
            let copy = self.memory.span(range);
            let (from, to) = if out { (live, copy) } else { (copy, live) };
            return remote.copy(from, to);
        }
        self.local.resize(self.local.len().max(range.end), 0);
        match out {
            true => self.local[range].copy_from_slice(&buffers.bytes(extent)),
            false => (buffers.write(extent.address(), &self.local[range]))
                .expect("a step writes there too"),
        }
    }
}

/// Each row that `step` stores, with the rest of its table from there on. `None` if a row is
/// outside its table, or if there are too many, as in a transposed cache.
fn rows(effects: &GraphEffects, step: &DecodeStep) -> Option<Vec<(Extent, Extent)>> {
    let mut rows = Vec::new();
    for table in &effects.tables {
        for &id in step.writes[table.input].1.as_chunks().0 {
            let start = u64::from_ne_bytes(id).checked_mul(table.row_bytes)?;
            let rest = table.extent.part(start, u64::MAX)?;
            rows.push((rest.part(0, table.row_bytes)?, rest));
            if rows.len() > MAX_ROWS {
                return None;
            }
        }
    }
    Some(rows)
}

/// Each row with up to `count - 1` after it. Windows that would overlap are cut to one row, since a
/// row that is stored through one window would leave the other's copy stale.
fn windows(rows: &[(Extent, Extent)], count: u64) -> Vec<Extent> {
    let window = |(row, rest): &(Extent, Extent)| rest.part(0, count * row.size).unwrap_or(*row);
    let mut sorted: Vec<_> = rows.iter().map(window).collect();
    sorted.sort_by_key(|extent| (extent.buffer.0, extent.offset));
    if sorted.windows(2).any(|pair| pair[0].overlaps(&pair[1])) {
        return rows.iter().map(|&(row, _)| row).collect();
    }
    rows.iter().map(window).collect()
}
