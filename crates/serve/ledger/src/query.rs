//! Queries of the ledger, and their results.

use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Serialize, Serializer};
use strum::VariantArray;

/// A field that requests can be grouped by. Except for the day, its name is a column.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase", const_into_str)]
pub enum By {
    Client,
    Tag,
    Vm,
    Model,
    Day,
    Target,
    Route,
    Outcome,
    Host,
}

impl FromStr for By {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_it = |by: &&Self| by.into_str().eq_ignore_ascii_case(text.trim());
        Self::VARIANTS.iter().find(is_it).copied().ok_or_else(|| {
            let names = Vec::from_iter(Self::VARIANTS.iter().map(Self::into_str)).join(", ");
            format!("usage cannot be grouped by {text:?}; choose from {names}")
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Query {
    pub by: Vec<By>,
    pub since: Option<SystemTime>,
    /// The end of the period, exclusive.
    pub until: Option<SystemTime>,
    pub client: Option<String>,
    pub tag: Option<String>,
    pub vm: Option<String>,
    pub model: Option<String>,
}

impl Query {
    /// A query with these groupings. Drops repeats, which would give two fields the same name.
    pub fn by(groupings: impl IntoIterator<Item = By>) -> Self {
        let mut query = Self::default();
        for by in groupings {
            if !query.by.contains(&by) {
                query.by.push(by);
            }
        }
        query
    }
}

#[derive(Debug, Default)]
pub struct Usage {
    /// The groups, sorted by name.
    pub groups: Vec<Group>,
    pub total: Figures,
    /// The span from the start of the first request's day to the end of the last one's.
    pub days: Option<Range<SystemTime>>,
}

/// One group's usage. It serialises as one flat object: its names, and then its figures.
#[derive(Debug, Serialize)]
pub struct Group {
    /// The group's name under each key of `--by`, in their order.
    #[serde(flatten, serialize_with = "as_fields")]
    pub names: Vec<(By, Arc<str>)>,
    #[serde(flatten)]
    pub figures: Figures,
}

/// Totals and percentiles over some requests. A figure that was never measured is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Figures {
    pub requests: u64,
    pub cancelled: u64,
    pub refused: u64,
    pub failed: u64,
    pub input_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    /// The part of the input that went to remotes.
    pub remote_input_tokens: u64,
    pub remote_output_tokens: u64,
    pub device_seconds: Option<f64>,
    pub first_token_p50_ms: Option<f64>,
    pub first_token_p95_ms: Option<f64>,
    /// The median duration of answered requests. An unstreamed answer may have no other time.
    pub duration_p50_ms: Option<f64>,
    pub duration_p95_ms: Option<f64>,
    /// The share of the input that was cached.
    pub hit_rate: Option<f64>,
}

impl Figures {
    /// These figures, with the hit rate that follows from their tokens.
    pub(crate) fn with_hit_rate(self) -> Self {
        let (cached, input) = (self.cached_tokens, self.input_tokens);
        Self {
            hit_rate: (input > 0).then(|| cached as f64 / input as f64),
            ..self
        }
    }
}

fn as_fields<S: Serializer>(names: &[(By, Arc<str>)], out: S) -> Result<S::Ok, S::Error> {
    out.collect_map(names.iter().map(|(by, name)| (by.into_str(), &**name)))
}
