//! The parts of a request that the gateway reads: a few fields at its top, and where its images are.
//! The rest is parsed only by the VM or remote that answers.

mod body;
mod media;

use std::fmt;
use std::sync::Arc;

use axum::http::HeaderValue;
use bytes::Bytes;
use fleet::RequestSize;
use home::Target;
use serde::de::{Error as _, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use tokio::sync::OwnedSemaphorePermit;

pub use body::BodyReader;
use media::Media;

use crate::blocking_if_large;
use crate::endpoint::Endpoint;
use crate::failure::Failure;

/// The most top-level fields. No API has a tenth as many.
const MAX_FIELDS: usize = 1000;
/// The limit on a field that is parsed into a tree, which takes many times its size.
const MAX_OPTIONS_BYTES: usize = 4 << 10;
const MAX_PROMPTS_BYTES: usize = 4 << 20;

pub const BETA: &str = "anthropic-beta";

#[derive(Debug)]
pub struct Request {
    pub body: Bytes,
    pub summary: Summary,
    /// The `anthropic-beta` headers, without which a remote refuses the fields that they enable.
    pub betas: Vec<HeaderValue>,
    /// The permit for the body's part of the memory budget.
    _permit: OwnedSemaphorePermit,
}

#[derive(Debug)]
pub struct Summary {
    route: Endpoint,
    pub model: Option<String>,
    pub streams: bool,
    /// The `stream_options`, if the stream has token counts only on request and the client did not ask.
    pub unasked_usage: Option<Map<String, Value>>,
    /// The JSON of each prompt, if there are several.
    pub prompts: Option<Arc<[Box<str>]>>,
    /// Whether the request picks the fields of `/completion`'s answer, and leaves the counts out.
    hides_counts: bool,
    media: Media,
}

impl Request {
    pub async fn read(
        body_reader: &BodyReader,
        route: Endpoint,
        request: axum::extract::Request,
    ) -> Result<Self, Failure> {
        let betas = Vec::from_iter(request.headers().get_all(BETA).into_iter().cloned());
        let (body, permit) = body_reader.read(request).await?;
        let json = body.clone();
        let summary = blocking_if_large(json.len(), move || Summary::of(route, &json)).await;
        Ok(Self {
            body,
            betas,
            summary: summary.map_err(|cause| {
                Failure::bad_request(format!("the body is not a JSON request: {cause}"))
            })?,
            _permit: permit,
        })
    }

    /// The request's size in the target's VM. Fails if that VM cannot take the request.
    pub fn size(&self, target: &Target) -> Result<RequestSize, Failure> {
        let Summary { route, media, .. } = self.summary;
        if media.has_link {
            return Err(Failure::bad_request(
                "a VM fetches no URL and opens no file; send the image inline, in base64",
            ));
        }
        if media.bytes > 0 && target.model.projector.is_none() {
            return Err(Failure::bad_request(format!(
                "{} takes only text; images and sound need a model with a projector",
                target.name()
            )));
        }
        if self.summary.hides_counts {
            return Err(Failure::bad_request(
                "response_fields must include \"timings\", from which tokens are counted, and in a stream \"stop\"",
            ));
        }
        Ok(RequestSize {
            text_bytes: self.body.len().saturating_sub(media.bytes),
            media_bytes: media.bytes,
            computes: route.computes(),
        })
    }

    /// The body with the remote's own name for the model, and asking for token counts.
    pub async fn for_remote(&self, model: &str) -> Bytes {
        let mut changes = vec![("model", Value::from(model))];
        if let Some(mut options) = self.summary.unasked_usage.clone() {
            options.insert("include_usage".into(), true.into());
            changes.push(("stream_options", options.into()));
        }
        let body = self.body.clone();
        blocking_if_large(body.len(), move || rewrite(&body, &changes)).await
    }
}

impl Summary {
    fn of(route: Endpoint, body: &[u8]) -> serde_json::Result<Self> {
        let fields: Fields<'_> = serde_json::from_slice(body)?;
        let streams = route.generates() && fields.get("stream") == Some("true");
        let options = fields.small::<Map<String, Value>>("stream_options", "a small object")?;
        let options = options.unwrap_or_default();
        let has_usage = options
            .get("include_usage")
            .is_some_and(|asked| asked == true);
        let is_optional = streams && matches!(route, Endpoint::Chat | Endpoint::Completions);
        let picked = fields.small::<Vec<String>>("response_fields", "a list of names")?;
        let picked = picked.filter(|picked| route == Endpoint::Completion && !picked.is_empty());
        let model = fields.small::<String>("model", "a name")?;
        Ok(Self {
            route,
            model: model.filter(|name| !name.is_empty()),
            streams,
            unasked_usage: (is_optional && !has_usage).then_some(options),
            prompts: fields.get("prompt").and_then(several_prompts),
            hides_counts: picked.is_some_and(|picked| {
                let has = |field| picked.iter().any(|name| name == field);
                !has("timings") || (streams && !has("stop"))
            }),
            media: Media::find(&fields.0),
        })
    }
}

/// The prompts in `json`, if it is a list of several. A list with a number in it is the tokens of a
/// single prompt.
fn several_prompts(json: &str) -> Option<Arc<[Box<str>]>> {
    let inside = json.strip_prefix('[')?.trim_start();
    if inside.starts_with(|first: char| first.is_ascii_digit()) || json.len() > MAX_PROMPTS_BYTES {
        return None;
    }
    let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
    let is_prompt = |item: &&RawValue| item.get().starts_with(['"', '[']);
    (items.len() > 1 && items.iter().all(is_prompt))
        .then(|| items.iter().map(|item| item.get().into()).collect())
}

/// Replaces some fields of a body. Every other field keeps its bytes.
fn rewrite(body: &[u8], changes: &[(&str, Value)]) -> Bytes {
    let Fields(fields) = serde_json::from_slice(body).expect("it was parsed when it was read");
    let mut json = String::with_capacity(body.len() + 128);
    let mut add = |name: &str, value: &str| {
        json.push(if json.is_empty() { '{' } else { ',' });
        json.extend([&Value::from(name).to_string(), ":", value]);
    };
    for (name, value) in changes {
        add(name, &value.to_string());
    }
    for (name, value) in fields {
        if !changes.iter().any(|(changed, _)| *changed == name) {
            add(&name, value.get());
        }
    }
    (json + "}").into()
}

/// An object's fields, in order and unparsed.
struct Fields<'a>(Vec<(String, &'a RawValue)>);

impl Fields<'_> {
    /// A field's JSON. Of two fields with one name the last counts, as it does in llama-server.
    fn get(&self, name: &str) -> Option<&str> {
        let field = self.0.iter().rfind(|(other, _)| other == name);
        field.map(|(_, value)| value.get())
    }

    fn small<T: for<'a> Deserialize<'a>>(
        &self,
        name: &str,
        what: &str,
    ) -> serde_json::Result<Option<T>> {
        let json = Some(self.get(name).unwrap_or("null"));
        json.filter(|json| json.len() <= MAX_OPTIONS_BYTES)
            .and_then(|json| serde_json::from_str(json).ok())
            .ok_or_else(|| serde_json::Error::custom(format!("{name} must be {what}")))
    }
}

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(field) = map.next_entry()? {
            if self.0.len() == MAX_FIELDS {
                return Err(A::Error::custom(format!("it has over {MAX_FIELDS} fields")));
            }
            self.0.push(field);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rewrite_keeps_all_else_byte_for_byte() {
        let body = br#"{"model": "a", "seed": 18446744073709551617, "x\"": [1.50, {"b": 1}], "model": "b"}"#;
        assert_eq!(
            rewrite(body, &[("model", "c\"".into())]),
            r#"{"model":"c\"","seed":18446744073709551617,"x\"":[1.50, {"b": 1}]}"#
        );
    }
}
