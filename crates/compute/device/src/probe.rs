//! Finds a GPU's name, free memory and memory bandwidth.

use std::path::Path;
use std::rc::Rc;
use std::time::Instant;

use control::GpuInfo;

use crate::backend::Backend;
use crate::gpu::{Gpu, GpuMemory};
use crate::{Error, Ggml};

/// The largest copy: far more than any GPU's caches hold.
const MAX_BYTES: usize = 1 << 30;
const ROUNDS: usize = 8;
const COPIES: u32 = 4;

pub fn gpu(engine: &Path, library: &Path, measure: bool) -> Result<GpuInfo, Error> {
    let backend = Rc::new(Backend::gpu(Ggml::load(engine)?, library)?);
    let mut gpu = Gpu::new(Rc::clone(&backend))?;
    let memory = backend.memory();
    let len = usize::try_from(memory.free / 4).map_or(MAX_BYTES, |len| len.min(MAX_BYTES));
    Ok(GpuInfo {
        name: backend.description().to_string_lossy().into(),
        device: backend.name().to_string_lossy().into(),
        free_bytes: memory.free,
        total_bytes: memory.total,
        bytes_per_s: measure.then(|| bandwidth(&mut gpu, len)).transpose()?,
    })
}

/// The copy bandwidth, as the best of several rounds.
fn bandwidth(gpu: &mut Gpu, len: usize) -> Result<f64, Error> {
    let memory = GpuMemory::new(&gpu.backend, 2 * len).ok_or(Error::GpuFull)?;
    let (from, to) = (memory.span(0..len), memory.span(len..2 * len));
    let round = |_| {
        let start = Instant::now();
        (0..COPIES).for_each(|_| gpu.copy(from, to));
        gpu.finish();
        f64::from(2 * COPIES) * len as f64 / start.elapsed().as_secs_f64()
    };
    Ok((0..ROUNDS).map(round).fold(0.0, f64::max))
}
