//! The hashes that servers give for a file.

use std::io::{self, Read};

use md5::Md5;
use sha1::Sha1;
use sha2::{Digest, Sha256};

/// A file's hash. All but SHA-256 find damage, and not forgery.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checksum {
    algorithm: Algorithm,
    hex: String,
}

/// A hash function. The weakest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Algorithm {
    Md5,
    /// Of the file, of its Git blob, or of the blob of its Git LFS pointer. Servers do not say which.
    Sha1,
    Sha256,
}

impl Algorithm {
    pub fn name(self) -> &'static str {
        match self {
            Self::Md5 => "MD5",
            Self::Sha1 => "SHA-1",
            Self::Sha256 => "SHA-256",
        }
    }
}

impl Checksum {
    /// A hash in hex, whose length tells its algorithm. `None` for any other text.
    pub fn from_hex(text: &str) -> Option<Self> {
        Self::from_bytes(&hex::decode(text).ok()?)
    }

    pub(crate) fn from_bytes(digest: &[u8]) -> Option<Self> {
        let algorithm = match digest.len() {
            16 => Algorithm::Md5,
            20 => Algorithm::Sha1,
            32 => Algorithm::Sha256,
            _ => return None,
        };
        let hex = hex::encode(digest);
        Some(Self { algorithm, hex })
    }

    pub(crate) fn sha256(hex: &str) -> Self {
        Self {
            algorithm: Algorithm::Sha256,
            hex: hex.to_ascii_lowercase(),
        }
    }

    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    /// The hash in lower-case hex.
    pub fn hex(&self) -> &str {
        &self.hex
    }

    /// The hash of `input`, which is `length` bytes long, if it is not this one.
    pub(crate) fn mismatch(&self, input: impl Read, length: u64) -> io::Result<Option<String>> {
        let mut found = match self.algorithm {
            Algorithm::Md5 => vec![digest::<Md5>(input)?],
            Algorithm::Sha1 => sha1s(input, length)?,
            Algorithm::Sha256 => vec![digest::<Sha256>(input)?],
        };
        Ok((!found.contains(&self.hex)).then(|| found.swap_remove(0)))
    }
}

fn digest<D: Digest>(input: impl Read) -> io::Result<String> {
    let mut hasher = D::new();
    for_each_chunk(input, |chunk| hasher.update(chunk))?;
    Ok(hex::encode(hasher.finalize()))
}

/// The SHA-1 of a file's Git blob, of its Git LFS pointer's blob, and of the file itself.
fn sha1s(input: impl Read, length: u64) -> io::Result<Vec<String>> {
    let git_blob = |length: u64| Sha1::new_with_prefix(format!("blob {length}\0"));
    let (mut blob, mut plain, mut sha256) = (git_blob(length), Sha1::new(), Sha256::new());
    for_each_chunk(input, |chunk| {
        blob.update(chunk);
        plain.update(chunk);
        sha256.update(chunk);
    })?;
    let pointer = format!(
        "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize {length}\n",
        hex::encode(sha256.finalize())
    );
    let pointer = git_blob(pointer.len() as u64).chain_update(pointer);
    let all = [blob, pointer, plain].map(|hasher| hex::encode(hasher.finalize()));
    Ok(all.into())
}

fn for_each_chunk(mut input: impl Read, mut consume: impl FnMut(&[u8])) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 20];
    loop {
        match input.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(count) => consume(&buffer[..count]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Checksum;

    #[test]
    fn each_kind_of_hash_matches_its_file_and_no_other() {
        // From md5sum, sha1sum, sha256sum, and `git hash-object` of the file and of its LFS pointer.
        for hex in [
            "900150983CD24FB0D6963F7D28E17F72",
            "a9993e364706816aba3e25717850c26c9cd0d89d",
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
            "f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f",
            "80d7d501c2b256023dc42e46d958b9ac2ec283ee",
        ] {
            let checksum = Checksum::from_hex(hex).unwrap();
            assert_eq!(checksum.mismatch(&b"abc"[..], 3).unwrap(), None, "{hex}");
            assert!(checksum.mismatch(&b"abd"[..], 3).unwrap().is_some());
        }
    }

    #[test]
    fn other_text_is_no_hash() {
        let multipart = "900150983cd24fb0d6963f7d28e17f72-3";
        for text in ["", "5f3a-1c00", &"*".repeat(64), multipart] {
            assert_eq!(Checksum::from_hex(text), None);
        }
    }
}
