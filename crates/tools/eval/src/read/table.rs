//! Cases as the rows of a table, under a header that names its columns.

use super::builder::{Builder, RawCase};
use super::cell::{self, Doubt};
use super::field::Field;
use super::rows::{Row, Rows};
use crate::{Fault, Problem};

const DELIMITERS: &[u8] = b",;\t|";
/// How many rows of titles may come before the header.
const MAX_TITLES: usize = 20;

struct Table<'a> {
    titles: Vec<Row>,
    header: Row,
    rows: Rows<'a>,
}

pub fn read(text: &str, builder: &mut Builder) -> Result<(), Problem> {
    let Some((first, first_text)) = (1..)
        .zip(text.lines())
        .find(|(_, line)| !line.trim().is_empty())
    else {
        return Ok(());
    };
    let declared = declared_delimiter(first_text);
    let delimiters = declared.as_ref().map_or(DELIMITERS, std::slice::from_ref);
    // The header tells the delimiter: prompts are too full of commas to be counted.
    let Table {
        titles,
        header,
        mut rows,
    } = (delimiters.iter().rev())
        .filter_map(|&delimiter| Table::find(text, delimiter))
        .max_by_key(|table| known(&table.header).count())
        .ok_or_else(|| no_header(text, first, declared.is_some()))?;

    let fields = Field::of_all(header.cells.iter().map(String::as_str))
        .map_err(|fault| fault.at(header.line))?;
    if !known(&header).any(Field::is_expectation) {
        let ignored = header
            .cells
            .iter()
            .filter(|name| Field::named(name).is_none());
        return Err(Fault::NoExpectation(ignored.cloned().collect()).at(header.line));
    }
    if titles.len() > usize::from(declared.is_some()) {
        let note = format!(
            "skipping what is above the header, which is line {}",
            header.line
        );
        builder.notes.push(note);
    }
    let mut skipped = (0, 0);
    while let Some(row) = rows.next()? {
        // Tables that were joined repeat their header, and one that was copied from a chat ends with a fence.
        if row.cells == header.cells || row.cells == ["```"] {
            continue;
        }
        match raw_case(&header, &fields, row.cells, rows.delimiter) {
            // Sheets are numbered further than they are filled, and have headings.
            Ok(raw_case) if raw_case.fields.is_empty() => skipped = (skipped.0 + 1, row.line),
            raw_case => builder.add(row.line, raw_case)?,
        }
    }
    if let (count @ 1.., last) = skipped {
        builder.notes.push(format!(
            "skipping rows with neither a prompt nor an expectation: {count}, the last at line {last}"
        ));
    }
    Ok(())
}

impl<'a> Table<'a> {
    fn find(text: &'a str, delimiter: u8) -> Option<Self> {
        let (mut rows, mut titles) = (Rows::new(text, delimiter), Vec::new());
        while titles.len() <= MAX_TITLES {
            let row = rows.next().ok()??;
            // A title may well be "Prompts" or "Messages", but a header has several columns.
            let asks = |name: &String| {
                let field = Field::named(name).or_else(|| Field::misspelt_as(name));
                matches!(field, Some(Field::Prompt | Field::Messages))
            };
            if known(&row).any(|field| field == Field::Prompt)
                || (row.cells.len() > 1
                    && known(&row).next().is_some()
                    && row.cells.iter().any(asks))
            {
                let header = row;
                return Some(Self {
                    titles,
                    header,
                    rows,
                });
            }
            titles.push(row);
        }
        None
    }
}

fn known(header: &Row) -> impl Iterator<Item = Field> {
    header.cells.iter().filter_map(|name| Field::named(name))
}

/// The delimiter that Excel's `sep=;` line declares.
fn declared_delimiter(line: &str) -> Option<u8> {
    let line = line.trim_matches([' ', '"']).to_ascii_lowercase();
    let &delimiter = line.strip_prefix("sep=")?.as_bytes().first()?;
    (delimiter == b'\t' || (delimiter.is_ascii_punctuation() && delimiter != b'"'))
        .then_some(delimiter)
}

fn no_header(text: &str, first: usize, is_declared: bool) -> Problem {
    let line = first + usize::from(is_declared);
    Fault::NoHeader(text.lines().nth(line - 1).unwrap_or_default().into()).at(line)
}

fn raw_case(
    header: &Row,
    fields: &[Option<Field>],
    cells: Vec<String>,
    delimiter: char,
) -> Result<RawCase, Fault> {
    let mut raw_case = RawCase::default();
    let filled = (cells.into_iter().enumerate()).filter(|(_, cell)| !cell.trim().is_empty());
    for (column, cell) in filled {
        match fields.get(column) {
            None => return Err(Fault::ExtraCell { cell, delimiter }),
            Some(&Some(field)) => {
                if let Some(doubt) = Doubt::of(field, &cell, delimiter) {
                    raw_case.doubts.push((doubt, doubt.explain(field, &cell)));
                }
                let value = cell::value(field, cell, delimiter)?;
                raw_case.fields.push((field, value));
            }
            // A data frame's index has no name.
            Some(None) if header.cells[column].is_empty() => {
                raw_case.ignored.push(format!("column {}", column + 1));
            }
            Some(None) => raw_case.ignored.push(header.cells[column].clone()),
        }
    }
    Ok(raw_case)
}
