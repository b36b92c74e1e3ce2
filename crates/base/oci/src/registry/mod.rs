//! The client of a registry, by the OCI distribution specification.

mod auth;
mod credentials;
mod pull;
mod push;
mod session;
mod upload;

use std::fmt;
use std::path::PathBuf;

use files::At;
use oci_spec::distribution::Reference;

use crate::Error;
use session::Session;

const SCHEMES: [&str; 2] = ["oci://", "docker://"];

#[derive(Clone, Debug)]
pub struct Options {
    /// Whether to go without TLS to a host that is not this one.
    pub plain_http: bool,
    /// The folder for unfinished uploads' addresses, and for the repository that each blob was last seen in.
    pub notes: PathBuf,
}

/// One tag or digest of one repository.
#[derive(Debug)]
pub struct Repository {
    reference: Reference,
    session: Session,
    notes: PathBuf,
}

/// Parses `[oci://][HOST/]NAME[:TAG][@DIGEST]`. Without a host it is Docker Hub's.
pub fn parse_reference(text: &str) -> Result<Reference, Error> {
    let wrong = |cause: &str| Error::Reference {
        text: format!("{text:.300}"),
        cause: cause.into(),
    };
    let parsed = without_scheme(text).parse::<Reference>();
    let reference = parsed.map_err(|_| {
        wrong("it must be HOST/NAME in lower case, and then :TAG or @sha256:DIGEST")
    })?;
    match reference.digest() {
        Some(digest) if !digest.starts_with("sha256:") => Err(wrong("its digest is no SHA-256")),
        _ if !reference.whole().is_ascii() => Err(wrong("its tag must be ASCII")),
        _ => Ok(reference),
    }
}

fn without_scheme(text: &str) -> &str {
    let bare = SCHEMES.iter().find_map(|scheme| text.strip_prefix(scheme));
    bare.unwrap_or(text)
}

impl Repository {
    pub fn to_pull(reference: &Reference, options: &Options) -> Result<Self, Error> {
        Self::open(reference.clone(), options, "pull")
    }

    /// The reference must name its host, so that a slip does not publish anything on Docker Hub.
    pub fn to_push(text: &str, options: &Options) -> Result<Self, Error> {
        let reference = parse_reference(text)?;
        let (host, _) = without_scheme(text).split_once('/').unwrap_or_default();
        let cause = if !host.contains(['.', ':']) && host != "localhost" {
            "it must start with the registry's host, which is docker.io for Docker Hub"
        } else if reference.digest().is_some() {
            "a push takes a tag, and prints the digest"
        } else {
            return Self::open(reference, options, "pull,push");
        };
        let (text, cause) = (text.into(), cause.into());
        Err(Error::Reference { text, cause })
    }

    fn open(reference: Reference, options: &Options, actions: &str) -> Result<Self, Error> {
        Ok(Self {
            session: Session::open(&reference, options.plain_http, actions)?,
            reference,
            notes: options.notes.clone(),
        })
    }

    pub fn reference(&self) -> &Reference {
        &self.reference
    }

    /// The file that has the name of a repository of this registry in which `digest` was seen.
    fn sighting(&self, digest: &str) -> PathBuf {
        let key = files::sha256_of(format!("{} {digest}", self.reference.registry()));
        self.notes.join(key).with_extension("seen")
    }

    /// Notes that this repository has `digest`, so that a push to another can mount it.
    fn note_sighting(&self, digest: &str) {
        let (path, name) = (self.sighting(digest), self.reference.repository());
        let write = |()| std::fs::write(&path, name).at("write", &path);
        // Without the note, that push is only slower.
        drop(files::create_private(&self.notes).and_then(write));
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.reference.fmt(formatter)
    }
}
