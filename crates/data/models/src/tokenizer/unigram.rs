//! SentencePiece's unigram tokenizer: it splits each word into the pieces that are likeliest together.

use std::iter::zip;

use super::charsmap::Charsmap;
use super::{Keys, NORMAL, Table, WORD_START};
use crate::gguf::Array;

/// How much less likely an unknown character is than the least likely piece, as a logarithm.
const UNKNOWN_PENALTY: f64 = 10.0;

pub(super) struct Unigram {
    charsmap: Charsmap,
    /// The logarithm of each token's probability.
    scores: Vec<f32>,
    unknown_score: f64,
}

/// The best way to split a word up to some byte: its score, and its last token with the byte that starts it.
#[derive(Clone, Copy)]
struct Path {
    score: f64,
    start: usize,
    id: u32,
}

impl Unigram {
    /// `None` unless the tokenizer treats spaces and special tokens as XLM-RoBERTa's does.
    pub(super) fn read(keys: &mut Keys<'_>, kinds: &[i32]) -> Option<Self> {
        let needed = [
            "add_space_prefix",
            "remove_extra_whitespaces",
            "add_bos_token",
        ];
        let is_usual = needed.into_iter().all(|key| keys.flag(key) == Some(true))
            && keys.flag("add_eos_token") != Some(false)
            && keys.flag("normalizer.nfc") != Some(true);
        let charsmap = match keys.array("precompiled_charsmap") {
            None => Charsmap::default(),
            Some(Array::U8(bytes)) => Charsmap::new(&bytes)?,
            Some(_) => return None,
        };
        let Array::F32(scores) = keys.array("scores")? else {
            return None;
        };
        let pieces = zip(&scores, kinds).filter(|(_, kind)| **kind == NORMAL);
        let least = pieces.map(|(&score, _)| score).fold(0.0, f32::min);
        (is_usual && scores.len() == kinds.len()).then(|| Self {
            charsmap,
            scores,
            unknown_score: f64::from(least) - UNKNOWN_PENALTY,
        })
    }

    pub(super) fn split(&self, text: &str, pieces: &Table, unknown: u32, ids: &mut Vec<u32>) {
        for word in self.charsmap.apply(text).split_whitespace() {
            let paths = self.best_paths(&format!("{WORD_START}{word}"), pieces, unknown);
            let (mut backwards, mut end) = (Vec::new(), paths.len() - 1);
            while let Some(path) = paths[end] {
                backwards.push(path.id);
                end = path.start;
            }
            backwards.dedup_by(|a, b| *a == unknown && *b == unknown);
            ids.extend(backwards.into_iter().rev());
        }
    }

    /// Viterbi's search. The result has the best path to the end of each character, by its byte.
    fn best_paths(&self, word: &str, pieces: &Table, unknown: u32) -> Vec<Option<Path>> {
        let mut paths: Vec<Option<Path>> = vec![None; word.len() + 1];
        for (start, c) in word.char_indices() {
            let before = paths[start].map_or(0.0, |path| path.score);
            let mut known = pieces.prefixes(&word[start..]).peekable();
            let is_known = known
                .peek()
                .is_some_and(|&(length, _)| length == c.len_utf8());
            let steps = known.map(|(length, id)| (length, id, self.scores[id as usize].into()));
            let skip = (!is_known).then_some((c.len_utf8(), unknown, self.unknown_score));
            for (length, id, score) in steps.chain(skip) {
                let (score, best) = (before + score, &mut paths[start + length]);
                if best.is_none_or(|best| score > best.score) {
                    *best = Some(Path { score, start, id });
                }
            }
        }
        paths
    }
}
