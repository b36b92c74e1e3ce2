//! Why a repository cannot be converted.

const ADVICE: &str = "pull a GGUF repository of this model instead";

/// A conversion error. Each message continues "cannot convert REPOSITORY: ".
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Files(#[from] files::Error),
    #[error(
        "its architecture is {0:?}, and only {known} are converted; {ADVICE}",
        known = super::classes()
    )]
    Architecture(String),
    #[error("it uses {0}, which is not supported; {ADVICE}")]
    Unsupported(String),
    #[error(
        "{0} is not a quantisation that can be made here; choose one of {choices}, F16, BF16, F32",
        choices = super::QUANTIZATIONS.join(", ")
    )]
    Quantization(String),
    #[error("it has no file {0:?}; {ADVICE}")]
    MissingFile(String),
    #[error("its {file} is invalid: {cause}; {ADVICE}")]
    Invalid { file: String, cause: String },
    #[error("its tensor {name:?} {reason}; {ADVICE}")]
    Tensor { name: String, reason: String },
    #[error("its tensor {0:?} has values that F16 cannot hold; pull it as :BF16, or {ADVICE}")]
    Range(String),
}

impl Error {
    pub(crate) fn invalid(file: &str, cause: impl ToString) -> Self {
        Self::Invalid {
            file: file.to_owned(),
            cause: cause.to_string(),
        }
    }

    pub(super) fn tensor(name: &str, reason: impl Into<String>) -> Self {
        Self::Tensor {
            name: name.to_owned(),
            reason: reason.into(),
        }
    }
}
