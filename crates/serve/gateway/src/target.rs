//! What a request's `model` stands for, and whether its caller may use that.

use std::sync::Arc;

use axum::http::StatusCode;
use keys::Caller;
use machine::Target;

use crate::blocking;
use crate::failure::Failure;
use crate::remote::{Remote, Remotes};
use crate::server::Shared;
use crate::text::shown;

#[derive(Debug)]
pub enum Destination {
    Vm(Box<Target>),
    Remote(Remote),
}

impl Destination {
    pub fn name(&self) -> &str {
        match self {
            Self::Vm(target) => target.name(),
            Self::Remote(remote) => &remote.name,
        }
    }

    pub fn model(&self) -> &str {
        match self {
            Self::Vm(target) => &target.model.name,
            Self::Remote(remote) => &remote.model,
        }
    }
}

impl From<Target> for Destination {
    fn from(target: Target) -> Self {
        Self::Vm(Box::new(target))
    }
}

/// The name of the only target that `serve` was given.
pub fn default(shared: &Shared) -> Option<String> {
    match (&shared.fleet.given_names()[..], &shared.named_remotes[..]) {
        ([name], []) | ([], [name]) => Some(name.clone()),
        _ => None,
    }
}

/// `name` comes from the network: it never opens a path or starts a download.
pub async fn find(
    shared: &Arc<Shared>,
    caller: &Caller,
    name: &str,
) -> Result<Destination, Failure> {
    let named = shared.fleet.find_given(name);
    if let Some(target) = named.filter(|target| caller.may_use(target.name())) {
        return Ok(target.into());
    }
    let (shared, caller, name) = (Arc::clone(shared), caller.clone(), name.to_owned());
    blocking(move || {
        let not_found = |message| Failure::new(StatusCode::NOT_FOUND, "model_not_found", message);
        let word = shown(&name);
        let found = look_up(&shared, &name).map_err(|cause| {
            // The cause names paths of the host, which are not the caller's business.
            tracing::warn!("{cause}");
            not_found(format!(
                "the model {word} cannot be opened; the gateway's log says why"
            ))
        })?;
        let found = found.ok_or_else(|| {
            not_found(format!(
                "there is no model {word}; /v1/models lists them, and `nearmetal pull` adds one"
            ))
        })?;
        if !may_use(&shared, &caller, &found) {
            return Err(Failure::forbidden(format!(
                "this key may not use {word}; /v1/models lists what it may"
            )));
        }
        Ok(found)
    })
    .await
}

/// All that `caller` may use. It blocks.
pub fn list(shared: &Shared, caller: &Caller) -> Vec<Destination> {
    let remotes = Remotes::new(&shared.home).list().unwrap_or_else(|cause| {
        tracing::warn!("{cause}");
        Vec::new()
    });
    let mut targets = shared.fleet.targets();
    let is_hidden = |name: &str| {
        remotes
            .iter()
            .any(|remote| remote.name.eq_ignore_ascii_case(name))
    };
    targets.retain(|target| !is_hidden(target.name()));
    let all = targets.into_iter().map(Destination::from);
    all.chain(remotes.into_iter().map(Destination::Remote))
        .filter(|destination| may_use(shared, caller, destination))
        .collect()
}

/// The remote that the user has named for when `target` cannot answer, if `caller` may use it.
pub async fn fallback(
    shared: &Arc<Shared>,
    caller: &Caller,
    target: &Target,
) -> Option<Destination> {
    let own = target
        .record
        .as_ref()
        .and_then(|record| record.fallback.clone());
    if own.is_none() && shared.config.fallback.is_empty() {
        return None;
    }
    let (shared, caller, name) = (Arc::clone(shared), caller.clone(), target.name().to_owned());
    blocking(move || {
        let remote = own.or_else(|| {
            let mut pairs = shared.config.fallback.iter();
            let (_, remote) = pairs.find(|(word, _)| means(&shared, word, &name))?;
            Some(remote.get_ref().clone())
        })?;
        let remote = Remotes::new(&shared.home).get(&remote).ok()??;
        Some(Destination::Remote(remote)).filter(|remote| may_use(&shared, &caller, remote))
    })
    .await
}

fn look_up(shared: &Shared, name: &str) -> Result<Option<Destination>, crate::Error> {
    if let Some(target) = shared.fleet.find_given(name) {
        return Ok(Some(target.into()));
    }
    if let Some(remote) = Remotes::new(&shared.home).get(name)? {
        return Ok(Some(Destination::Remote(remote)));
    }
    Ok(shared.fleet.find(name)?.map(Destination::from))
}

/// A model has several names: `org/repo` and `org/repo:Q4_K_M`, for one.
fn means(shared: &Shared, word: &str, name: &str) -> bool {
    matches!(look_up(shared, word), Ok(Some(found)) if found.name() == name)
}

fn may_use(shared: &Shared, caller: &Caller, destination: &Destination) -> bool {
    let name = destination.name();
    caller.may_use(name) || (caller.targets().iter()).any(|word| means(shared, word, name))
}
