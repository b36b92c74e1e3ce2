//! Prefilters the candidates before llama.cpp's top-k sampler sorts them.
//!
//! That sampler compares a float for each token of the vocabulary, which an emulator does in
//! software. We compare the bits as integers, and drop only what the sampler's heap would have
//! skipped. So the heap makes the same moves, and even ties fall the same way.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::sampler::{Raw, TokenData, TokenDataArray, call};

/// The largest k for which the sampler uses a heap. Past it, the sampler sorts by buckets.
pub const MAX_HEAP_K: usize = 128;

/// The address of the top-k samplers' vtable, and the largest k that any of them has had.
static VTABLE: AtomicUsize = AtomicUsize::new(0);
static MAX_K: AtomicUsize = AtomicUsize::new(0);

/// # Safety
/// `sampler` must be alive.
unsafe fn vtable(sampler: Raw) -> usize {
    // SAFETY: a sampler begins with the pointer to its functions.
    unsafe { *sampler.cast() }
}

/// # Safety
/// `sampler` must be a live top-k sampler, of that `k`.
pub unsafe fn note(sampler: Raw, k: usize) {
    // SAFETY: as the caller promises.
    VTABLE.store(unsafe { vtable(sampler) }, Relaxed);
    MAX_K.fetch_max(k, Relaxed);
}

/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn llama_sampler_apply(sampler: Raw, candidates: *mut TokenDataArray) {
    if sampler.is_null() {
        return;
    }
    let k = MAX_K.load(Relaxed);
    // SAFETY: a sampler that is not null is alive, and may change the candidates as it likes.
    unsafe {
        if vtable(sampler) == VTABLE.load(Relaxed)
            && let list = &mut *candidates
            && !list.sorted
            && list.size > k
        {
            list.size = prefilter(std::slice::from_raw_parts_mut(list.data, list.size), k);
        }
        call!(
            c"llama_sampler_apply" as fn(Raw, *mut TokenDataArray) -> (),
            sampler,
            candidates
        );
    }
}

/// Moves the survivors to the front, and returns their count.
fn prefilter(candidates: &mut [TokenData], k: usize) -> usize {
    let Some(kept) = survivors(candidates, |it| it.logit_bits, k, &[]) else {
        return candidates.len();
    };
    for (to, &from) in kept.iter().enumerate() {
        candidates[to] = candidates[from];
    }
    kept.len()
}

/// The indices, in order, of each item that is among the best `k` of the items up to it. Items in
/// `biased` may yet change, so all are kept, and displace no other. `None` if nothing may be
/// dropped.
pub fn survivors<T>(
    items: &[T],
    bits: impl Fn(&T) -> u32,
    k: usize,
    biased: &[usize],
) -> Option<Vec<usize>> {
    const INFINITY: i32 = f32::INFINITY.to_bits().cast_signed();
    let bits = |it: &T| bits(it).cast_signed();
    let rank = |it: &T| bits(it) ^ ((bits(it) >> 31) & i32::MAX);
    let magnitude = |index: usize| items.get(index).map(|it| bits(it) & i32::MAX);
    let mut kept = Vec::from_iter(
        (0..items.len())
            .filter(|it| !biased.contains(it))
            .take(k.min(MAX_HEAP_K)),
    );
    // The sampler's heap begins as the first k items, and a NaN among them breaks its order. It
    // takes no later NaN. A bias could turn an infinity into a NaN.
    if kept.len() < k
        || kept.iter().any(|&it| magnitude(it) > Some(INFINITY))
        || biased
            .iter()
            .any(|&it| magnitude(it).is_none_or(|it| it >= INFINITY))
    {
        return None;
    }
    let mut best = BinaryHeap::from_iter(kept.iter().map(|&it| Reverse(rank(&items[it]))));
    let mut next = kept.last()? + 1;
    while let Some(mut least) = best.peek_mut()
        && let Reverse(floor) = *least
        && let Some(skipped) = first(&items[next..], |it| rank(it) > floor)
    {
        let found = next + skipped;
        if magnitude(found) <= Some(INFINITY) && !biased.contains(&found) {
            *least = Reverse(rank(&items[found]));
            kept.push(found);
        }
        next = found + 1;
    }
    kept.extend(biased);
    kept.sort();
    Some(kept)
}

/// `position`, with few branches: an emulator ends a block of translated code at each.
fn first<T>(items: &[T], is_wanted: impl Fn(&T) -> bool) -> Option<usize> {
    const RUN: usize = 16;
    let has_no_match = |run: &&[T; RUN]| !run.iter().fold(false, |any, it| any | is_wanted(it));
    let start = RUN * items.as_chunks().0.iter().take_while(has_no_match).count();
    Some(start + items[start..].iter().position(is_wanted)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prefiltered(logits: &[f32], k: usize) -> Vec<u32> {
        let mut candidates = Vec::from_iter((0..).zip(logits).map(|(token, logit)| TokenData {
            token,
            logit_bits: logit.to_bits(),
            probability_bits: 0,
        }));
        let kept = prefilter(&mut candidates, k);
        candidates[..kept].iter().map(|it| it.token).collect()
    }

    #[test]
    fn only_what_a_heap_would_pass_over_is_dropped() {
        let logits = [
            -2.0,
            f32::NEG_INFINITY,
            -3.0,
            -3.0,
            f32::NAN,
            -1.0,
            -2.5,
            4.0,
            -1.0,
        ];
        assert_eq!(prefiltered(&logits, 2), [0, 1, 2, 5, 7]);
        assert_eq!(prefiltered(&logits, 5).len(), logits.len());
    }

    #[test]
    fn a_biased_token_is_kept_and_crowds_out_no_other() {
        let mut logits = [0.0f32; 40];
        (logits[0], logits[1], logits[20], logits[21], logits[38]) = (9.0, 1.0, 8.0, 2.0, 3.0);
        let kept =
            |logits: &[f32], biased: &[usize]| survivors(logits, |it| it.to_bits(), 1, biased);
        assert_eq!(kept(&logits, &[]), Some(vec![0]));
        assert_eq!(kept(&logits, &[0, 5, 20]), Some(vec![0, 1, 5, 20, 21, 38]));
        assert_eq!(kept(&logits, &[40]), None);
        logits[5] = f32::INFINITY;
        assert_eq!(kept(&logits, &[5]), None);
    }
}
