//! One conversation, and what is expected of its answer.

use api::ChatRequest;

use crate::call::Call;
use crate::expectation::Expectation;
use crate::text::canonical;

#[derive(Debug)]
pub struct Case {
    /// The line on which the case starts in its file, counted from 1.
    pub line: usize,
    /// The messages and the tools.
    pub chat: ChatRequest,
    pub max_tokens: Option<u32>,
    pub(crate) expectations: Vec<Expectation>,
}

impl Case {
    /// Judges an answer's text and its calls. The error lists every expectation that they miss, and may quote them.
    pub fn judge(&self, answer: &str, calls: &[Call]) -> Result<(), String> {
        let text = canonical(answer.trim());
        let misses: Vec<_> = (self.expectations.iter())
            .filter_map(|expectation| expectation.check(answer, &text, calls).err())
            .collect();
        if misses.is_empty() {
            Ok(())
        } else {
            Err(misses.join("; "))
        }
    }

    /// The text of the last message, which stands for the case in a report.
    pub fn prompt(&self) -> &str {
        let messages = self.chat.body()["messages"].as_array();
        let last = messages.and_then(|all| all.last()?.get("content"));
        let text = last.and_then(|content| match content.as_array() {
            Some(parts) => parts.iter().find_map(|part| part["text"].as_str()),
            None => content.as_str(),
        });
        text.unwrap_or_default()
    }
}
