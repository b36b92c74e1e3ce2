//! File systems, kernel modules and devices.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::mount::{MountFlags, mount};
use wire::boot;

use crate::{Context, Result};

const DEVICE_DEADLINE: Duration = Duration::from_secs(30);

pub fn start() -> Result<()> {
    for (kind, path) in [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys")] {
        fs::create_dir_all(path).context(format_args!("create {path}"))?;
        mount(kind, path, kind, MountFlags::NOSUID, None).context(format_args!("mount {path}"))?;
    }
    load_modules()?;
    // Where the console's driver is a module, the kernel could not open it for us.
    let console = wait_for("the console", || open("/dev/hvc0"))?;
    rustix::stdio::dup2_stdout(&console)
        .and(rustix::stdio::dup2_stderr(&console))
        .context("use the console")?;
    // The console may be descriptor 0, which no port may get: the server's stdin replaces it.
    std::mem::forget(console);
    Ok(())
}

fn load_modules() -> Result<()> {
    let entries = fs::read_dir(boot::MODULES_DIR).context("list the modules")?;
    let mut paths: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    for path in paths {
        let file = File::open(&path).context(format_args!("open {}", path.display()))?;
        rustix::system::finit_module(file, c"", 0)
            .context(format_args!("load {}", path.display()))?;
    }
    Ok(())
}

pub fn open_port(name: &str) -> Result<File> {
    wait_for(&format!("the virtio-serial port {name}"), || {
        let mut ports = fs::read_dir("/sys/class/virtio-ports").ok()?.flatten();
        let port = ports.find(|port| {
            fs::read_to_string(port.path().join("name")).is_ok_and(|text| text.trim() == name)
        })?;
        open(Path::new("/dev").join(port.file_name()))
    })
}

/// Links each name, in the working directory, to the disk whose serial number is its index.
pub fn name_disks(names: &[OsString]) -> Result<()> {
    let name_of = |disk: fs::DirEntry| {
        let serial = fs::read_to_string(disk.path().join("serial")).ok()?;
        let name = names.get(serial.trim().parse::<usize>().ok()?)?;
        Some((name, Path::new("/dev").join(disk.file_name())))
    };
    let what = "the model's disks, which need virtio_blk in the kernel";
    let disks = wait_for(what, || {
        let disks = fs::read_dir("/sys/block")
            .ok()?
            .flatten()
            .filter_map(name_of);
        let disks: Vec<_> = disks.filter(|(_, disk)| File::open(disk).is_ok()).collect();
        (disks.len() == names.len()).then_some(disks)
    })?;
    disks.iter().try_for_each(|(name, disk)| {
        std::os::unix::fs::symlink(disk, name).context(format_args!("link to {}", disk.display()))
    })
}

fn open(path: impl AsRef<Path>) -> Option<File> {
    File::options().read(true).write(true).open(path).ok()
}

/// Polls for a device. The kernel finds devices in the background, and no udev says when.
fn wait_for<T>(what: &str, find: impl Fn() -> Option<T>) -> Result<T> {
    let start = Instant::now();
    while start.elapsed() < DEVICE_DEADLINE {
        if let Some(found) = find() {
            return Ok(found);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Err(format!("cannot find {what}"))
}
