//! The rows of a table, each with its line.
//!
//! A CSV parser finds some reading of any text: an open quote swallows the rest of the file. So the
//! parser is fed a cell at a time, and each cell is compared with the text that it came from.

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use super::newlines;
use crate::{Fault, Problem};

#[derive(Debug)]
pub struct Row {
    pub line: usize,
    /// The cells, without trailing blank ones. There is at least one.
    pub cells: Vec<String>,
}

#[derive(Debug)]
pub struct Rows<'a> {
    pub delimiter: char,
    parser: Reader,
    rest: &'a str,
    line: usize,
}

impl<'a> Rows<'a> {
    /// The rows of `text`, which must end with a newline.
    pub fn new(text: &'a str, delimiter: u8) -> Self {
        Self {
            delimiter: delimiter.into(),
            parser: ReaderBuilder::new().delimiter(delimiter).build(),
            rest: text,
            line: 1,
        }
    }

    /// The next row that is not blank.
    pub fn next(&mut self) -> Result<Option<Row>, Problem> {
        loop {
            self.skip(&[' ', '\n']);
            if self.rest.is_empty() {
                return Ok(None);
            }
            let (line, mut cells) = (self.line, Vec::new());
            while !self.cell(&mut cells)? {}
            while cells.pop_if(|cell| cell.trim().is_empty()).is_some() {}
            if !cells.is_empty() {
                return Ok(Some(Row { line, cells }));
            }
        }
    }

    /// Adds a cell, and says whether that ends its row.
    fn cell(&mut self, cells: &mut Vec<String>) -> Result<bool, Problem> {
        // People type a space after a comma, and the parser would not see a quote behind it.
        self.skip(&[' ']);
        let (line, mut length, mut cell, mut buffer) = (self.line, 0, Vec::new(), [0; 256]);
        let ends_row = loop {
            let input = &self.rest.as_bytes()[length..];
            if input.is_empty() {
                return Err(Fault::OpenQuote.at(line));
            }
            let (result, read, written) = self.parser.read_field(input, &mut buffer);
            length += read;
            cell.extend_from_slice(&buffer[..written]);
            if let ReadFieldResult::Field { record_end } = result {
                break record_end;
            }
        };
        let cell = String::from_utf8_lossy(&cell);
        // The last byte is the delimiter or the newline.
        let written = self.take(length)[..length - 1].trim();
        let text = match written.strip_prefix('"') {
            None => written.into(),
            Some(quoted) => {
                let inside = quoted.strip_suffix('"');
                let text = inside.map(|inside| inside.replace("\"\"", "\""));
                text.filter(|text| text.trim_end() == cell.trim_end())
                    .ok_or(Fault::StrayQuote.at(line))?
            }
        };
        cells.push(text);
        Ok(ends_row)
    }

    fn skip(&mut self, filler: &[char]) {
        self.take(self.rest.len() - self.rest.trim_start_matches(filler).len());
    }

    fn take(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(length);
        self.line += newlines(taken.as_bytes());
        self.rest = rest;
        taken
    }
}
