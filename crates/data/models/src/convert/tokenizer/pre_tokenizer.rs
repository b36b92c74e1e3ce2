//! Names the engine's pre-tokenizer that splits text as a `tokenizer.json` says to.
//!
//! A GGUF cannot hold the rules, only the name of a set that is built into the engine. The wrong
//! set would quietly make the model worse, so anything but an exact match is refused.

use serde_json::Value as Json;

use super::Error;
use super::json::flatten;

/// Llama 3's pattern, which groups digits in threes.
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Llama 3's pattern, but with single digits.
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Mistral's pattern since NeMo: words also end where their case changes.
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

enum Rule<'a> {
    SingleDigits,
    Split(&'a str),
    /// GPT-2's own splitting, then bytes to characters.
    Gpt2,
    /// Bytes to characters alone.
    Bytes,
    Other,
}

/// The value for `tokenizer.ggml.pre`. The name also tells the engine whether to `ignore_merges`
/// for words that are in the vocabulary.
pub(super) fn name(pre_tokenizer: &Json, ignore_merges: bool) -> Result<&'static str, Error> {
    let parts = flatten(pre_tokenizer, "pretokenizers");
    let rules: Vec<_> = parts.iter().copied().map(rule).collect();
    match (&rules[..], ignore_merges) {
        ([Rule::Gpt2], false) => Ok("gpt-2"),
        ([Rule::SingleDigits, Rule::Gpt2], false) => Ok("smollm"),
        ([Rule::Split(LLAMA3), Rule::Bytes], true) => Ok("llama-bpe"),
        ([Rule::Split(LLAMA3), Rule::Bytes], false) => Ok("dbrx"),
        ([Rule::Split(QWEN2), Rule::Bytes], false) => Ok("qwen2"),
        ([Rule::Split(TEKKEN), Rule::Bytes], true) => Ok("tekken"),
        _ => {
            let kinds: Vec<_> = parts
                .iter()
                .filter_map(|part| part["type"].as_str())
                .collect();
            Err(Error::Unsupported(format!(
                "an unknown pre-tokenizer {kinds:?}"
            )))
        }
    }
}

fn rule(part: &Json) -> Rule<'_> {
    match part["type"].as_str() {
        Some("Digits") if part["individual_digits"] == true => Rule::SingleDigits,
        Some("ByteLevel") if part["add_prefix_space"] == false => {
            if part["use_regex"] == false {
                Rule::Bytes
            } else {
                Rule::Gpt2
            }
        }
        Some("Split") if part["behavior"] == "Isolated" && part["invert"] != true => {
            part["pattern"]["Regex"]
                .as_str()
                .map_or(Rule::Other, Rule::Split)
        }
        _ => Rule::Other,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn split(pattern: &str) -> Json {
        json!({"type": "Sequence", "pretokenizers": [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"},
            {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false},
        ]})
    }

    #[test]
    fn only_exact_matches_have_a_name() {
        let byte_level = |prefix| json!({"type": "ByteLevel", "add_prefix_space": prefix});
        for (pre_tokenizer, ignore_merges, expected) in [
            (byte_level(false), false, Some("gpt-2")),
            (byte_level(true), false, None),
            (split(LLAMA3), true, Some("llama-bpe")),
            (split(LLAMA3), false, Some("dbrx")),
            (split(QWEN2), false, Some("qwen2")),
            (split(QWEN2), true, None),
            (split(TEKKEN), true, Some("tekken")),
            (split(r"\s+"), false, None),
            (Json::Null, false, None),
        ] {
            assert_eq!(name(&pre_tokenizer, ignore_merges).ok(), expected);
        }
    }
}
