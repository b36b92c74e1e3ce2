//! Text as people save it, and as strangers send it.

use bytes::Bytes;

const MAX_SHOWN_CHARS: usize = 200;

/// UTF-8, or the marked UTF-16 that Windows tools save. Other encodings are not guessed.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = rest.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok()
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.into()).ok(),
    }
    .filter(|text| !text.contains('\0'))
}

/// A caller's word, quoted for a message.
pub(crate) fn shown(word: &str) -> String {
    format!(
        "{:?}",
        word.chars().take(MAX_SHOWN_CHARS).collect::<String>()
    )
}

/// Makes an answer safe for the terminal that `curl` prints it on, and leaves honest JSON the same
/// value. That never holds ASCII's controls raw, and holds the later ones only in strings.
pub(crate) fn escape_controls(answer: Bytes) -> Bytes {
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
    fn marked_utf16_is_text_and_other_encodings_are_not_guessed() {
        for marked in [
            &b"\xff\xfe\xe9\0"[..],
            b"\xfe\xff\0\xe9",
            b"\xef\xbb\xbf\xc3\xa9",
        ] {
            assert_eq!(decode(marked).unwrap(), "é");
        }
        assert_eq!([decode(b"caf\xe9"), decode(b"h\0i\0")], [None, None]);
    }

    #[test]
    fn escapes_are_defused_and_json_keeps_its_value() {
        assert_eq!(
            escape_controls(b"\x1b]0;title\x07\r\x9b"[..].into()),
            "]0;title\u{fffd}"
        );
        let json = serde_json::to_vec("é\u{1b}\u{7f}\u{9b}\n").unwrap();
        assert_eq!(escape_controls(json.into()), r#""é\u001b\u007f\u009b\n""#);
    }
}
