//! The special tokens that an encoder's tokenizer puts around a text, and between a pair of texts.

use serde_json::Value as Json;

use super::Error;
use super::json::flatten;

/// `first TEXT last`, or for a pair `first TEXT last [last] TEXT last`.
pub(super) struct Template<'a> {
    pub(super) first: &'a str,
    pub(super) last: &'a str,
    pub(super) doubles_separator: bool,
    /// Whether the second text and the token after it are of type 1.
    pub(super) marks_second_text: bool,
}

impl<'a> Template<'a> {
    pub(super) fn read(post_processor: &'a Json, takes_pairs: bool) -> Result<Self, Error> {
        let mut parts = flatten(post_processor, "processors");
        // `ByteLevel` changes only the offsets of tokens.
        parts.retain(|part| part["type"] != "ByteLevel");
        let template = match parts[..] {
            [part] if part["type"] == "TemplateProcessing" => Self::spelled_out(part, takes_pairs),
            [part] => Self::named(part, takes_pairs),
            _ => None,
        };
        template.ok_or_else(|| Error::Unsupported("an unknown tokenizer post-processor".into()))
    }

    /// A pair, as the engine's template for reranking.
    pub(super) fn pair(&self) -> String {
        let Self { first, last, .. } = self;
        let between = last.repeat(1 + usize::from(self.doubles_separator));
        format!("{first}{{query}}{between}{{document}}{last}")
    }

    fn named(part: &'a Json, takes_pairs: bool) -> Option<Self> {
        let is_bert = match part["type"].as_str()? {
            "BertProcessing" => true,
            "RobertaProcessing" => false,
            _ => return None,
        };
        Some(Self {
            first: part["cls"][0].as_str()?,
            last: part["sep"][0].as_str()?,
            doubles_separator: !is_bert,
            marks_second_text: is_bert && takes_pairs,
        })
    }

    fn spelled_out(part: &'a Json, takes_pairs: bool) -> Option<Self> {
        let [(first, 0), ("A", 0), (last, 0)] = pieces(&part["single"])?[..] else {
            return None;
        };
        let pair = |doubles_separator: bool, marks_second_text: bool| {
            let mut pair = vec![(first, 0), ("A", 0), (last, 0)];
            pair.extend(doubles_separator.then_some((last, 0)));
            pair.extend(["B", last].map(|id| (id, marks_second_text.into())));
            Some(pair)
        };
        let (doubles_separator, marks_second_text) = [(false, false), (false, true), (true, false)]
            .into_iter()
            .find(|&(doubles, marks)| {
                !takes_pairs || pieces(&part["pair"]) == pair(doubles, marks)
            })?;
        Some(Self {
            first,
            last,
            doubles_separator,
            marks_second_text,
        })
    }
}

/// Each piece's special token, or `A` or `B` for a text, with its token type.
fn pieces(template: &Json) -> Option<Vec<(&str, u64)>> {
    let pieces = template.as_array()?.iter().map(|piece| {
        let piece = piece.get("SpecialToken").or(piece.get("Sequence"))?;
        Some((piece["id"].as_str()?, piece["type_id"].as_u64()?))
    });
    pieces.collect()
}
