//! Bytes as text.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the text is not UTF-8, or UTF-16 with a byte-order mark; save it as UTF-8, or convert it with iconv"
)]
pub struct NotText {
    /// The first line that has a malformed character or a NUL.
    pub line: usize,
}

/// Decodes UTF-8, or the UTF-16 that a byte-order mark announces. Nothing is guessed.
pub fn decode(bytes: &[u8]) -> Result<String, NotText> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    match text.find(|c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER)) {
        Some(at) => Err(NotText {
            line: text[..at]
                .replace("\r\n", "\n")
                .matches(['\n', '\r'])
                .count()
                + 1,
        }),
        None => Ok(text.into()),
    }
}
