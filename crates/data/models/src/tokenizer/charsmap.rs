//! SentencePiece's table of replacements, which is usually Unicode's NFKC and a few rules for spaces.
//!
//! It is the byte length of a double-array trie, the trie, and then the replacements, each ending in NUL.

use std::ffi::CStr;

/// The longest text that is replaced, and the longest replacement. A real table's are under half of it.
const MAX_BYTES: usize = 128;

#[derive(Default)]
pub(super) struct Charsmap {
    nodes: Vec<Node>,
    replacements: Vec<u8>,
}

/// One word of the trie. A node's child for a byte is at its own index XOR its offset XOR that byte.
#[derive(Clone, Copy)]
struct Node(u32);

impl Charsmap {
    pub(super) fn new(bytes: &[u8]) -> Option<Self> {
        let (length, rest) = bytes.split_first_chunk()?;
        let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        let words = trie.as_chunks().0.iter();
        Some(Self {
            nodes: words.map(|word| Node(u32::from_le_bytes(*word))).collect(),
            replacements: replacements.to_vec(),
        })
    }

    pub(super) fn apply(&self, mut text: &str) -> String {
        let mut normal = String::with_capacity(text.len());
        while let Some(c) = text.chars().next() {
            let (length, replacement) = self
                .longest_match(text)
                .unwrap_or((c.len_utf8(), &text[..c.len_utf8()]));
            normal.push_str(replacement);
            text = &text[length..];
        }
        normal
    }

    /// The length of the longest beginning of `text` that has a replacement, and the replacement.
    fn longest_match(&self, text: &str) -> Option<(usize, &str)> {
        let (mut children, mut found) = (self.nodes.first()?.offset(), None);
        for (length, byte) in (1..=MAX_BYTES).zip(text.bytes()) {
            let index = children ^ usize::from(byte);
            let Some(node) = self.nodes.get(index).filter(|node| node.is_for(byte)) else {
                break;
            };
            children = index ^ node.offset();
            if node.ends_a_key() && text.is_char_boundary(length) {
                found = Some((length, self.nodes.get(children)?.value()));
            }
        }
        let (length, start) = found?;
        let rest = self.replacements.get(start..)?;
        let replacement = CStr::from_bytes_until_nul(&rest[..rest.len().min(MAX_BYTES)]).ok()?;
        Some((length, replacement.to_str().ok()?))
    }
}

impl Node {
    const IS_VALUE: u32 = 1 << 31;

    fn is_for(self, byte: u8) -> bool {
        byte != 0 && self.0 & (Self::IS_VALUE | 0xff) == u32::from(byte)
    }

    /// Whether a key ends here. Its value is then the child for the byte 0.
    fn ends_a_key(self) -> bool {
        self.0 & (1 << 8) != 0
    }

    fn offset(self) -> usize {
        let shift = if self.0 & (1 << 9) == 0 { 0 } else { 8 };
        ((self.0 >> 10) as usize) << shift
    }

    fn value(self) -> usize {
        (self.0 & !Self::IS_VALUE) as usize
    }
}
