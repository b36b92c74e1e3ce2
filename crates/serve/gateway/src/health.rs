//! The routes for probes and load balancers, which need no key.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};
use vmm::blocking;

use crate::failure::Failure;
use crate::state::GatewayState;

pub fn routes() -> Router<Arc<GatewayState>> {
    liveness()
        .route("/health", get(health))
        .route("/health/ready", get(readiness))
}

/// The route that answers for as long as the process can, also while it starts and shuts down.
pub fn liveness<S: Clone + Send + Sync + 'static>() -> Router<S> {
    Router::new().route("/health/live", get(|| async { ok() }))
}

async fn health(State(state): State<Arc<GatewayState>>) -> Result<Json<Value>, Failure> {
    if state.shutdown.has_begun() {
        return Err(Failure::shutting_down());
    }
    let is_up = state.is_up.load(Ordering::Relaxed);
    is_up.then(ok).ok_or_else(Failure::starting)
}

/// Health, and no given target's VM is down. One that only a request would start does not count, as
/// a gateway that is not ready gets none.
async fn readiness(State(state): State<Arc<GatewayState>>) -> Result<Json<Value>, Failure> {
    let fleet = Arc::clone(&state.fleet);
    let is_down = move || (fleet.catalog.given().iter()).any(|name| fleet.is_restarting(name));
    if blocking(is_down).await {
        let message = "a VM has failed, and is being started again";
        return Err(Failure::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "vm_failed",
            message,
        ));
    }
    health(State(state)).await
}

fn ok() -> Json<Value> {
    Json(json!({"status": "ok"}))
}
