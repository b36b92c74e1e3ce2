//! Text as it is compared, and as it is quoted.

use unicode_normalization::UnicodeNormalization;

const MAX_SHOWN_CHARS: usize = 200;

/// The text without invisible differences: in line ends, no-break spaces and accent encoding.
pub fn canonical(text: &str) -> String {
    let text = text
        .replace("\r\n", "\n")
        .replace(['\u{a0}', '\u{202f}'], " ");
    text.nfc().collect()
}

/// The text with ASCII in place of the full-width digits and signs that East Asian keyboards type.
pub fn narrow(text: &str) -> String {
    let narrow = |c: char| match c {
        '！'..='～' => char::from_u32(c as u32 - ('！' as u32 - '!' as u32)).unwrap_or(c),
        _ => c,
    };
    text.chars().map(narrow).collect()
}

/// The start of `text`, quoted on one line, for a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(MAX_SHOWN_CHARS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// The start of some JSON on one line, for a message. Quoting would escape each of its quotes.
pub fn json_excerpt(json: &str) -> String {
    let line = Vec::from_iter(json.lines().map(str::trim)).join(" ");
    match line.char_indices().nth(MAX_SHOWN_CHARS) {
        Some((end, _)) => format!("{}...", &line[..end]),
        None => line,
    }
}
