use std::io;

use lower::Mismatch;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Mailbox(#[from] wire::mailbox::Error),
    #[error(transparent)]
    Weights(#[from] weights::Error),
    #[error(transparent)]
    Cuda(#[from] cuda::Error),
    #[error("this CPU has none of our kernels' instruction sets")]
    NoKernels,
    #[error("the executor has no memory for a pass: {0}")]
    NoMemory(io::Error),
    #[error("refused: the executor was sent {}", .0.0)]
    Command(Mismatch),
    #[error("refused: the executor was sent a step that has {}", .0.0)]
    Step(Mismatch),

    // These two are what a device sees.
    #[error("the executor has ended")]
    Ended,
    #[error("{0}")]
    Answer(String),
}

impl Error {
    /// Whether the error ends the executor, and not only the VMs that have met it.
    pub(crate) fn is_fatal(&self) -> bool {
        matches!(self, Self::Cuda(cuda::Error::Call { .. }))
    }
}

impl From<Mismatch> for Error {
    fn from(reason: Mismatch) -> Self {
        Self::Command(reason)
    }
}
