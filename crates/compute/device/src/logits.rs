//! Ranks rows of logits, so that the guest's sampler need not look at a whole vocabulary.

use wire::channel;
use wire::message::{Candidate, Ranking, ReadLogits};
use zerocopy::IntoBytes;

use crate::Error;
use crate::buffers::Buffers;

const PLACES: usize = size_of::<Ranking>() / size_of::<Candidate>();
/// A row is scanned in blocks of this many logits, with [`LANES`] at a time.
const BLOCK: usize = 64;
const LANES: usize = 4;

/// Answers `ReadLogits`.
pub fn read(
    buffers: &mut Buffers,
    read: ReadLogits,
    rows: usize,
    mut reply: impl FnMut(&[u8]) -> Result<(), channel::Error>,
) -> Result<(), Error> {
    let ReadLogits { from, size } = read;
    read.answer_len(rows).ok_or(Error::Logits { size, rows })?;
    let bytes = buffers.read(from, size)?;
    reply(&bytes)?;
    for row in bytes.chunks_exact(bytes.len() / rows) {
        reply(rank(row.as_chunks().0).as_bytes())?;
    }
    Ok(())
}

/// The best logits lie in the blocks with the best maxima, so only those blocks are searched.
pub fn rank(row: &[[u8; 4]]) -> Ranking {
    let mut ranking = [Candidate::NONE; PLACES];
    let (blocks, rest) = row.as_chunks();
    let mut last = [f32::NEG_INFINITY.to_ne_bytes(); BLOCK];
    last[..rest.len()].copy_from_slice(rest);
    let mut maxima = Vec::from_iter(blocks.iter().map(maximum));
    maxima.push(maximum(&last));
    if maxima.iter().any(|it| it.is_nan()) {
        return ranking;
    }
    let floor = if maxima.len() > PLACES {
        let falling = |a: &f32, b: &f32| b.total_cmp(a);
        *maxima.clone().select_nth_unstable_by(PLACES - 1, falling).1
    } else {
        f32::NEG_INFINITY
    };
    let mut best = Vec::with_capacity(2 * PLACES);
    let firsts = (0..).step_by(BLOCK);
    for ((block, maximum), first) in row.chunks(BLOCK).zip(maxima).zip(firsts) {
        if maximum >= floor {
            let candidates = block.iter().zip(first..).map(|(&bytes, token)| Candidate {
                token,
                logit: u32::from_ne_bytes(bytes),
            });
            best.extend(candidates.filter(|it| it.logit() >= floor));
        }
    }
    best.sort_by(|a, b| b.logit().total_cmp(&a.logit()));
    for (place, candidate) in ranking.iter_mut().zip(best) {
        *place = candidate;
    }
    ranking
}

/// The highest logit, or NaN if there is one. The compiler vectorises this form, and not `f32::max`.
fn maximum(block: &[[u8; 4]; BLOCK]) -> f32 {
    let higher = |a: f32, b: f32| if a > b { a } else { b };
    let (mut lanes, mut nans) = ([f32::NEG_INFINITY; LANES], [0; LANES]);
    for logits in block.as_chunks::<LANES>().0 {
        for (lane, logit) in logits.map(f32::from_ne_bytes).into_iter().enumerate() {
            lanes[lane] = higher(lanes[lane], logit);
            nans[lane] |= -i32::from(logit.is_nan());
        }
    }
    if nans != [0; LANES] {
        return f32::NAN;
    }
    lanes.into_iter().fold(f32::NEG_INFINITY, higher)
}
