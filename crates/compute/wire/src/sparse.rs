//! Finds the parts of memory that are worth saving. Most of a guest and of a KV cache is zero.

use std::ops::Range;

const PAGE: usize = 4096;

/// The runs of whole pages that hold anything but zeros, in order.
pub fn runs(bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let is_zero = |page: &[u8]| *page == [0; PAGE][..page.len()];
    let mut pages = bytes.chunks(PAGE).map(is_zero).enumerate();
    std::iter::from_fn(move || {
        let (first, _) = pages.find(|&(_, zero)| !zero)?;
        let end = pages.find(|&(_, zero)| zero);
        Some(first * PAGE..end.map_or(bytes.len(), |(page, _)| page * PAGE))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbouring_pages_make_one_run_and_the_last_may_be_short() {
        let mut bytes = vec![0; 5 * PAGE + 7];
        assert_eq!(runs(&bytes).count(), 0);
        for at in [PAGE, 3 * PAGE - 1, 5 * PAGE + 6] {
            bytes[at] = 1;
        }
        let found: Vec<_> = runs(&bytes).collect();
        assert_eq!(found, [PAGE..3 * PAGE, 5 * PAGE..5 * PAGE + 7]);
    }
}
