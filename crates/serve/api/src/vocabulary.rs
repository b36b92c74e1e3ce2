//! Whether the token ids in a request can be the model's.

use serde_json::Value;

use crate::Invalid;

/// The most tokens that a guest may say one letter is, with its special tokens.
const MAX_FRAMED_TOKENS: usize = 16;

#[derive(Clone, Debug)]
pub struct Vocabulary {
    size: u64,
    /// The special tokens that the tokenizer puts before every text, and after it.
    opening: Vec<Value>,
    closing: Vec<Value>,
}

impl Vocabulary {
    /// Takes llama-server's list of `models`, and one text's tokens without special tokens and with them.
    pub fn new(models: &Value, bare: &Value, framed: &Value) -> Option<Self> {
        let (bare, framed) = (bare["tokens"].as_array()?, framed["tokens"].as_array()?);
        (framed.len() <= MAX_FRAMED_TOKENS).then_some(())?;
        let start = (0..framed.len())
            .find(|&start| framed[start..].starts_with(bare))
            .unwrap_or(0);
        Some(Self {
            size: models["data"][0]["meta"]["n_vocab"].as_u64()?,
            opening: framed[..start].into(),
            closing: framed.get(start + bare.len()..).unwrap_or_default().into(),
        })
    }

    /// Whether `tokens` begin and end as those of a whole text do. Pieces of text among them get that anyway.
    pub(crate) fn is_framed(&self, tokens: &[Value]) -> bool {
        tokens.first().is_some_and(Value::is_string)
            || (tokens.starts_with(&self.opening) && tokens.ends_with(&self.closing))
    }

    pub(crate) fn has_all(&self, ids: impl IntoIterator<Item = i64>) -> bool {
        ids.into_iter()
            .all(|id| u64::try_from(id).is_ok_and(|id| id < self.size))
    }

    /// Fails for a bias on an id that the model lacks, which llama-server would leave out.
    pub fn check_biases(&self, biases: &Value) -> Result<(), Invalid> {
        let keys = biases
            .as_object()
            .into_iter()
            .flatten()
            .filter_map(|(key, _)| key.parse().ok());
        let pairs = biases
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|pair| pair[0].as_i64());
        self.check("logit_bias", keys.chain(pairs))
    }

    pub fn check_prompt(&self, prompt: &Value) -> Result<(), Invalid> {
        self.check(
            "prompt",
            prompt
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_i64),
        )
    }

    fn check(&self, field: &str, ids: impl Iterator<Item = i64>) -> Result<(), Invalid> {
        let reason = || {
            format!(
                "has a token id that is not one of this model's {}; /tokenize gives its ids",
                self.size
            )
        };
        self.has_all(ids)
            .then_some(())
            .ok_or_else(|| Invalid::new(field, reason()))
    }
}

/// Whether `input` is a list of tokens. A list with no number in it is a list of inputs.
pub(crate) fn is_tokens(input: &Value) -> bool {
    input
        .as_array()
        .is_some_and(|items| items.iter().any(Value::is_number))
}

/// The inputs that a field stands for, which is one input or a list of up to `most`.
pub(crate) fn split(field: &str, value: Value, most: usize) -> Result<Vec<Value>, Invalid> {
    let is_one = is_tokens(&value);
    let inputs = match value {
        Value::Array(items) if !is_one => items,
        one => vec![one],
    };
    if !(1..=most).contains(&inputs.len()) {
        return Err(Invalid::new(
            field,
            format!("must have from 1 to {most} items"),
        ));
    }
    let is_flat = |items: &Vec<Value>| {
        !items.is_empty() && items.iter().all(|it| it.is_number() || it.is_string())
    };
    match inputs.iter().filter_map(Value::as_array).all(is_flat) {
        true => Ok(inputs),
        false => Err(Invalid::new(
            field,
            "has a list of tokens that is empty, or holds a list or an object",
        )),
    }
}
