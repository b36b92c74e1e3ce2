//! A home that lasts for one run, with the user's cache, and the commands that run in it.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_nearmetal");
/// The name that every home gives the model that is measured.
pub const MODEL: &str = "model";

pub struct Home(TempDir);

impl Home {
    /// A home that has `model`. `config` is its `config.toml`.
    pub fn new(model: &Path, config: &str) -> Result<Self> {
        // The system's folder may be in memory, which would flatter snapshots.
        let home = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?);
        std::fs::write(home.0.path().join("config.toml"), config)?;
        home.add(model, MODEL)?;
        Ok(home)
    }

    /// Adds a copy of a model.
    pub fn add(&self, model: &Path, name: &str) -> Result<()> {
        printed(self.command("pull --as").arg(name).arg(model)).map(drop)
    }

    /// A command in this home. `words` have spaces between them, and none within.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(BINARY);
        command
            .env("NEARMETAL_HOME", self.0.path())
            .args(words.split_whitespace());
        command
    }

    pub fn run(&self, words: &str) -> Result<()> {
        printed(&mut self.command(words)).map(drop)
    }

    pub fn json(&self, words: &str) -> Result<Value> {
        let text = printed(self.command(words).arg("--json"))?;
        Ok(serde_json::from_slice(&text)?)
    }

    pub fn rows(&self, words: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.json(words)?)?)
    }

    /// The folder of the pinned engine.
    pub fn engine(&self) -> Result<PathBuf> {
        let path = printed(&mut self.command("internal engine"))?;
        Ok(String::from_utf8(path)?.trim_end().into())
    }

    /// A VM's row of `ps`.
    pub fn status(&self, vm: &str) -> Result<Value> {
        let row = self.rows("ps")?.into_iter().find(|row| row["name"] == vm);
        row.with_context(|| format!("`ps` does not list {vm}"))
    }

    /// Stops a named VM, and forgets it.
    pub fn remove(&self, vm: &str) -> Result<()> {
        self.run(&format!("stop {vm}"))?;
        self.run(&format!("vm rm {vm}"))
    }
}

impl Drop for Home {
    /// Removes the models, as that takes their repacked copies out of the user's cache.
    fn drop(&mut self) {
        drop(std::fs::remove_dir_all(self.0.path().join("vms")));
        for model in self.rows("ls").unwrap_or_default() {
            drop(self.run(&format!(
                "rm {}",
                model["name"].as_str().unwrap_or_default()
            )));
        }
    }
}

/// The stdout of a command that succeeds.
pub fn printed(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output()?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(output.stdout)
}

/// The number at the JSON pointer `pointer`. A figure that is missing must not pass for 0.
pub fn number(row: &Value, pointer: &str) -> Result<f64> {
    let number = row.pointer(pointer).and_then(Value::as_f64);
    number.with_context(|| format!("there is no number at {pointer} in {row}"))
}
