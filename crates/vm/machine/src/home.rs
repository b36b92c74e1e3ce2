//! This machine: its folders, its engine and its models.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use engine::{Cache, Engine, Programs};
use models::{Model, Store};

use crate::gpu::{Effort, Hardware};
use crate::group::ProcessGroup;
use crate::{DeviceKind, Error, Settings};
use control::Job;

/// Left to itself, the quantiser takes a whole tensor at once, which can be gigabytes.
const QUANTIZER_BUFFER_MIB: &str = "32";

#[derive(Clone, Debug)]
pub struct Home {
    pub dir: PathBuf,
    pub cache: Cache,
    pub store: Store,
}

impl Home {
    /// Both paths are absolute.
    pub fn new(dir: PathBuf, cache: PathBuf) -> Self {
        // On a Mac, later calls go by what the first one saw.
        drop(platform::program());
        Self {
            store: Store::new(&dir),
            dir,
            cache: Cache::new(cache),
        }
    }

    /// The engine in `prebuilt` if its ABI is ours, or else the pinned one, built if need be.
    pub fn engine(&self, prebuilt: Option<&Path>) -> Result<Engine, Error> {
        let Some(dir) = prebuilt else {
            return Ok(Engine::pinned(&self.cache, Programs::Serving)?);
        };
        let engine = Engine::prebuilt(dir)?;
        Arc::<ProcessGroup>::default().run(
            "engine probe",
            crate::worker::command(&engine, |_| Job::CheckEngine {
                engine: engine.dir().into(),
            })?,
        )?;
        Ok(engine)
    }

    /// Stores `model`. If it has to be quantised, that is when the engine is waited for.
    pub fn pull(
        &self,
        model: &str,
        name: Option<&str>,
        prebuilt: Option<&Path>,
    ) -> Result<Model, Error> {
        let quantize = |from: &Path, to: &Path, kind: &str| {
            let engine = self.engine(prebuilt)?;
            let mut command = engine.command(engine::QUANTIZER);
            command
                .read(from)
                .write(to.parent().unwrap_or(to))
                .args(["--max-buffer-size", QUANTIZER_BUFFER_MIB])
                .args([from, to])
                .arg(kind);
            Arc::<ProcessGroup>::default().run("quantiser", command)
        };
        Ok(self.store.pull(model, name, &|from, to, kind| {
            quantize(from, to, kind).map_err(|error| error.to_string())
        })?)
    }

    /// Gets all that `models` need to start. What is quick to refuse comes first; then the models
    /// are downloaded while the engine is built.
    pub fn prepare(&self, models: &[String], settings: &Settings) -> Result<Vec<Model>, Error> {
        settings.check()?;
        let found: Vec<_> = models
            .iter()
            .map(|model| self.store.find(model))
            .collect::<Result<_, _>>()?;
        settings.driver.driver().check_host(self, settings)?;
        let (home, prebuilt) = (self.clone(), settings.engine.clone());
        // Not scoped: a model that cannot be had is reported at once, not after the build.
        let build = std::thread::Builder::new().spawn(move || home.engine(prebuilt.as_deref()))?;
        let pull = |(model, found): (&String, Option<Model>)| {
            found.map_or_else(|| self.pull(model, None, settings.engine.as_deref()), Ok)
        };
        let models = models
            .iter()
            .zip(found)
            .map(pull)
            .collect::<Result<_, _>>()?;
        let engine = build
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        // A GPU that was asked for by name must be there before anything is served.
        if matches!(settings.device, DeviceKind::Cuda | DeviceKind::Metal) {
            Hardware::find(self, &engine, settings.device, Effort::Prepare)?;
        }
        Ok(models)
    }
}
