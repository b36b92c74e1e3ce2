//! Models of a real shape with random weights, to measure a machine without a download.

#![forbid(unsafe_code)]

mod prune;
mod shape;
mod vocabulary;
mod weights;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use engine::Cache;
use files::{At, Error, Lock};
use models::gguf::{Header, Writer};
use parking_lot::Mutex;
use serde::Serialize;

pub use prune::prune;
pub use shape::ModelShape;
pub use vocabulary::WORDS;

use shape::Tensor;
use weights::Random;

/// The generator's version. It changes whenever a shape and a seed come to give other bytes.
const VERSION: u32 = 2;
const SEED: u64 = 1;
/// The rough size of the chunk that a thread generates and writes at once.
const CHUNK_BYTES: u64 = 4 << 20;

/// The identity of a generated file's contents, which serves in place of a hash.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Identity {
    pub shape: &'static str,
    pub seed: u64,
    pub version: u32,
}

impl ModelShape {
    pub fn identity(&self) -> Identity {
        Identity {
            shape: self.name,
            seed: SEED,
            version: VERSION,
        }
    }

    /// The model's file in the cache, which the first call generates.
    pub fn ensure(&self, cache: &Cache) -> Result<PathBuf, Error> {
        let dir = cache.path(format!("synthetic/v{VERSION}"));
        let path = dir.join(format!("synthetic-{}.gguf", self.name));
        let _lock = Lock::acquire(&path.with_extension("lock"), "the synthetic model")?;
        if Header::read(&path).is_ok() {
            return Ok(path);
        }
        let draft = path.with_extension("partial");
        for stale in [&path, &draft] {
            drop(fs::remove_file(stale));
        }
        files::check_space(&dir, self.tensors().iter().map(Tensor::bytes).sum())?;
        self.write(&draft)
            .inspect_err(|_| drop(fs::remove_file(&draft)))?;
        // Not synced first: that would take longer than all the rest, to protect random bytes.
        fs::rename(&draft, &path).at("create", &path)?;
        Ok(path)
    }

    fn write(&self, path: &Path) -> Result<(), Error> {
        let tensors = self.tensors();
        let specs: Vec<_> = tensors.iter().map(Tensor::spec).collect();
        let file = File::create(path).at("create", path)?;
        Writer::new(&file, &self.metadata(), &specs).at("write", path)?;

        // Each tensor's size is a multiple of the alignment, so they lie end to end.
        let start = file.metadata().at("read", path)?.len();
        let (mut chunks, mut offset) = (Vec::new(), start);
        for tensor in &tensors {
            let step = (CHUNK_BYTES / tensor.row_bytes()).max(1);
            for first in (0..tensor.rows.div_ceil(step)).map(|chunk| chunk * step) {
                let rows = first..tensor.rows.min(first + step);
                chunks.push((tensor, rows, offset + first * tensor.row_bytes()));
            }
            offset += tensor.bytes();
        }
        let label = format!("Generating a {} model", self.name);
        let task = terminal::Progress::bytes(label, offset - start);
        let work = Mutex::new((chunks.into_iter(), task));
        let next = |done: usize| {
            let (chunks, task) = &mut *work.lock();
            task.advance(done as u64);
            chunks.next()
        };
        let written = platform::on_threads(0..num_cpus::get(), |_| {
            let mut bytes = Vec::new();
            while let Some((tensor, rows, offset)) = next(bytes.len()) {
                // Seeded by its offset, so that the file is the same on any number of cores.
                let random = &mut Random::new(SEED, offset);
                weights::generate(tensor, rows, random, &mut bytes);
                file.write_all_at(&bytes, offset).at("write", path)?;
            }
            Ok(())
        });
        written.at("write", path)?.into_iter().collect()
    }
}
