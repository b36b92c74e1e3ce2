//! Collects a GGUF's tensors from a checkpoint's.
//!
//! A missing, misshapen or extra tensor is an error, since the model would load and then give nonsense.

use std::collections::BTreeMap;

use super::Error;
use super::safetensors::{self, Shards};
use super::tensor::{Data, Precision, Rows, Tensor};

/// The names of matrices that stay in F32. Rounding a router would change its choices, the engine adds
/// the tables of positions and types as they are, and a classifier is too small to matter.
const EXACT: [&str; 4] = ["ffn_gate_inp", "position_embd", "token_types", "cls"];

pub(super) struct TensorSet<'a> {
    precision: Precision,
    unused: BTreeMap<String, &'a safetensors::Tensor>,
    tensors: Vec<Tensor<'a>>,
}

impl<'a> TensorSet<'a> {
    /// An empty set. The checkpoint's tensors are known by the names that `rename` gives them.
    pub(super) fn new(
        shards: &'a Shards,
        precision: Precision,
        rename: fn(&str) -> String,
    ) -> Self {
        let unused = shards.0.iter().map(|(name, tensor)| (rename(name), tensor));
        Self {
            precision,
            unused: unused.collect(),
            tensors: Vec::new(),
        }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.unused.contains_key(name)
    }

    /// Adds a weight, and its bias if it is a matrix that has one.
    pub(super) fn module(
        &mut self,
        from: &str,
        to: &str,
        shape: &[u64],
        rows: Rows,
    ) -> Result<(), Error> {
        let weight = self.take(&format!("{from}.weight"), shape)?;
        self.add_stored(format!("{to}.weight"), weight, rows);
        let bias = format!("{from}.bias");
        if shape.len() == 2 && self.has(&bias) {
            let bias = self.take(&bias, &shape[..1])?;
            self.add_stored(format!("{to}.bias"), bias, rows);
        }
        Ok(())
    }

    pub(super) fn take(
        &mut self,
        name: &str,
        shape: &[u64],
    ) -> Result<&'a safetensors::Tensor, Error> {
        let source = self.unused.remove(name);
        let source = source.ok_or_else(|| Error::tensor(name, "is missing"))?;
        if source.shape != shape {
            let reason = format!("has the shape {:?} instead of {shape:?}", source.shape);
            return Err(Error::tensor(name, reason));
        }
        Ok(source)
    }

    pub(super) fn add_stored(&mut self, name: String, source: &'a safetensors::Tensor, rows: Rows) {
        self.add(name, &source.shape, Data::Stored(vec![source], rows));
    }

    pub(super) fn add(&mut self, name: String, shape: &[u64], data: Data<'a>) {
        // Element-wise operations want F32.
        let module = name.rsplit('.').nth(1).unwrap_or_default();
        let exact = shape.len() == 1 || shape[0] == 1 || EXACT.contains(&module);
        self.tensors.push(Tensor {
            name,
            shape: shape.to_vec(),
            precision: if exact {
                Precision::F32
            } else {
                self.precision
            },
            data,
        });
    }

    /// The tensors, unless the checkpoint has another that a model of this `class` would need.
    pub(super) fn finish(
        self,
        class: &str,
        is_needless: impl Fn(&str) -> bool,
    ) -> Result<Vec<Tensor<'a>>, Error> {
        match self.unused.keys().find(|name| !is_needless(name)) {
            Some(name) => Err(Error::tensor(name, format!("is no part of a {class}"))),
            None => Ok(self.tensors),
        }
    }
}
