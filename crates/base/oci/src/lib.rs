//! OCI artifacts, in an [`Archive`] or in a registry's [`Repository`]. Every call blocks.
//!
//! Both are untrusted [`Source`]s: each blob is checked against its size and its digest, and no name in
//! them becomes a path. The registry's client is built on [`net`], as the `oci-client` crate can neither
//! resume an upload nor wait as long as `Retry-After` says.

#![forbid(unsafe_code)]

mod archive;
mod error;
mod package;
mod registry;
mod source;

pub use archive::Archive;
pub use error::Error;
pub use oci_spec::distribution::Reference;
pub use oci_spec::image::Descriptor;
pub use package::{Blob, Package};
pub use registry::{Options, Repository, parse_reference};
pub use source::{Artifact, Source, annotation, label};
