//! OpenAI's embeddings.

use std::ops::Range;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Map, Value, json};

use super::{Batch, cut, may_truncate, numbers, size};
use crate::answer::write_json;
use crate::fields::MAX_INPUTS;
use crate::{Invalid, Vocabulary, vocabulary};

/// The most numbers in one answer: OpenAI's 2,048 inputs, at a width of 4,096.
const MAX_NUMBERS: usize = 8 << 20;
/// The memory for a number, as a float and then as text.
const NUMBER_BYTES: usize = 18;

#[derive(Debug)]
pub struct Embeddings {
    model: String,
    inputs: Vec<Value>,
    is_base64: bool,
    dimensions: Option<usize>,
    /// llama-server's `embd_normalize`, if the request has it.
    norm: Option<i64>,
    may_truncate: bool,
    vectors: Vec<Vec<f32>>,
}

impl Embeddings {
    pub fn new(model: &str, mut body: Map<String, Value>) -> Result<Self, Invalid> {
        let dimensions = body
            .get("dimensions")
            .and_then(|it| it.as_u64()?.try_into().ok());
        let norm = body.get("embd_normalize").and_then(Value::as_i64);
        if dimensions.is_some() && !matches!(norm, None | Some(-1 | 2)) {
            return Err(Invalid::new(
                "dimensions",
                "needs embd_normalize to be 2 or -1",
            ));
        }
        Ok(Self {
            model: model.into(),
            inputs: vocabulary::split(
                "input",
                body.remove("input").unwrap_or_default(),
                MAX_INPUTS,
            )?,
            is_base64: body.get("encoding_format").is_some_and(|it| it == "base64"),
            dimensions,
            norm,
            may_truncate: may_truncate(&body),
            vectors: Vec::new(),
        })
    }

    fn vector(&self, item: &Value) -> Option<Vec<f32>> {
        let mut vector = numbers(item)?;
        let width = vector.len();
        vector.truncate(self.dimensions.unwrap_or(width));
        vector.shrink_to_fit();
        let length = vector.iter().map(|it| it * it).sum::<f32>().sqrt();
        if vector.len() < width && self.norm != Some(-1) && length > 0.0 {
            vector.iter_mut().for_each(|it| *it /= length);
        }
        self.vectors
            .first()
            .is_none_or(|first| first.len() == vector.len())
            .then_some(vector)
    }
}

impl Batch for Embeddings {
    fn field(&self) -> &'static str {
        "input"
    }

    fn sizes(&self) -> Vec<usize> {
        self.inputs.iter().map(size).collect()
    }

    fn has_tokens(&self) -> bool {
        self.inputs.iter().any(vocabulary::is_tokens)
    }

    fn check_tokens(&self, vocabulary: &Vocabulary) -> Result<(), Invalid> {
        let is_own = |tokens: &Vec<Value>| {
            vocabulary.has_all(tokens.iter().filter_map(Value::as_i64))
                && vocabulary.is_framed(tokens)
        };
        let reason = "has token ids that are not this model's, or lack its special tokens; send text. \
            LangChain's OpenAIEmbeddings sends OpenAI's ids unless it has check_embedding_ctx_length=False";
        let are_own = self.inputs.iter().filter_map(Value::as_array).all(is_own);
        are_own
            .then_some(())
            .ok_or_else(|| Invalid::new("input", reason))
    }

    fn may_truncate(&self) -> bool {
        self.may_truncate
    }

    fn body(&self, inputs: Range<usize>) -> Value {
        // A guest takes long over floats as text, and much memory.
        let mut body = json!({"input": self.inputs[inputs], "encoding_format": "base64"});
        if let Some(norm) = self.norm {
            body["embd_normalize"] = norm.into();
        }
        body
    }

    fn accept(&mut self, answer: Value, count: usize) -> Option<()> {
        for item in answer["data"]
            .as_array()
            .filter(|items| items.len() == count)?
        {
            self.vectors.push(self.vector(item)?);
        }
        Some(())
    }

    fn answer_bytes(&self) -> Result<usize, Invalid> {
        let width = self.vectors.first().map_or(0, Vec::len);
        if self.dimensions > Some(width) {
            return Err(Invalid::new(
                "dimensions",
                format!("must be at most {width}, the model's own"),
            ));
        }
        match self.inputs.len() * width {
            numbers @ ..=MAX_NUMBERS => Ok(numbers * NUMBER_BYTES),
            _ => Err(Invalid::new(
                "input",
                format!(
                    "must have at most {} items at this width",
                    MAX_NUMBERS / width
                ),
            )),
        }
    }

    fn truncate(&mut self, input: usize, tokens: usize, room: usize) -> bool {
        let total = size(&self.inputs[input]);
        self.may_truncate && cut(&mut self.inputs[input], total, tokens, room)
    }

    fn finish(&mut self, tokens: u64) -> Vec<u8> {
        // A tree of all the numbers would take many times their size.
        let mut out = br#"{"object":"list","data":["#.to_vec();
        for (index, vector) in std::mem::take(&mut self.vectors).into_iter().enumerate() {
            let comma = if index == 0 { "" } else { "," };
            out.extend(
                format!(r#"{comma}{{"object":"embedding","index":{index},"embedding":"#).bytes(),
            );
            match self.is_base64 {
                true => {
                    let bytes = Vec::from_iter(vector.into_iter().flat_map(f32::to_le_bytes));
                    write_json(&mut out, &BASE64_STANDARD.encode(bytes));
                    out.extend(br#","encoding_format":"base64""#);
                }
                false => write_json(&mut out, &vector),
            }
            out.push(b'}');
        }
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        out.extend(format!(r#"],"model":{},"usage":{usage}}}"#, json!(self.model)).bytes());
        out
    }
}
