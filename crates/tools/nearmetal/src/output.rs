//! Data on stdout, as a table or as JSON.

use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;
use terminal::one_line;

use crate::WrongCall;

#[derive(Debug, clap::Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

/// Checks a report's path before a run that takes minutes.
pub fn check_destination(file: &Path, flag: &str) -> Result<(), WrongCall> {
    let folder = std::path::absolute(file)
        .ok()
        .and_then(|file| Some(file.parent()?.is_dir()));
    if folder != Some(true) || file.is_dir() {
        let file = file.display();
        return Err(WrongCall(format!(
            "cannot write {file}; give {flag} a file in a folder that exists"
        )));
    }
    Ok(())
}

pub fn write(bytes: &[u8]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(bytes)?;
    out.flush()
}

pub fn line(text: impl std::fmt::Display) -> io::Result<()> {
    write(format!("{text}\n").as_bytes())
}

pub fn json(value: &impl Serialize) -> io::Result<()> {
    line(serde_json::to_string_pretty(value)?)
}

/// Cells may come from a model file, so they are cleaned.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let clean = |row: [String; N]| row.map(|cell| one_line(&cell).into_owned());
    let rows: Vec<_> = [header.map(String::from)]
        .into_iter()
        .chain(rows.into_iter().map(clean))
        .collect();
    write(terminal::align(&rows, N).as_bytes())
}
