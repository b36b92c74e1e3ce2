//! How fast this host reads its memory, which is what bounds decoding on a CPU.

use std::hint::black_box;
use std::io;
use std::time::Instant;

use serde::Serialize;

const PASSES: usize = 7;
const HUGE_PAGE: usize = 2 << 20;
const MIN_BYTES: u64 = 1 << 30;
/// The smallest buffer for a thread. Starting the thread takes no time to speak of beside reading it.
const MIN_BYTES_PER_THREAD: u64 = 128 << 20;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Probe {
    /// The best of 7 passes over 1 GiB or more, with a thread on each CPU. On a GPU it is the best of 8 copies of 1
    /// GiB, counting the bytes read and written.
    pub bytes_per_s: f64,
    /// How the host's memory was read. None of this applies to a GPU.
    pub instructions: Option<&'static str>,
    pub threads: Option<usize>,
    pub buffer_bytes: Option<usize>,
}

/// The data that one iteration of a kernel's loop reads: enough for several loads to be in flight.
#[derive(Clone, Copy)]
#[repr(C, align(256))]
struct Block([u64; 32]);

/// A read kernel. It returns the exclusive or of all words, so that no load can be left out.
type Kernel = fn(&[Block]) -> u64;

/// Measures the read bandwidth: the best of several passes, with a thread on each CPU that we may use.
/// It takes at most a third of the `available` bytes of memory.
pub fn measure(available: Option<u64>) -> io::Result<Probe> {
    let threads = num_cpus::get();
    let wanted = MIN_BYTES
        .max(8 * platform::cpu_cache().unwrap_or(0))
        .max(MIN_BYTES_PER_THREAD * threads as u64);
    let bytes = wanted.min(available.map_or(wanted, |free| free / 3));
    measure_with(threads, usize::try_from(bytes).map_err(io::Error::other)?)
}

fn measure_with(threads: usize, bytes: usize) -> io::Result<Probe> {
    let (instructions, kernel) = kernels()[0];
    let blocks = (bytes / threads).max(HUGE_PAGE) / size_of::<Block>();
    let parts = platform::on_threads(0..threads, |_| filled(blocks))?;
    let parts = parts.into_iter().collect::<io::Result<Vec<_>>>()?;
    let buffer_bytes = blocks * size_of::<Block>() * threads;
    let mut bytes_per_s = 0.0_f64;
    for _ in 0..PASSES {
        let start = Instant::now();
        black_box(platform::on_threads(&parts, |part| {
            kernel(black_box(part))
        })?);
        bytes_per_s = bytes_per_s.max(buffer_bytes as f64 / start.elapsed().as_secs_f64());
    }
    Ok(Probe {
        bytes_per_s,
        instructions: Some(instructions),
        threads: Some(threads),
        buffer_bytes: Some(buffer_bytes),
    })
}

/// A buffer whose pages all differ. Unwritten pages are all one page, and equal pages may be merged.
fn filled(blocks: usize) -> io::Result<Vec<Block>> {
    let mut buffer = Vec::<Block>::new();
    buffer.try_reserve_exact(blocks)?;
    advise_huge_pages(buffer.spare_capacity_mut());
    let salt = buffer.as_ptr().addr();
    buffer.extend((0..blocks).map(|index| Block([(salt + index) as u64; 32])));
    Ok(buffer)
}

fn advise_huge_pages<T>(memory: &mut [T]) {
    let start = memory.as_mut_ptr().cast::<u8>();
    let skip = start.align_offset(HUGE_PAGE);
    let length = size_of_val(memory).saturating_sub(skip) / HUGE_PAGE * HUGE_PAGE;
    // A kernel that refuses leaves us small pages, as it does the engine.
    platform::prefer_huge_pages(start.wrapping_add(skip), length);
}

/// The kernels that this CPU can run, the widest first.
fn kernels() -> Vec<(&'static str, Kernel)> {
    let mut kernels: Vec<(_, Kernel)> = Vec::new();
    #[cfg(target_arch = "x86_64")]
    {
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the CPU has the feature.
            kernels.push(("AVX-512", |blocks| unsafe { x86::avx512(blocks) }));
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has the feature.
            kernels.push(("AVX2", |blocks| unsafe { x86::avx2(blocks) }));
        }
    }
    #[cfg(target_arch = "aarch64")]
    if std::arch::is_aarch64_feature_detected!("neon") {
        // SAFETY: the CPU has the feature.
        kernels.push(("NEON", |blocks| unsafe { neon(blocks) }));
    }
    kernels.push(("portable", portable));
    kernels
}

fn portable(blocks: &[Block]) -> u64 {
    blocks
        .iter()
        .flat_map(|block| block.0)
        .fold(0, |sum, word| sum ^ word)
}

/// A kernel's body, for one type of vector and its exclusive or.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! fold_vectors {
    ($blocks:ident, $vector:ty, $xor:ident) => {{
        type Vectors = [$vector; size_of::<Block>() / size_of::<$vector>()];
        // SAFETY: the sizes are equal, and any bits are a valid vector of integers.
        let load = |block: &Block| unsafe { std::mem::transmute::<Block, Vectors>(*block) };
        let mut sums = load(&Block([0; 32]));
        for block in $blocks {
            for (sum, vector) in sums.iter_mut().zip(load(block)) {
                *sum = $xor(*sum, vector);
            }
        }
        // SAFETY: the sizes are equal, and any bits are valid words.
        portable(&[unsafe { std::mem::transmute::<Vectors, Block>(sums) }])
    }};
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m256i, __m512i, _mm256_xor_si256, _mm512_xor_si512};

    use super::{Block, portable};

    #[target_feature(enable = "avx512f")]
    pub fn avx512(blocks: &[Block]) -> u64 {
        fold_vectors!(blocks, __m512i, _mm512_xor_si512)
    }

    #[target_feature(enable = "avx2")]
    pub fn avx2(blocks: &[Block]) -> u64 {
        fold_vectors!(blocks, __m256i, _mm256_xor_si256)
    }
}

#[cfg(target_arch = "aarch64")]
#[target_feature(enable = "neon")]
fn neon(blocks: &[Block]) -> u64 {
    use std::arch::aarch64::{uint64x2_t, veorq_u64};

    fold_vectors!(blocks, uint64x2_t, veorq_u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_reads_every_word() {
        for (name, kernel) in kernels() {
            for word in 0..3 * 32 {
                let mut blocks = [Block([0; 32]); 3];
                blocks[word / 32].0[word % 32] = 7;
                assert_eq!(kernel(&blocks), 7, "{name}, word {word}");
            }
        }
    }

    #[test]
    fn the_buffer_leaves_most_of_a_small_memory() {
        let threads = num_cpus::get();
        let probe = measure(Some((3 * threads * HUGE_PAGE) as u64)).unwrap();
        assert_eq!(probe.buffer_bytes, Some(threads * HUGE_PAGE));
    }

    #[test]
    fn the_buffer_is_shared_among_the_threads() {
        let probe = measure_with(2, 8 * HUGE_PAGE).unwrap();
        assert_eq!(
            (probe.threads, probe.buffer_bytes),
            (Some(2), Some(8 * HUGE_PAGE))
        );
        assert!(probe.bytes_per_s.is_normal());
    }
}
