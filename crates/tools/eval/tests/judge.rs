//! Which answers pass, and what is said of those that do not.

use std::path::Path;

use eval::Suite;

fn judge(expectations: &str, answer: &str) -> Result<(), String> {
    let case = format!(r#"{{"prompt": "a", {expectations}}}"#);
    let suite = Suite::parse(Path::new("cases"), case.as_bytes()).unwrap();
    suite.cases[0].judge(answer, &[])
}

#[track_caller]
fn check(expectations: &str, passing: &[&str], failing: &[&str]) {
    for answer in passing {
        assert_eq!(judge(expectations, answer), Ok(()), "{answer}");
    }
    for answer in failing {
        assert!(judge(expectations, answer).is_err(), "{answer}");
    }
}

#[test]
fn equals_overlooks_only_what_cannot_be_seen() {
    let passing = ["é\nb", " e\u{301}\r\nb\n"];
    check(r#""equals": "é\nb ""#, &passing, &["É\nb", "é b", "é\nb."]);
    check(r#""equals": "a\u00a0b""#, &["a b"], &["ab"]);
    check(r#""equals": "3.10""#, &["3.10"], &["3.1"]);
    check(r#""equals": false"#, &["false", "False"], &["", "0"]);
    check(
        r#""equals": {"a": 1, "b": 2}"#,
        &[r#"{"b":2.0,"a":1}"#],
        &["{}"],
    );
}

#[test]
fn a_number_equals_itself_in_any_spelling() {
    check(
        r#""equals": 40"#,
        &["40", "40.00", "4e1"],
        &["4", "400", "40."],
    );
    check(r#""equals": 0"#, &["0", "0.0"], &[""]);
    check(r#""equals": 2.50"#, &["2.5"], &["2.05", "25"]);
    let (long, next) = ("123456789012345678901234", "123456789012345678901235");
    check(&format!(r#""equals": {long}"#), &[long], &[next]);
}

#[test]
fn every_expectation_must_hold_and_each_miss_is_named() {
    let all = r#""contains": ["a", 1.50], "regex": "^\\w+ \\d""#;
    check(all, &["\na 1.50"], &["a 1.5", "A 1.50", "a: 1.50"]);
    assert_eq!(
        judge(all, "a").unwrap_err(),
        r#"does not contain "1.50"; does not match the regex ^\w+ \d"#
    );
}

#[test]
fn a_schema_takes_bare_json_that_fits() {
    let schema = r##"{"properties": {"born": {"$ref": "#/$defs/day"}}, "required": ["born"],
        "$defs": {"day": {"type": "string", "format": "date"}}}"##;
    for schema in [schema.into(), serde_json::to_string(schema).unwrap()] {
        let schema = format!(r#""schema": {schema}"#);
        let failing = ["{}", r#"{"born": "long ago"}"#, &"[".repeat(100_000)];
        check(&schema, &[r#" {"born": "1815-12-10"}"#], &failing);
        let reason = |answer| judge(&schema, answer).unwrap_err();
        assert!(reason(r#"{"born": 1}"#).contains("at /born, want string"));
        assert!(reason("```json\n{}\n```").contains("code fence"));
    }
    let draft_7 =
        r#""schema": {"$schema": "http://json-schema.org/draft-07/schema#", "type": "array"}"#;
    check(draft_7, &["[]"], &["{}"]);
    check(r##""schema": {"$ref": "#"}"##, &[], &["1"]);
}

#[test]
fn an_object_in_a_cell_is_compared_as_json() {
    let table = b"prompt\tequals\na\t{\"b\": 1, \"c\": 2}";
    let cases = Suite::parse(Path::new("cases"), table).unwrap().cases;
    assert_eq!(cases[0].judge(r#"{"c":2,"b":1}"#, &[]), Ok(()));
}
