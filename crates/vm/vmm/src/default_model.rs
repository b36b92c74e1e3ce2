//! The model for a user who names none.

use home::{Home, Settings};

use crate::Error;
use crate::fit::Shortage;

/// The default model where it fits.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-1.7B-Instruct";
const SMALL_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

/// Chooses between the two default models, and says why if it takes the small one.
///
/// A stored one that can run is taken without the network, and nothing is downloaded in its place.
pub fn default_model(home: &Home, settings: &Settings) -> Result<&'static str, Error> {
    let stored = |name| home.store.get(name).ok().flatten();
    let objection = match stored(DEFAULT_MODEL) {
        Some(model) => Shortage::of_model(home, &model, settings)?.map(|it| it.to_string()),
        None if stored(SMALL_MODEL).is_some() => {
            tracing::info!(
                "Using {SMALL_MODEL}, which is stored. For better answers: nearmetal pull {DEFAULT_MODEL}"
            );
            return Ok(SMALL_MODEL);
        }
        None => objection_to_pull(home, settings)?,
    };
    let Some(objection) = objection else {
        return Ok(DEFAULT_MODEL);
    };
    tracing::info!("Using {SMALL_MODEL}, and not the better {DEFAULT_MODEL}: {objection}");
    Ok(SMALL_MODEL)
}

/// Why the larger model should not be pulled, if there is a reason.
fn objection_to_pull(home: &Home, settings: &Settings) -> Result<Option<String>, Error> {
    let preview = match home.store.preview(DEFAULT_MODEL) {
        Ok(preview) => preview,
        // A mirror may have only the small one. A passing fault must not settle the choice.
        Err(error) if error.is_refusal() => return Ok(Some(error.to_string())),
        Err(error) => return Err(error.into()),
    };
    let memory = Shortage::of_preview(home, &preview, settings).map(|it| it.to_string());
    let disk = || home.store.check_space_for(&preview).err();
    Ok(memory.or_else(|| disk().map(|error| error.to_string())))
}
