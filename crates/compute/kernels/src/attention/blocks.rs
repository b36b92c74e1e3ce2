//! A task's keys in blocks of 16, without the blocks that none of its queries sees.

use half::f16;

use super::Task;
use crate::simd::{LANES, padded};

const HIDDEN: u16 = f16::NEG_INFINITY.to_bits();

/// What is added to the scores of a block's keys, as F16.
pub type Mask = [u16; LANES];

#[derive(Debug, Default)]
pub struct Blocks {
    /// For each block, its keys' cells. A key without a cell is masked, and reads cell 0.
    cells: Vec<[usize; LANES]>,
    /// A mask for each block and query.
    masks: Vec<Mask>,
    queries: usize,
}

pub struct Block<'a> {
    pub cells: &'a [usize; LANES],
    /// The next block's cells, to be prefetched.
    pub next: &'a [usize; LANES],
    pub masks: &'a [Mask],
}

#[inline(always)]
pub fn is_hidden(mask: &Mask) -> bool {
    *mask == [HIDDEN; LANES]
}

impl Blocks {
    #[inline(always)]
    pub fn find(&mut self, task: &Task) {
        let operands = task.operands;
        let listed = operands
            .cells
            .map(|it| it.elements::<i32>([task.sequence, 0, 0]));
        let mut rows = [&[][..]; super::MAX_ROWS];
        if let Some(mask) = &operands.mask {
            for (row, query) in rows.iter_mut().zip(task.queries.clone()) {
                *row = mask.elements::<u16>([query, 0, task.sequence]);
            }
        }
        self.queries = task.queries.len();
        self.cells.clear();
        self.masks.clear();
        for start in (0..operands.key_count).step_by(LANES) {
            let keys = start..operands.key_count.min(start + LANES);
            let first = self.masks.len();
            for row in &rows[..self.queries] {
                let mask = row.get(keys.clone()).unwrap_or(&[0; LANES][..keys.len()]);
                self.masks.push(padded(mask, HIDDEN));
            }
            let masks = &mut self.masks[first..];
            if masks.iter().all(is_hidden) {
                self.masks.truncate(first);
                continue;
            }
            let mut cells = [0; LANES];
            for (lane, key) in keys.enumerate() {
                match listed.map_or(Ok(key), |listed| listed[key].try_into()) {
                    Ok(cell) => cells[lane] = cell,
                    Err(_) => masks.iter_mut().for_each(|mask| mask[lane] = HIDDEN),
                }
            }
            match listed.is_some() && masks.iter().all(is_hidden) {
                true => self.masks.truncate(first),
                false => self.cells.push(cells),
            }
        }
    }

    pub fn len(&self) -> usize {
        self.cells.len()
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Block<'_> {
        Block {
            cells: &self.cells[index],
            next: self.cells.get(index + 1).unwrap_or(&self.cells[index]),
            masks: &self.masks[index * self.queries..][..self.queries],
        }
    }
}
