//! A request to a remote, with its own key.

use api::Dialect;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{HeaderValue, Request};
use bytes::Bytes;
use home::Remote;

/// Sends a request. No other header of the caller's is passed on, least of all its key.
pub async fn send(
    client: &net::Client,
    remote: &Remote,
    path: &str,
    dialect: Dialect,
    betas: Vec<HeaderValue>,
    json: Bytes,
) -> Result<net::Response, String> {
    let mut request =
        Request::post(format!("{}{path}", remote.url)).header(CONTENT_TYPE, "application/json");
    if let Some(variable) = &remote.key_env {
        request = request.header(AUTHORIZATION, bearer(variable)?);
    }
    if dialect == Dialect::Anthropic {
        request = request.header("anthropic-version", "2023-06-01");
        for beta in betas {
            request = request.header(crate::request::BETA, beta);
        }
    }
    let request = request.body(json).map_err(|cause| cause.to_string())?;
    let response = client.send(request).await;
    response.map_err(|cause| format!("{cause}; check its URL in `nearmetal remote ls`"))
}

fn bearer(variable: &str) -> Result<HeaderValue, String> {
    let key = std::env::var(variable).unwrap_or_default();
    let key = Some(key.trim()).filter(|key| !key.is_empty());
    let value = key.and_then(|key| HeaderValue::try_from(format!("Bearer {key}")).ok());
    let mut value = value.ok_or_else(|| {
        format!(
            "{variable} holds no key; set it where the gateway is started, and start that again"
        )
    })?;
    value.set_sensitive(true);
    Ok(value)
}
