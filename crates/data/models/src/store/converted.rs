//! Makes a checkpoint's GGUF in a staging folder, and has it quantised.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use files::At;
use tempfile::TempDir;

use super::Quantize;
use crate::Error;
use crate::convert::Conversion;

/// The GGUF, and the folder that holds it. `source` names the checkpoint in errors. The caller holds the
/// lock of `staging`.
pub(super) fn make(
    source: &str,
    conversion: &Conversion,
    shards: &[(String, PathBuf)],
    staging: &Path,
    quantize: &Quantize<'_>,
) -> Result<(PathBuf, TempDir), Error> {
    let work_dir = work_dir(staging)?;
    let path = work_dir.path().join("converted.gguf");
    let converted = conversion.run(shards, &path);
    converted.map_err(|cause| Error::convert(source, cause))?;
    let Some(kind) = conversion.quantization else {
        return Ok((path, work_dir));
    };
    let quantized = work_dir.path().join("quantized.gguf");
    let failure = |cause| Error::Quantize {
        name: format!("{source}:{kind}"),
        cause,
    };
    quantize(&path, &quantized, kind).map_err(failure)?;
    // The quantiser parsed untrusted input, so a link from it must not lead out of its jail.
    if !fs::symlink_metadata(&quantized).is_ok_and(|status| status.is_file()) {
        return Err(failure("the quantiser wrote no file".into()));
    }
    Ok((quantized, work_dir))
}

/// An empty private folder. Its name is new, as a killed pull's quantiser may still be writing.
fn work_dir(staging: &Path) -> Result<TempDir, Error> {
    let parent = staging.join("work");
    files::remove(&parent)?;
    fs::create_dir_all(&parent).at("create", &parent)?;
    let folder = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(&parent);
    Ok(folder.at("create a folder in", &parent)?)
}
