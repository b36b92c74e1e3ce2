//! Recognises the files that people mistake for a GGUF.

use super::Problem;

/// Enough of a file's start to tell.
pub(super) const SAMPLE_BYTES: u64 = 512;

/// Says what a file is, given that it lacks the magic.
pub(super) fn impostor(start: &[u8]) -> Problem {
    let text = String::from_utf8_lossy(start).to_ascii_lowercase();
    let text = text.trim_start_matches('\u{feff}').trim_start();
    if start.is_empty() {
        Problem::Empty
    } else if text.starts_with("version https://git-lfs") {
        Problem::LfsPointer
    } else if text.starts_with('<') && text.contains("html") {
        Problem::Html
    } else if matches!(start, [_, _, _, _, 0, 0, 0, 0, b'{', ..]) {
        // A 64-bit length, then JSON.
        Problem::Safetensors
    } else {
        Problem::NotGguf
    }
}
