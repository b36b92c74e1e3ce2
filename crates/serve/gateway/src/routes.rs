//! The public routes.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use api::{Dialect, Endpoint};
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use home::{Destination, Target};
use keys::Caller;
use models::Task;
use serde_json::{Value, json};
use strum::VariantArray;
use vmm::blocking;

use crate::access;
use crate::exchange;
use crate::failure::{self, Failure};
use crate::state::GatewayState;
use crate::text::quoted;

const MODELS: &str = "/v1/models";

/// The routes that need a [`Caller`].
pub fn keyed() -> Router<Arc<GatewayState>> {
    let mut router = Router::new()
        .route(MODELS, get(models))
        .route("/v1/models/{*name}", get(model));
    for &route in Endpoint::VARIANTS {
        let answer = move |State(state), Extension(caller), request: Request| {
            exchange::answer(state, caller, route, request)
        };
        router = router.route(route.path(), post(answer));
    }
    router
}

pub fn with_fallbacks(router: Router) -> Router {
    router
        .fallback(|uri: Uri| async move {
            let path = uri.path();
            let mut message = format!("there is no route {}", quoted(path));
            if path.starts_with("/api/") || path.starts_with("/v1/api/") {
                message += "; that is Ollama's API, so set the client to OpenAI's, with a base URL that ends in /v1";
            }
            Failure::new(StatusCode::NOT_FOUND, "unknown_url", message)
        })
        .method_not_allowed_fallback(|method: Method, uri: Uri| async move {
            let message = format!("{} does not take {method}", uri.path());
            Failure::new(StatusCode::METHOD_NOT_ALLOWED, "bad_method", message)
        })
}

async fn models(
    State(state): State<Arc<GatewayState>>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
) -> Json<Value> {
    let dialect = failure::dialect(MODELS, &headers);
    let data: Vec<_> = blocking(move || {
        let all = access::list(&state, &caller);
        all.iter()
            .map(|one| describe(&state, one, dialect))
            .collect()
    })
    .await;
    let id = |model: Option<&Value>| model.map(|model| model["id"].clone());
    Json(match dialect {
        Dialect::Anthropic => json!({
            "data": data, "has_more": false, "first_id": id(data.first()), "last_id": id(data.last()),
        }),
        _ => json!({"object": "list", "data": data}),
    })
}

async fn model(
    State(state): State<Arc<GatewayState>>,
    Extension(caller): Extension<Caller>,
    name: Result<Path<String>, PathRejection>,
    headers: HeaderMap,
) -> Result<Json<Value>, Failure> {
    let Path(name) = name.map_err(Failure::bad_request)?;
    let found = access::find(&state, &caller, &name).await?;
    let dialect = failure::dialect(MODELS, &headers);
    Ok(Json(
        blocking(move || describe(&state, &found, dialect)).await,
    ))
}

fn describe(state: &GatewayState, destination: &Destination, dialect: Dialect) -> Value {
    let (owner, file, context) = match destination {
        Destination::Vm(target) => (
            "nearmetal",
            target.model.path.metadata().ok(),
            state.fleet.context_length(target),
        ),
        Destination::Remote(_) => ("remote", None, None),
    };
    let age = file.and_then(|file| file.modified().ok()?.duration_since(UNIX_EPOCH).ok());
    let (id, created) = (destination.name(), age.unwrap_or_default());
    let target = destination.clone().target();
    let task = target.as_ref().map(|target| target.model.task);
    if dialect == Dialect::Anthropic {
        let created = humantime::format_rfc3339_seconds(UNIX_EPOCH + created).to_string();
        return json!({"id": id, "type": "model", "display_name": id, "created_at": created, "lifecycle": "active", "max_input_tokens": context, "context_length": context, "task": task});
    }
    json!({
        "id": id, "object": "model", "created": created.as_secs(), "owned_by": owner,
        "context_length": context, "task": task, "capabilities": target.as_ref().map(capabilities),
    })
}

fn capabilities(target: &Target) -> Vec<&'static str> {
    let all = [
        ("chat", target.serves(Task::Generation)),
        ("completion", target.serves(Task::Generation)),
        ("embedding", target.serves(Task::Embedding)),
        ("rerank", target.serves(Task::Reranking)),
        ("multimodal", target.model.projector.is_some()),
    ];
    all.into_iter()
        .filter_map(|(name, has)| has.then_some(name))
        .collect()
}
