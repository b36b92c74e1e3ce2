//! What came of each target, for people and for scripts.

use serde::Serialize;
use terminal::{one_line, printable};

use super::ask::Answer;
use crate::{Call, Case};

#[derive(Debug, Serialize)]
pub struct Report<'a> {
    pub target: &'a str,
    pub cases: usize,
    pub passed: usize,
    pass_rate: f64,
    /// The median time from a request to its first token, of thought, text or a call.
    pub first_token_p50_ms: Option<f64>,
    /// The speed of one stream: all tokens after each answer's first, over the time that they took.
    pub decode_tok_s: Option<f64>,
    /// The cases that ran at once.
    pub parallel: usize,
    /// Why no case at all was answered.
    pub error: Option<String>,
    /// Each case's result, in the file's order.
    pub results: Vec<Outcome<'a>>,
    #[serde(skip)]
    pub is_local: bool,
}

/// One case's result. What came from the model is [`printable`] in here: JSON's escapes leave some controls as they are.
#[derive(Debug, Serialize)]
pub struct Outcome<'a> {
    /// The line where the case starts.
    pub line: usize,
    pub passed: bool,
    /// The answer's text, without control characters.
    pub output: String,
    pub tool_calls: Vec<Call>,
    /// Why the case failed.
    pub reason: Option<String>,
    #[serde(skip)]
    pub prompt: &'a str,
}

impl<'a> Outcome<'a> {
    fn new(case: &'a Case, answer: &Answer) -> Self {
        let reason = match (&answer.error, case.judge(&answer.text, &answer.calls)) {
            (Some(error), _) => Some(format!("the request failed: {error}")),
            (None, Err(misses)) if answer.cut_short => Some(format!(
                "{misses}; it was cut short by max_tokens or the context"
            )),
            (None, judged) => judged.err(),
        };
        let safe = |call: &Call| Call {
            name: printable(&call.name),
            arguments: printable(&call.arguments),
        };
        Self {
            line: case.line,
            passed: reason.is_none(),
            output: printable(&answer.text),
            tool_calls: answer.calls.iter().map(safe).collect(),
            reason: reason.as_deref().map(|text| one_line(text).into()),
            prompt: case.prompt(),
        }
    }
}

impl<'a> Report<'a> {
    /// There is an answer for each case.
    pub(super) fn new(
        target: &'a str,
        is_local: bool,
        parallel: usize,
        cases: &'a [Case],
        answers: &[Answer],
    ) -> Self {
        let results: Vec<_> = (cases.iter().zip(answers))
            .map(|(case, answer)| Outcome::new(case, answer))
            .collect();
        let passed = results.iter().filter(|result| result.passed).count();
        let errors: Option<Vec<_>> = (answers.iter())
            .map(|answer| answer.error.as_deref())
            .collect();
        Self {
            target,
            cases: cases.len(),
            passed,
            pass_rate: passed as f64 / cases.len() as f64,
            first_token_p50_ms: first_token_p50_ms(answers),
            decode_tok_s: decode_tok_s(answers),
            parallel,
            error: errors.and_then(|all| all.first().copied().map(|text| one_line(text).into())),
            results,
            is_local,
        }
    }
}

fn first_token_p50_ms(answers: &[Answer]) -> Option<f64> {
    let mut times: Vec<_> = (answers.iter())
        .filter_map(|answer| answer.first_token)
        .collect();
    times.sort();
    let (upper, lower) = (times.get(times.len() / 2)?, &times[(times.len() - 1) / 2]);
    Some((*lower + *upper).as_secs_f64() / 2.0 * 1e3)
}

/// All tokens over all their time, since an answer of a few tokens says little by itself.
fn decode_tok_s(answers: &[Answer]) -> Option<f64> {
    let spans = || answers.iter().filter_map(|answer| answer.decode);
    let tokens: f64 = spans().map(|(tokens, _)| tokens as f64).sum();
    let seconds: f64 = spans().map(|(_, time)| time.as_secs_f64()).sum();
    (seconds > 0.0).then(|| tokens / seconds)
}

/// Whether the command succeeds. Wrong answers fail the command only under `min_pass`. A target that gave none always does.
pub fn verdict(reports: &[Report], min_pass: Option<f64>) -> Result<(), String> {
    let fault = |report: &Report| match (&report.error, min_pass) {
        (Some(error), _) => Some(format!("{} answered no case: {error}", report.target)),
        // A percentage and the fraction that it stands for may differ in their last bit.
        (None, Some(least)) if report.pass_rate < least - f64::EPSILON => Some(format!(
            "{} passed {} of {} cases, which is under --min-pass {least}",
            report.target, report.passed, report.cases
        )),
        (None, _) => None,
    };
    let faults: Vec<_> = reports.iter().filter_map(fault).collect();
    faults.is_empty().then_some(()).ok_or(faults.join("\n"))
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::time::Duration;

    use super::*;

    #[test]
    fn timings_are_a_median_and_all_tokens_over_all_their_time() {
        let answer = |(first_ms, tokens)| Answer {
            first_token: Some(Duration::from_millis(first_ms)),
            decode: Some((tokens, Duration::from_secs(2))),
            ..Answer::default()
        };
        let answers = [(9000, 1), (250, 2), (750, 3), (0, 34)].map(answer);
        assert_eq!(first_token_p50_ms(&answers), Some(500.0));
        assert_eq!(decode_tok_s(&answers), Some(5.0));
        let none = [Answer::default()];
        assert_eq!(
            (first_token_p50_ms(&none), decode_tok_s(&none)),
            (None, None)
        );
    }

    #[test]
    fn a_models_controls_reach_neither_output_nor_reason() {
        let case = br#"{"prompt": "a", "schema": {"additionalProperties": {"type": "string"}}}"#;
        let suite = crate::Suite::parse(Path::new("cases"), case).unwrap();
        let answer = Answer {
            text: "{\"\\u001b[2J\\n\u{202e}\": 1}".into(),
            ..Answer::default()
        };
        let outcome = Outcome::new(&suite.cases[0], &answer);
        let shown = outcome.output + &outcome.reason.unwrap();
        assert!(shown.contains("want string"), "{shown}");
        assert!(!shown.contains(['\x1b', '\n', '\u{202e}']), "{shown}");
    }
}
