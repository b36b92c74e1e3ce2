//! Turns a request's texts into token ids, for a model whose tokenizer the gateway runs.

use std::borrow::Cow;
use std::sync::Arc;

use models::{Tokenizer, TooLong};
use serde_json::{Value, json};

use super::size;

/// A list of ids and texts that has more bytes than this for each token of context is not tokenised.
const MAX_BYTES_PER_TOKEN: usize = 64;

/// How one request's inputs become token ids.
#[derive(Clone, Debug)]
pub struct Tokenizing {
    pub tokenizer: Arc<Tokenizer>,
    pub ctx: usize,
    pub may_cut: bool,
}

impl Tokenizing {
    /// A batch's body, as one for llama-server's embeddings that has token ids.
    ///
    /// llama-server ranks only text. So a model that takes pairs as ids gives each score as an embedding.
    pub fn apply(&self, mut body: Value) -> Result<Value, TooLong> {
        if let Some(documents) = body["documents"].as_array() {
            let query = text(&body["query"]).unwrap_or_default();
            let pair = |document| self.input(&query, Some(&text(document).unwrap_or_default()));
            let pairs: Vec<_> = documents.iter().map(pair).collect::<Result<_, _>>()?;
            return Ok(json!({"input": pairs, "encoding_format": "base64", "embd_normalize": -1}));
        }
        for input in body["input"].as_array_mut().into_iter().flatten() {
            // What stays as it is has media or is far too long, and is refused later.
            match (&*input, text(input)) {
                (Value::Array(_), _) if size(input) > MAX_BYTES_PER_TOKEN * self.ctx => {}
                (Value::Array(items), _) => {
                    *input = mixed(&self.tokenizer, items, true, true).into()
                }
                (_, Some(text)) => *input = self.input(&text, None)?.into(),
                (_, None) => {}
            }
        }
        Ok(body)
    }

    fn input(&self, first: &str, second: Option<&str>) -> Result<Vec<u32>, TooLong> {
        self.tokenizer
            .input((first, second), self.ctx, self.may_cut)
    }
}

/// The answer to a request for `/tokenize`, in llama-server's shape.
pub fn tokenize(tokenizer: &Tokenizer, body: &Value) -> Value {
    let items = match &body["content"] {
        Value::Null => &[],
        Value::Array(items) => &items[..],
        text => std::slice::from_ref(text),
    };
    let (is_framed, finds_special) = (body["add_special"] == true, body["parse_special"] != false);
    let tokens = mixed(tokenizer, items, is_framed, finds_special).into_iter();
    let shown = tokens.map(|id| match body["with_pieces"] == true {
        true => json!({"piece": id.as_u64().and_then(|id| tokenizer.piece(id)), "id": id}),
        false => id,
    });
    json!({"tokens": Value::from_iter(shown)})
}

/// The ids of a list of ids and texts. As in llama-server, only a text at the start gets special tokens.
fn mixed(
    tokenizer: &Tokenizer,
    items: &[Value],
    is_framed: bool,
    finds_special: bool,
) -> Vec<Value> {
    let mut ids = Vec::new();
    for (index, item) in items.iter().enumerate() {
        match item.as_str() {
            Some(text) => {
                let tokens = tokenizer.encode(text, is_framed && index == 0, finds_special);
                ids.extend(tokens.into_iter().map(Value::from));
            }
            None => ids.push(item.clone()),
        }
    }
    ids
}

/// All the text in an input or a document, joined as llama-server joins it. `None` if it has anything else.
pub(super) fn text(input: &Value) -> Option<Cow<'_, str>> {
    match input {
        Value::String(text) => Some(text.into()),
        Value::Array(parts) => parts
            .iter()
            .map(text)
            .collect::<Option<String>>()
            .map(Cow::from),
        Value::Object(fields) => {
            let parts = fields.iter().filter(|(name, _)| *name != "type");
            let parts = parts.map(|(name, value)| {
                let is_text = matches!(name.as_str(), "text" | "content" | "prompt_string");
                text(value).filter(|text| is_text || text.is_empty())
            });
            parts.collect::<Option<String>>().map(Cow::from)
        }
        Value::Null => Some("".into()),
        _ => None,
    }
}
