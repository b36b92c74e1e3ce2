//! Why a model cannot be found or pulled.

use std::path::PathBuf;

use crate::{convert, gguf, hub};

/// An error of this crate. Each message includes its cause.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Files(#[from] files::Error),
    #[error(transparent)]
    Gguf(#[from] gguf::Error),
    #[error(transparent)]
    Hub(#[from] hub::Error),
    #[error(transparent)]
    Oci(#[from] oci::Error),
    #[error("a registry's model is known only once it is stored; run `nearmetal pull {0}`")]
    NoPreview(String),
    #[error("cannot convert {repository}: {cause}")]
    Convert {
        repository: String,
        cause: convert::Error,
    },
    #[error("{0} is a folder of safetensors; convert it first, with `nearmetal pull {0}`")]
    NotConverted(String),
    #[error("cannot quantise {name}: {cause}")]
    Quantize { name: String, cause: String },
    #[error(
        "{0:?} is not a stored model, a file or a Hugging Face reference (org/repo[:QUANT]); \
         `nearmetal ls` lists the stored models"
    )]
    Unknown(String),
    #[error("there is no file {}; check the path", .0.display())]
    NoFile(PathBuf),
    #[error("{} is {what}, not a model; name the GGUF that holds the weights", path.display())]
    NoModel { path: PathBuf, what: &'static str },
    #[error("{} is not a projector; name the model's mmproj file", .0.display())]
    NoProjector(PathBuf),
    #[error(
        "{} is missing: it is shard {number} of {count}; download it into the same folder",
        path.display()
    )]
    MissingShard {
        path: PathBuf,
        number: u64,
        count: u64,
    },
    #[error("{} {reason}; download all shards again, and keep their names", path.display())]
    Shard { path: PathBuf, reason: String },
    #[error(
        "{name} is split into {count} files, over the limit of {}; \
         join them with `llama-gguf-split --merge`",
        gguf::MAX_SHARDS
    )]
    TooManyShards { name: String, count: u64 },
    #[error("the path {} is not valid UTF-8; rename the file or its folder", .0.display())]
    PathEncoding(PathBuf),
    #[error(
        "{0:?} cannot name a model; choose a name of 1 to 200 bytes that has no slash or \
         control character and starts with no dash"
    )]
    BadName(String),
    #[error("{} changed while it was copied; try again when nothing writes to it", .0.display())]
    Unsettled(PathBuf),
    #[error("{} is no adapter for {model}: {reason}", path.display())]
    Adapter {
        path: PathBuf,
        model: String,
        reason: String,
    },
    #[error("{draft} cannot draft for {model}: {reason}")]
    Draft {
        draft: String,
        model: String,
        reason: &'static str,
    },
    #[error("{} is no chat template: {reason}", path.display())]
    Template { path: PathBuf, reason: String },
    #[error("another model is already stored as {0}; choose a name with `--as NAME`")]
    NameTaken(String),
    #[error(
        "{}, a file of the model {name}, is missing or damaged; \
         pull the model again, or forget it with `nearmetal rm`",
        path.display()
    )]
    Lost { name: String, path: PathBuf },
    #[error(
        "the model {name} has a file of the kind {role:?}, which this nearmetal cannot serve; upgrade it"
    )]
    UnknownRole { name: String, role: String },
    #[error("no stored model is called {0:?}; `nearmetal ls` lists them")]
    NotStored(String),
    #[error("{given} is stored as {}; remove it by that name", names.join(" and "))]
    StoredAs { given: String, names: Vec<String> },
    #[error("{0} is in use by another nearmetal command, such as `run` or `bench`; end that first")]
    InUse(String),
}

impl Error {
    pub(crate) fn convert(repository: &str, cause: convert::Error) -> Self {
        let repository = repository.to_owned();
        Self::Convert { repository, cause }
    }

    /// Whether the hub could not be reached.
    pub fn is_network(&self) -> bool {
        matches!(
            self,
            Self::Hub(hub::Error::Download(net::Error::Network { .. }))
        )
    }

    /// Whether the hub lacks the model, or will not give it.
    pub fn is_refusal(&self) -> bool {
        use hub::Error::{Download, Gated, NoWeights, NotFound, Refused, TokenRefused};
        matches!(
            self,
            Self::Hub(
                Gated { .. }
                    | Refused { .. }
                    | TokenRefused { .. }
                    | NotFound(_)
                    | NoWeights(_)
                    | Download(net::Error::Status { status: 404, .. })
            )
        )
    }
}
