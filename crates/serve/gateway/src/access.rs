//! Resolves a request's `model`, and checks that the caller may use the result.

use std::sync::Arc;

use axum::http::StatusCode;
use fleet::Catalog;
use home::{Destination, Remote, Remotes, Target};
use keys::Caller;
use vmm::blocking;

use crate::failure::Failure;
use crate::state::GatewayState;
use crate::text::quoted;

/// The name of the only target that `serve` was given.
pub fn default(state: &GatewayState) -> Option<String> {
    let given = state.fleet.catalog.given();
    given.first().filter(|_| given.len() == 1).cloned()
}

/// Finds what `name` stands for. The name comes from the network, so this never opens a path or starts
/// a download.
pub async fn find(
    state: &Arc<GatewayState>,
    caller: &Caller,
    name: &str,
) -> Result<Destination, Failure> {
    let own = state.fleet.catalog.resolve_own(name);
    if let Some(target) = own.filter(|target| caller.may_use(target.name())) {
        return Ok(target.into());
    }
    let (state, caller, name) = (Arc::clone(state), caller.clone(), name.to_owned());
    blocking(move || {
        let not_found = |message| Failure::new(StatusCode::NOT_FOUND, "model_not_found", message);
        let (catalog, word) = (&state.fleet.catalog, quoted(&name));
        match catalog.resolve(&name) {
            Ok(Some(found)) if may_use(catalog, &caller, &found) => Ok(found),
            Ok(Some(_)) => Err(Failure::forbidden(format!(
                "this key may not use {word}; /v1/models lists what it may"
            ))),
            Ok(None) => Err(not_found(format!(
                "there is no model {word}; /v1/models lists them, and `nearmetal pull` adds one"
            ))),
            Err(cause) => {
                // The cause names paths of the host, which are not the caller's business.
                tracing::warn!("{cause}");
                Err(not_found(format!(
                    "the model {word} cannot be opened; the gateway's log says why"
                )))
            }
        }
    })
    .await
}

/// The destinations that `caller` may use. This blocks.
pub fn list(state: &GatewayState, caller: &Caller) -> Vec<Destination> {
    let mut all = state.fleet.catalog.list();
    all.retain(|found| may_use(&state.fleet.catalog, caller, found));
    all
}

/// The remote that the user has named for when `target` cannot answer, if `caller` may use it.
pub async fn fallback(
    state: &Arc<GatewayState>,
    caller: &Caller,
    target: &Target,
) -> Option<Remote> {
    let own = target.record.as_ref().and_then(|it| it.fallback.clone());
    if own.is_none() && state.config.fallback.is_empty() {
        return None;
    }
    let (state, caller, name) = (Arc::clone(state), caller.clone(), target.name().to_owned());
    blocking(move || {
        let catalog = &state.fleet.catalog;
        let remote = own.or_else(|| {
            let mut pairs = state.config.fallback.iter();
            let (_, remote) = pairs.find(|(word, _)| resolves_to(catalog, word, &name))?;
            Some(remote.get_ref().clone())
        })?;
        let remote = Remotes::new(&catalog.home).get(&remote).ok()??;
        may_use(catalog, &caller, &Destination::Remote(remote.clone())).then_some(remote)
    })
    .await
}

/// Whether `word` resolves to `name`. A model has several names: `org/repo` and `org/repo:Q4_K_M`, for one.
fn resolves_to(catalog: &Catalog, word: &str, name: &str) -> bool {
    matches!(catalog.resolve(word), Ok(Some(found)) if found.name() == name)
}

fn may_use(catalog: &Catalog, caller: &Caller, destination: &Destination) -> bool {
    let name = destination.name();
    caller.may_use(name) || (caller.targets().iter()).any(|word| resolves_to(catalog, word, name))
}
