//! Tokenises an encoder's texts on the host, as the libraries that the model was trained with do.
//!
//! The engine's WordPiece loses most of Korean and the vowels of Indic scripts, and gives both texts of
//! a pair one token type. So the gateway sends it token ids. They can also be cut exactly, and save an
//! emulated guest the work. The vocabulary is the model's and untrusted: time is linear in the text.

mod charsmap;
#[cfg(test)]
mod tests;
mod unigram;
mod word_piece;

use std::collections::HashMap;
use std::fmt;

use crate::Task;
use crate::gguf::{Array, Header, Metadata, Value};
use unigram::Unigram;
use word_piece::WordPiece;

/// The key of what is added to each token id of a pair's second text, for its token type.
pub(crate) const SECOND_TEXT_OFFSET: &str = "nearmetal.second_text_offset";
/// The mark on a token that starts a word.
pub(crate) const WORD_START: char = '▁';
pub(crate) use word_piece::MAX_WORD_CHARS;

/// The longest token that is looked for.
const MAX_TOKEN_BYTES: usize = 128;
/// A text is read only up to this many bytes for each token that fits. That bounds the work on one input.
const BYTES_PER_TOKEN: usize = 64;

/// Values of the engine's `enum llama_token_type`.
const NORMAL: i32 = 1;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;

pub struct Tokenizer {
    model: Model,
    texts: Vec<String>,
    /// The tokens that the model splits words into.
    pieces: Table,
    /// The tokens that are found whole in the raw text: those that a publisher added, and the special ones.
    added: Table,
    special: Table,
    first: u32,
    last: u32,
    unknown: u32,
    doubles_separator: bool,
    second_text_offset: u32,
    context_length: usize,
}

enum Model {
    WordPiece(WordPiece),
    Unigram(Unigram),
}

/// An input that does not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TooLong {
    pub tokens: usize,
    /// Whether all of the input was counted. Otherwise it has more tokens.
    pub is_exact: bool,
    /// The tokens that fit.
    pub room: usize,
}

/// Token ids by their text.
struct Table {
    ids: HashMap<String, u32>,
    /// The length of the longest token that begins with each byte.
    longest: [usize; 256],
}

impl Tokenizer {
    /// The tokenizer of an encoder. `None` for a model whose texts are left to the engine.
    pub fn of(mut header: Header) -> Option<Self> {
        // The engine takes a pair as token ids only if it can give the score as a vector of one number.
        let takes_ids = Task::of(&header) == Task::Embedding
            || header.hyperparameter("embedding_length_out") == Some(1);
        (header.is_encoder() && takes_ids).then_some(())?;
        let context_length = header.context_length()?.try_into().ok()?;
        let offset = header.number(SECOND_TEXT_OFFSET).unwrap_or(0);
        let keys = &mut Keys(&mut header.metadata);
        let Array::String(texts) = keys.array("tokens")? else {
            return None;
        };
        let kinds = match keys.array("token_type") {
            Some(Array::I32(kinds)) => kinds,
            _ => vec![NORMAL; texts.len()],
        };
        // The defaults are the engine's.
        let (model, [first, last, unknown]) = match keys.take("model")?.as_str()? {
            "bert" => (
                Model::WordPiece(WordPiece::read(keys)),
                [("bos", 101), ("seperator", 102), ("unknown", 100)].map(|it| keys.id(it)),
            ),
            "t5" => (
                Model::Unigram(Unigram::read(keys, &kinds)?),
                [("bos", u64::MAX), ("eos", 1), ("unknown", 2)].map(|it| keys.id(it)),
            ),
            _ => return None,
        };
        let count = texts.len() as u64;
        let fits = |id: u64| u32::try_from(id).ok().filter(|_| id < count);
        (kinds.len() == texts.len() && (offset == 0 || count.checked_sub(offset)? == offset))
            .then_some(())?;
        let table = |is_in: fn(i32) -> bool| {
            let tokens = (0..).zip(&texts).zip(&kinds);
            Table::new(tokens.filter(|(_, kind)| is_in(**kind)).map(|it| it.0))
        };
        Some(Self {
            model,
            pieces: table(|kind| kind == NORMAL),
            added: table(|kind| kind == USER_DEFINED),
            special: table(|kind| kind != NORMAL && kind != UNUSED),
            texts,
            first: fits(first)?,
            last: fits(last)?,
            unknown: fits(unknown)?,
            doubles_separator: keys.flag("add_sep_token") == Some(true),
            second_text_offset: fits(offset)?,
            context_length,
        })
    }

    /// A text's tokens, between the special tokens that begin and end it if `is_framed`. Unless it
    /// `finds_special`, a special token's name in the text is plain text.
    pub fn encode(&self, text: &str, is_framed: bool, finds_special: bool) -> Vec<u32> {
        let mut ids = Vec::from_iter(is_framed.then_some(self.first));
        let whole = if finds_special {
            &self.special
        } else {
            &self.added
        };
        let mut start = 0;
        for (at, _) in text.char_indices() {
            if at >= start
                && let Some((length, id)) = whole.prefixes(&text[at..]).next_back()
            {
                self.split(&text[start..at], &mut ids);
                ids.push(id);
                start = at + length;
            }
        }
        self.split(&text[start..], &mut ids);
        ids.extend(is_framed.then_some(self.last));
        ids
    }

    /// The model's input for a text, or for a pair of texts, in a context of `ctx` tokens.
    ///
    /// If it `may_cut`, the end comes off the longer text until the input fits.
    pub fn input(
        &self,
        (first, second): (&str, Option<&str>),
        ctx: usize,
        may_cut: bool,
    ) -> Result<Vec<u32>, TooLong> {
        let room = ctx.min(self.context_length);
        let mut is_exact = true;
        let mut encode = |text: &str| {
            let most = room.saturating_mul(BYTES_PER_TOKEN).min(text.len());
            let end = (0..=most).rfind(|&end| text.is_char_boundary(end));
            is_exact &= end == Some(text.len());
            self.encode(&text[..end.unwrap_or(0)], false, true)
        };
        let (mut a, mut b) = (encode(first), second.map(&mut encode).unwrap_or_default());
        let special = 2 + second.map_or(0, |_| 1 + usize::from(self.doubles_separator));
        let tokens = a.len() + b.len() + special;
        if tokens > room || !is_exact {
            let too_long = TooLong {
                tokens: tokens.max(room + 1),
                is_exact,
                room,
            };
            let left = room
                .checked_sub(special)
                .filter(|_| may_cut)
                .ok_or(too_long)?;
            let (shorter, longer) = match a.len() > b.len() {
                true => (&mut b, &mut a),
                false => (&mut a, &mut b),
            };
            shorter.truncate(left / 2);
            longer.truncate(left - shorter.len());
        }
        let mut ids = [&[self.first], &a[..], &[self.last]].concat();
        if second.is_some() {
            ids.extend(self.doubles_separator.then_some(self.last));
            let second = b.into_iter().chain([self.last]);
            ids.extend(second.map(|id| id + self.second_text_offset));
        }
        Ok(ids)
    }

    /// A token's text, with a space before one that starts a word.
    pub fn piece(&self, id: u64) -> Option<String> {
        let text = self.texts.get(usize::try_from(id).ok()?)?;
        Some(text.replace(WORD_START, " "))
    }

    fn split(&self, text: &str, ids: &mut Vec<u32>) {
        match &self.model {
            Model::WordPiece(model) => model.split(text, &self.pieces, self.unknown, ids),
            Model::Unigram(model) => model.split(text, &self.pieces, self.unknown, ids),
        }
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Tokenizer({} tokens)", self.texts.len())
    }
}

impl Table {
    fn new<'a>(tokens: impl Iterator<Item = (u32, &'a String)>) -> Self {
        let (mut ids, mut longest) = (HashMap::new(), [0; 256]);
        for (id, text) in tokens.filter(|(_, text)| (1..=MAX_TOKEN_BYTES).contains(&text.len())) {
            let longest = &mut longest[usize::from(text.as_bytes()[0])];
            *longest = text.len().max(*longest);
            ids.insert(text.clone(), id);
        }
        Self { ids, longest }
    }

    /// The length and id of each token that `text` begins with, shortest first.
    fn prefixes(&self, text: &str) -> impl DoubleEndedIterator<Item = (usize, u32)> {
        let longest = text
            .bytes()
            .next()
            .map_or(0, |it| self.longest[usize::from(it)]);
        (1..=longest.min(text.len()))
            .filter_map(|end| Some((end, *self.ids.get(text.get(..end)?)?)))
    }
}

/// A header's `tokenizer.ggml.*` keys. Each can be taken once.
struct Keys<'a>(&'a mut Metadata);

impl Keys<'_> {
    fn take(&mut self, key: &str) -> Option<Value> {
        self.0.remove(&format!("tokenizer.ggml.{key}"))
    }

    fn flag(&mut self, key: &str) -> Option<bool> {
        self.take(key).map(|value| value == Value::Bool(true))
    }

    fn id(&mut self, (role, default): (&str, u64)) -> u64 {
        let value = self.take(&format!("{role}_token_id"));
        value.and_then(|it| it.as_u64()).unwrap_or(default)
    }

    fn array(&mut self, key: &str) -> Option<Array> {
        match self.take(key)? {
            Value::Array(array) => Some(array),
            _ => None,
        }
    }
}
