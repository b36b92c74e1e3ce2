//! What the host tells an executor: its model when it starts, and then each VM that joins.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, RawFd};
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::turn::Demand;
use crate::{Attachment, CudaDriver, rights};

/// The `--executor` setting.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::Display,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase", const_into_str)]
#[serde(rename_all = "lowercase")]
pub enum Sharing {
    /// The VM may share passes over the weights with other VMs of its model.
    #[default]
    Shared,
    /// No process that computes for the VM computes for another.
    Private,
}

/// An executor's job. Its descriptors are inherited ones.
#[derive(Debug, Serialize, Deserialize)]
pub struct ExecutorJob {
    pub config: ExecutorConfig,
    /// The socket on which each [`Member`] arrives.
    pub members: RawFd,
    pub meter: RawFd,
    pub scheduler: RawFd,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExecutorConfig {
    /// The files, in the order in which its VMs' devices have them.
    pub files: Vec<Attachment>,
    /// Without a GPU it computes on the CPU.
    pub gpu: Option<CudaDriver>,
    /// The cores that it may use.
    pub threads: u16,
    /// Whether guests have only the hardware threads that it computes on.
    pub no_spare_cpu: bool,
}

/// One end of a link between a device and an executor.
#[derive(Debug)]
pub struct Link {
    pub doorbell: UnixStream,
    /// A [mailbox](wire::mailbox), which no guest can reach.
    pub memory: File,
}

/// A VM that joins an executor.
#[derive(Debug)]
pub struct Member {
    pub link: Link,
    pub terms: Terms,
}

/// A VM's settings. They come from the host, so its device cannot change them.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Terms {
    pub demand: Demand,
    /// The most bytes that the VM may allocate.
    pub memory_quota: u64,
    /// The bandwidth limit, or 0 for none.
    pub bytes_per_s: u64,
}

impl Link {
    pub fn pair() -> io::Result<[Self; 2]> {
        let memory = platform::shared_memory("steps", wire::mailbox::BYTES as u64)?;
        let (first, second) = UnixStream::pair()?;
        let ends = [(first, memory.try_clone()?), (second, memory)];
        Ok(ends.map(|(doorbell, memory)| Self { doorbell, memory }))
    }
}

impl Member {
    pub fn send(&self, socket: &UnixStream) -> io::Result<()> {
        let Link { doorbell, memory } = &self.link;
        rights::send(socket, &self.terms, &[doorbell.as_fd(), memory.as_fd()])
    }

    /// The next member that has arrived, if any has.
    pub fn receive(socket: &UnixStream) -> Option<Self> {
        let (terms, [doorbell, memory]) = rights::receive(socket)?;
        let link = Link {
            doorbell: doorbell.into(),
            memory: memory.into(),
        };
        Some(Self { link, terms })
    }
}
