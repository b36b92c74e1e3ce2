//! A dense decoder such as Llama, Mistral or Qwen, as the executor takes it: ranges of files, and how they
//! are wired. It is the same for every VM of a model, whatever its context.

use std::ops::Deref;

use check::{BufferInfo, Layout, View};
use ggml_sys::Type;
use serde::{Deserialize, Serialize};
use wire::message::{Address, Handle};

use crate::Rotation;

const MAX_LAYERS: usize = 256;
/// The longest intermediate vector, and the largest vocabulary.
const MAX_WIDTH: u64 = 1 << 17;
const MAX_WORDS: u64 = 1 << 20;
const MAX_HEAD_WIDTH: u64 = 1 << 10;

/// Why a graph, a model or a step is not one that the executor takes. The text completes the words "it has".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mismatch(pub &'static str);

pub fn need(holds: bool, otherwise: &'static str) -> Result<(), Mismatch> {
    holds.then_some(()).ok_or(Mismatch(otherwise))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// A matrix with a row for each word.
    pub embeddings: Weight,
    pub heads: Heads,
    pub layers: Vec<Layer>,
    /// `None` for a model that only fills the KV cache. Then the last layer has no `rest`.
    pub output: Option<OutputLayer>,
}

/// What the attention of every layer has in common.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Heads {
    pub count: u64,
    pub kv_count: u64,
    pub width: u64,
    /// It rotates whole heads.
    pub rotation: Rotation,
    pub divisors: Option<Weight>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    pub norm: Norm,
    /// The queries, keys and values.
    pub projections: [Linear; 3],
    /// The norms on each head of the queries and of the keys, which have one epsilon.
    pub head_norms: Option<[Norm; 2]>,
    pub scale: f32,
    pub rest: Option<AfterAttention>,
}

/// The rest of a layer. `out` and `down` are each added to the residual.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AfterAttention {
    pub out: Linear,
    pub norm: Norm,
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutputLayer {
    pub norm: Norm,
    pub head: Linear,
}

/// An RMS norm, times a row of F32 gains.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Norm {
    pub gains: Weight,
    pub epsilon: f32,
}

/// A matrix, and perhaps an F32 for each of its rows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Linear {
    pub weights: Weight,
    pub bias: Option<Weight>,
}

/// A dense matrix in one of the model's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Weight {
    pub file: usize,
    pub offset: u64,
    /// ggml's number for the type.
    pub r#type: u32,
    pub columns: u64,
    pub rows: u64,
}

/// A model whose weights lie in its files, and fit each other in type and shape.
#[derive(Debug, PartialEq)]
pub struct CheckedModel {
    model: Model,
    files: Vec<u64>,
    bytes: u64,
}

impl Weight {
    /// # Panics
    /// If the weight is of no checked model.
    pub fn layout(&self) -> Layout {
        self.try_layout().expect("the model has been checked")
    }

    fn try_layout(&self) -> Option<Layout> {
        Layout::dense(self.r#type, [self.columns, self.rows, 1, 1])
    }

    /// The weight as tensor number `tensor`, in the buffer whose handle is its file's number. `files` has their sizes.
    pub(crate) fn view(&self, tensor: usize, files: &[u64]) -> Option<View> {
        let file = BufferInfo {
            size: *files.get(self.file)?,
            writable: false,
            page_offset: 0,
        };
        let address = Address {
            buffer: Handle(self.file as u64),
            offset: self.offset,
        };
        View::check(tensor, self.try_layout()?, address, file).ok()
    }

    fn is_floats(&self, count: u64) -> bool {
        (self.r#type, self.columns, self.rows) == (Type::F32 as u32, count, 1)
    }
}

impl Linear {
    fn maps(&self, from: u64, to: u64) -> bool {
        (self.weights.columns, self.weights.rows) == (from, to)
            && self.bias.is_none_or(|it| it.is_floats(to))
    }
}

impl Heads {
    /// The elements of a token's keys, and of its values.
    pub fn kv_width(&self) -> u64 {
        self.kv_count * self.width
    }

    pub fn query_width(&self) -> u64 {
        self.count * self.width
    }

    /// Checks the heads alone, against files of these sizes.
    pub fn check(&self, files: &[u64]) -> Result<(), Mismatch> {
        let pairs = self.rotation.pairs as u64;
        let has_each_pair = |it: Weight| {
            it.view(0, files).is_some() && it.is_floats(it.columns) && it.columns >= pairs
        };
        let fit = (2..=MAX_HEAD_WIDTH).contains(&self.width)
            && (1..=MAX_WIDTH / self.width).contains(&self.count)
            && self.count.is_multiple_of(self.kv_count)
            && pairs.checked_mul(2) == Some(self.width)
            && self.divisors.is_none_or(has_each_pair);
        need(fit, "heads that do not fit")
    }
}

impl Model {
    /// Checks the model against files of these sizes.
    pub fn check(self, files: &[u64]) -> Result<CheckedModel, Mismatch> {
        let layers = self.layers.len();
        need((1..=MAX_LAYERS).contains(&layers), "no layer, or over 256")?;
        self.heads.check(files)?;
        let is_inside = |it: &Weight| it.view(0, files).is_some();
        let are_inside = self.matrices().chain(self.vectors()).all(is_inside);
        need(are_inside, "a weight that is outside its file")?;
        need(self.has_fitting_shapes(), "shapes that do not fit")?;
        let bytes = self.linears().map(|it| it.weights.layout().span()).sum();
        // Otherwise a small file could keep the executor busy for minutes.
        need(bytes <= files.iter().sum(), "more weights than its files")?;
        Ok(CheckedModel {
            model: self,
            files: files.into(),
            bytes,
        })
    }

    fn has_fitting_shapes(&self) -> bool {
        let (heads, width) = (&self.heads, self.width());
        let (query_width, kv_width) = (heads.query_width(), heads.kv_width());
        let rest_fits = |it: &AfterAttention| {
            let hidden = it.up.weights.rows;
            hidden <= MAX_WIDTH
                && it.out.maps(query_width, width)
                && it.norm.gains.is_floats(width)
                && it.gate.maps(width, hidden)
                && it.up.maps(width, hidden)
                && it.down.maps(hidden, width)
        };
        let layer_fits = |(index, it): (usize, &Layer)| {
            let mut projections = it.projections.iter().zip([query_width, kv_width, kv_width]);
            let mut head_norms = it.head_norms.iter().flatten();
            it.norm.gains.is_floats(width)
                && projections.all(|(linear, rows)| linear.maps(width, rows))
                && head_norms.all(|norm| norm.gains.is_floats(heads.width))
                && it.rest.is_some() == (index + 1 < self.layers.len() || self.output.is_some())
                && it.rest.as_ref().is_none_or(rest_fits)
        };
        let output_fits = |it: &OutputLayer| {
            let words = it.head.weights.rows;
            words <= MAX_WORDS && it.norm.gains.is_floats(width) && it.head.maps(width, words)
        };
        width <= MAX_WIDTH
            && self.embeddings.rows <= MAX_WORDS
            && self.layers.iter().enumerate().all(layer_fits)
            && self.output.as_ref().is_none_or(output_fits)
    }

    /// Whether this model fills the KV cache just as `other` does, and has any output that `other` has.
    pub fn covers(&self, other: &Self) -> bool {
        let mut shortened = self.clone();
        if let (None, Some(last)) = (&other.output, shortened.layers.last_mut()) {
            (last.rest, shortened.output) = (None, None);
        }
        shortened == *other
    }

    /// The length of the residual.
    pub fn width(&self) -> u64 {
        self.embeddings.columns
    }

    /// The length of a row of logits.
    pub fn logits(&self) -> u64 {
        self.output.map_or(0, |it| it.head.weights.rows)
    }

    /// The length of the longest feed-forward's hidden vector.
    pub fn hidden(&self) -> u64 {
        self.rests().map(|it| it.up.weights.rows).max().unwrap_or(0)
    }

    /// The bytes of each part of a token's output: its logits, and the normed vector that they are made from.
    pub fn output_parts(&self) -> [usize; 2] {
        [self.logits(), self.width()].map(|it| 4 * check::to_usize(it))
    }

    pub fn output_bytes(&self) -> usize {
        self.output_parts().iter().sum()
    }

    pub fn rests(&self) -> impl Iterator<Item = &AfterAttention> {
        self.layers.iter().filter_map(|it| it.rest.as_ref())
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let projections = self.layers.iter().flat_map(|it| &it.projections);
        let rests = self
            .rests()
            .flat_map(|it| [&it.out, &it.gate, &it.up, &it.down]);
        (projections.chain(rests)).chain(self.output.iter().map(|it| &it.head))
    }

    pub fn matrices(&self) -> impl Iterator<Item = &Weight> {
        (self.linears().map(|it| &it.weights)).chain([&self.embeddings])
    }

    /// The gains and the biases.
    pub fn vectors(&self) -> impl Iterator<Item = &Weight> {
        let norms = (self.layers.iter())
            .flat_map(|it| it.head_norms.iter().flatten().chain([&it.norm]))
            .chain(self.rests().map(|it| &it.norm))
            .chain(self.output.iter().map(|it| &it.norm));
        (norms.map(|it| &it.gains)).chain(self.linears().filter_map(|it| it.bias.as_ref()))
    }
}

impl CheckedModel {
    /// The bytes of the matrices that a pass multiplies by.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The cost of a token's attention to so many keys. A narrow head takes about as long as one of 64 elements.
    pub fn attention_multiply_adds(&self, keys: u64) -> u64 {
        let layer = self.heads.count * self.heads.width.max(64);
        keys.saturating_mul(layer * self.layers.len() as u64)
    }

    /// The sizes of the files.
    pub(crate) fn files(&self) -> &[u64] {
        &self.files
    }
}

impl Deref for CheckedModel {
    type Target = Model;

    fn deref(&self) -> &Model {
        &self.model
    }
}
