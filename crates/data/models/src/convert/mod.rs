//! Converts a checkpoint in Hugging Face's layout to a GGUF, a row at a time.
//!
//! A [`Conversion`] is made from the config files alone, so that a model we cannot convert is
//! refused before its weights are downloaded.

mod config;
mod config_files;
mod error;
mod family;
mod rope;
mod safetensors;
mod task_config;
mod tensor;
mod tensor_map;
mod tokenizer;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use files::At;
use serde::Deserialize;

use crate::gguf::{Metadata, Value, Writer};
use config::Config;
pub(crate) use config_files::ConfigFiles;
use config_files::SHARD_INDEX;
pub use error::Error;
use safetensors::Shards;
use task_config::TaskConfig;
use tensor::Precision;
use tokenizer::Tokenizer;

/// The quantisations that the engine can make from F16 without an importance matrix.
const QUANTIZATIONS: [&str; 18] = [
    "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ3_S", "IQ3_M", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1",
    "Q4_K_S", "Q4_K_M", "Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0",
];

const SINGLE_SHARD: &str = "model.safetensors";

/// A checked conversion that is ready to run once the weights are downloaded.
#[derive(Debug)]
pub(crate) struct Conversion {
    name: String,
    config: Config,
    task: TaskConfig,
    precision: Precision,
    metadata: Metadata,
    /// The type that the engine must quantise the output to, if any.
    pub(crate) quantization: Option<&'static str>,
    /// The repository's files that hold the weights.
    pub(crate) shards: BTreeSet<String>,
}

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

impl Conversion {
    /// The disk space for a checkpoint of `bytes`, its GGUF, and a quantised copy (≤ 8.5 bits).
    pub(crate) fn disk_bytes(&self, bytes: u64) -> u64 {
        let width = |is_f32| if is_f32 { 4 } else { 2 };
        let weights = bytes / width(self.config.is_f32);
        let copy = weights.saturating_mul(width(matches!(self.precision, Precision::F32)));
        let quantized = self.quantization.map_or(0, |_| weights / 16 * 17);
        bytes.saturating_add(copy).saturating_add(quantized)
    }

    pub(crate) fn new(name: &str, tag: &str, configs: ConfigFiles) -> Result<Self, Error> {
        let config = Config::read(&configs)?;
        let quantization = QUANTIZATIONS.into_iter().find(|&known| known == tag);
        let precision = Precision::named(tag)
            .or(quantization.map(|_| Precision::F16))
            .ok_or_else(|| Error::Quantization(tag.to_owned()))?;
        let tokenizer = Tokenizer::read(&configs, &config)?;
        let task = TaskConfig::read(name, &configs, tokenizer.tokens())?;

        let architecture = config.family.architecture;
        let mut metadata = config.metadata();
        metadata.extend(tokenizer.into_metadata());
        metadata.extend(task.metadata(architecture, &configs)?);
        metadata.extend(section(
            "general",
            [
                ("architecture", architecture.into()),
                ("type", "model".into()),
                ("name", name.into()),
                ("file_type", precision.file_type().into()),
            ],
        ));
        let shards = match configs.optional::<ShardIndex>(SHARD_INDEX)? {
            Some(index) => index.weight_map.into_values().collect(),
            None => BTreeSet::from([SINGLE_SHARD.to_owned()]),
        };
        Ok(Self {
            name: name.to_owned(),
            config,
            task,
            precision,
            metadata,
            quantization,
            shards,
        })
    }

    /// Writes the GGUF. `shards` pairs each of [`Self::shards`] with its local path.
    pub(crate) fn run(&self, shards: &[(String, PathBuf)], out: &Path) -> Result<(), Error> {
        let shards = Shards::open(shards)?;
        let tensors = tensor_map::map_tensors(self, &shards)?;
        let specs: Vec<_> = tensors.iter().map(tensor::Tensor::spec).collect();

        let file = BufWriter::with_capacity(1 << 20, File::create(out).at("create", out)?);
        let mut writer = Writer::new(file, &self.metadata, &specs).at("write", out)?;
        let label = format!("Converting {}", self.name);
        let mut progress = terminal::Progress::steps(label, tensors.len() as u64);
        for tensor in &tensors {
            tensor.emit(|data| Ok(writer.append(data).at("write", out)?))?;
            progress.advance(1);
        }
        writer.finish().at("write", out)?;
        Ok(())
    }
}

/// Metadata whose keys all begin with `prefix` and a dot.
fn section<'a>(prefix: &str, entries: impl IntoIterator<Item = (&'a str, Value)>) -> Metadata {
    entries
        .into_iter()
        .map(|(key, value)| (format!("{prefix}.{key}"), value))
        .collect()
}
