use std::io;
use std::path::PathBuf;

/// A path that runs this very program, even if its file has been replaced since we started.
pub fn program() -> io::Result<PathBuf> {
    Ok("/proc/self/exe".into())
}
