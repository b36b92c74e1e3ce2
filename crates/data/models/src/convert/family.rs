//! The decoders that we convert. Each is Llama, except for the differences listed here.

use serde_json::Value as Json;

use super::Error;

#[derive(Debug)]
pub(super) struct Family {
    /// The CLASS of `CLASSForCausalLM` or `CLASSModel` in `config.json`.
    pub(super) class: &'static str,
    /// The architecture's name in the engine.
    pub(super) architecture: &'static str,
    /// Whether the engine rotates neighbouring elements of a head, and not its halves.
    pub(super) interleaves: bool,
    /// Whether queries and keys have norms of their own.
    pub(super) head_norms: bool,
    pub(super) experts: Option<ExpertNames>,
}

/// The names of a checkpoint's mixture-of-experts modules.
#[derive(Debug)]
pub(super) struct ExpertNames {
    pub(super) module: &'static str,
    pub(super) gate_up_down: [&'static str; 3],
}

const LLAMA: Family = Family {
    class: "Llama",
    architecture: "llama",
    interleaves: true,
    head_norms: false,
    experts: None,
};

const QWEN3: Family = Family {
    class: "Qwen3",
    architecture: "qwen3",
    interleaves: false,
    head_norms: true,
    experts: None,
};

pub(super) const ALL: [Family; 6] = [
    LLAMA,
    Family {
        class: "Mistral",
        ..LLAMA
    },
    Family {
        class: "Mixtral",
        experts: Some(ExpertNames {
            module: "block_sparse_moe",
            gate_up_down: ["w1", "w3", "w2"],
        }),
        ..LLAMA
    },
    Family {
        class: "Qwen2",
        architecture: "qwen2",
        head_norms: false,
        ..QWEN3
    },
    QWEN3,
    Family {
        class: "Qwen3Moe",
        architecture: "qwen3moe",
        experts: Some(ExpertNames {
            module: "mlp",
            gate_up_down: ["gate_proj", "up_proj", "down_proj"],
        }),
        ..QWEN3
    },
];

impl Family {
    pub(super) fn of(config: &Json) -> Result<&'static Self, Error> {
        let name = config["architectures"][0].as_str();
        let name = name.or(config["model_type"].as_str()).unwrap_or("unnamed");
        let class = name
            .trim_end_matches("ForCausalLM")
            .trim_end_matches("Model");
        let class = class.replace('_', "");
        ALL.iter()
            .find(|family| family.class.eq_ignore_ascii_case(&class))
            .ok_or_else(|| Error::Architecture(name.to_owned()))
    }
}
