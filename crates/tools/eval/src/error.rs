//! Why a file of cases is refused.

use std::io;
use std::path::{Path, PathBuf};

use crate::text::{excerpt, json_excerpt};
use crate::{MAX_CALLS, MAX_CASES, MAX_FILE_BYTES};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the cases in {}: {cause}; the call is `nearmetal eval CASES TARGET...`", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{} is over the limit of {} MiB; split it", .0.display(), MAX_FILE_BYTES >> 20)]
    TooLarge(PathBuf),
    #[error("{} is {kind}, not text; save the cases as CSV or JSONL", path.display())]
    NotText { path: PathBuf, kind: &'static str },
    #[error("{} has no cases; each needs a prompt or messages, and one of equals, contains, regex, schema and tool_calls", .0.display())]
    Empty(PathBuf),
    #[error("{}", list(path, problems))]
    Lines {
        path: PathBuf,
        problems: Vec<Problem>,
    },
}

fn list(path: &Path, problems: &[Problem]) -> String {
    let describe =
        |Problem { line, fault }: &_| format!("{}, line {line}: {fault}", path.display());
    problems.iter().map(describe).collect::<Vec<_>>().join("\n")
}

#[derive(Debug, PartialEq, Eq)]
pub struct Problem {
    pub line: usize,
    pub fault: Fault,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("{0} (in Excel, choose CSV UTF-8)")]
    Encoding(files::NotText),
    #[error("the case that starts here is not valid JSON: {0}")]
    Json(String),
    #[error(r#"a case is a JSON object, such as {{"prompt": "2+2?", "contains": "4"}}"#)]
    NotAnObject,
    #[error("the list that opens here has no closing ]; the file may have been cut short")]
    OpenList,
    #[error(
        "no column is called prompt or messages in {}; a CSV file starts with a header such as prompt,contains, and a JSONL file with {{",
        excerpt(.0)
    )]
    NoHeader(String),
    #[error(
        r#"a quote that opens here is never closed; close it, and double each quote inside a cell: "say ""hi""""#
    )]
    OpenQuote,
    #[error(
        r#"the quoted cell that starts here goes on after its closing quote; quote the whole cell, and double each quote inside it: "say ""hi""""#
    )]
    StrayQuote,
    #[error(
        "{} is under no column; put quotes round a cell that holds {delimiter:?}, or name the column",
        excerpt(cell)
    )]
    ExtraCell { cell: String, delimiter: char },
    #[error(
        "{} looks like {meant}, and would be ignored; rename it to {meant}, or to something unlike it",
        excerpt(name)
    )]
    Misspelt { name: String, meant: &'static str },
    #[error(r#"{0} is there twice; keep one (contains and regex take lists, such as ["a", "b"])"#)]
    Duplicate(&'static str),
    #[error("the case has no prompt or messages{}; give it one, or remove it", ignored_hint(.0))]
    NoPrompt(Vec<String>),
    #[error(
        "nothing is expected of the answer{}; give equals, contains, regex, schema or tool_calls (the regex . takes any answer)",
        ignored_hint(.0)
    )]
    NoExpectation(Vec<String>),
    #[error("{field} must be {rule}")]
    Type {
        field: &'static str,
        rule: &'static str,
    },
    #[error(
        "equals is a list, which could mean any of its items or the list itself; use a regex such as ^(a|b)$, or a schema with const"
    )]
    EqualsList,
    #[error(
        r#"{} could be a list or plain text; write a list as JSON, such as ["a", "b"], and such text as a list of one"#,
        excerpt(.0)
    )]
    LooseList(String),
    #[error("{field} {} {cause}; type it again ({remedy})", excerpt(cell))]
    Rewritten {
        field: &'static str,
        cell: String,
        cause: &'static str,
        remedy: &'static str,
    },
    #[error(
        "{field} is not a list or an object in JSON: {cause} in {}; write it out in place, with straight double quotes (in Python, with json.dumps)",
        json_excerpt(text)
    )]
    NotJson {
        field: &'static str,
        text: String,
        cause: String,
    },
    #[error("{0}")]
    Request(api::Invalid),
    #[error(
        "the last message is the assistant's, so there is nothing to answer; take it out, and expect it with equals or tool_calls"
    )]
    AlreadyAnswered,
    #[error("the case has {0} and no tools; give it the tools that the model may call")]
    NoTools(&'static str),
    #[error(
        r#"tool_calls expects {}, and the case has no tool of that name; write [] for no call, and ["a", "b"] for several"#,
        excerpt(.0)
    )]
    UnknownTool(String),
    #[error(
        r#"{} in tool_calls is no call; write a tool's name, or {{"name": "weather", "arguments": {{"city": "Oslo"}}}}"#,
        json_excerpt(.0)
    )]
    NotACall(String),
    #[error(
        "a call in tool_calls has {}, which would be ignored; it takes name, arguments and schema",
        excerpt(.0)
    )]
    CallKey(String),
    #[error("tool_calls goes past the limit of {MAX_CALLS} calls")]
    TooManyCalls,
    #[error("the regex {} is not valid: {cause}", excerpt(pattern))]
    Regex { pattern: String, cause: String },
    #[error(r"the regex holds a backspace, which is what \b means in JSON; write \\b")]
    Backspace,
    #[error("the schema {0}")]
    Schema(String),
    #[error("the file goes past the limit of {MAX_CASES} cases; split it")]
    TooMany,
    #[error("there are more faults from here on")]
    More,
}

impl Fault {
    pub(crate) fn at(self, line: usize) -> Problem {
        Problem { line, fault: self }
    }
}

/// A hint that lists the ignored names, since a missing field is often there under another name.
fn ignored_hint(ignored: &[String]) -> String {
    match ignored {
        [] => String::new(),
        names => format!(" (ignored: {})", excerpt(&names.join(", "))),
    }
}
