//! A benchmark's own command line: its models, and the parts to run.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::home::{BINARY, printed};

pub struct BenchArgs {
    /// The models, of which there is at least one.
    pub models: Vec<String>,
    /// The parts to run. Empty for all.
    parts: Vec<String>,
}

impl BenchArgs {
    /// Reads the arguments. Each is one of `parts`, or else a model, of which there may be `most`.
    pub fn read(usage: &str, most: usize, parts: &[&str]) -> Result<Self> {
        // Cargo adds that flag.
        let words = std::env::args().skip(1).filter(|word| word != "--bench");
        let (chosen, models): (Vec<String>, Vec<String>) =
            words.partition(|word| parts.contains(&word.as_str()));
        ensure!(
            (1..=most).contains(&models.len()),
            "call it as `{usage} [PART…]`, where the parts are {}",
            parts.join(", ")
        );
        Ok(Self {
            models,
            parts: chosen,
        })
    }

    pub fn wants(&self, part: &str) -> bool {
        self.parts.is_empty() || self.parts.iter().any(|chosen| chosen == part)
    }
}

/// The file of `model`, which is a path or a name in the user's own home.
pub fn locate(model: &str) -> Result<PathBuf> {
    // Cargo runs us in the package's folder, and only the shell's variable says where it was called.
    let path = Path::new(&std::env::var_os("PWD").unwrap_or_default()).join(model);
    if path.is_file() {
        return Ok(path);
    }
    let listed = printed(Command::new(BINARY).args(["ls", "--json"]))?;
    let stored: Vec<Value> = serde_json::from_slice(&listed)?;
    let is_it = |name: &str| {
        let repository = name.split(':').next().unwrap_or(name);
        name.eq_ignore_ascii_case(model) || repository.eq_ignore_ascii_case(model)
    };
    let found = stored
        .iter()
        .find(|row| row["name"].as_str().is_some_and(is_it));
    let path = found.and_then(|row| row["path"].as_str());
    path.map(PathBuf::from).with_context(|| {
        format!("{model} is no part, no file and no stored model; if it is a model, run `nearmetal pull {model}`")
    })
}
