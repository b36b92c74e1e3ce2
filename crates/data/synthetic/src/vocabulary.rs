//! A SentencePiece vocabulary of made-up words.

use std::collections::HashSet;

use models::gguf::Value;

/// The words of prompts. Each is one token in the common vocabularies, with or without a space before it.
pub const WORDS: [&str; 32] = [
    "the", "of", "and", "to", "in", "is", "that", "it", "for", "on", "with", "as", "at", "by",
    "from", "or", "one", "all", "we", "can", "out", "up", "time", "so", "no", "man", "new", "day",
    "way", "old", "work", "water",
];

/// The number of unprintable tokens, which come first: three special tokens, and the bytes that any
/// text can be spelt in. A server holds such tokens back or stops at them, so their logits are zero,
/// far from the logits of sampled tokens.
pub const UNPRINTABLE: u64 = 3 + 256;

/// SentencePiece's sign for a space.
const SPACE: char = '▁';

/// `enum llama_token_type`.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const BYTE: i32 = 6;

pub fn keys(size: u32) -> [(&'static str, Value); 4] {
    let special = [("<unk>", UNKNOWN), ("<s>", CONTROL), ("</s>", CONTROL)];
    let special = special.map(|(text, kind)| (text.to_owned(), kind));
    let bytes = (0..=u8::MAX).map(|byte| (format!("<0x{byte:02X}>"), BYTE));
    let characters = ('!'..='~').chain([SPACE]).map(String::from);
    // A word is merged letter by letter, so each of its prefixes must be a token.
    let prefixes = |word: &'static str| (1..=word.len()).map(|end| word[..end].to_owned());
    let words = WORDS.into_iter().flat_map(prefixes).chain((1..).map(spell));
    let printable = characters.chain(words.map(|word| format!("{SPACE}{word}")));

    let mut seen = HashSet::new();
    let (tokens, kinds): (Vec<_>, Vec<_>) = (special.into_iter().chain(bytes))
        .chain(printable.map(|text| (text, NORMAL)))
        .filter(|(text, _)| seen.insert(text.clone()))
        .take(size as usize)
        .unzip();
    [
        ("tokenizer.ggml.model", "llama".into()),
        ("tokenizer.ggml.scores", vec![0.0_f32; tokens.len()].into()),
        ("tokenizer.ggml.tokens", tokens.into()),
        ("tokenizer.ggml.token_type", kinds.into()),
    ]
}

/// The made-up word of a number: 1 is `a`, 26 is `z`, and 27 is `aa`.
fn spell(mut number: usize) -> String {
    let mut word = String::new();
    while number > 0 {
        word.extend(('a'..='z').nth((number - 1) % 26));
        number = (number - 1) / 26;
    }
    word
}
