//! A request as it has arrived. A remote gets its bytes; only for a VM is all of it parsed.

mod body;
mod fields;
mod system;

use std::sync::Arc;

use api::{Endpoint, History, Invalid, json};
use axum::http::HeaderValue;
use bytes::Bytes;
use serde_json::{Map, Value};

use fields::{Fields, rewrite};

use crate::failure::Failure;
use crate::quota::Memory;

pub const BETA: &str = "anthropic-beta";
const MAX_VALUES: usize = 1 << 20;

#[derive(Debug)]
pub struct Request {
    route: Endpoint,
    body: Bytes,
    pub model: Option<String>,
    pub streams: bool,
    /// The `stream_options`, if a remote would count tokens only on request, and the client did not ask.
    pub unasked_usage: Option<Map<String, Value>>,
    /// The `anthropic-beta` headers, without which a remote refuses the fields that they enable.
    pub betas: Vec<HeaderValue>,
}

impl Request {
    pub async fn read(
        route: Endpoint,
        request: axum::extract::Request,
        memory: &mut Memory,
    ) -> Result<Self, Failure> {
        let betas = Vec::from_iter(request.headers().get_all(BETA).into_iter().cloned());
        let body = body::read(request, memory).await?;
        memory
            .blocking_if_large(move || Self::new(route, body, betas))
            .await
    }

    fn new(route: Endpoint, body: Bytes, betas: Vec<HeaderValue>) -> Result<Self, Failure> {
        let fields: Fields<'_> = serde_json::from_slice(&body).map_err(not_json)?;
        let streams = route.generates() && fields.get("stream") == Some("true");
        let unasked_usage = match streams && matches!(route, Endpoint::Chat | Endpoint::Completions)
        {
            true => fields
                .small("stream_options", "a small object")?
                .or(Some(Map::new())),
            false => None,
        };
        let model = fields.small::<String>("model", "a name")?;
        Ok(Self {
            route,
            model: model.filter(|name| !name.is_empty()),
            streams,
            unasked_usage: unasked_usage.filter(|it| it.get("include_usage") != Some(&true.into())),
            betas,
            body,
        })
    }

    /// Checks and reads all of the request, for a VM that is called `model`.
    pub async fn for_vm(
        &self,
        model: &str,
        history: Arc<dyn History>,
        memory: &mut Memory,
    ) -> Result<api::Request, Failure> {
        let (route, body, model) = (self.route, self.body.clone(), model.to_owned());
        let counted = body.clone();
        let values = memory
            .blocking_if_large(move || json::count_values(&counted))
            .await;
        if values > MAX_VALUES {
            return Err(Failure::too_large(format!(
                "the body has over {MAX_VALUES} JSON values"
            )));
        }
        memory.grow(json::tree_bytes(body.len(), values))?;
        let tree = memory
            .blocking_if_large(move || serde_json::from_slice(&body))
            .await
            .map_err(not_json)?;
        let is_slow = api::Request::is_slow_to_read(&tree);
        let read = move || api::Request::new(route, tree, &model, history);
        Ok(if is_slow {
            memory.blocking(read).await?
        } else {
            memory.blocking_if_large(read).await?
        })
    }

    /// The request with a VM's system prompt unless it has one, for the remote that stands in for that VM.
    pub async fn with_system(self, text: String, memory: &Memory) -> Self {
        let (route, body) = (self.route, self.body.clone());
        let added = memory.blocking_if_large(move || system::add(route, &body, &text));
        Self {
            body: added.await.map_or(self.body, Into::into),
            ..self
        }
    }

    /// The body with the remote's own name for the model, and asking for token counts.
    pub async fn for_remote(&self, model: &str, memory: &Memory) -> Bytes {
        let mut changes = vec![("model", Value::from(model).to_string())];
        if let Some(mut options) = self.unasked_usage.clone() {
            options.insert("include_usage".into(), true.into());
            changes.push(("stream_options", Value::from(options).to_string()));
        }
        let body = self.body.clone();
        memory
            .blocking_if_large(move || rewrite(&body, &changes).into())
            .await
    }
}

fn not_json(cause: serde_json::Error) -> Failure {
    let summary = Invalid::new("", "is not a JSON request");
    Failure::bad_request(format!("{summary}: {:.200}", cause.to_string())).quoting(summary)
}
