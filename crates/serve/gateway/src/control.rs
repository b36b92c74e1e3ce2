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
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use keys::Caller;
use machine::named::{Error as Named, Outcome, VmCommand};
use machine::{Status, Vm};
use serde::Deserialize;

use crate::blocking;
use crate::failure::Failure;
use crate::gate::Peer;
use crate::remote::Remotes;
use crate::server::Shared;
use crate::target::{self, Destination};
use crate::text::shown;

pub fn routes() -> Router<Arc<Shared>> {
    Router::new()
        .route("/control/default", get(default))
        .route("/control/named", get(named))
        .route("/control/orders/{name}", post(order))
        .route("/control/pressure", get(pressure))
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

async fn default(State(shared): State<Arc<Shared>>) -> Json<Option<String>> {
    Json(target::default(&shared))
}

async fn named(State(shared): State<Arc<Shared>>) -> Json<Vec<(String, String)>> {
    let targets = blocking(move || shared.fleet.given()).await.into_iter();
    let models = targets.filter(|target| target.record.is_none());
    Json(
        models
            .map(|target| (target.name().into(), target.model.name))
            .collect(),
    )
}

async fn pressure(State(shared): State<Arc<Shared>>) -> Json<Option<String>> {
    Json(blocking(move || shared.fleet.pressure()).await)
}

async fn order(
    State(shared): State<Arc<Shared>>,
    peer: Option<Extension<Peer>>,
    Path(name): Path<String>,
    order: Result<Json<VmCommand>, JsonRejection>,
) -> Result<Json<Outcome>, Failure> {
    let Json(order) = order.map_err(Failure::bad_request)?;
    if order.names_host_paths() && !matches!(peer, Some(Extension(Peer::Owner))) {
        return Err(Failure::forbidden(
            "a VM's record names files of the host, so only `nearmetal vm` there can write one",
        ));
    }
    let failure = |error: machine::Error| {
        let (status, code) = match error {
            machine::Error::Named(Named::Unknown(_) | Named::UnknownTag { .. }) => {
                (StatusCode::NOT_FOUND, "vm_not_found")
            }
            _ => (StatusCode::CONFLICT, "order_failed"),
        };
        Failure::new(status, code, error.to_string())
    };
    blocking(move || {
        if let VmCommand::Clone { to, .. } = &order {
            Remotes::new(&shared.home)
                .check_free(to)
                .map_err(Failure::bad_request)?;
        }
        shared
            .fleet
            .execute(&name, order)
            .map(Json)
            .map_err(failure)
    })
    .await
}

async fn list(State(shared): State<Arc<Shared>>) -> Json<Vec<Status>> {
    // A VM's processes cannot be listed while they are being started or killed.
    Json(blocking(move || shared.fleet.statuses()).await)
}

async fn start(
    State(shared): State<Arc<Shared>>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<Json<Option<Status>>, Failure> {
    let Destination::Vm(target) = target::find(&shared, &caller, &name).await? else {
        return Err(Failure::bad_request(format!(
            "{name} is a remote, and has no VM"
        )));
    };
    let refused = |refusal| Failure::refused(target.name(), refusal);
    let vm = Arc::clone(shared.fleet.lease(&target).map_err(refused)?.vm());
    vm.ready().await.map_err(refused)?;
    Ok(Json(vm.status()))
}

async fn stop(State(shared): State<Arc<Shared>>, Path(name): Path<String>) -> Result<(), Failure> {
    blocking(move || match shared.fleet.stop(&name) {
        Ok(was_there) => was_there.then_some(()).ok_or_else(|| no_vm(&name)),
        Err(error) => Err(Failure::vm(&name, &error.to_string())),
    })
    .await
}

#[derive(Deserialize)]
struct LogOptions {
    #[serde(default)]
    follow: bool,
}

async fn log(
    State(shared): State<Arc<Shared>>,
    Path(name): Path<String>,
    Query(options): Query<LogOptions>,
) -> Result<Body, Failure> {
    let vm = blocking(move || shared.fleet.vms(&name).pop().ok_or_else(|| no_vm(&name))).await?;
    if !options.follow {
        return Ok(vm.log().since(0).0.into());
    }
    Ok(Body::from_stream(futures_util::stream::unfold(
        (vm, 0),
        |(vm, next): (Arc<Vm>, _)| async move {
            let (text, next) = vm
                .log()
                .wait_for(next)
                .await
                .then(|| vm.log().since(next))?;
            Some((Ok::<_, Infallible>(text), (vm, next)))
        },
    )))
}

fn no_vm(name: &str) -> Failure {
    let name = shown(name);
    let message = format!("no VM called {name} is running; `nearmetal ps` lists them");
    Failure::new(StatusCode::NOT_FOUND, "vm_not_found", message)
}
