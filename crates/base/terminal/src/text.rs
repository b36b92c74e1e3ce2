//! Text from a guest, a model or a caller, made safe to show.

/// Drops escape sequences and all other control characters, but for newlines and tabs. What is
/// left cannot move the cursor, set a title or a clipboard, or reorder what is on the screen.
pub fn printable(text: impl AsRef<[u8]>) -> String {
    let clean = |part: &str| {
        strip_ansi_escapes::strip_str(part)
            .chars()
            .filter(|c| *c == '\n' || is_safe(*c))
            .collect()
    };
    // The stripper would take tabs too.
    String::from_utf8_lossy(text.as_ref())
        .split('\t')
        .map(clean)
        .collect::<Vec<String>>()
        .join("\t")
}

/// [`printable`] text that cannot add lines to a report.
pub fn one_line(text: &str) -> std::borrow::Cow<'_, str> {
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return text.into();
    }
    printable(text).replace(['\n', '\t'], " ").into()
}

/// The same JSON, with escapes for the characters that JSON allows bare and a terminal would act on.
pub fn printable_json(json: String) -> String {
    if json.is_ascii() {
        return json;
    }
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        match c.is_ascii() || is_safe(c) {
            true => safe.push(c),
            false => safe += &format!("\\u{:04x}", u32::from(c)),
        }
    }
    safe
}

fn is_safe(c: char) -> bool {
    !c.is_control() && !matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::printable;

    #[test]
    fn only_text_is_left() {
        assert_eq!(
            printable(b"\x1b[31mred\x1b[0m\tand\r\n\x1b]0;title\x07plain\x08"),
            "red\tand\nplain"
        );
        assert_eq!(printable("é\u{202e}\u{85}😀".as_bytes()), "é😀");
        assert_eq!(printable(b"a\xffb"), "a\u{fffd}b");
    }
}
