//! Compares two results of `llama-bench`, taken wherever the user likes.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use files::At;
use serde_json::{Map, Value};

use crate::Error;
use crate::completion::quote;
use crate::report::Speeds;
use crate::stats::Comparison;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// Fields that say where and when a test ran, or its results. All other fields must be equal, so a
/// setting that llama-bench gains later is compared too.
const MAY_DIFFER: &str = "build_number cpu_info gpu_info model_filename test_time \
    avg_ns stddev_ns avg_ts stddev_ts samples_ns samples_ts";

pub fn compare(native: &Path, vm: &Path) -> Result<Speeds, Error> {
    compare_results(&Results::read(native)?, &Results::read(vm)?)
}

fn compare_results(native: &Results, vm: &Results) -> Result<Speeds, Error> {
    let mut notes = Vec::new();
    let mut part = |name, native: &Option<Test>, vm: &Option<Test>| match (native, vm) {
        (Some(native), Some(vm)) => match native.difference(vm) {
            Some(field) => Err(Error::SettingsDiffer {
                native: native.show(field),
                vm: vm.show(field),
                field: quote(field),
            }),
            None => {
                if native.speeds.len().min(vm.speeds.len()) < 2 {
                    notes.push(format!(
                        "one sample gives the {name} share no interval; raise llama-bench's -r"
                    ));
                }
                Ok(Comparison::unpaired(&native.speeds, &vm.speeds))
            }
        },
        (None, None) => Ok(None),
        _ => {
            notes.push(format!("only one of the files has a {name} test"));
            Ok(None)
        }
    };
    let decode = part("decode", &native.decode, &vm.decode)?;
    let prompt = part("prompt", &native.prompt, &vm.prompt)?;
    if decode.is_none() && prompt.is_none() {
        return Err(Error::NothingInCommon);
    }
    let mut speeds = Speeds::new(decode, prompt, "raise llama-bench's -r");
    speeds.warnings.extend(notes);
    Ok(speeds)
}

/// One file's tests. The tests of `-pg`, which time a prompt and its answer together, are left out.
#[derive(Debug, Default)]
struct Results {
    decode: Option<Test>,
    prompt: Option<Test>,
}

impl Results {
    fn read(path: &Path) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        let file = File::open(path).at("read", path)?;
        file.take(MAX_FILE_BYTES + 1)
            .read_to_end(&mut bytes)
            .at("read", path)?;
        let results = match bytes.len() as u64 {
            ..=MAX_FILE_BYTES => Self::parse(&decode(&bytes)),
            _ => Err(format!("is over the limit of {MAX_FILE_BYTES} bytes")),
        };
        results.map_err(|fault| Error::Results {
            path: path.into(),
            fault,
        })
    }

    fn parse(text: &str) -> Result<Self, String> {
        let mut results = Self::default();
        for fields in objects(text)? {
            let count = |name| number(fields.get(name)?).filter(|&count| count >= 0.0);
            let (prompt, generated) = count("n_prompt")
                .zip(count("n_gen"))
                .ok_or("has a test without counts in n_prompt and n_gen")?;
            let (name, entry) = match (prompt > 0.0, generated > 0.0) {
                (false, true) => ("decode", &mut results.decode),
                (true, false) => ("prompt", &mut results.prompt),
                _ => continue,
            };
            let speeds = speeds(&fields, prompt + generated).ok_or(format!(
                "has a {name} test whose samples are not all positive numbers"
            ))?;
            let test = Test { fields, speeds };
            match entry {
                None => *entry = Some(test),
                Some(earlier) => earlier.merge(test).map_err(|field| {
                    format!("has several {name} tests, which differ in {field}, and only one can be compared")
                })?,
            }
        }
        if results.decode.is_none() && results.prompt.is_none() {
            return Err("holds no decode or prompt test".into());
        }
        Ok(results)
    }
}

#[derive(Debug)]
struct Test {
    fields: Map<String, Value>,
    speeds: Vec<f64>,
}

impl Test {
    /// The first setting in which the two tests differ.
    fn difference<'a>(&'a self, other: &'a Self) -> Option<&'a str> {
        let names = self.fields.keys().chain(other.fields.keys());
        names
            .map(String::as_str)
            .filter(|name| !MAY_DIFFER.split(' ').any(|free| free == *name))
            .find(|name| !same(name, self.value(name), other.value(name)))
    }

    /// Takes the samples of a repeated run, or else names the setting that it changed.
    fn merge(&mut self, other: Self) -> Result<(), String> {
        if let Some(field) = self.difference(&other) {
            return Err(quote(field));
        }
        // The same run pasted twice is no more evidence.
        if self.fields != other.fields {
            self.speeds.extend(other.speeds);
        }
        Ok(())
    }

    fn value(&self, name: &str) -> &Value {
        self.fields.get(name).unwrap_or(&Value::Null)
    }

    fn show(&self, name: &str) -> String {
        match self.value(name) {
            Value::Null => "missing".into(),
            value => quote(&value.to_string()),
        }
    }
}

fn same(name: &str, a: &Value, b: &Value) -> bool {
    match (a.as_str(), b.as_str()) {
        // Git abbreviates a commit to a length that depends on the clone.
        (Some(a), Some(b)) if name == "build_commit" && a.len().min(b.len()) >= 7 => {
            a.starts_with(b) || b.starts_with(a)
        }
        _ => a == b || number(a).is_some_and(|a| Some(a) == number(b)),
    }
}

/// A number, quoted or not. Tools that rewrite JSON may quote its numbers.
fn number(value: &Value) -> Option<f64> {
    value
        .as_f64()
        .or_else(|| value.as_str()?.trim().parse().ok())
}

/// Tokens a second, from the best source that the test has.
fn speeds(fields: &Map<String, Value>, tokens: f64) -> Option<Vec<f64>> {
    let field = |name| fields.get(name).filter(|value| !value.is_null());
    let list = |value: &Value| Option::<Vec<_>>::from_iter(value.as_array()?.iter().map(number));
    let speeds = match (field("samples_ts"), field("samples_ns")) {
        (Some(speeds), _) => list(speeds)?,
        (None, Some(times)) => list(times)?.iter().map(|ns| tokens * 1e9 / ns).collect(),
        (None, None) => vec![number(field("avg_ts")?)?],
    };
    let is_sound = |speed: &f64| speed.is_normal() && *speed > 0.0;
    (!speeds.is_empty() && speeds.iter().all(is_sound)).then_some(speeds)
}

/// The tests among whatever else was saved: an array's brackets, log lines, a shell's prompt.
fn objects(text: &str) -> Result<Vec<Map<String, Value>>, String> {
    let (mut tests, mut rest) = (Vec::new(), text);
    let mut skipped = String::new();
    while let Some(start) = rest.find('{') {
        skipped.push_str(&rest[..start]);
        rest = &rest[start..];
        let mut stream = serde_json::Deserializer::from_str(rest).into_iter::<Map<String, Value>>();
        let length = match stream.next() {
            Some(Ok(fields)) if fields.contains_key("n_gen") || fields.contains_key("n_prompt") => {
                tests.push(fields);
                stream.byte_offset()
            }
            _ => 1,
        };
        rest = &rest[length..];
    }
    // Leaving out a broken test in silence would pass a comparison that was never made.
    skipped.push_str(rest);
    if skipped.contains("\"build_commit\"") || skipped.contains("\"n_gen\"") {
        return Err("has a test that is cut short, or is not valid JSON".into());
    }
    Ok(tests)
}

/// Decodes a file. PowerShell saves UTF-16. All that matters is ASCII, so a path in another encoding
/// does no harm.
fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn test(prompt: u32, generated: u32, speeds: &[f64]) -> Value {
        json!({
            "build_commit": "0123abcd", "cpu_info": "a {CPU}", "n_threads": 4,
            "n_prompt": prompt, "n_gen": generated, "samples_ts": speeds,
        })
    }

    fn native() -> Value {
        json!([
            test(512, 0, &[400.0, 500.0, 510.0]),
            test(0, 128, &[49.0, 50.0, 70.0])
        ])
    }

    fn vm() -> Value {
        json!([
            test(0, 128, &[10.0, 40.0, 41.0]),
            test(512, 0, &[440.0, 460.0])
        ])
    }

    fn against_native(bytes: impl AsRef<[u8]>) -> Result<Speeds, String> {
        let native = Results::parse(&native().to_string())?;
        compare_results(&native, &Results::parse(&decode(bytes.as_ref()))?)
            .map_err(|error| error.to_string())
    }

    fn shares(bytes: impl AsRef<[u8]>) -> [Option<f64>; 2] {
        let speeds = against_native(bytes).unwrap();
        [speeds.decode, speeds.prompt].map(|speed| speed?.share)
    }

    #[test]
    fn shares_are_of_medians_however_the_file_was_saved() {
        let pretty = format!("{:#}", vm());
        let utf16 = |text: &str, order: fn(u16) -> [u8; 2]| -> Vec<u8> {
            text.encode_utf16().flat_map(order).collect()
        };
        let files = [
            pretty.clone().into_bytes(),
            format!("\u{feff}{}", pretty.replace('\n', "\r\n")).into(),
            utf16(&format!("\u{feff}{pretty}"), u16::to_le_bytes),
            utf16(&format!("\u{feff}{pretty}"), u16::to_be_bytes),
            format!(
                "load: {{ok}} [1/2]\n{}\nwarming {{\n{}\nbuild: 1\n",
                vm()[0],
                vm()[1]
            )
            .into(),
            format!("{{\"results\": {}, \"again\": {}}}", vm(), vm()).into(),
            pretty
                .replace("128", "\"128\"")
                .replace("0123abcd", "0123abcdef")
                .into(),
        ];
        for file in files {
            assert_eq!(shares(file), [Some(0.8), Some(0.9)]);
        }
    }

    #[test]
    fn unlike_runs_are_refused_by_field() {
        for (field, value, words) in [
            (
                "n_threads",
                json!(8),
                "n_threads is 4 for native and 8 for the VM",
            ),
            ("n_gen", json!(64), "n_gen is 128 for native and 64"),
            ("build_commit", json!("0123abce"), "build_commit is"),
            (
                "novelty",
                json!(true),
                "novelty is missing for native and true",
            ),
        ] {
            let mut vm = vm();
            vm[0][field] = value;
            assert!(against_native(vm.to_string()).unwrap_err().contains(words));
        }
    }

    #[test]
    fn repeated_runs_are_pooled_and_sweeps_refused() {
        let runs =
            |generated| json!([test(0, 128, &[20.0]), test(0, generated, &[30.0])]).to_string();
        assert_eq!(shares(runs(128)), [Some(0.5), None]);
        assert!(
            against_native(runs(64))
                .unwrap_err()
                .contains("differ in n_gen")
        );
    }

    #[test]
    fn broken_files_are_refused() {
        let whole = vm().to_string();
        for (text, words) in [
            ("| model | t/s |", "holds no"),
            (&whole[..whole.len() - 9], "cut short"),
            (&whole.replace("40.0,", "0,"), "positive numbers"),
        ] {
            assert!(against_native(text).unwrap_err().contains(words), "{text}");
        }
    }
}
