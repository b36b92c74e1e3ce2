//! Checks of this host, each with the command that fixes a failure.

use std::fs;
use std::path::Path;

use engine::tool::Tool;
use engine::{Arch, Engine, GpuApi, GpuBackend, Nvidia};
use home::{Config, Home, Settings};
use ledger::{Location, Reader};
use plan::HostMemory;
use plan::units::show;
use serde::Serialize;
use vmm::accel;
use vmm::drivers::lume::{Installed, metal};
use vmm::drivers::qemu::Board;
use vmm::gpu::{Effort, Hardware};

/// The memory that is enough to run the smaller default model.
const MIN_MEMORY: u64 = 1_000_000_000;
/// The disk space that is enough to build the engine, or to pull and convert a small model.
const MIN_DISK: u64 = 2_000_000_000;

/// PCI's vendor id of NVIDIA, and its class of display controllers.
const NVIDIA: &str = "0x10de";
const DISPLAY_CLASS: &str = "0x03";
/// The PCI device id at which Blackwell begins, which includes RTX 50.
const BLACKWELL: u16 = 0x2900;

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    ok: bool,
    /// What was found, or what is missing.
    detail: String,
    /// The command that fixes the problem, if there is one.
    pub fix: Option<String>,
}

impl Check {
    pub const COLUMNS: [&str; 3] = ["CHECK", "OK", "DETAIL"];

    pub fn row(&self) -> [String; 3] {
        let ok = if self.ok { "yes" } else { "no" };
        [self.name, ok, &self.detail].map(String::from)
    }

    fn pass(name: &'static str, detail: impl ToString) -> Self {
        Self {
            name,
            ok: true,
            detail: detail.to_string(),
            fix: None,
        }
    }

    fn fail(name: &'static str, detail: impl ToString, fix: Option<&str>) -> Self {
        Self {
            ok: false,
            fix: fix.map(Into::into),
            ..Self::pass(name, detail)
        }
    }
}

pub fn check_host(home: &Home) -> Vec<Check> {
    let cache = home.cache.path("");
    let mut checks = vec![
        engine(home),
        qemu(),
        accelerator(home),
        gpu(home),
        memory(),
        disk("disk for models", &home.dir, "NEARMETAL_HOME"),
        disk("disk for the cache", &cache, "NEARMETAL_CACHE"),
    ];
    checks.extend(ledger(home));
    let protections = jail::Protections::probe().report().into_iter();
    checks.extend(protections.map(|protection| Check {
        ok: protection.active,
        ..Check::pass(protection.name, protection.detail)
    }));
    if let Err(error) = Arch::HOST.check() {
        let fix = "rustup target add aarch64-unknown-linux-gnu";
        checks.push(Check::fail("guest", error, Some(fix)));
    }
    if cfg!(target_os = "macos") || Installed::exists() {
        checks.extend([lume(), preference()]);
    }
    checks
}

fn install(tools: &[Tool]) -> String {
    let commands: Vec<_> = tools.iter().map(|tool| tool.install_command()).collect();
    commands.join(" && ")
}

fn engine(home: &Home) -> Check {
    const BUILD: &str = "nearmetal internal engine";
    if let Some(engine) = Engine::cached(&home.cache) {
        return match engine.missing_library() {
            Some(line) => {
                let detail =
                    format!("it needs glibc 2.34 and GCC 12's libstdc++, or later ones: {line}");
                Check::fail("engine", detail, None)
            }
            None => Check::pass("engine", engine.dir().display()),
        };
    }
    let mut missing = engine::BUILD_TOOLS.to_vec();
    missing.retain(|tool| tool.find().is_err());
    if missing.is_empty() {
        let detail = "it is not built yet; the first `run` or `serve` builds it";
        return Check::fail("engine", detail, Some(BUILD));
    }
    let names: Vec<_> = missing.iter().map(|tool| tool.program).collect();
    let detail = format!("it is not built, and its build needs {}", names.join(", "));
    let fix = format!("{} && {BUILD}", install(&missing));
    Check::fail("engine", detail, Some(&fix))
}

fn qemu() -> Check {
    let tool = Board::of(Arch::HOST).qemu;
    let fix = tool.install_command();
    if tool.find().is_err() {
        let detail = "it is not installed, so the default driver will not work";
        return Check::fail("qemu", detail, Some(&fix));
    }
    match tool.lines(|qemu| qemu.arg("--version")) {
        Ok(lines) => Check::pass("qemu", lines.into_iter().next().unwrap_or_default()),
        Err(broken) => Check::fail("qemu", broken, Some(&tool.reinstall_command())),
    }
}

fn accelerator(home: &Home) -> Check {
    let Err(obstacle) = accel::availability(&home.cache, Arch::HOST) else {
        let (_, name) = accel::HYPERVISOR;
        let detail = format!("{name} is there, and each start tries it first");
        return Check::pass("accelerator", detail);
    };
    let detail = format!("guests are emulated, because {obstacle}");
    Check::fail("accelerator", detail, obstacle.fix.as_deref())
}

fn lume() -> Check {
    match Installed::find() {
        Ok(lume) if lume.can_disable_vnc => Check::pass("lume", lume.version),
        Ok(Installed { version, .. }) => {
            let detail = format!("{version} cannot turn a guest's VNC server off");
            Check::fail("lume", detail, Some("brew upgrade lume"))
        }
        Err(error) => Check::fail("lume", error, Some("brew install lume")),
    }
}

fn preference() -> Check {
    const NAME: &str = "macOS guests' GPU";
    if metal::is_unrestricted() {
        return Check::pass(NAME, "the host lets guests use all of the GPU's features");
    }
    let detail = "the host holds guests to an old feature level, so they may decode at 5% of native. \
                  The preference that lifts this is undocumented and covers all your VMs, so it is \
                  yours to set, with them stopped; `defaults delete` undoes it";
    Check::fail(NAME, detail, Some(&metal::unrestrict()))
}

fn gpu(home: &Home) -> Check {
    // Why llama.cpp's kernels for CUDA are not there and cannot be built.
    let obstacle = || {
        let engine = Engine::cached(&home.cache)?;
        GpuBackend::cached(&home.cache, &engine, GpuApi::Cuda).err()
    };
    let reason = match Hardware::without_building(home, &Settings::default(), Effort::Look) {
        Ok(Hardware::Gpu(gpu)) => {
            let (free, total) = (show(gpu.info.free_bytes), show(gpu.info.total_bytes));
            let (name, api) = (&gpu.info.name, gpu.api);
            let mut detail = format!("{name} through {api}, with {free} of {total} free");
            if let Some(obstacle) = gpu.has_kernels().then(obstacle).flatten() {
                detail += &format!(". For models that our kernels do not run, {obstacle}");
                let install = Nvidia::here().toolkit_command();
                detail.extend(install.map(|it| format!(", or `{it}`")));
            }
            return Check::pass("gpu", detail);
        }
        Ok(Hardware::Cpu(reason)) => reason.unwrap_or("the engine is not built yet".into()),
        Err(error) => error.to_string(),
    };
    if GpuApi::NATIVE == GpuApi::Metal {
        let build = "nearmetal bench --synthetic 1b --device metal";
        return Check::fail("gpu", reason, Some(build));
    }
    let nvidia = Nvidia::here();
    if let Err(error) = nvidia.make_nodes() {
        return Check::fail("gpu", error, Some("sudo nvidia-modprobe -u -c 0"));
    }
    if !nvidia.has_driver() {
        return match newest_nvidia_gpu(Path::new("/sys/bus/pci/devices")) {
            // Elsewhere the driver is in no repository that a host has by default.
            Some(_) if !Path::new("/usr/bin/apt-get").exists() => {
                let detail = "this host has an NVIDIA GPU, but no driver is loaded; install your distribution's";
                Check::fail("gpu", detail, None)
            }
            Some(device) => no_driver(device, Path::new("/usr/bin/ubuntu-drivers").exists()),
            None => Check::pass("gpu", "none found; computing on the CPU"),
        };
    }
    let build = "nearmetal bench --synthetic 1b --device cuda";
    let fix = match nvidia.toolkit_command() {
        Some(install) => Some(format!("{install} && {build}")),
        None => obstacle().is_none().then(|| build.into()),
    };
    Check::fail("gpu", reason, fix.as_deref())
}

/// The highest device id of NVIDIA's GPUs on the PCI `bus`, which lists a GPU even without a driver.
fn newest_nvidia_gpu(bus: &Path) -> Option<u16> {
    let devices = fs::read_dir(bus).into_iter().flatten().flatten();
    let ids = devices.filter_map(|device| {
        let read = |name| fs::read_to_string(device.path().join(name)).unwrap_or_default();
        let is_gpu = read("vendor").trim() == NVIDIA && read("class").starts_with(DISPLAY_CLASS);
        let id = u16::from_str_radix(read("device").trim().strip_prefix("0x")?, 16);
        id.ok().filter(|_| is_gpu)
    });
    ids.max()
}

fn no_driver(device: u16, is_ubuntu: bool) -> Check {
    let mut detail = "this host has an NVIDIA GPU, but no driver is loaded".to_owned();
    let install = if is_ubuntu {
        "sudo ubuntu-drivers install"
    } else if device >= BLACKWELL {
        detail +=
            "; it needs the open modules from version 570 on, which NVIDIA's own repository has";
        "sudo apt-get install nvidia-open"
    } else {
        "sudo apt-get install nvidia-driver"
    };
    Check::fail("gpu", detail, Some(&format!("{install} && sudo reboot")))
}

/// Whether PostgreSQL can be reached, if the ledger is there.
fn ledger(home: &Home) -> Option<Check> {
    let config = match Config::load_for_ledger(home) {
        Ok(config) => config,
        Err(error) => return Some(Check::fail("ledger", error, None)),
    };
    let reached = Location::configured(&home.dir, config.ledger_url())
        .and_then(|location| Reader::new(&location).check().map(|()| location.url()));
    match reached {
        Ok(url) => Some(Check::pass("ledger", url?)),
        Err(error) => Some(Check::fail("ledger", error, None)),
    }
}

fn memory() -> Check {
    let Some(memory) = HostMemory::here() else {
        let fix = "sudo mount -t proc proc /proc";
        return Check::fail("memory", "/proc/meminfo cannot be read", Some(fix));
    };
    let whose = if memory.is_cgroup {
        "this cgroup's"
    } else {
        "the host's"
    };
    let (free, total) = (show(memory.free()), show(memory.total_bytes));
    let detail = format!("VMs may take {free} more, which brings {whose} {total} to 90%");
    if memory.free() >= MIN_MEMORY {
        return Check::pass("memory", detail);
    }
    let detail = format!("{detail}; end what takes most, or raise the limit");
    let fix = "ps -eo rss,pid,comm | sort -rn | head";
    Check::fail("memory", detail, Some(fix))
}

/// The bytes that we may write in `dir`, which need not exist yet. It is an error if we may not.
fn free_disk(dir: &Path) -> std::io::Result<u64> {
    let nearest = dir.ancestors().find(|dir| dir.exists()).unwrap_or(dir);
    rustix::fs::access(nearest.join("."), rustix::fs::Access::WRITE_OK)?;
    let disk = rustix::fs::statvfs(nearest)?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
}

fn disk(name: &'static str, dir: &Path, variable: &str) -> Check {
    let path = dir.display();
    match free_disk(dir).map(|free| (free >= MIN_DISK, show(free))) {
        Ok((true, free)) => Check::pass(name, format!("{free} free in {path}")),
        Ok((false, free)) => {
            let detail = format!("only {free} free in {path}; free some, or move {variable}");
            Check::fail(name, detail, Some("nearmetal prune"))
        }
        Err(cause) => {
            let fix = format!(r#"export {variable}="$HOME/{}""#, variable.to_lowercase());
            let detail = format!("cannot write in {path}: {cause}");
            Check::fail(name, detail, Some(&fix))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_driver_to_install_suits_the_newest_gpu() {
        let bus = tempfile::tempdir().unwrap();
        let fix_with = |slot, class, device| {
            let folder = bus.path().join(slot);
            fs::create_dir(&folder).unwrap();
            for (name, value) in [("vendor", NVIDIA), ("class", class), ("device", device)] {
                fs::write(folder.join(name), format!("{value}\n")).unwrap();
            }
            no_driver(newest_nvidia_gpu(bus.path())?, false).fix
        };
        assert_eq!(fix_with("audio", "0x040300", "0x2f80"), None);
        let rtx_4060 = fix_with("first", "0x030000", "0x2882").unwrap();
        let rtx_5090 = fix_with("second", "0x030000", "0x2b85").unwrap();
        assert!(rtx_4060.contains("nvidia-driver") && rtx_5090.contains("nvidia-open"));
    }
}
