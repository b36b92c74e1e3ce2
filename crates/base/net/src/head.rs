//! What a response's headers say of a file.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::{Checksum, Response};

/// Headers whose whole value is a hash, in hex or base64: Artifactory's, S3's and HTTP's old one.
const HASH_HEADERS: [&str; 6] = [
    "x-checksum-sha256",
    "x-checksum-sha1",
    "x-checksum-md5",
    "x-amz-checksum-sha256",
    "x-amz-checksum-sha1",
    "content-md5",
];
/// Headers that list `ALGORITHM=BASE64`: those of RFC 9530 and RFC 3230, and Google Cloud Storage's.
const HASH_LISTS: [&str; 3] = ["repr-digest", "digest", "x-goog-hash"];
const LISTED_ALGORITHMS: [&str; 3] = ["sha-256", "sha", "md5"];

/// A response without its body.
#[derive(Debug)]
pub struct Head(pub(crate) Response);

impl Head {
    pub fn get(&self, name: &str) -> Option<&str> {
        header(&self.0, name)
    }

    pub fn redirects(&self) -> bool {
        self.0.status().is_redirection()
    }

    /// The strongest hash in the headers that are meant for one.
    pub fn checksum(&self) -> Option<Checksum> {
        let whole = HASH_HEADERS.iter().filter_map(|name| self.get(name));
        let listed = HASH_LISTS
            .iter()
            .flat_map(|&name| self.0.headers().get_all(name))
            .flat_map(|list| list.to_str().unwrap_or_default().split(','))
            .filter_map(|entry| entry.trim().split_once('='))
            .filter(|(name, _)| LISTED_ALGORITHMS.contains(&&*name.to_ascii_lowercase()))
            .map(|(_, hash)| hash.trim_matches(':'));
        let parse = |text: &str| {
            Checksum::from_hex(text)
                .or_else(|| Checksum::from_bytes(&BASE64_STANDARD.decode(text).ok()?))
        };
        let found = whole.chain(listed).filter_map(parse);
        found.max_by_key(Checksum::algorithm)
    }

    /// The entity tag in the header `name`, if it has the form of a hash. It need not be one.
    pub fn tag(&self, name: &str) -> Option<Checksum> {
        let tag = self.get(name)?.trim_start_matches("W/").trim_matches('"');
        // Some servers wrap it: `sha256:HEX`, `{SHA1{HEX}}`.
        Checksum::from_hex(tag.trim_end_matches('}').rsplit([':', '{']).next()?)
    }
}

/// A header's value, if it is text.
pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
