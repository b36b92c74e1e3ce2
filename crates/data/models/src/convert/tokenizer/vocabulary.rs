//! The vocabulary: a token for each row of the embeddings.

use serde_json::Value as Json;

use super::Error;

/// Scores of tokens that no merge makes, as llama.cpp's converter gives them.
const ADDED_SCORE: f32 = -1000.0;
const PADDING_SCORE: f32 = -10_000.0;

/// The engine's `enum llama_token_type`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

#[derive(Default)]
pub(super) struct Vocabulary {
    pub(super) texts: Vec<String>,
    pub(super) kinds: Vec<TokenType>,
    /// Each token's score. SentencePiece applies the merge with the highest score first.
    pub(super) scores: Vec<f32>,
}

impl Vocabulary {
    pub(super) fn new(rows: u32) -> Self {
        let mut vocabulary = Self::default();
        vocabulary.grow(rows);
        vocabulary
    }

    /// Adds distinct placeholder tokens, as the engine requires: embeddings often have padding rows.
    pub(super) fn grow(&mut self, rows: u32) {
        let new = self.texts.len()..rows as usize;
        self.texts.extend(new.map(|id| format!("[PAD{id}]")));
        self.kinds.resize(rows as usize, TokenType::Unused);
        self.scores.resize(rows as usize, PADDING_SCORE);
    }

    pub(super) fn id(&self, text: &str) -> Option<u32> {
        let mut tokens = (0..).zip(&self.texts);
        tokens.find_map(|(id, token)| (token == text).then_some(id))
    }

    pub(super) fn check(&self, id: u32) -> Result<(), Error> {
        let rows = self.texts.len();
        if id as usize >= rows {
            let cause = format!("the token {id} is outside the model's {rows} embeddings");
            return Err(Error::invalid("tokenizer", cause));
        }
        Ok(())
    }

    pub(super) fn is_free(&self, id: u32) -> bool {
        self.kinds.get(id as usize) == Some(&TokenType::Unused)
    }

    /// Sets a token of the trained vocabulary.
    pub(super) fn set(
        &mut self,
        id: u32,
        text: String,
        kind: TokenType,
        score: f32,
    ) -> Result<(), Error> {
        self.check(id)?;
        let id = id as usize;
        (self.texts[id], self.kinds[id], self.scores[id]) = (text, kind, score);
        Ok(())
    }

    /// Sets an added token, which is matched whole. Ignores one with no row, as padding often is.
    pub(super) fn add(&mut self, id: u32, text: &str, special: bool) {
        // Publishers leave many control tokens unmarked, and they would then show in answers.
        let enclosed = |(start, end)| text.starts_with(start) && text.ends_with(end);
        let marker = text == "<pad>" || [("<|", "|>"), ("<｜", "｜>")].into_iter().any(enclosed);
        let (text, kind) = if special || marker {
            (text.to_owned(), TokenType::Control)
        } else {
            // The engine looks for the token in the raw text.
            (text.replace('▁', " "), TokenType::UserDefined)
        };
        drop(self.set(id, text, kind, ADDED_SCORE));
    }

    /// Sets the added tokens of `tokenizer_config.json`, which override all others.
    pub(super) fn add_from_settings(&mut self, settings: &Json) {
        for (id, token) in settings["added_tokens_decoder"]
            .as_object()
            .into_iter()
            .flatten()
        {
            if let (Ok(id), Some(text)) = (id.parse(), token["content"].as_str()) {
                self.add(id, text, token["special"] == true);
            }
        }
    }
}
