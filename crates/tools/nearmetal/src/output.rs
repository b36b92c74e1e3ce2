//! Data on stdout, as a table or as JSON.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use terminal::{one_line, printable_json};

use crate::{UsageError, usage_error};

#[derive(Debug, clap::Args)]
pub struct OutputFormat {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl OutputFormat {
    /// Prints `items` as JSON, or as a table with one row for each.
    pub fn list<T: Serialize, const N: usize>(
        &self,
        header: [&str; N],
        items: Vec<T>,
        row: impl Fn(T) -> [String; N],
    ) -> Result<()> {
        if self.json {
            return json(&items);
        }
        table(header, items.into_iter().map(row))
    }
}

/// Checks a report's path before a run that takes minutes.
pub fn check_destination(file: &Path, flag: &str) -> Result<(), UsageError> {
    let has_folder =
        std::path::absolute(file).is_ok_and(|it| it.parent().is_some_and(Path::is_dir));
    if !has_folder || file.is_dir() {
        let file = file.display();
        let cause = format!("cannot write {file}; give {flag} a file in a folder that exists");
        return Err(usage_error(cause));
    }
    Ok(())
}

pub fn write(bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(bytes.as_ref())?;
    Ok(out.flush()?)
}

pub fn line(text: impl Display) -> Result<()> {
    write(format!("{text}\n"))
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(printable_json(serde_json::to_string_pretty(value)?))
}

/// Prints a table. Cells may come from a model file, so they are cleaned.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let clean = |row: [String; N]| row.map(|cell| one_line(&cell).into_owned());
    let mut lines = vec![header.map(String::from)];
    lines.extend(rows.into_iter().map(clean));
    write(terminal::align(&lines, N))
}

/// A table's cell for a value that may be absent.
pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn yes_no(flag: bool) -> String {
    if flag { "yes" } else { "no" }.into()
}
