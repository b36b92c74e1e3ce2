//! What came of each target, for people and for scripts.

use std::io;

use anyhow::{Result, ensure};
use eval::{Case, excerpt};
use serde::Serialize;

use super::ask::Answer;
use super::safe;
use super::subject::{Kind, Subject};
use crate::output;
use terminal::one_line;

#[derive(Debug, Serialize)]
pub struct Report<'a> {
    target: &'a str,
    cases: usize,
    passed: usize,
    pass_rate: f64,
    first_token_p50_ms: Option<f64>,
    decode_tok_s: Option<f64>,
    /// The cases that ran at once.
    parallel: usize,
    /// Why no case at all was answered.
    error: Option<String>,
    results: Vec<Outcome<'a>>,
    #[serde(skip)]
    is_local: bool,
}

/// What came from the model is [safe] in here: JSON's escapes leave some controls as they are.
#[derive(Debug, Serialize)]
struct Outcome<'a> {
    line: usize,
    passed: bool,
    output: String,
    reason: Option<String>,
    #[serde(skip)]
    prompt: &'a str,
}

impl<'a> Outcome<'a> {
    fn new(case: &'a Case, answer: &Answer) -> Self {
        let reason = match (&answer.error, case.judge(&answer.text)) {
            (Some(error), _) => Some(format!("the request failed: {error}")),
            (None, Err(misses)) if answer.cut_short => Some(format!(
                "{misses}; it was cut short by max_tokens or the context"
            )),
            (None, judged) => judged.err(),
        };
        Self {
            line: case.line,
            passed: reason.is_none(),
            output: safe(&answer.text),
            reason: reason.as_deref().map(|text| one_line(text).into()),
            prompt: &case.prompt,
        }
    }
}

impl<'a> Report<'a> {
    /// There is an answer for each case.
    pub fn new(
        subject: &'a Subject,
        parallel: usize,
        cases: &'a [Case],
        answers: Vec<Answer>,
    ) -> Self {
        let results: Vec<_> = (cases.iter().zip(&answers))
            .map(|(case, answer)| Outcome::new(case, answer))
            .collect();
        let passed = results.iter().filter(|result| result.passed).count();
        let errors: Option<Vec<_>> = (answers.iter())
            .map(|answer| answer.error.as_deref())
            .collect();
        Self {
            target: &subject.word,
            cases: cases.len(),
            passed,
            pass_rate: passed as f64 / cases.len() as f64,
            first_token_p50_ms: first_token_p50_ms(&answers),
            decode_tok_s: decode_tok_s(&answers),
            parallel,
            error: errors.and_then(|all| all.first().copied().map(|text| one_line(text).into())),
            results,
            is_local: matches!(subject.kind, Kind::Vm(_)),
        }
    }

    pub fn unstarted(subject: &'a Subject, cases: &'a [Case], error: &str) -> Self {
        let failed = |_| Answer {
            error: Some(error.into()),
            ..Answer::default()
        };
        Self::new(subject, 0, cases, cases.iter().map(failed).collect())
    }

    fn row(&self) -> [String; 6] {
        let figure = |value: Option<f64>, digits: usize, unit: &str| {
            value.map_or("-".into(), |value| format!("{value:.digits$}{unit}"))
        };
        // Rounded down, so that a failure never shows as 100%.
        let tenths = self.passed * 1000 / self.cases;
        [
            self.target.into(),
            format!("{}/{}", self.passed, self.cases),
            format!("{}.{}%", tenths / 10, tenths % 10),
            figure(self.first_token_p50_ms, 0, " ms"),
            figure(self.decode_tok_s, 1, ""),
            self.parallel.to_string(),
        ]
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

/// The table comes last, where a terminal leaves it in sight.
pub fn print(reports: &[Report]) -> io::Result<()> {
    // A target that answered nothing has one cause, which the verdict gives.
    for report in reports.iter().filter(|report| report.error.is_none()) {
        for result in &report.results {
            let Some(reason) = &result.reason else {
                continue;
            };
            output::line(safe(&format!(
                "{}, line {}: {reason}\n  prompt: {}\n  answer: {}\n",
                report.target,
                result.line,
                excerpt(result.prompt),
                excerpt(&result.output)
            )))?;
        }
    }
    output::table(
        [
            "TARGET",
            "PASSED",
            "RATE",
            "FIRST TOKEN",
            "TOK/S",
            "AT ONCE",
        ],
        reports.iter().map(Report::row),
    )
}

pub fn explain_timings(reports: &[Report]) {
    let clones: Vec<_> = (reports.iter())
        .filter(|report| report.is_local && report.error.is_none())
        .map(|report| report.parallel)
        .collect();
    match (clones.iter().min(), clones.iter().max()) {
        (Some(least), Some(most)) if least < most => tracing::warn!(
            "the targets had from {least} to {most} clones, so their timings do not compare; --max-parallel {least} evens that out"
        ),
        (_, Some(most @ 2..)) => tracing::info!(
            "Timings are for each of {most} clones that share this host; --max-parallel 1 times one alone"
        ),
        _ => {}
    }
}

/// Wrong answers fail the command only under `min_pass`. A target that gave none always does.
pub fn verdict(reports: &[Report], min_pass: Option<f64>) -> Result<()> {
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
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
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
        let suite = eval::Suite::parse(Path::new("cases"), case).unwrap();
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
