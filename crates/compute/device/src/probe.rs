//! Finds a GPU's name, free memory and memory bandwidth.

use std::path::Path;
use std::rc::Rc;
use std::time::Instant;

use control::{GpuInfo, GpuLibrary};
use cuda::{Context, Image};

use crate::backend::Backend;
use crate::gpu::{Gpu, Stream};
use crate::{Error, Ggml};

/// The largest copy: far more than any GPU's caches hold.
const MAX_BYTES: usize = 1 << 30;
const ROUNDS: usize = 8;
const COPIES: u32 = 4;

/// `None` if `library` is a driver on which our kernels cannot run.
pub fn gpu(engine: &Path, library: &GpuLibrary, measure: bool) -> Result<Option<GpuInfo>, Error> {
    let (stream, device, image): (Rc<dyn Stream>, _, _) = match library {
        GpuLibrary::Ggml(path) => {
            let backend = Backend::gpu(Ggml::load(engine)?, path)?;
            let device = backend.name().to_string_lossy().into();
            (Rc::new(backend), device, None)
        }
        GpuLibrary::Driver { path, is_portable } => {
            let context = match Context::open(path) {
                // An old driver lacks some of the functions.
                Err(cuda::Error::Load(_)) => return Ok(None),
                opened => opened?,
            };
            let Some(image) = Image::choose(&context, *is_portable) else {
                return Ok(None);
            };
            (Rc::new(context), "CUDA0".into(), Some(image))
        }
    };
    let mut gpu = Gpu::new(Rc::clone(&stream))?;
    let memory = stream.memory();
    let len = usize::try_from(memory.free / 4).map_or(MAX_BYTES, |len| len.min(MAX_BYTES));
    Ok(Some(GpuInfo {
        name: stream.description(),
        device,
        instructions: image.map(|it| it.name.into()),
        free_bytes: memory.free,
        total_bytes: memory.total,
        bytes_per_s: measure.then(|| bandwidth(&mut gpu, len)).transpose()?,
    }))
}

/// The copy bandwidth, as the best of several rounds.
fn bandwidth(gpu: &mut Gpu, len: usize) -> Result<f64, Error> {
    let memory = gpu.allocate(2 * len).ok_or(Error::GpuFull)?;
    let (from, to) = (memory.span(0..len), memory.span(len..2 * len));
    let round = |_| {
        let start = Instant::now();
        (0..COPIES).for_each(|_| gpu.copy(from, to));
        gpu.finish();
        f64::from(2 * COPIES) * len as f64 / start.elapsed().as_secs_f64()
    };
    Ok((0..ROUNDS).map(round).fold(0.0, f64::max))
}
