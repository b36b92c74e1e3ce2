//! Files as people save them, and files that would have to be guessed at.

use std::path::Path;

use eval::{Error, MAX_CASES, MAX_FILE_BYTES, Suite};

const CSV: &str = include_str!("../../../../tests/cases/sample.csv");
const JSONL: &str = include_str!("../../../../tests/cases/sample.jsonl");

fn parse(bytes: impl AsRef<[u8]>) -> Result<Suite, Error> {
    Suite::parse(Path::new("cases"), bytes.as_ref())
}

/// A description of each case. An empty answer misses, and so names, every expectation.
fn meaning(bytes: impl AsRef<[u8]>) -> Vec<String> {
    let describe = |case: &eval::Case| {
        let asked = (case.chat.body(), case.max_tokens);
        format!("{asked:?} {:?}", case.judge("", &[]))
    };
    parse(bytes).unwrap().cases.iter().map(describe).collect()
}

fn lines(bytes: impl AsRef<[u8]>) -> Vec<usize> {
    let cases = parse(bytes).unwrap().cases;
    cases.iter().map(|case| case.line).collect()
}

#[track_caller]
fn refused(bytes: impl AsRef<[u8]>, line: usize, cause: &str) {
    let message = parse(bytes).unwrap_err().to_string();
    let is_named = message.starts_with(&format!("cases, line {line}: ")) && message.contains(cause);
    assert!(is_named, "{message}");
}

#[test]
fn both_formats_mean_the_same_and_know_their_lines() {
    assert_eq!(meaning(CSV), meaning(JSONL));
    assert_eq!(lines(CSV), [2, 3, 4, 6, 7]);
    assert_eq!(lines(JSONL), [1, 2, 3, 4, 5]);
    assert_eq!(parse(CSV).unwrap().notes, [r#"ignoring "id""#]);
}

#[test]
fn encodings_and_line_ends_change_nothing() {
    for sample in [CSV, JSONL] {
        for end in ["\n", "\r\n", "\r", "\r\r\n"] {
            let text = sample.replace('\n', end);
            let marked = format!("\u{feff}{text}");
            let saved: [Vec<u8>; 4] = [
                text.trim_end().into(),
                marked.clone().into(),
                marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            ];
            for bytes in saved {
                assert_eq!(meaning(&bytes), meaning(sample));
                assert_eq!(lines(&bytes), lines(sample));
            }
        }
    }
}

#[test]
fn other_encodings_are_refused_by_line_and_never_guessed() {
    refused(b"prompt,equals\r\n\x93caf\xe9\x94,1", 2, "choose CSV UTF-8");
    refused(b"p\0r\0o\0", 1, "UTF-16 with a byte-order mark");
    refused(b"prompt,equals\r\xcf\xf0\xe8\xe2\xe5\xf2,1", 2, "as UTF-8");
    refused(b"prompt,equals\ncaf\xc3\xa9,1\ncaf\xe9,1", 3, "as UTF-8");
    refused(b"\xff\xfe\0\0p\0\0\0", 1, "as UTF-8");
}

#[test]
fn tables_are_read_as_they_are_saved_and_typed() {
    let expected = meaning(r#"{"prompt": "a, b; c", "contains": "d", "max_tokens": 9}"#);
    for (table, line) in [
        ("prompt;contains;max_tokens\n\"a, b; c\";d;9,0", 2),
        ("prompt\tcontains\tmaxTokens\na, b; c\td\t9.0", 2),
        ("```csv\nprompt|contains|max_tokens\na, b; c|d|9\n```", 3),
        ("sep=:\nprompt:contains:max_tokens\na, b; c:d:9", 3),
        (" Prompt , CONTAINS, Max Tokens\n \"a, b; c\" , d , 9", 2),
        (
            "[Draft] Prompts,,\n,,\nprompt,contains,max_tokens,,\n\n,,,\n\"a, b; c\",d,9,,\n,,\n",
            6,
        ),
        (
            ",prompt,contains,max_tokens,notes\n0,\"a, b; c\",d,9\n1,,,,later\n",
            2,
        ),
        (
            "prompt|contains|max_tokens\nprompt|contains|max_tokens\na, b; c|d|9",
            3,
        ),
    ] {
        assert_eq!(meaning(table), expected, "{table}");
        assert_eq!(lines(table), [line], "{table}");
    }
    let long = "é\"\"".repeat(1000);
    let suite = parse(format!("prompt,equals\n\"{long}\",1")).unwrap();
    assert_eq!(suite.cases[0].prompt(), "é\"".repeat(1000));
}

#[test]
fn json_may_be_a_list_or_spread_over_lines() {
    let list = format!("// cases\n[\n{},\n]", JSONL.trim().replace('\n', ",\n\n"));
    assert_eq!(meaning(&list), meaning(JSONL));
    assert_eq!(lines(&list), [3, 5, 7, 9, 11]);
    let spread = "{\n\"Prompt\": \"a\",\n\"equals\": 1, \"regex\": null\n}\n".repeat(2);
    assert_eq!(lines(spread), [1, 5]);
    assert_eq!(meaning(format!("```jsonl\n{JSONL}```")), meaning(JSONL));
}

#[test]
fn an_ambiguous_table_is_refused_with_its_cause() {
    for (table, line, cause) in [
        ("prompt,equals,contians\na,b,c", 1, "looks like contains"),
        (
            "prompt,equals,Not Contains\na,b,c",
            1,
            "looks like contains",
        ),
        ("promt,equals\na,b", 1, "looks like prompt"),
        ("prompt,regex,Regex\na,b,c", 1, "regex is there twice"),
        ("prompt,expected\na,b", 1, "ignored: \"expected\""),
        ("\nquestion,equals\na,b", 2, "no column is called prompt"),
        ("prompt,equals\n,b", 2, "no prompt"),
        ("prompt,equals\na,b\nc,", 3, "nothing is expected"),
        ("prompt,equals\nHi, you,b", 2, "\"b\" is under no column"),
        ("prompt,equals\n\"a,b\nc,d", 2, "never closed"),
        (
            "prompt,equals\n\"a,b\n\"c\",d",
            2,
            "after its closing quote",
        ),
        (
            "prompt,equals\n\"say \"hi\"\",b",
            2,
            "after its closing quote",
        ),
        (
            "prompt,contains\na,\"['b', 'c']\"",
            2,
            "a list or plain text",
        ),
        ("prompt,equals\n#NAME?,b", 2, "formula"),
        ("prompt,equals,max_tokens\na,b,1.000", 2, "whole number"),
        ("prompt,regex\n\"a\nb\",c\nd,(e", 4, "unclosed group"),
        ("prompt,schema\na,person.json", 2, "is not JSON"),
    ] {
        refused(table, line, cause);
    }
}

#[test]
fn ambiguous_json_is_refused_with_its_cause() {
    for (fields, cause) in [
        (r#""equals": 1, "equals": 2"#, "twice"),
        (r#""equals": 1, "regexp": "b""#, "looks like regex"),
        (r#""equals": ["b", "c"]"#, "any of its items"),
        (r#""contains": ["b", null]"#, "a list of texts"),
        (r#""contains": []"#, "nothing is expected"),
        (r#""regex": "\d""#, "double each backslash"),
        (r#""regex": "\bword""#, "backspace"),
        (r#""regex": "(?=b)""#, "look-around"),
        (r#""schema": {"type": "text"}"#, "at /type"),
        (r#""schema": {"name": "string"}"#, "any JSON would pass"),
        (
            r#""schema": {"$ref": "person.json"}"#,
            "refers to person.json",
        ),
        (r#"'equals': 1"#, "straight double quotes"),
    ] {
        refused(format!("\n{{\"prompt\": \"a\", {fields}}}"), 2, cause);
    }
    refused(r#"{"input": "a", "equals": 1}"#, 1, "ignored: \"input\"");
    refused(format!("[{JSONL}"), 1, "no closing ]");
    refused(format!("{JSONL}{{\"prompt\": 1"), 6, "ends inside it");
    refused("[\"a\"]", 1, "a JSON object");
}

#[test]
fn a_schema_opens_no_file() {
    let sample = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../../tests/cases/sample.jsonl"
    );
    let case = serde_json::json!({"prompt": "a", "schema": {"$ref": format!("file://{sample}")}});
    refused(case.to_string(), 1, "nothing is fetched");
}

#[test]
fn several_faults_are_named_at_once_but_not_all() {
    let error = parse(format!("prompt,equals\n{}", ",b\n".repeat(99))).unwrap_err();
    assert_eq!(error.to_string().lines().count(), 11);
    assert!(
        error
            .to_string()
            .ends_with("line 12: there are more faults from here on")
    );
}

#[test]
fn what_is_no_file_of_cases_is_named() {
    let message = |bytes: &[u8]| parse(bytes).unwrap_err().to_string();
    assert!(message(b"PK\x03\x04\x14\0").contains(".xlsx"));
    for empty in ["", "\u{feff}\r\n", "[]", "prompt,equals\n,\n"] {
        assert!(
            message(empty.as_bytes()).contains("has no cases"),
            "{empty}"
        );
    }
    let large = vec![b' '; usize::try_from(MAX_FILE_BYTES).unwrap() + 1];
    assert!(message(&large).contains("limit of 32 MiB"));
    let full = format!("prompt,equals\n{}", "a,b\n".repeat(MAX_CASES));
    assert_eq!(lines(&full).len(), MAX_CASES);
    refused(full + "a,b", MAX_CASES + 2, "limit of 10000 cases");
}
