//! Predicts the next decode step from the last two. A misprediction costs only time.

use wire::message::Ranking;

use super::effects::{GraphEffects, InputKind};
use super::sampler::{self, Hints};
use super::step::DecodeStep;

/// The step that is likely to follow `before` and `last`. `reply` is the reply to `last`.
pub fn next(
    effects: &GraphEffects,
    before: &DecodeStep,
    last: &DecodeStep,
    reply: &[u8],
    hints: &Hints,
) -> DecodeStep {
    let mut next = last.clone();
    let earlier = before.writes.iter().zip(&last.writes);
    for ((input, (_, bytes)), ((_, before), (_, latest))) in
        effects.inputs.iter().zip(&mut next.writes).zip(earlier)
    {
        match *input {
            InputKind::Tokens => {
                let tokens = bytes.as_chunks_mut().0;
                let rankings = last.rankings(reply, tokens.len());
                choose(tokens, &rankings, hints);
            }
            InputKind::Integers => extrapolate(bytes, before),
            InputKind::Mask(width) => shift_mask(bytes, before, latest, width),
        }
    }
    next
}

/// Predicts the tokens. A sequence keeps its row from step to step.
fn choose(tokens: &mut [[u8; 4]], rankings: &[Ranking], hints: &Hints) {
    for (row, (token, ranking)) in tokens.iter_mut().zip(rankings).enumerate() {
        *token = sampler::choose(hints.draw(row), ranking).to_ne_bytes();
    }
}

/// Adds to each integer what the last step added. A 64-bit integer is treated as two halves.
fn extrapolate(integers: &mut [u8], before: &[u8]) {
    for (word, &before) in (integers.as_chunks_mut().0.iter_mut()).zip(before.as_chunks().0) {
        let (last, before) = (i32::from_ne_bytes(*word), i32::from_ne_bytes(before));
        *word = last.wrapping_add(last.wrapping_sub(before)).to_ne_bytes();
    }
}

/// Repeats the last step's changes to the mask one element on: a cell opens, or leaves a window.
fn shift_mask(mask: &mut [u8], before: &[u8], last: &[u8], width: usize) {
    // A mask is long and few of its elements change, so equal runs are passed over first.
    let run = 128 * width;
    let runs = (0..)
        .step_by(run)
        .zip(before.chunks(run).zip(last.chunks(run)));
    for (start, (before, last)) in runs.filter(|(_, (before, last))| before != last) {
        let changes = before.chunks_exact(width).zip(last.chunks_exact(width));
        let elements = mask[start..].chunks_exact_mut(width).skip(1);
        for (element, (before, last)) in elements.zip(changes) {
            if before.iter().ne(last) {
                element.copy_from_slice(last);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn cells_and_windows_move_on() {
        let mut cells = [8i64, 4100, 0];
        extrapolate(cells.as_mut_bytes(), [7i64, 4098, 0].as_bytes());
        assert_eq!(cells, [9, 4102, 0]);

        let mut mask = *b"-oo--";
        shift_mask(&mut mask, b"oo---", b"-oo--", 1);
        assert_eq!(&mask, b"--oo-");

        let open = |cells: usize| Vec::from_iter((0..300).map(|cell| u16::from(cell >= cells)));
        for cells in 1..299 {
            let (before, last, mut mask) = (open(cells - 1), open(cells), open(cells));
            shift_mask(mask.as_mut_bytes(), before.as_bytes(), last.as_bytes(), 2);
            assert_eq!(mask, open(cells + 1));
        }
    }
}
