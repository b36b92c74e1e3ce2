//! Converts a local folder of safetensors into the store. The folder is only read.

use std::fs;
use std::path::{Component, Path, PathBuf};

use files::{At, Lock};

use super::fetch::Fetched;
use super::{Quantize, Store, check_name, converted};
use crate::convert::{self, ConfigFiles, Conversion};
use crate::{Error, Model};

/// The limit on a config file, which is read into memory.
const MAX_CONFIG_BYTES: u64 = 64 << 20;

/// A folder that the user has named, as `PATH` or `PATH:TAG`.
pub(super) struct Folder {
    path: PathBuf,
    /// The tag in upper case.
    tag: Option<String>,
}

impl Folder {
    /// `None` unless `text` names a folder that has a checkpoint's `config.json`.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let tagged = text.rsplit_once(':').map(|(path, tag)| (path, Some(tag)));
        let mut readings = [(text, None)].into_iter().chain(tagged);
        let (path, tag) = readings
            .find(|(path, _)| !path.is_empty() && Path::new(path).join("config.json").is_file())?;
        Some(Self {
            path: path.into(),
            tag: tag.map(str::to_ascii_uppercase),
        })
    }

    fn conversion(&self, name: &str) -> Result<Conversion, convert::Error> {
        let configs = ConfigFiles::gather(|file| match self.file(file) {
            Some(path) if fs::metadata(&path).at("read", &path)?.len() > MAX_CONFIG_BYTES => {
                Err(convert::Error::invalid(file, "it is over 64 MiB"))
            }
            Some(path) => Ok(Some(fs::read(&path).at("read", &path)?)),
            None => Ok(None),
        })?;
        Conversion::new(name, self.tag.as_deref(), configs)
    }

    /// The path of a file in the folder, if it is there. A name from the shards' index cannot lead out.
    fn file(&self, name: &str) -> Option<PathBuf> {
        let mut parts = Path::new(name).components();
        let is_inside = parts.all(|part| matches!(part, Component::Normal(_)));
        Some(self.path.join(name)).filter(|path| is_inside && path.is_file())
    }
}

impl Store {
    pub(super) fn pull_folder(
        &self,
        folder: &Folder,
        as_name: Option<&str>,
        quantize: &Quantize<'_>,
    ) -> Result<Model, Error> {
        let source = folder.path.canonicalize().at("find", &folder.path)?;
        let (shown, own_name) = (folder.path.display().to_string(), name_of(&source));
        let name = match (as_name, &folder.tag) {
            (Some(name), _) => name.to_owned(),
            (None, Some(tag)) => format!("{own_name}:{tag}"),
            (None, None) => own_name.clone(),
        };
        let failure = |cause| Error::convert(&shown, cause);
        let conversion = folder.conversion(&own_name).map_err(failure)?;
        check_name(&name)?;
        if source.to_str().is_none() {
            return Err(Error::PathEncoding(source));
        }
        let (mut shards, mut bytes) = (Vec::new(), 0_u64);
        for shard in &conversion.shards {
            let missing = || failure(convert::Error::MissingFile(shard.clone()));
            let path = folder.file(shard).ok_or_else(missing)?;
            bytes = bytes.saturating_add(fs::metadata(&path).at("read", &path)?.len());
            shards.push((shard.clone(), path));
        }

        // A name has no slash, so it shares this lock and staging folder with no repository.
        let waiting_for = format!("another pull of {name}");
        let _lock = Lock::acquire(&self.layout.lock(&name), &waiting_for)?;
        if as_name.is_none() {
            self.claim_name(&name, &source)?;
        }
        files::check_space(
            self.layout.root(),
            conversion.disk_bytes(bytes).saturating_sub(bytes),
        )?;
        let staging = self.layout.staging(&name);
        let made = converted::make(&shown, &conversion, &shards, &staging, quantize);
        let model = made.and_then(|(path, work_dir)| {
            let fetched = Fetched::of_converted(&name, path, work_dir)?;
            let record = || {
                let mut record = fetched.move_to_blobs(&self.layout)?;
                record.source = Some(source);
                Ok(record)
            };
            self.publish(record, None)
        });
        files::remove(&staging)?;
        model
    }
}

/// A folder's own name, given its real path. A snapshot in Hugging Face's cache has its repository's.
fn name_of(path: &Path) -> String {
    let parts = Vec::from_iter(path.iter().map(|part| part.to_string_lossy()));
    match &parts[..] {
        [.., repository, snapshots, _]
            if snapshots == "snapshots" && repository.starts_with("models--") =>
        {
            repository.rsplit("--").next().unwrap_or_default().into()
        }
        parts => parts.last().map(|it| it.to_string()).unwrap_or_default(),
    }
}
