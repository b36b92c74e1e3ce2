//! A request to continue prompts, with no chat template.

use serde_json::{Map, Value};

use crate::fields::MAX_CHOICES;
use crate::{Invalid, Options, vocabulary};

#[derive(Debug)]
pub struct Completions {
    /// Each is text, tokens, or an object with media.
    pub prompts: Vec<Value>,
    pub options: Options,
}

impl Completions {
    pub(crate) fn new(mut body: Map<String, Value>) -> Result<Self, Invalid> {
        let prompts = vocabulary::split(
            "prompt",
            body.remove("prompt").unwrap_or_default(),
            MAX_CHOICES,
        )?;
        let options = Options::new(body)?;
        if prompts.len() * options.choices > MAX_CHOICES {
            return Err(Invalid::new(
                "n",
                format!("times the number of prompts is over {MAX_CHOICES}"),
            ));
        }
        Ok(Self { prompts, options })
    }

    /// The body for one choice of the prompt with this index, in a VM whose context is `ctx`.
    pub fn body(&self, prompt: usize, choice: usize, ctx: usize) -> Value {
        let (prompt, mut body) = (&self.prompts[prompt], self.options.body(choice, ctx));
        // The tokens are counted from fields that these may leave out, so the writer picks them.
        body.remove("response_fields");
        // A list of only text would be taken for several prompts.
        let is_texts = prompt.is_array() && !vocabulary::is_tokens(prompt);
        body.insert(
            "prompt".into(),
            if is_texts {
                vec![prompt.clone()].into()
            } else {
                prompt.clone()
            },
        );
        body.into()
    }
}
