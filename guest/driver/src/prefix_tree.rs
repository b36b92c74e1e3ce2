//! A vocabulary as a tree, in which a token's text begins with its parent's.
//!
//! A grammar that rejects a text rejects all that begin with it. So where it allows few tokens, only
//! a few hundred have to be tried.

use rustc_hash::FxHashMap;

/// The longest text of a parent. This also limits the tree's depth.
const MAX_PARENT_BYTES: usize = 4;
const NONE: u32 = u32::MAX;

pub struct PrefixTree {
    /// The tokens without a parent, but for `non_ascii_roots`.
    pub roots: Vec<u32>,
    /// The tokens without a parent that begin with a whole character that is not ASCII.
    pub non_ascii_roots: Vec<u32>,
    first_child: Vec<u32>,
    next_sibling: Vec<u32>,
}

impl PrefixTree {
    /// `text` replaces its buffer with a token's text. A token without text has no relatives.
    pub fn new(tokens: u32, mut text: impl FnMut(u32, &mut Vec<u8>)) -> Self {
        let key = |bytes: &[u8]| bytes.iter().fold(0, |key, &it| key << 8 | u32::from(it));
        let (mut parents, mut starts, mut buffer) = (FxHashMap::default(), Vec::new(), Vec::new());
        for token in 0..tokens {
            text(token, &mut buffer);
            // llama.cpp ends a text at a zero, and may reject half a character whose whole it allows.
            let start = &buffer[..buffer.len().min(MAX_PARENT_BYTES)];
            let start = start.split(|&byte| byte == 0).next().unwrap_or_default();
            let start = start.utf8_chunks().next().map_or("", |it| it.valid());
            let is_whole = !start.is_empty() && start.len() == buffer.len();
            if is_whole {
                parents.insert(key(start.as_bytes()), token);
            }
            let is_non_ascii = start.bytes().next().is_some_and(|it| !it.is_ascii());
            starts.push((
                key(start.as_bytes()) >> (8 * u32::from(is_whole)),
                is_non_ascii,
            ));
        }
        let mut tree = Self {
            roots: Vec::new(),
            non_ascii_roots: Vec::new(),
            first_child: vec![NONE; starts.len()],
            next_sibling: vec![NONE; starts.len()],
        };
        for (token, (longest, is_non_ascii)) in (0..).zip(starts) {
            let mut prefixes = (0..MAX_PARENT_BYTES).map(|dropped| longest >> (8 * dropped));
            match prefixes.find_map(|prefix| parents.get(&prefix)) {
                Some(&parent) => {
                    let first = &mut tree.first_child[parent as usize];
                    tree.next_sibling[token as usize] = std::mem::replace(first, token);
                }
                None if is_non_ascii => tree.non_ascii_roots.push(token),
                None => tree.roots.push(token),
            }
        }
        tree
    }

    pub fn has_children(&self, token: u32) -> bool {
        self.first_child[token as usize] != NONE
    }

    pub fn children(&self, token: u32) -> impl Iterator<Item = u32> {
        let link = |links: &[u32], token: u32| Some(links[token as usize]).filter(|&it| it != NONE);
        let first = link(&self.first_child, token);
        std::iter::successors(first, move |&child| link(&self.next_sibling, child))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parent_is_the_longest_short_prefix_of_whole_characters() {
        let texts: [&[u8]; 13] = [
            b"a",
            b"abc",
            b"abcd",
            b"abcde",
            b"abcdef",
            b"ax",
            b"",
            b"\xc3",
            "é".as_bytes(),
            "éa".as_bytes(),
            b"a\0b",
            b"a\0",
            b"a\xc3",
        ];
        let tree = PrefixTree::new(13, |token, buffer| texts[token as usize].clone_into(buffer));
        let children = |token| Vec::from_iter(tree.children(token));
        assert_eq!(tree.roots, [0, 6, 7]);
        assert_eq!(tree.non_ascii_roots, [8]);
        assert_eq!(children(0), [12, 11, 10, 5, 1]);
        assert_eq!([1, 2, 8].map(children), [vec![2], vec![4, 3], vec![9]]);
        assert_eq!((0..13).filter(|&it| tree.has_children(it)).count(), 4);
    }
}
