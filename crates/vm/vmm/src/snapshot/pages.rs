//! A guest's memory, without its empty pages: for each run of other pages, an offset, a length and the bytes.

use std::fs::File;
use std::io::{self, BufRead, Write};
use std::os::unix::fs::FileExt;

use wire::sparse;
use zerocopy::IntoBytes;

/// The chunk size, which is small enough to stay in the CPU's cache between its copies.
const CHUNK: usize = 256 << 10;

pub fn save(memory: &File, out: &mut dyn Write) -> io::Result<()> {
    let (mut chunk, size) = (vec![0; CHUNK], memory.metadata()?.len());
    for start in (0..size).step_by(CHUNK) {
        chunk.truncate((size - start).try_into().unwrap_or(CHUNK));
        memory.read_exact_at(&mut chunk, start)?;
        for run in sparse::runs(&chunk) {
            out.write_all([start + run.start as u64, run.len() as u64].as_bytes())?;
            out.write_all(&chunk[run])?;
        }
    }
    Ok(())
}

/// Loads pages into `memory`, which starts as zeros, and keeps its size.
pub fn load(from: &mut dyn BufRead, memory: &File) -> io::Result<()> {
    let size = memory.metadata()?.len();
    while !from.fill_buf()?.is_empty() {
        let mut head = [0u64; 2];
        from.read_exact(head.as_mut_bytes())?;
        let [mut offset, mut left] = head;
        if offset.saturating_add(left) > size {
            return Err(io::Error::other("it has pages outside the guest's memory"));
        }
        while left > 0 {
            let bytes = from.fill_buf()?;
            let count = bytes.len().min(left.try_into().unwrap_or(usize::MAX));
            if count == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            memory.write_all_at(&bytes[..count], offset)?;
            from.consume(count);
            (offset, left) = (offset + count as u64, left - count as u64);
        }
    }
    Ok(())
}
