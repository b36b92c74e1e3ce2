//! Text in the encodings that editors and spreadsheets save.

use super::newlines;
use crate::{Fault, Problem, excerpt};

/// Windows-1252 from 0x80 to 0x9f, with NUL where it has nothing. The rest is Latin-1.
const WINDOWS_1252: &str = "€\0‚ƒ„…†‡ˆ‰Š‹Œ\0Ž\0\0‘’“”•–—˜™š›œ\0žŸ";

/// Western text has no more accented letters in a row. Cyrillic or Chinese has little else.
const MAX_ACCENTS_IN_A_ROW: usize = 3;

/// What the file is, if it is something that people pick in place of their CSV.
pub fn other_kind(bytes: &[u8]) -> Option<&'static str> {
    let kinds: [(&[u8], _); 6] = [
        (
            b"PK\x03\x04",
            "a workbook (.xlsx, .ods or .numbers) or a zip",
        ),
        (b"\xd0\xcf\x11\xe0", "an Excel workbook (.xls)"),
        (b"\x1f\x8b", "compressed with gzip"),
        (b"PAR1", "a Parquet file"),
        (b"GGUF", "a model, which goes after the cases"),
        (b"{\\rtf", "an RTF document"),
    ];
    let found = kinds.iter().find(|(magic, _)| bytes.starts_with(magic));
    found.map(|&(_, kind)| kind)
}

/// The text, in which every line ends with `\n`, and a note if its encoding had to be assumed.
pub fn decode(bytes: &[u8]) -> Result<(String, Option<String>), Problem> {
    let (text, note) = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => (utf16(bytes, u16::from_le_bytes)?, None),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => (utf16(bytes, u16::from_be_bytes)?, None),
        _ => match str::from_utf8(bytes) {
            Ok(text) => (text.into(), None),
            Err(error) => windows_1252(bytes, error.valid_up_to())?,
        },
    };
    // Files that were joined have a mark at each seam, and DOS ended a file with Ctrl-Z.
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\x1a');
    let text = unix_lines(text).replace("\n\u{feff}", "\n") + "\n";
    match text.find('\0') {
        Some(at) => Err(Fault::Nul.at(line_after(&text.as_bytes()[..at]))),
        None => Ok((text, note)),
    }
}

/// Python's csv module writes CR CR LF on Windows, unless it is told not to.
fn unix_lines(text: &str) -> String {
    let text = text.replace("\r\r\n", "\n");
    text.replace("\r\n", "\n").replace('\r', "\n")
}

fn line_after(bytes: &[u8]) -> usize {
    newlines(unix_lines(&String::from_utf8_lossy(bytes)).as_bytes()) + 1
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Problem> {
    let (pairs, odd) = bytes.as_chunks();
    let units = char::decode_utf16(pairs.iter().copied().map(unit));
    let text: String = units.map(|unit| unit.unwrap_or('\0')).collect();
    if odd.is_empty() {
        Ok(text)
    } else {
        Err(Fault::Encoding("whole UTF-16").at(line_after(text.as_bytes())))
    }
}

/// Excel's plain "CSV" in the West. The byte at `first` is the first that UTF-8 does not allow.
fn windows_1252(bytes: &[u8], first: usize) -> Result<(String, Option<String>), Problem> {
    let line = line_after(&bytes[..first]);
    let letter = |&byte: &u8| match byte {
        0x80..0xa0 => (WINDOWS_1252.chars().nth(usize::from(byte - 0x80))).unwrap_or('\0'),
        _ => char::from(byte),
    };
    let text: String = bytes.iter().map(letter).collect();
    let is_foreign = (text.split(|c: char| c.is_ascii() || !c.is_alphabetic()))
        .any(|run| run.chars().count() > MAX_ACCENTS_IN_A_ROW);
    let has_utf8 = bytes.utf8_chunks().any(|chunk| !chunk.valid().is_ascii());
    if has_utf8 && !is_foreign {
        return Err(Fault::MixedEncodings.at(line));
    }
    if is_foreign || text.contains('\0') {
        return Err(Fault::Encoding("UTF-8, UTF-16 or Windows-1252").at(line));
    }
    // Other code pages would decode too. The user can tell by one word.
    let mut words = text.split(|c: char| c.is_ascii() && !c.is_alphanumeric());
    let word = excerpt(words.find(|word| !word.is_ascii()).unwrap_or_default());
    let note =
        format!("read as Windows-1252; if line {line} should not say {word}, save it as UTF-8");
    Ok((text, Some(note)))
}
