//! A record as the flags that would be typed for it.

use home::{PinnedFile, Record, Settings};
use plan::units::show;
use serde_json::Value;

/// The settings that are set.
pub fn settings(settings: &Settings) -> Vec<String> {
    let flag = |(key, value): (&String, &Value)| {
        let flag = format!("--{}", key.replace('_', "-"));
        Some(match value {
            Value::Bool(true) => flag,
            Value::String(text) => format!("{flag} {text}"),
            Value::Number(n) if key.ends_with("memory") => format!("{flag} {}", show(n.as_u64()?)),
            Value::Number(n) if key.ends_with("limit") => format!("{flag} {}/s", show(n.as_u64()?)),
            Value::Number(n) => format!("{flag} {n}"),
            _ => return None,
        })
    };
    let all = serde_json::to_value(settings).unwrap_or_default();
    let own = all.as_object().into_iter().flatten().filter_map(flag);
    let passed = Some(&settings.flags).filter(|flags| !flags.is_empty());
    own.chain(passed.map(|flags| format!("-- {}", flags.join(" "))))
        .collect()
}

/// A name, with the start of the hash that tells it from other files of that name.
pub fn pinned(name: &str, sha256: &str) -> String {
    format!("{name} ({sha256:.12})")
}

/// The parts of the environment, each under its flag's name.
pub fn environment(record: &Record) -> [(&'static str, Option<String>); 4] {
    let environment = &record.environment;
    let file = |it: &PinnedFile| pinned(&it.name, &it.sha256);
    let draft = environment.draft.as_ref();
    [
        (
            "system",
            environment.system.as_ref().map(|it| format!("{it:?}")),
        ),
        ("template", environment.template.as_ref().map(file)),
        ("lora", environment.lora.as_ref().map(file)),
        (
            "draft",
            draft.map(|it| pinned(&it.model.name, &it.sha256.concat())),
        ),
    ]
}

/// The flags of `old` that `new` does not have.
pub fn replaced(old: &Record, new: &Record) -> Vec<String> {
    let all = |record: &Record| {
        let model = pinned(&record.model.name, &record.model_sha256.concat());
        let parts = [
            ("model", Some(model)),
            ("fallback", record.fallback.clone()),
        ]
        .into_iter();
        let parts = parts.chain(environment(record));
        let flags = parts.filter_map(|(name, value)| Some(format!("--{name} {}", value?)));
        Vec::from_iter(flags.chain(settings(&record.settings)))
    };
    let kept = all(new);
    let replaced = all(old).into_iter().filter(|flag| !kept.contains(flag));
    replaced.map(|flag| format!("`{flag}`")).collect()
}
