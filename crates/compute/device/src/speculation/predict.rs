//! Predicts the next decode step from the last two. A misprediction costs only time.

use super::effects::{GraphEffects, InputKind};
use super::sampler::{self, SamplerReplica};
use super::step::DecodeStep;

/// The step that is likely to follow `before` and `last`. `logits` is the reply to `last`.
pub fn next(
    effects: &GraphEffects,
    before: &DecodeStep,
    last: &DecodeStep,
    logits: &[u8],
    sampler: &SamplerReplica,
) -> DecodeStep {
    let mut next = last.clone();
    let earlier = before.writes.iter().zip(&last.writes);
    for ((input, (_, bytes)), ((_, before), (_, last))) in
        effects.inputs.iter().zip(&mut next.writes).zip(earlier)
    {
        match *input {
            InputKind::Tokens => choose(bytes.as_chunks_mut().0, logits.as_chunks().0, sampler),
            InputKind::Integers => extrapolate(bytes, before),
            InputKind::Mask(width) => shift_mask(bytes, before, last, width),
        }
    }
    next
}

/// Predicts the tokens. A batch's rows cannot be matched to samplers, so each gets its top token.
fn choose(tokens: &mut [[u8; 4]], logits: &[[u8; 4]], sampler: &SamplerReplica) {
    if let [token] = tokens {
        *token = sampler.choose(logits).to_ne_bytes();
        return;
    }
    let rows = logits.chunks_exact(logits.len() / tokens.len());
    for (token, row) in tokens.iter_mut().zip(rows) {
        if let [(_, best)] = sampler::top_tokens(row, 1)[..] {
            *token = best.to_ne_bytes();
        }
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
    let changes = before.chunks_exact(width).zip(last.chunks_exact(width));
    for (element, (before, last)) in mask.chunks_exact_mut(width).skip(1).zip(changes) {
        if before.iter().ne(last) {
            element.copy_from_slice(last);
        }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn each_row_gives_its_likeliest_token() {
        let mut tokens = [[0; 4]; 2];
        let logits = [1.0, 9.0, 4.0, f32::NAN, -3.0, -2.5].map(f32::to_ne_bytes);
        choose(
            &mut tokens,
            &logits,
            &SamplerReplica::new(wire::message::Sampler::GREEDY),
        );
        assert_eq!(tokens.map(i32::from_ne_bytes), [1, 2]);
    }

    #[test]
    fn cells_and_windows_move_on() {
        let mut cells = [8i64, 4100, 0];
        extrapolate(cells.as_mut_bytes(), [7i64, 4098, 0].as_bytes());
        assert_eq!(cells, [9, 4102, 0]);

        let mut mask = *b"-oo--";
        shift_mask(&mut mask, b"oo---", b"-oo--", 1);
        assert_eq!(&mask, b"--oo-");
    }
}
