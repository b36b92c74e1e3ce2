//! Jobs that need a jailed process, but no VM.

use std::path::Path;
use std::sync::Arc;

use control::Job;
use engine::{Engine, Programs};
use home::Home;
use models::Model;

use crate::process::ProcessGroup;
use crate::{Error, worker};

/// The quantiser's buffer size. Left to itself, it takes a whole tensor at once, which can be gigabytes.
const QUANTIZER_BUFFER_MIB: &str = "32";

/// The engine in `prebuilt` if its ABI is ours, or else the pinned one, built if need be.
pub fn engine(home: &Home, prebuilt: Option<&Path>) -> Result<Engine, Error> {
    let Some(dir) = prebuilt else {
        return Ok(Engine::pinned(&home.cache, Programs::Serving)?);
    };
    let engine = Engine::prebuilt(dir)?;
    let check = worker::command(&engine, |_| Job::CheckEngine {
        engine: engine.dir().into(),
    })?;
    Arc::<ProcessGroup>::default().run("engine probe", check)?;
    Ok(engine)
}

/// Stores `model`. The engine is waited for only if the model has to be quantised.
pub fn pull(
    home: &Home,
    model: &str,
    name: Option<&str>,
    prebuilt: Option<&Path>,
) -> Result<Model, Error> {
    let quantize = |from: &Path, to: &Path, kind: &str| {
        let engine = engine(home, prebuilt)?;
        let mut command = engine.command(engine::QUANTIZER);
        command
            .read(from)
            .write(to.parent().unwrap_or(to))
            .args(["--max-buffer-size", QUANTIZER_BUFFER_MIB])
            .args([from, to])
            .arg(kind);
        Arc::<ProcessGroup>::default().run("quantiser", command)
    };
    Ok(home.store.pull(model, name, &|from, to, kind| {
        quantize(from, to, kind).map_err(|error| error.to_string())
    })?)
}
