//! The one folder that a guest sees of the host: the model, the engine, the shim, the server's key
//! and the script that starts it.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use files::At;

use super::secret;
use crate::gpu::Gpu;
use crate::launch::Launch;
use crate::{Error, LumeError as Lume, arguments};

/// The folder's path in the guest, quoted for its shell.
pub const IN_GUEST: &str = "'/Volumes/My Shared Files/nearmetal'";
/// The start script, which takes the guest's address.
pub const SCRIPT: &str = "serve.sh";
/// The log's path in the guest, quoted for its shell.
pub const LOG: &str = "\"$HOME/nearmetal.log\"";
pub const PORT: u16 = 18080;

#[derive(Debug)]
pub struct SharedFolder {
    /// The folder's argument for `lume run`.
    pub argument: OsString,
    pub key: String,
}

impl SharedFolder {
    /// The folder's path under `dir`. Fails if Lume cannot share that path.
    pub fn path_in(dir: &Path) -> Result<PathBuf, Lume> {
        if dir.as_os_str().as_bytes().contains(&b':') {
            return Err(Lume::Colon(dir.into()));
        }
        Ok(dir.join("nearmetal"))
    }

    pub fn fill(launch: &Launch<'_>, gpu: Option<&Gpu>) -> Result<Self, Error> {
        let dir = Self::path_in(launch.dir)?;
        let engine = dir.join("engine");
        fs::create_dir_all(&engine).at("create", &engine)?;
        // On one APFS volume a copy takes no time and no space. A symbolic link would lead nowhere in
        // the guest, and a hard link would change the stamp by which the file is known.
        for (name, path) in arguments::files(launch) {
            fs::copy(path, dir.join(name)).at("copy", path)?;
        }
        let mut programs = files::children(launch.engine.dir())?;
        // ggml finds a back end that lies beside the program.
        programs.extend(gpu.map(|gpu| gpu.backend.library.clone()));
        for path in programs.iter().filter(|path| path.is_file()) {
            let copy = engine.join(path.file_name().unwrap_or_default());
            if !copy.exists() {
                fs::copy(path, copy).at("copy", path)?;
            }
        }
        let key = secret()?;
        let device = gpu.map_or("none", |gpu| &gpu.info.device);
        let script = script(&arguments::for_lume(launch, device))?;
        for (name, bytes) in [
            ("shim.dylib", engine::METAL_SHIM),
            ("key", key.as_bytes()),
            (SCRIPT, &script),
        ] {
            fs::write(dir.join(name), bytes).at("create a file in", &dir)?;
        }
        let mut argument = dir.into_os_string();
        argument.push(":ro");
        Ok(Self { argument, key })
    }
}

/// The start script. Users' arguments are only ever in this file, quoted, and never on a command line
/// that Lume joins.
///
/// macOS drops `DYLD_` variables on the way into its own programs, so they are set last. Lume keeps
/// all that a command prints until it ends, so the log goes to a file and only its end is printed.
fn script(arguments: &[OsString]) -> Result<Vec<u8>, Lume> {
    let words = shlex::bytes::try_join(arguments.iter().map(|word| word.as_bytes()));
    let before = format!(
        "DYLD_INSERT_LIBRARIES=\"$PWD/shim.dylib\" DYLD_LIBRARY_PATH=\"$PWD/engine\" \
         engine/{} --host \"$1\" --port {PORT} --api-key-file key ",
        engine::SERVER
    );
    let after = format!(" >{LOG} 2>&1 </dev/null\nstatus=$?\ntail -n 30 {LOG}\nexit $status\n");
    Ok([before.into(), words.or(Err(Lume::Nul))?, after.into()].concat())
}
