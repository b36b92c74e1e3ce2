//! Finds the modules that the guest needs. A downloaded package has no index of them, so this reads
//! the modules themselves.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use files::At;

use super::format;
use crate::{Error, cache, compression};

/// The drivers that the guest needs. Each is either a module or built in.
const DRIVERS: [&str; 3] = ["virtio_pci", "virtio_console", "virtio_blk"];

/// The needed modules' names and uncompressed contents, each after its dependencies.
pub fn needed(dir: &Path) -> Result<Vec<(String, Vec<u8>)>, Error> {
    let mut available = HashMap::new();
    index(dir, &mut available)?;
    let mut found = Vec::new();
    DRIVERS
        .into_iter()
        .try_for_each(|name| add(name, &mut available, &mut found))?;
    Ok(found)
}

fn index(dir: &Path, available: &mut HashMap<String, PathBuf>) -> Result<(), Error> {
    for path in cache::list(dir)? {
        if path.is_dir() && !path.is_symlink() {
            index(&path, available)?;
        } else if let Some((name, _)) = path
            .file_name()
            .and_then(|name| name.to_str()?.split_once(".ko"))
        {
            available.insert(name.replace('-', "_"), path);
        }
    }
    Ok(())
}

fn add(
    name: &str,
    available: &mut HashMap<String, PathBuf>,
    found: &mut Vec<(String, Vec<u8>)>,
) -> Result<(), Error> {
    let Some((name, path)) = available.remove_entry(&name.replace('-', "_")) else {
        return Ok(());
    };
    let module = fs::read(&path)
        .and_then(|bytes| compression::decompress(&bytes))
        .at("read", &path)?;
    let depends = format::bytes_after(&module, b"\0depends=")
        .and_then(|rest| rest.split(|&byte| byte == 0).next());
    for dependency in String::from_utf8_lossy(depends.unwrap_or_default()).split(',') {
        add(dependency, available, found)?;
    }
    found.push((name, module));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dependencies_come_first_and_once() {
        let root = tempfile::tempdir().unwrap();
        for (path, depends) in [
            ("block/virtio_blk.ko", "virtio,virtio-ring"),
            ("char/virtio_console.ko", "virtio_ring"),
            ("virtio/virtio_ring.ko", "virtio"),
            ("virtio/virtio.ko", ""),
            ("net/virtio_net.ko", "virtio"),
        ] {
            files::write_atomic(root.path().join(path), format!("ELF\0depends={depends}\0"))
                .unwrap();
        }
        let names: Vec<_> = needed(root.path())
            .unwrap()
            .into_iter()
            .map(|(name, _)| name)
            .collect();
        assert_eq!(
            names,
            ["virtio", "virtio_ring", "virtio_console", "virtio_blk"]
        );
    }
}
