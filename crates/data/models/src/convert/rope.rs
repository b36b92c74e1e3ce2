//! Rotary position embeddings: their base, their scaling, and the order of a head's rows.

use std::f32::consts::TAU;

use serde::Deserialize;
use serde_json::Value as Json;

use super::config_files::CONFIG;
use super::{Error, section};
use crate::gguf::{Metadata, Value};

const DEFAULT_BASE: f32 = 10_000.0;
/// Settings that change YaRN from what the engine does for these architectures.
const YARN_TUNING: [&str; 6] = [
    "attention_factor",
    "attn_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "truncate",
];

#[derive(Debug)]
pub(super) struct Rope {
    base: f32,
    scaling: Scaling,
}

#[derive(Debug)]
enum Scaling {
    None,
    /// A scaling that the engine implements, with its settings.
    Builtin(Vec<(&'static str, Value)>),
    Llama3(Llama3),
}

/// Llama 3's scaling: divides low frequencies by `factor`, keeps high ones, and blends between.
#[derive(Debug)]
struct Llama3 {
    factor: f32,
    low_freq_factor: f32,
    high_freq_factor: f32,
    original_context: f32,
}

impl Rope {
    pub(super) fn read(config: &Json) -> Result<Self, Error> {
        // Version 5 of the transformers library moved these settings into `rope_parameters`.
        let sources = [&config["rope_scaling"], &config["rope_parameters"], config];
        let setting = |key: &str| {
            let mut values = sources.iter().map(|source| &source[key]);
            values.find(|value| !value.is_null())
        };
        let number = |key: &str, default: Option<f32>| {
            setting(key)
                .map_or(default, |value| f32::deserialize(value).ok())
                .filter(|number| number.is_finite() && *number > 0.0)
                .ok_or_else(|| Error::invalid(CONFIG, format!("{key} is not a positive number")))
        };

        if number("partial_rotary_factor", Some(1.0))? != 1.0 {
            return Err(Error::Unsupported("partial rotary embeddings".into()));
        }
        let kind = setting("rope_type").or(setting("type"));
        let scaling = match kind.and_then(Json::as_str) {
            None | Some("default") => Scaling::None,
            Some("linear") => Scaling::Builtin(vec![
                ("scaling.type", "linear".into()),
                ("scaling.factor", number("factor", None)?.into()),
            ]),
            Some("yarn") => {
                let trained = setting("original_max_position_embeddings");
                let trained = trained.unwrap_or(&config["max_position_embeddings"]);
                let trained =
                    u32::deserialize(trained).map_err(|cause| Error::invalid(CONFIG, cause))?;
                if let Some(key) = YARN_TUNING.into_iter().find(|key| setting(key).is_some()) {
                    return Err(Error::Unsupported(format!("YaRN with its own {key}")));
                }
                Scaling::Builtin(vec![
                    ("scaling.type", "yarn".into()),
                    ("scaling.factor", number("factor", None)?.into()),
                    ("scaling.original_context_length", trained.into()),
                ])
            }
            Some("llama3") => Scaling::Llama3(Llama3 {
                factor: number("factor", None)?,
                low_freq_factor: number("low_freq_factor", None)?,
                high_freq_factor: number("high_freq_factor", None)?,
                original_context: number("original_max_position_embeddings", None)?,
            }),
            Some(other) => return Err(Error::Unsupported(format!("the rope scaling {other:?}"))),
        };
        let base = number("rope_theta", Some(DEFAULT_BASE))?;
        Ok(Self { base, scaling })
    }

    pub(super) fn metadata(&self, architecture: &str) -> Metadata {
        let mut entries = vec![("freq_base", self.base.into())];
        if let Scaling::Builtin(settings) = &self.scaling {
            entries.extend_from_slice(settings);
        }
        section(&format!("{architecture}.rope"), entries)
    }

    /// The divisor of each frequency, for a scaling that metadata cannot express.
    pub(super) fn divisors(&self, head_size: u32) -> Option<Vec<f32>> {
        let Scaling::Llama3(scaling) = &self.scaling else {
            return None;
        };
        let wavelength = |pair: u32| TAU * self.base.powf((2 * pair) as f32 / head_size as f32);
        let divisors = (0..head_size / 2).map(|pair| scaling.divisor(wavelength(pair)));
        Some(divisors.collect())
    }
}

impl Llama3 {
    fn divisor(&self, wavelength: f32) -> f32 {
        let turns = self.original_context / wavelength;
        if turns <= self.low_freq_factor {
            self.factor
        } else if turns >= self.high_freq_factor {
            1.0
        } else {
            let kept =
                (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor);
            (kept + (1.0 - kept) / self.factor).recip()
        }
    }
}

/// The row of a query or key projection that belongs at `row` in the GGUF.
///
/// The transformers library rotates each element of a head with the one half a head further on.
/// The engine rotates neighbours, so the two halves are interleaved.
pub(super) fn source_row(row: u64, head_size: u64) -> u64 {
    let within = row % head_size;
    row - within + within / 2 + (within % 2) * (head_size / 2)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_halves_of_each_head_are_interleaved() {
        let rows: Vec<_> = (0..12).map(|row| source_row(row, 6)).collect();
        assert_eq!(rows, [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11]);
    }

    #[test]
    fn llama3_keeps_short_waves_and_slows_long_ones() {
        let config = json!({"rope_parameters": {
            "rope_type": "llama3", "rope_theta": 500_000, "factor": 32, "low_freq_factor": 1,
            "high_freq_factor": 4, "original_max_position_embeddings": 8192,
        }});
        let divisors = Rope::read(&config).unwrap().divisors(64).unwrap();
        assert_eq!(divisors[..15], [1.0; 15]);
        for (found, expected) in divisors[15..18].iter().zip([1.651_33, 3.292_26, 9.666_73]) {
            assert!((found - expected).abs() < 1e-3, "{found} is not {expected}");
        }
        assert_eq!(divisors[18..], [32.0; 14]);
    }

    #[test]
    fn linear_scaling_is_metadata() {
        let config = json!({"rope_theta": 5, "rope_scaling": {"type": "linear", "factor": 4.0}});
        let metadata = Rope::read(&config).unwrap().metadata("llama");
        assert_eq!(metadata["llama.rope.freq_base"], 5_f32.into());
        assert_eq!(metadata["llama.rope.scaling.type"], "linear".into());
        assert_eq!(metadata["llama.rope.scaling.factor"], 4_f32.into());
    }
}
