//! Text from callers and from guests, made safe to pass on.

use bytes::Bytes;

const MAX_QUOTED_CHARS: usize = 200;

/// A caller's word, quoted for a message.
pub fn quoted(word: &str) -> String {
    format!("{:?}", format!("{word:.MAX_QUOTED_CHARS$}"))
}

/// Makes an answer safe for the terminal that `curl` prints it on, and keeps the value of valid JSON.
/// Valid JSON never holds ASCII's controls raw, and holds the later controls only in strings.
pub fn escape_controls(answer: Bytes) -> Bytes {
    // With no early exit, the compiler checks many bytes at once.
    let is_plain = answer.iter().fold(true, |plain, byte| {
        plain & matches!(byte, b' '..=b'~' | b'\n')
    });
    if is_plain {
        return answer;
    }
    let mut safe = String::with_capacity(answer.len());
    for character in String::from_utf8_lossy(&answer).chars() {
        match character {
            '\n' | '\t' => safe.push(character),
            ..' ' => {}
            '\u{7f}'..='\u{9f}' => safe.push_str(&format!("\\u{:04x}", u32::from(character))),
            _ => safe.push(character),
        }
    }
    safe.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_are_escaped_and_json_keeps_its_value() {
        assert_eq!(
            escape_controls(b"\x1b]0;title\x07\r\x9b"[..].into()),
            "]0;title\u{fffd}"
        );
        let json = serde_json::to_vec("é\u{1b}\u{7f}\u{9b}\n").unwrap();
        assert_eq!(escape_controls(json.into()), r#""é\u001b\u007f\u009b\n""#);
    }
}
