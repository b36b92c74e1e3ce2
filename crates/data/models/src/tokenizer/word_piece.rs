//! BERT's tokenizer: it splits text into words, and takes the longest known piece of a word first.

use unicode_general_category::GeneralCategory::{
    ClosePunctuation, ConnectorPunctuation, Control, DashPunctuation, FinalPunctuation, Format,
    InitialPunctuation, NonspacingMark, OpenPunctuation, OtherPunctuation, PrivateUse,
};
use unicode_general_category::get_general_category as category;
use unicode_normalization::UnicodeNormalization;

use super::{Keys, Table, WORD_START};

/// A longer word is unknown.
pub(crate) const MAX_WORD_CHARS: usize = 100;

pub(super) struct WordPiece {
    lowercases: bool,
    strips_accents: bool,
}

impl WordPiece {
    pub(super) fn read(keys: &mut Keys<'_>) -> Self {
        let lowercases = keys.flag("normalizer.lowercase").unwrap_or(true);
        Self {
            lowercases,
            strips_accents: keys.flag("normalizer.strip_accents").unwrap_or(lowercases),
        }
    }

    pub(super) fn split(&self, text: &str, pieces: &Table, unknown: u32, ids: &mut Vec<u32>) {
        for word in self.normalize(text).split_whitespace() {
            let known = ids.len();
            if split_word(word, pieces, ids).is_none() {
                ids.truncate(known);
                ids.push(unknown);
            }
        }
    }

    /// The text in the vocabulary's spelling, with spaces around each character that is a word by itself.
    fn normalize(&self, text: &str) -> String {
        let mut normal = String::with_capacity(text.len());
        let mut push = |c: char| match c {
            _ if is_punctuation(c) || is_ideograph(c) => normal.extend([' ', c, ' ']),
            _ if self.lowercases => normal.extend(c.to_lowercase()),
            _ => normal.push(c),
        };
        let visible = text.chars().filter(|&c| !is_dropped(c));
        if self.strips_accents {
            let bare = visible.nfd().filter(|&c| category(c) != NonspacingMark);
            bare.for_each(&mut push);
        } else {
            visible.for_each(&mut push);
        }
        normal
    }
}

/// Appends the pieces of a word. `None` if a part of it is unknown.
fn split_word(word: &str, pieces: &Table, ids: &mut Vec<u32>) -> Option<()> {
    (word.chars().count() <= MAX_WORD_CHARS).then_some(())?;
    let marked = format!("{WORD_START}{word}");
    let mut rest = marked.as_str();
    loop {
        let (length, id) = pieces.prefixes(rest).next_back()?;
        ids.push(id);
        rest = &rest[length..];
        match rest.chars().next() {
            None => return Some(()),
            // The word has the mark itself, which must not be taken for a start.
            Some(WORD_START) => return None,
            Some(_) => {}
        }
    }
}

fn is_dropped(c: char) -> bool {
    !matches!(c, '\t' | '\n' | '\r')
        && (c == char::REPLACEMENT_CHARACTER
            || matches!(category(c), Control | Format | PrivateUse))
}

fn is_punctuation(c: char) -> bool {
    c.is_ascii_punctuation()
        || matches!(
            category(c),
            ClosePunctuation
                | ConnectorPunctuation
                | DashPunctuation
                | FinalPunctuation
                | InitialPunctuation
                | OpenPunctuation
                | OtherPunctuation
        )
}

/// Whether `c` is in the blocks of CJK ideographs, as the tokenizers library bounds them.
fn is_ideograph(c: char) -> bool {
    matches!(
        u32::from(c),
        0x3400..=0x4DBF
            | 0x4E00..=0x9FFF
            | 0xF900..=0xFAFF
            | 0x2_0000..=0x2_A6DF
            | 0x2_A700..=0x2_B81F
            | 0x2_B920..=0x2_CEAF
            | 0x2_F800..=0x2_FA1F
    )
}
