//! The parts of a request that the gateway reads: a few fields at its top, its words, and where its images are.
//! The rest is parsed only by the VM or remote that answers.

mod body;
mod fields;
mod media;
mod text;

use std::sync::Arc;

use axum::http::HeaderValue;
use bytes::Bytes;
use fleet::{RequestSize, SlotRequest};
use home::Target;
use prompts::{Tenant, Wanted};
use serde::de::{Error as _, IgnoredAny};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use tokio::sync::OwnedSemaphorePermit;

pub use body::BodyReader;
use fields::{Fields, rewrite};
use media::Media;

use crate::blocking_if_large;
use crate::endpoint::Endpoint;
use crate::failure::Failure;

const MAX_PROMPTS_BYTES: usize = 4 << 20;

/// The field whose own fields llama-server takes, on some routes, as if they were at the top.
const EXTRA: &str = "extra_params";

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

    /// What the request wants of a VM's slots, if it generates text.
    pub async fn slot_request(&self, tenant: Tenant) -> Option<SlotRequest> {
        let body = self.summary.route.generates().then(|| self.body.clone())?;
        blocking_if_large(body.len(), move || {
            let fields = Fields::of_checked(&body);
            let extra = extra(&fields).ok().flatten();
            let values = |name| {
                [Some(&fields), extra.as_ref()]
                    .into_iter()
                    .filter_map(move |it| it?.get(name))
            };
            Some(SlotRequest {
                reuses: !values("cache_prompt").any(|value| value == "false"),
                answers: values("n")
                    .chain(values("n_cmpl"))
                    .map(answers)
                    .max()
                    .unwrap_or(1),
                wanted: Wanted {
                    tenant,
                    text: text::fingerprint(&fields),
                },
            })
        })
        .await
    }

    /// The body for a VM. It names the `slot`, if there is one, wherever the client could have named another.
    pub async fn for_vm(&self, slot: Option<usize>) -> Bytes {
        let body = self.body.clone();
        let Some(slot) = slot else { return body };
        blocking_if_large(body.len(), move || {
            let mut changes = vec![("id_slot", slot.to_string())];
            if let Some(extra) = Fields::of_checked(&body)
                .get(EXTRA)
                .filter(|it| it.starts_with('{'))
            {
                changes.push((EXTRA, rewrite(extra.as_bytes(), &changes)));
            }
            rewrite(&body, &changes).into()
        })
        .await
    }

    /// The body with the remote's own name for the model, and asking for token counts.
    pub async fn for_remote(&self, model: &str) -> Bytes {
        let mut changes = vec![("model", Value::from(model).to_string())];
        if let Some(mut options) = self.summary.unasked_usage.clone() {
            options.insert("include_usage".into(), true.into());
            changes.push(("stream_options", Value::from(options).to_string()));
        }
        let body = self.body.clone();
        blocking_if_large(body.len(), move || rewrite(&body, &changes).into()).await
    }
}

impl Summary {
    fn of(route: Endpoint, body: &[u8]) -> serde_json::Result<Self> {
        let fields: Fields<'_> = serde_json::from_slice(body)?;
        // llama-server repeats these in its list of slots, which we must be able to read.
        for fields in [Some(&fields), extra(&fields)?.as_ref()]
            .into_iter()
            .flatten()
        {
            for name in ["samplers", "lora"] {
                fields.small::<IgnoredAny>(name, "at most 4 KiB")?;
            }
        }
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

/// The number of answers that `json` asks for. What llama-server might read as any number counts as several.
fn answers(json: &str) -> u64 {
    match serde_json::from_str::<Option<f64>>(json) {
        Ok(None | Some(..=1.0)) => 1,
        _ => json.parse().unwrap_or(2),
    }
}

/// The extra fields of a request, if it has any.
fn extra<'a>(fields: &Fields<'a>) -> serde_json::Result<Option<Fields<'a>>> {
    let json = fields.get(EXTRA).filter(|json| json.starts_with('{'));
    let extra = json.map(serde_json::from_str).transpose();
    extra.map_err(|cause| serde_json::Error::custom(format!("{EXTRA}: {cause}")))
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
