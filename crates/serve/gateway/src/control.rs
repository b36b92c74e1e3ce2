//! The routes that manage VMs, behind `ps`, `stop`, `logs` and `vm`. They take the owner's socket or an
//! admin key.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::JsonRejection;
use axum::extract::{Path, Query, Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use axum::routing::{delete, get, post};
use axum::{Extension, Json, Router};
use fleet::{Cause, Error, Outcome, Status, Vm, VmCommand};
use futures_util::stream;
use home::Destination;
use keys::Caller;
use serde::Deserialize;
use vmm::blocking;

use crate::access;
use crate::failure::Failure;
use crate::gate::Peer;
use crate::state::GatewayState;
use crate::text::quoted;

pub fn routes() -> Router<Arc<GatewayState>> {
    Router::new()
        .route("/control/default", get(default))
        .route("/control/named", get(named))
        .route("/control/orders/{name}", post(command))
        .route("/control/pressure", get(pressure))
        .route("/control/revoked", delete(drop_revoked))
        .route("/control/vms", get(list))
        .route("/control/vms/{name}", post(start).delete(stop))
        .route("/control/vms/{name}/log", get(log))
        .route_layer(from_fn(admins_only))
}

async fn admins_only(
    Extension(caller): Extension<Caller>,
    request: Request,
    next: Next,
) -> Result<Response, Failure> {
    if !caller.is_admin() {
        return Err(Failure::forbidden(
            "managing VMs takes an admin key; make one with `nearmetal key add NAME --admin`",
        ));
    }
    Ok(next.run(request).await)
}

async fn default(State(state): State<Arc<GatewayState>>) -> Json<Option<String>> {
    Json(access::default(&state))
}

/// The models that `serve` was given, each as a pair of the VM's name and the model's name.
async fn named(State(state): State<Arc<GatewayState>>) -> Json<Vec<(String, String)>> {
    let models = state.fleet.catalog.given_models().into_iter();
    Json(models.map(|name| (name.clone(), name)).collect())
}

async fn pressure(State(state): State<Arc<GatewayState>>) -> Json<Option<String>> {
    Json(blocking(move || state.fleet.pressure().map(|sign| sign.to_string())).await)
}

/// Drops the prompts of the keys that have been revoked.
async fn drop_revoked(State(state): State<Arc<GatewayState>>) -> Result<(), Failure> {
    let dropped = blocking(move || state.fleet.drop_revoked_prompts()).await;
    dropped.map_err(|error| Failure::new(StatusCode::CONFLICT, "order_failed", error))
}

async fn command(
    State(state): State<Arc<GatewayState>>,
    peer: Option<Extension<Peer>>,
    Path(name): Path<String>,
    command: Result<Json<VmCommand>, JsonRejection>,
) -> Result<Json<Outcome>, Failure> {
    let Json(command) = command.map_err(Failure::bad_request)?;
    if command.names_host_paths() && !matches!(peer, Some(Extension(Peer::Owner))) {
        return Err(Failure::forbidden(
            "a VM's record names files of the host, so only `nearmetal vm` there can write one",
        ));
    }
    let outcome = blocking(move || state.fleet.execute(&name, command)).await;
    outcome.map(Json).map_err(|error| match error {
        Error::Home(home::Error::UnknownVm(_)) | Error::UnknownTag { .. } => {
            Failure::new(StatusCode::NOT_FOUND, "vm_not_found", error)
        }
        Error::Home(home::Error::NameTaken { kind: "remote", .. }) => Failure::bad_request(error),
        _ => Failure::new(StatusCode::CONFLICT, "order_failed", error),
    })
}

async fn list(State(state): State<Arc<GatewayState>>) -> Json<Vec<Status>> {
    // A VM's processes cannot be listed while they are being started or killed.
    Json(blocking(move || state.fleet.statuses()).await)
}

async fn start(
    State(state): State<Arc<GatewayState>>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<Json<Status>, Failure> {
    let Destination::Vm(target) = access::find(&state, &caller, &name).await? else {
        return Err(Failure::bad_request(format!(
            "{name} is a remote, and has no VM"
        )));
    };
    let refused = |refusal| Failure::refused(target.name(), refusal).for_admin();
    let vm = Arc::clone(
        state
            .fleet
            .enqueue(&target, caller.tenant())
            .map_err(refused)?
            .vm(),
    );
    vm.ready().await.map_err(refused)?;
    Ok(Json(blocking(move || vm.status()).await))
}

async fn stop(
    State(state): State<Arc<GatewayState>>,
    Path(name): Path<String>,
) -> Result<(), Failure> {
    blocking(move || match state.fleet.stop(&name) {
        Ok(was_there) => was_there.then_some(()).ok_or_else(|| no_vm(&name)),
        Err(error) => Err(Failure::vm(&name, Cause::public(error.to_string()))),
    })
    .await
}

#[derive(Deserialize)]
struct LogOptions {
    #[serde(default)]
    follow: bool,
}

async fn log(
    State(state): State<Arc<GatewayState>>,
    Path(name): Path<String>,
    Query(options): Query<LogOptions>,
) -> Result<Body, Failure> {
    let vm = blocking(move || state.fleet.latest(&name).ok_or_else(|| no_vm(&name))).await?;
    if !options.follow {
        return Ok(vm.instance.log().since(0).0.into());
    }
    let more = |(vm, next): (Arc<Vm>, _)| async move {
        let log = vm.instance.log();
        let (text, next) = log.wait_for(next).await.then(|| log.since(next))?;
        Some((Ok::<_, Infallible>(text), (vm, next)))
    };
    Ok(Body::from_stream(stream::unfold((vm, 0), more)))
}

fn no_vm(name: &str) -> Failure {
    let name = quoted(name);
    let message = format!("no VM called {name} is running; `nearmetal ps` lists them");
    Failure::new(StatusCode::NOT_FOUND, "vm_not_found", message)
}
