//! Shortens the filling of a prompt's attention mask.
//!
//! llama.cpp tests each pair of a batch's tokens. We have it fill only the rows of the first token and
//! the last. If those differ just by a run of cells, one for each further token, then each row is the
//! row before with one more cell open. In any other case llama.cpp fills them all.

use ggml_sys::{Tensor, Type};

use crate::sampler::{Raw, call};

/// Below this many tokens, nothing is gained.
const MIN_TOKENS: usize = 16;

/// Zero and minus infinity, as F16.
const OPEN: u16 = 0;
const MASKED: u16 = 0xfc00;

/// The start of `llm_attn_mask`.
#[repr(C)]
struct Mask {
    tensor: *const Tensor,
    /// Null if the mask's columns are the cache's cells.
    cells: *const Tensor,
}

/// `llama_ubatch`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Batch {
    equal_sequences: u32,
    tokens: u32,
    tokens_per_set: u32,
    sets: u32,
    sequences: u32,
    positions_per_token: u32,
    inputs: [Raw; 4],
    positions: *const i32,
    rest: [Raw; 10],
}

/// `llama_kv_cache::set_input_attn_mask`.
///
/// # Safety
/// As for llama.cpp's.
#[unsafe(export_name = "_ZNK14llama_kv_cache19set_input_attn_maskERK13llm_attn_maskPK12llama_ubatchb")]
unsafe extern "C-unwind" fn fill(cache: Raw, mask: &Mask, batch: &Batch, is_causal: bool) {
    // SAFETY: as the caller promises. The function writes one row for each token of its batch.
    let fill = |batch: &Batch| unsafe {
        call!(
            c"_ZNK14llama_kv_cache19set_input_attn_maskERK13llm_attn_maskPK12llama_ubatchb"
                as fn(Raw, &Mask, &Batch, bool) -> (),
            cache,
            mask,
            batch,
            is_causal
        );
    };
    // SAFETY: as the caller promises.
    if let Some((elements, ends)) = unsafe { plain_prompt(mask, batch) } {
        fill(&Batch {
            tokens: 2,
            positions: ends.as_ptr(),
            ..*batch
        });
        // SAFETY: the mask is in the guest's memory, and is ours until we return.
        if interpolate(unsafe { &mut *elements }, batch.tokens as usize).is_some() {
            return;
        }
    }
    fill(batch);
}

/// The mask's elements and the first and last position, if the batch is a run of one sequence's positions.
///
/// # Safety
/// Both must be llama.cpp's.
unsafe fn plain_prompt(mask: &Mask, batch: &Batch) -> Option<(*mut [u16], [i32; 2])> {
    let tokens = batch.tokens as usize;
    // SAFETY: as the caller promises.
    let (tensor, positions) = unsafe {
        (
            mask.tensor.as_ref()?,
            std::slice::from_raw_parts(batch.positions, tokens),
        )
    };
    let columns = usize::try_from(tensor.ne[0]).ok()?;
    let is_plain = tokens >= MIN_TOKENS
        && (batch.sequences, batch.positions_per_token) == (1, 1)
        && mask.cells.is_null()
        && !tensor.buffer.is_null()
        && tensor.r#type == Type::F16 as u32
        && tensor.ne[1..] == [batch.tokens.into(), 1, 1]
        && positions.is_sorted_by(|a, b| a.checked_add(1) == Some(*b));
    let elements = std::ptr::slice_from_raw_parts_mut(tensor.data.cast(), tokens * columns);
    is_plain.then(|| (elements, [positions[0], positions[tokens - 1]]))
}

/// Fills a mask whose first two rows are those of its first token and its last. The cache gives
/// consecutive cells to tokens in their order.
fn interpolate(mask: &mut [u16], rows: usize) -> Option<()> {
    let columns = mask.len() / rows;
    let (first, last) = mask[..2 * columns].split_at(columns);
    let start = first.iter().zip(last).position(|(a, b)| a != b)?;
    let run = start..start + rows - 1;
    let is_plain = first.get(run.clone())?.iter().all(|&it| it == MASKED)
        && last[run.clone()].iter().all(|&it| it == OPEN)
        && first[run.end..] == last[run.end..];
    is_plain.then(|| {
        for (row, cell) in (1..).zip(run) {
            mask.copy_within((row - 1) * columns..row * columns, row * columns);
            mask[row * columns + cell] = OPEN;
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn four_rows(first: &str, last: &str) -> Option<Vec<String>> {
        let element = |cell| match cell {
            'o' => OPEN,
            '-' => MASKED,
            _ => 1,
        };
        let mut mask = Vec::from_iter(first.chars().chain(last.chars()).map(element)).repeat(2);
        interpolate(&mut mask, 4)?;
        let row = |row: &[u16]| {
            row.iter()
                .map(|&it| if it == OPEN { 'o' } else { '-' })
                .collect()
        };
        Some(mask.chunks(first.len()).map(row).collect())
    }

    #[test]
    fn each_row_opens_one_more_cell() {
        assert_eq!(
            four_rows("oo----o", "ooooo-o").unwrap(),
            ["oo----o", "ooo---o", "oooo--o", "ooooo-o"]
        );
    }

    #[test]
    fn windows_scattered_cells_slopes_and_full_attention_are_left_to_llama_cpp() {
        for last in [
            "-oooo--", "ooo-oo-", "oooooo-", "oooo---", "oo21o--", "oo-----", "oo----o",
        ] {
            assert_eq!(four_rows("oo-----", last), None, "{last}");
        }
    }
}
