//! Keeps the gateway running, through systemd or launchd. It runs as the user who installs it, and
//! needs no root.

#![forbid(unsafe_code)]

mod launchd;
mod systemd;
mod unit;

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use home::Home;

use unit::LABEL;
pub use unit::Unit;

#[derive(Clone, Copy, Debug, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "lowercase", const_into_str)]
pub enum Manager {
    Systemd,
    Launchd,
}

/// An argument that a service's file cannot hold.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadArgument(String);

pub fn install(home: &Home, manager: Manager, unit: &Unit) -> Result<()> {
    let path = manager.file()?;
    files::write_atomic(&path, manager.render(unit))?;
    // launchd does not make the folder of a log.
    std::fs::create_dir_all(&home.dir)?;
    if let Err(cause) = manager.start(unit) {
        bail!("{} is written, but {cause}", path.display());
    }
    Ok(())
}

pub fn remove(manager: Manager) -> Result<()> {
    let path = manager.file()?;
    if !path.exists() {
        bail!("no service is installed: there is no {}", path.display());
    }
    if let Err(cause) = manager.stop() {
        tracing::warn!("{cause}");
    }
    files::remove(&path)?;
    tracing::info!("Removed {}", path.display());
    Ok(())
}

/// The service that runs `serve` with these arguments.
pub fn describe(home: &Home, targets: &[String], listen: Option<SocketAddr>) -> Result<Unit> {
    let mut command = vec![text(std::env::current_exe()?)?, "serve".into()];
    command.extend(listen.map(|address| format!("--listen={address}")));
    for target in targets {
        if target.starts_with('-') {
            bail!(BadArgument(format!(
                "{target} is no target; write ./{target} for a file"
            )));
        }
        command.push(text(home.absolute_name(target))?);
    }
    let mut environment = vec![
        ("NEARMETAL_HOME", text(&home.dir)?),
        ("NEARMETAL_CACHE", text(home.cache.path(""))?),
    ];
    // The service manager's own `PATH` may lack QEMU.
    for name in ["PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"] {
        if let Some(value) = std::env::var_os(name) {
            environment.push((name, text(value)?));
        }
    }
    Ok(Unit {
        command,
        environment,
        log: text(home.dir.join("service.log"))?,
    })
}

fn text(word: impl Into<OsString>) -> Result<String, BadArgument> {
    let word = word.into();
    let plain = word.to_str().filter(|it| !it.contains(char::is_control));
    plain.map(Into::into).ok_or_else(|| {
        BadArgument(format!(
            "a service's file cannot hold {word:?}; use a name in UTF-8 without control characters"
        ))
    })
}

impl Manager {
    /// The text of the service's file.
    pub fn render(self, unit: &Unit) -> String {
        match self {
            Self::Systemd => unit.for_systemd(),
            Self::Launchd => unit.for_launchd(),
        }
    }

    fn file(self) -> Result<PathBuf> {
        let path = match self {
            Self::Systemd => {
                dirs::config_dir().map(|dir| dir.join("systemd/user").join(systemd::SERVICE))
            }
            Self::Launchd => {
                dirs::home_dir().map(|dir| dir.join(format!("Library/LaunchAgents/{LABEL}.plist")))
            }
        };
        path.context("this user has no home folder; set HOME")
    }

    fn start(self, unit: &Unit) -> Result<()> {
        match self {
            Self::Systemd => systemd::start(),
            Self::Launchd => launchd::start(&text(self.file()?)?, unit),
        }
    }

    fn stop(self) -> Result<()> {
        match self {
            Self::Systemd => systemd::stop(),
            Self::Launchd => launchd::stop(),
        }
    }
}

/// Runs a command, and returns its output.
fn call(words: &[&str]) -> Result<String> {
    let done = std::process::Command::new(words[0])
        .args(&words[1..])
        .output();
    let cause = match done {
        Ok(done) if done.status.success() => {
            return Ok(String::from_utf8_lossy(&done.stdout).into());
        }
        Ok(done) => String::from_utf8_lossy(&done.stderr).trim().to_owned(),
        Err(cause) => cause.to_string(),
    };
    bail!("`{}` failed: {cause}", words.join(" "))
}
