//! Why a file is not a usable GGUF.

use std::io;
use std::path::PathBuf;

/// A file that [`Header::read`](super::Header::read) refused.
#[derive(Debug, thiserror::Error)]
#[error("{} {kind}", path.display())]
pub struct Error {
    pub path: PathBuf,
    pub kind: ErrorKind,
}

/// What is wrong with a file. Each message continues a sentence that starts with the file's name.
#[derive(Debug, thiserror::Error)]
pub enum ErrorKind {
    #[error("cannot be read: {0}")]
    Unreadable(io::Error),
    #[error("is a folder, not a GGUF model; name a .gguf file")]
    Folder,
    #[error("is not a regular file; name a .gguf file")]
    Special,
    #[error("is empty, not a GGUF model; download it again")]
    Empty,
    #[error("is an HTML page, not a GGUF model; download it again from the file's direct link")]
    Html,
    #[error("is a Git LFS pointer, not a GGUF model; fetch the real file with `git lfs pull`")]
    LfsPointer,
    #[error(
        "is a safetensors file, not a GGUF model; \
         `nearmetal pull org/repo` converts its Hugging Face repository"
    )]
    Safetensors,
    #[error("is not a GGUF model; name a .gguf file or a Hugging Face reference")]
    NotGguf,
    #[error("is truncated: it has {length} bytes and needs at least {needed}; download it again")]
    Truncated { length: u64, needed: u64 },
    #[error("has GGUF version {0}, and only little-endian 2 and 3 are read; get a current file")]
    Version(u32),
    #[error("has {found} {what}, over the limit of {limit}; it is probably damaged")]
    Limit {
        what: &'static str,
        found: u64,
        limit: u64,
    },
    #[error(
        "has a tensor {name:?} of type {id}, which the engine does not know; \
         use another quantisation"
    )]
    TensorType { name: String, id: u32 },
    #[error("is damaged: the tensor {name:?} {reason}; download it again")]
    Tensor { name: String, reason: &'static str },
    #[error("is damaged: the key {key:?} {reason}; download it again")]
    Key { key: String, reason: &'static str },
}
