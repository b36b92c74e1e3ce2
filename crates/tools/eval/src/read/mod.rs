//! From a file's bytes to its cases.
//!
//! The bytes become `text`. The text is read as `json` or a `table`, by its content and never by
//! its name. Both hand each case's `field`s to one `builder`, so that the formats mean the same.

mod builder;
mod calls;
mod cell;
mod chat;
mod field;
mod json;
mod rows;
mod table;
mod text;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use builder::Builder;

use crate::{Case, Error, MAX_FILE_BYTES};

#[derive(Debug)]
pub struct Suite {
    /// The cases, in the file's order. There is at least one.
    pub cases: Vec<Case>,
    /// What was skipped or assumed, for the user to see.
    pub notes: Vec<String>,
    /// The cells that a spreadsheet may have rewritten: the first of each kind, with its line.
    pub warnings: Vec<String>,
}

impl Suite {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        // A pipe has no length to ask for.
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|cause| Error::Unreadable {
                path: path.into(),
                cause,
            })?;
        Self::parse(path, &bytes)
    }

    /// Parses a file's bytes. `path` is only for messages.
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self, Error> {
        let path = path.into();
        if let Some(kind) = text::non_text_format(bytes) {
            return Err(Error::NotText { path, kind });
        }
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(Error::TooLarge(path));
        }
        let mut builder = Builder::default();
        let read = text::decode(bytes).and_then(|text| {
            if json::is_json(&text) {
                json::read(&text, &mut builder)
            } else {
                table::read(&text, &mut builder)
            }
        });
        match builder.finish(read.err()) {
            Ok(suite) if suite.cases.is_empty() => Err(Error::Empty(path)),
            Ok(suite) => Ok(suite),
            Err(problems) => Err(Error::Lines { path, problems }),
        }
    }
}

fn newlines(text: &[u8]) -> usize {
    text.iter().filter(|&&byte| byte == b'\n').count()
}
