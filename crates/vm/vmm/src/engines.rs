//! Chooses the engine that a VM runs.

use std::path::Path;
use std::sync::Arc;

use control::Job;
use engine::{Engine, Programs};
use home::Home;

use crate::process::ProcessGroup;
use crate::{Error, worker};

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
