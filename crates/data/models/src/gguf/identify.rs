//! Recognises the files that people mistake for a GGUF.

use super::ErrorKind;

/// The number of leading bytes needed to identify a file.
pub(super) const SAMPLE_BYTES: u64 = 512;

/// The error for a file without the GGUF magic, which names its real format if known.
pub(super) fn not_gguf(start: &[u8]) -> ErrorKind {
    let text = String::from_utf8_lossy(start).to_ascii_lowercase();
    let text = text.trim_start_matches('\u{feff}').trim_start();
    if start.is_empty() {
        ErrorKind::Empty
    } else if text.starts_with("version https://git-lfs") {
        ErrorKind::LfsPointer
    } else if text.starts_with('<') && text.contains("html") {
        ErrorKind::Html
    } else if matches!(start, [_, _, _, _, 0, 0, 0, 0, b'{', ..]) {
        // A 64-bit length, then JSON.
        ErrorKind::Safetensors
    } else {
        ErrorKind::NotGguf
    }
}
