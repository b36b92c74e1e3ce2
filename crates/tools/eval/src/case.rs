//! One prompt, and what is expected of its answer.

use crate::expectation::{Expectation, canonical};

#[derive(Debug)]
pub struct Case {
    /// The line on which the case starts in its file, counted from 1.
    pub line: usize,
    pub prompt: String,
    pub system: Option<String>,
    pub max_tokens: Option<u32>,
    pub(crate) expectations: Vec<Expectation>,
}

impl Case {
    /// Judges `answer`. The error lists every expectation that it misses, and may quote the answer.
    pub fn judge(&self, answer: &str) -> Result<(), String> {
        let text = canonical(answer.trim());
        let misses: Vec<_> = (self.expectations.iter())
            .filter_map(|expectation| expectation.check(answer, &text).err())
            .collect();
        if misses.is_empty() {
            Ok(())
        } else {
            Err(misses.join("; "))
        }
    }
}
