//! The model as the device sees it: its shards, and a repacked copy of each from the cache.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use control::{Attachment, Job, Kernels, PACK_LAYOUT, PACK_MAGIC, TensorLocation};
use engine::{Cache, CacheKey, Engine};
use files::{At, WatchedFile};
use models::gguf::Header;
use strum::VariantArray;

use crate::Error;
use crate::launch::Launch;

/// The folder of the cache that has a folder of [`versions`] for each file and engine.
pub const PACKS: &str = "packs";

/// An entry's files: the pack, and the checksums of the shard and of the pack.
const WEIGHTS: &str = "weights";
const CHECKSUMS: &str = "checksums";

/// The device's files: each shard, with a pack if the CPU multiplies.
pub(crate) fn attachments(
    launch: &Launch<'_>,
    packed_for: Option<Kernels>,
) -> Result<Vec<Attachment>, Error> {
    let mut attachments = Vec::new();
    for shard in launch.shards() {
        let kernels = packed_for.filter(|_| launch.settings.repacks());
        attachments.push(Attachment {
            path: shard.into(),
            pack: kernels.map(|it| repacked(launch, shard, it)).transpose()?,
        });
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
        .bytes(PACK_MAGIC)
        // An entry that was made without this file is another entry, and not a damaged one.
        .bytes(CHECKSUMS);
    Ok(versions(cache, engine, shard).join(version.name()))
}

/// The pack of a shard, which is made if it is absent or damaged. The launch then holds and watches it.
fn repacked(launch: &Launch<'_>, shard: &Path, kernels: Kernels) -> Result<PathBuf, Error> {
    launch.home.link_from_cache()?;
    let entry = pack(&launch.home.cache, launch.engine, shard, kernels)?;
    let open = || {
        let make = |dir: &Path| repack(launch, shard, kernels, dir);
        let lock = Cache::lock_entry(&entry, "another repacking of the model", make)?;
        Ok::<_, Error>(open_checked(launch, shard, &entry).map(|pack| (pack, lock)))
    };
    let mut opened = open()?;
    if opened.is_none() {
        let log = &launch.group.log;
        log.announce("The repacked weights fail their checksum, and are made again");
        Cache::discard(&entry, || open_checked(launch, shard, &entry).is_none())?;
        opened = open()?;
    }
    let (pack, lock) = opened.ok_or_else(|| Error::Unreliable(entry.clone()))?;
    launch.locks.lock().push(lock);
    launch.watchlist.add([pack]);
    Ok(entry.join(WEIGHTS))
}

/// The pack in `dir`, if it and the shard are as they were when it was made.
fn open_checked(launch: &Launch<'_>, shard: &Path, dir: &Path) -> Option<Arc<WatchedFile>> {
    let pack = WatchedFile::open(&dir.join(WEIGHTS)).ok()?;
    let recorded = fs::read_to_string(dir.join(CHECKSUMS)).ok()?;
    (recorded == checksums(launch, shard, &pack)).then_some(pack)
}

fn checksums(launch: &Launch<'_>, shard: &Path, pack: &WatchedFile) -> String {
    let shard = launch.watchlist.checksum_of(shard).unwrap_or_default();
    format!("{shard:08x} {:08x}\n", pack.checksum)
}

fn repack(launch: &Launch<'_>, shard: &Path, kernels: Kernels, dir: &Path) -> Result<(), Error> {
    let (cache, engine, model) = (&launch.home.cache, launch.engine, launch.model);
    // A file that has been overwritten would otherwise leave its old pack behind, every time.
    let current = packs(cache, engine, shard);
    Cache::sweep(&versions(cache, engine, shard), "pack", |it| {
        current.iter().any(|entry| entry == it)
    })?;

    if shard == model.path {
        tracing::info!("Repacking {} for this CPU, once", model.name);
    }
    let out = File::create(dir.join(WEIGHTS)).at("create a file in", dir)?;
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
    launch.group.run("packer", command)?;
    launch.watchlist.check_start()?;
    let checksums = checksums(launch, shard, &*WatchedFile::open(&dir.join(WEIGHTS))?);
    Ok(fs::write(dir.join(CHECKSUMS), checksums).at("create a file in", dir)?)
}
