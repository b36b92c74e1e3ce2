//! Converts a checkpoint in Hugging Face's layout to a GGUF, a row at a time.
//!
//! A [`Conversion`] is made from the config files alone, so that a model we cannot convert is
//! refused before its weights are downloaded.

mod config;
mod config_files;
mod encoder;
mod error;
mod family;
mod preview;
mod rope;
mod safetensors;
mod sentence_transformers;
mod task_config;
mod tensor;
mod tensor_map;
mod tensor_set;
mod tokenizer;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use files::At;
use serde::Deserialize;
use serde_json::Value as Json;

use crate::gguf::{Metadata, Value, Writer};
use crate::hub::DEFAULT_TAG;
use config::Config;
pub(crate) use config_files::ConfigFiles;
use config_files::{CONFIG, SHARD_INDEX};
use encoder::Encoder;
pub use error::Error;
pub(crate) use preview::ShardHeader;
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
    network: Network,
    /// Whether the weights are F32. Otherwise they have 16 bits.
    is_f32: bool,
    precision: Precision,
    metadata: Metadata,
    /// The tag that was asked for, or else the one that suits the model.
    pub(crate) tag: String,
    /// The type that the engine must quantise the output to, if any.
    pub(crate) quantization: Option<&'static str>,
    /// The repository's files that hold the weights.
    pub(crate) shards: BTreeSet<String>,
}

#[derive(Debug)]
enum Network {
    Decoder(Config, TaskConfig),
    Encoder(Encoder),
}

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

impl Conversion {
    /// The disk space for a checkpoint of `bytes`, its GGUF, and a quantised copy (≤ 8.5 bits).
    pub(crate) fn disk_bytes(&self, bytes: u64) -> u64 {
        let width = |is_f32| if is_f32 { 4 } else { 2 };
        let weights = bytes / width(self.is_f32);
        let copy = weights.saturating_mul(width(matches!(self.precision, Precision::F32)));
        let quantized = self.quantization.map_or(0, |_| weights / 16 * 17);
        bytes.saturating_add(copy).saturating_add(quantized)
    }

    /// Checks the config files. `tag` is in upper case.
    pub(crate) fn new(name: &str, tag: Option<&str>, configs: ConfigFiles) -> Result<Self, Error> {
        let json: Json = configs.required(CONFIG)?;
        if !json["quantization_config"].is_null() || !json["quantization"].is_null() {
            let what = "weights that are already quantised";
            return Err(Error::Unsupported(what.into()));
        }
        let (network, mut metadata) = Network::read(name, &json, &configs)?;
        let (architecture, default_tag) = match &network {
            Network::Decoder(config, _) => (config.family.architecture, DEFAULT_TAG),
            Network::Encoder(_) => (encoder::ARCHITECTURE, encoder::DEFAULT_TAG),
        };
        let tag = tag.unwrap_or(default_tag);
        let quantization = QUANTIZATIONS.into_iter().find(|&known| known == tag);
        let precision = Precision::named(tag)
            .or(quantization.map(|_| Precision::F16))
            .ok_or_else(|| Error::Quantization(tag.to_owned()))?;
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
            network,
            is_f32: json["dtype"] == "float32" || json["torch_dtype"] == "float32",
            tag: tag.to_owned(),
            precision,
            metadata,
            quantization,
            shards,
        })
    }

    fn tensors<'a>(&'a self, shards: &'a Shards) -> Result<Vec<tensor::Tensor<'a>>, Error> {
        match &self.network {
            Network::Decoder(config, task) => {
                tensor_map::map_tensors(config, *task, self.precision, shards)
            }
            Network::Encoder(encoder) => encoder.map_tensors(self.precision, shards),
        }
    }

    /// Writes the GGUF. `shards` pairs each of [`Self::shards`] with its local path.
    pub(crate) fn run(&self, shards: &[(String, PathBuf)], out: &Path) -> Result<(), Error> {
        let shards = Shards::open(shards)?;
        let tensors = self.tensors(&shards)?;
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

impl Network {
    /// The network that `config.json` describes, and its metadata with its tokenizer's.
    fn read(name: &str, json: &Json, configs: &ConfigFiles) -> Result<(Self, Metadata), Error> {
        if let Some((encoder, metadata)) = Encoder::read(json, configs)? {
            return Ok((Self::Encoder(encoder), metadata));
        }
        let config = Config::read(json)?;
        let tokenizer = Tokenizer::read(configs, &config)?;
        let task = TaskConfig::read(name, configs, tokenizer.tokens())?;
        let mut metadata = config.metadata();
        metadata.extend(tokenizer.into_metadata());
        metadata.extend(task.metadata(config.family.architecture, configs)?);
        Ok((Self::Decoder(config, task), metadata))
    }
}

/// The classes that are converted, as a list for a message.
fn classes() -> String {
    let decoders = family::ALL.iter().map(|family| family.class);
    Vec::from_iter(decoders.chain(encoder::CLASSES)).join(", ")
}

/// Metadata whose keys all begin with `prefix` and a dot.
fn section<'a>(prefix: &str, entries: impl IntoIterator<Item = (&'a str, Value)>) -> Metadata {
    entries
        .into_iter()
        .map(|(key, value)| (format!("{prefix}.{key}"), value))
        .collect()
}
