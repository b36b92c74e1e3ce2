//! Decodes a file of cases to text.

use crate::{Fault, Problem};

/// The file's format, if it is one that people pick by mistake in place of their CSV.
pub fn non_text_format(bytes: &[u8]) -> Option<&'static str> {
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

/// The text, in which every line ends with `\n`.
pub fn decode(bytes: &[u8]) -> Result<String, Problem> {
    let text = files::decode(bytes).map_err(|cause| Problem {
        line: cause.line,
        fault: Fault::Encoding(cause),
    })?;
    // Python's csv module writes CR CR LF on Windows, unless it is told not to.
    let text = text
        .replace("\r\r\n", "\n")
        .replace("\r\n", "\n")
        .replace('\r', "\n");
    // Files that were joined have a byte-order mark at each seam, and DOS ended a file with Ctrl-Z.
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\x1a');
    Ok(text.replace("\n\u{feff}", "\n") + "\n")
}
