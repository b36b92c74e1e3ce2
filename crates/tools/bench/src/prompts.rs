//! Prompts of a given number of tokens, for a server whose tokenizer we do not have.

use serde_json::{Value, json};
use synthetic::WORDS;

use crate::Error;

/// The endings of prompts, chosen so that the model has much to say.
const STORY: &str = ". Tell a very long story. Once upon a time";
const LIST: &str = ". A long list of people, in JSON:";

#[derive(Debug)]
pub struct Prompts {
    ending: &'static str,
    /// The tokens of one word and the ending, with all that the server adds.
    shortest: u32,
    /// The tokens of all the `WORDS`.
    cycle: u32,
}

impl Prompts {
    /// Measures the server's tokenizer. `count` says how many tokens the server makes of a text.
    pub fn calibrate(
        for_schema: bool,
        mut count: impl FnMut(&str) -> Result<u32, Error>,
    ) -> Result<Self, Error> {
        let ending = if for_schema { LIST } else { STORY };
        let shortest = count(&text(1, 0, ending))?;
        let longer = count(&text(1 + WORDS.len(), 0, ending))?;
        Ok(Self {
            ending,
            shortest,
            cycle: longer.saturating_sub(shortest).max(1),
        })
    }

    /// A prompt of `tokens` tokens. The length is exact if each word is one token and the ending fits.
    /// Neighbouring variants differ from their first word on.
    pub fn of(&self, tokens: u32, variant: u32) -> String {
        let more = tokens.saturating_sub(self.shortest) as usize * WORDS.len();
        text(1 + more / self.cycle as usize, variant, self.ending)
    }
}

/// A text of `words` words. The first words spell `variant`. The rest go through all the words in turn.
fn text(words: usize, variant: u32, ending: &str) -> String {
    let mut digits = variant as usize;
    let word = |position| {
        let digit = digits % WORDS.len();
        digits /= WORDS.len();
        WORDS[(position + digit) % WORDS.len()]
    };
    (0..words).map(word).collect::<Vec<_>>().join(" ") + ending
}

/// A schema that no answer of `tokens` tokens completes: a person takes more than eight.
pub fn schema(tokens: u32) -> Value {
    json!({
        "type": "array",
        "minItems": tokens / 8 + 1,
        "items": {
            "type": "object",
            "properties": {
                "name": {"type": "string"},
                "city": {"type": "string"},
                "age": {"type": "integer"},
            },
            "required": ["name", "city", "age"],
            "additionalProperties": false,
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_are_exact_by_words_and_close_by_letters() {
        let by_words = |text: &str| u32::try_from(text.split(' ').count() + 5).unwrap();
        let prompts = Prompts::calibrate(false, |text| Ok(by_words(text))).unwrap();
        assert_eq!(
            [0, 77].map(|variant| by_words(&prompts.of(512, variant))),
            [512; 2]
        );
        assert_ne!(prompts.of(512, 77)[..3], prompts.of(512, 78)[..3]);

        let by_letters = |text: &str| u32::try_from(text.len()).unwrap();
        let prompts = Prompts::calibrate(false, |text| Ok(by_letters(text))).unwrap();
        assert!(by_letters(&prompts.of(512, 0)).abs_diff(512) < 16);
    }
}
