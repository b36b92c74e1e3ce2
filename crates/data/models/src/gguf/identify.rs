//! Recognises the files that people mistake for a GGUF.

use super::ErrorKind;

/// Enough of a file's start to tell.
pub(super) const SAMPLE_BYTES: u64 = 512;

/// Says what a file is, given that it lacks the magic.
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
