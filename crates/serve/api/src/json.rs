//! Bounds on JSON from a client or a guest, as a tree takes many times the size of its text.

use serde_json::{Map, Value};

/// About the memory that `bytes` of JSON with so many `values` take once they are parsed.
pub fn tree_bytes(bytes: usize, values: usize) -> usize {
    bytes + values * 2 * size_of::<Value>()
}

/// The number of values in `json`.
pub fn count_values(mut json: &[u8]) -> usize {
    let mut count = 1;
    loop {
        let quote = memchr::memchr(b'"', json).unwrap_or(json.len());
        let mut marks = json[..quote]
            .iter()
            .filter(|it| !it.is_ascii_whitespace())
            .peekable();
        while let Some(mark) = marks.next() {
            let has_item =
                matches!(mark, b'[' | b'{') && !matches!(marks.peek(), Some(b']' | b'}'));
            count += usize::from(*mark == b',' || has_item);
        }
        match json.get(quote + 1..) {
            Some(string) => json = after_string(string),
            None => return count,
        }
    }
}

fn after_string(mut json: &[u8]) -> &[u8] {
    while let Some(at) = memchr::memchr2(b'"', b'\\', json) {
        if json[at] == b'"' {
            return &json[at + 1..];
        }
        json = json.get(at + 2..).unwrap_or_default();
    }
    &[]
}

/// Sets the fields of the object `fields` in `map`.
pub(crate) fn extend(map: &mut Map<String, Value>, fields: Value) {
    if let Value::Object(fields) = fields {
        map.extend(fields);
    }
}

#[cfg(test)]
mod tests {
    use super::count_values;

    #[test]
    fn an_empty_list_or_object_is_one_value() {
        assert_eq!(count_values(br#"[{}, [ ], [""], {"a": {}}]"#), 7);
    }

    #[test]
    fn commas_in_strings_are_not_values() {
        assert_eq!(count_values(br#"{"a,": [1, "\",[", "\\"], "b": 2}"#), 6);
        assert_eq!(count_values(br#"["never closed, \"#), 2);
    }
}
