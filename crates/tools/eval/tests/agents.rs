//! Cases with several messages and tools, and the calls that they expect.

use std::path::Path;

use eval::{Call, Case, Suite};
use serde_json::{Value, json};

const CSV: &str = include_str!("../../../../tests/cases/agent.csv");
const JSONL: &str = include_str!("../../../../tests/cases/agent.jsonl");
const ASKED: &str = r#""prompt": "Hi", "tools": [{"name": "a"}, {"name": "b"}]"#;

fn parse(text: &str) -> Result<Vec<Case>, String> {
    let suite = Suite::parse(Path::new("cases"), text.as_bytes());
    suite.map(|it| it.cases).map_err(|error| error.to_string())
}

/// Each call is a tool's name of one letter, and then its arguments.
fn judge(expected: &str, calls: &[&str]) -> Result<(), String> {
    let call = |text: &&str| Call {
        name: text[..1].into(),
        arguments: text[1..].into(),
    };
    let cases = parse(&format!(r#"{{{ASKED}, "tool_calls": {expected}}}"#)).unwrap();
    cases[0].judge("", &Vec::from_iter(calls.iter().map(call)))
}

#[test]
fn a_table_asks_and_expects_what_its_json_twin_does() {
    let stray = [Call {
        name: "weather".into(),
        arguments: r#"{"city": 1}"#.into(),
    }];
    let meaning = |text| {
        let describe = |case: &Case| (case.chat.body().clone(), case.judge("", &stray));
        Vec::from_iter(parse(text).unwrap().iter().map(describe))
    };
    assert_eq!(meaning(CSV), meaning(JSONL));
    let tsv = "messages\ttools\ttool_calls\n[{\"role\": \"user\", \"content\": \"Hi\"}]\t{\"name\": \"a\"}\ta";
    let json = r#"{"prompt": "Hi", "tools": [{"name": "a"}], "tool_calls": ["a"]}"#;
    assert_eq!(meaning(tsv), meaning(json));
    assert_eq!(meaning(&format!("Messages\n{tsv}")), meaning(json));
}

#[test]
fn a_request_has_the_strict_form_that_remotes_need() {
    let schema = json!({"type": "object", "required": ["n"]});
    let result = json!({"role": "tool", "tool_call_id": "1", "content": "Done."});
    let turn = |call: Value| json!({"role": "assistant", "tool_calls": [call]});
    let case = json!({
        "system": "Be brief.",
        "messages": [turn(json!({"id": "1", "function": {"name": "a", "arguments": {"n": 1}}})), result],
        "prompt": "Again.",
        "tools": [
            {"function": {"name": "a", "parameters": schema}},
            {"type": "function", "name": "b", "parameters": schema},
            {"name": "c", "input_schema": schema, "cache_control": {}},
            {"name": "d", "inputSchema": schema},
        ],
        "tool_choice": "b",
        "tool_calls": "b",
    });
    let cases = parse(&case.to_string()).unwrap();
    let body = cases[0].chat.body();
    let call = json!({"id": "1", "type": "function", "function": {"name": "a", "arguments": r#"{"n":1}"#}});
    let said = |role, text| json!({"role": role, "content": text});
    assert_eq!(
        body["messages"],
        json!([
            said("system", "Be brief."),
            turn(call),
            result,
            said("user", "Again.")
        ])
    );
    let tool = |name| json!({"type": "function", "function": {"name": name, "parameters": schema}});
    assert_eq!(body["tools"], json!(["a", "b", "c", "d"].map(tool)));
    assert_eq!(body["tool_choice"]["function"]["name"], "b");
    assert_eq!(cases[0].prompt(), "Again.");
}

#[test]
fn arguments_are_compared_as_json() {
    for expected in [
        r#"{"name": "a", "arguments": {"n": [1, 0.5], "s": "é"}}"#,
        r#"[{"id": "7", "type": "function", "function": {"name": "a", "arguments": "{\"n\": [1.0, 0.50], \"s\": \"é\"}"}}]"#,
    ] {
        assert_eq!(
            judge(expected, &[r#"a{"s":"e\u0301","n":[1e0,5e-1]}"#]),
            Ok(())
        );
        for wrong in [
            r#"a{"n": [0.5, 1], "s": "é"}"#,
            r#"a{"n": ["1", 0.5], "s": "é"}"#,
            r#"a{"n": [true, 0.5], "s": "é"}"#,
            r#"a{"n": [1, 0.5], "s": "é", "more": null}"#,
            r#"a{"n": [1, 0.5]}"#,
        ] {
            let reason = judge(expected, &[wrong]).unwrap_err();
            assert!(reason.starts_with(&format!("calls a with {}, and not", &wrong[1..])));
        }
    }
    let long = r#"{"name": "a", "arguments": {"id": 123456789012345678901234}}"#;
    assert!(judge(long, &[r#"a{"id": 123456789012345678901234}"#]).is_ok());
    assert!(judge(long, &[r#"a{"id": 123456789012345678901235}"#]).is_err());
    assert!(judge(r#"{"name": "a", "arguments": {}}"#, &["a"]).is_ok());
}

#[test]
fn the_calls_are_those_expected_and_no_others_in_any_order() {
    let (one, two) = (r#"a{"n": 1}"#, r#"a{"n": 2}"#);
    let any_and_one = r#"["a", {"name": "a", "arguments": {"n": 1}}]"#;
    let small = r#"{"name": "a", "schema": {"properties": {"n": {"maximum": 1}}}}"#;
    let passing: [(_, &[_]); 5] = [
        ("[]", &[]),
        (r#""a""#, &[two]),
        (r#"["a", "b"]"#, &["b", one]),
        (any_and_one, &[one, two]),
        (small, &[one]),
    ];
    for (expected, calls) in passing {
        assert_eq!(judge(expected, calls), Ok(()), "{expected}");
    }
    let failing: [(_, &[_], _); 7] = [
        ("[]", &["b{}"], "makes a call that is not expected: b({})"),
        (r#""a""#, &[], "does not call a"),
        (r#""a""#, &["b", "b"], "does not call a; makes 2 calls"),
        (r#""a""#, &[one, one], "makes a call that is not expected"),
        (
            r#""a""#,
            &[r#"a{"n": "#],
            "calls a with arguments that are no JSON",
        ),
        (any_and_one, &[one], "calls a too few times"),
        (
            small,
            &[two],
            "calls a with JSON that does not fit the schema: at /n",
        ),
    ];
    for (expected, calls, start) in failing {
        let reason = judge(expected, calls).unwrap_err();
        assert!(reason.starts_with(start), "{reason}");
    }
}

#[test]
fn a_case_that_could_not_mean_what_it_says_is_refused() {
    let refused = |text: &str, cause| {
        let message = parse(text).unwrap_err();
        assert!(message.contains(cause), "{message}");
    };
    for (fields, cause) in [
        (r#""tool_calls": "c""#, "no tool of that name"),
        (r#""tool_calls": false"#, "write [] for no call"),
        (r#""tool_calls": [7]"#, "7 in tool_calls is no call"),
        (r#""tool_calls": {"a": {"n": 1}}"#, "is no call"),
        (
            r#""tool_calls": {"name": "a", "args": {}}"#,
            r#"has "args""#,
        ),
        (
            r#""tool_calls": {"name": "a", "arguments": [1]}"#,
            "must be a JSON object",
        ),
        (
            r#""tool_calls": {"name": "a", "schema": {"n": 1}}"#,
            "any JSON would pass",
        ),
        (r#""regex": ".", "tool_call": "a""#, "looks like tool_calls"),
        (
            r#""regex": ".", "expected_tool_calls": "a""#,
            "looks like tool_calls",
        ),
        (r#""regex": ".", "tool_choice": "c""#, "tool_choice"),
        (
            r#""regex": ".", "system": "a", "messages": [{"content": "b"}]"#,
            "messages[0].role is required",
        ),
    ] {
        refused(&format!("{{{ASKED}, {fields}}}"), cause);
    }
    refused(r#"{"prompt": "a", "tool_calls": []}"#, "and no tools");
    refused(r#"{"messages": [], "regex": "."}"#, "no prompt or messages");
    refused(
        r#"{"prompt": "a", "regex": ".", "tools": [{}]}"#,
        "tools[0].function is required",
    );
    let answered = r#"{"messages": [{"role": "assistant", "content": "a"}], "contains": "a"}"#;
    refused(answered, "nothing to answer");
    refused("messages,regex\n[{'role': 'user'}],.", "json.dumps");
}
