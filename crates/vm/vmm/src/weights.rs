//! The model as the device sees it: its shards, and a repacked copy of each from the cache.

use std::fs::File;
use std::path::{Path, PathBuf};

use control::{Attachment, Job, Kernels, PACK_LAYOUT, PACK_MAGIC, TensorLocation};
use engine::{Cache, CacheKey, Engine};
use files::{At, Lock};
use models::gguf::Header;
use strum::VariantArray;

use crate::Error;
use crate::launch::Launch;

/// The folder of the cache that has a folder of [`versions`] for each file and engine.
pub const PACKS: &str = "packs";

/// The device's files: each shard, with a pack if the CPU multiplies.
pub(crate) fn attachments(
    launch: &Launch<'_>,
    packed_for: Option<Kernels>,
) -> Result<Vec<Attachment>, Error> {
    let mut attachments = Vec::new();
    for path in launch.model.shards.iter().cloned() {
        let mut pack = None;
        if let Some(kernels) = packed_for.filter(|_| launch.settings.repacks()) {
            let (file, lock) = repacked(launch, &path, kernels)?;
            pack = Some(file);
            launch.locks.lock().push(lock);
        }
        attachments.push(Attachment { path, pack });
    }
    Ok(attachments)
}

/// The folder of the packs of every file that has been at `shard`.
pub fn versions(cache: &Cache, engine: &Engine, shard: &Path) -> PathBuf {
    let key = CacheKey::default()
        .bytes(shard.as_os_str().as_encoded_bytes())
        .bytes(engine.dir().as_os_str().as_encoded_bytes());
    cache.path(PACKS).join(key.name())
}

/// The cache entries of the file that is at `shard` now, one for each kind of kernels. Empty if the
/// file cannot be read.
pub fn packs(cache: &Cache, engine: &Engine, shard: &Path) -> Vec<PathBuf> {
    let entry = |&kernels| pack(cache, engine, shard, kernels).ok();
    Kernels::VARIANTS.iter().filter_map(entry).collect()
}

fn pack(cache: &Cache, engine: &Engine, shard: &Path, kernels: Kernels) -> Result<PathBuf, Error> {
    let version = engine
        .key()?
        .file(shard)?
        .bytes(engine::cpu_flags())
        .bytes(kernels.into_str())
        .bytes(PACK_LAYOUT.to_le_bytes())
        .bytes(PACK_MAGIC);
    Ok(versions(cache, engine, shard).join(version.name()))
}

fn repacked(launch: &Launch<'_>, shard: &Path, kernels: Kernels) -> Result<(PathBuf, Lock), Error> {
    const FILE: &str = "weights";
    let (home, engine, model) = (launch.home, launch.engine, launch.model);
    home.link_from_cache()?;
    let entry = pack(&home.cache, engine, shard, kernels)?;
    let lock = Cache::lock_entry(&entry, "another repacking of the model", |dir| {
        // A file that has been overwritten would otherwise leave its old pack behind, every time.
        let current = packs(&home.cache, engine, shard);
        Cache::sweep(&versions(&home.cache, engine, shard), "pack", |it| {
            current.iter().any(|entry| entry == it)
        })?;

        if shard == model.path {
            tracing::info!("Repacking {} for this CPU, once", model.name);
        }
        let out = File::create(dir.join(FILE)).at("create a file in", dir)?;
        let tensors = Header::read(shard)?.tensors;
        let weights = tensors.into_iter().map(|t| TensorLocation {
            offset: t.offset,
            r#type: t.ggml_type,
            dims: t.dims,
        });
        let command = crate::worker::command(engine, |command| Job::Pack {
            engine: engine.dir().into(),
            model: shard.into(),
            weights: weights.collect(),
            kernels,
            out: command.read(shard).inherit(out.into()),
        })?;
        launch.group.run("packer", command)
    })?;
    Ok((entry.join(FILE), lock))
}
