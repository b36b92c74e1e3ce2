//! A request's text, reduced to what it takes to compare prefixes.
//!
//! The host has no tokenizer, so it compares words. That only picks the candidate: llama-server then
//! compares the tokens themselves, so a poor match costs time and never changes an answer.

use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;
use zerocopy::little_endian::U16;

/// The longest word. Text without spaces is cut into words of this many bytes.
const MAX_WORD_BYTES: usize = 16;
/// The most words that are compared, which is more than any context holds.
const MAX_WORDS: usize = 1 << 20;

/// A hash of each word.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Fingerprint(Vec<U16>);

impl Fingerprint {
    pub fn of(text: &str) -> Self {
        let mut fingerprint = Self::default();
        fingerprint.push(text.as_bytes());
        fingerprint
    }

    /// Appends the words of `text`. A space or a sign starts a word, as it usually starts a token.
    pub fn push(&mut self, text: &[u8]) {
        let words = text.chunk_by(|_, next| next.is_ascii_alphanumeric() || !next.is_ascii());
        let words = words.flat_map(|word| word.chunks(MAX_WORD_BYTES));
        words.for_each(|word| self.push_opaque(word));
    }

    /// Appends something that is not text, such as an image, as one word whatever its size.
    pub fn push_opaque(&mut self, bytes: &[u8]) {
        if self.0.len() < MAX_WORDS {
            let [low, high, ..] = crc32fast::hash(bytes).to_le_bytes();
            self.0.push(U16::from_bytes([low, high]));
        }
    }

    pub(crate) fn words(&self) -> usize {
        self.0.len()
    }

    /// The number of words with which both begin.
    pub(crate) fn common(&self, other: &Self) -> usize {
        let pairs = self.0.iter().zip(&other.0);
        pairs.take_while(|(ours, theirs)| ours == theirs).count()
    }

    pub(crate) fn truncate(&mut self, words: usize) {
        self.0.truncate(words);
    }
}

impl From<Fingerprint> for String {
    fn from(fingerprint: Fingerprint) -> Self {
        hex::encode(fingerprint.0.as_bytes())
    }
}

impl TryFrom<String> for Fingerprint {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let mut words = vec![U16::ZERO; text.len() / 4];
        hex::decode_to_slice(text, words.as_mut_bytes())?;
        Ok(Self(words))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_that_goes_on_keeps_all_its_words() {
        let text = Fingerprint::of("Once upon a time");
        let common = |other| text.common(&Fingerprint::of(other));
        assert_eq!(text.words(), 4);
        assert_eq!(common("Once upon a time, there was"), 4);
        assert_eq!(common("Once upon the time"), 2);
        assert_eq!(Fingerprint::of(&"語".repeat(160)).words(), 30);
        assert_eq!(String::from(text.clone()).try_into(), Ok(text));
    }
}
