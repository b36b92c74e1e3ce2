//! llama-server in a Linux VM that has no network card.

mod board;
mod command;
mod guest;
mod memory;
mod monitor;
mod start;

use std::fs::File;
use std::time::SystemTime;

use engine::{Image, Kernel};
use home::{Home, Settings};

use super::{Driver, GuestSlot};
use crate::launch::Launch;
use crate::{BootInfo, Error, OnFailure, SnapshotError, Source};
pub use board::Board;
pub(crate) use memory::{allows_memory, has_room};
use start::Starter;

pub(crate) struct Qemu;

impl Driver for Qemu {
    fn check_host(&self, home: &Home, settings: &Settings) -> Result<(), Error> {
        settings.arch().check()?;
        Board::of(settings.arch()).qemu.find()?;
        kernel(home, settings).map(drop)
    }

    fn start(&self, launch: &Launch<'_>, slot: &GuestSlot) -> Result<BootInfo, Error> {
        let Launch { home, options, .. } = launch;
        let image = Image::ensure(&home.cache, launch.engine, &kernel(home, launch.settings)?)?;
        let (starter, log) = (Starter::new(launch, slot)?, &launch.group.log);
        let name = format!("{}.snapshot", starter.cache_key(&image)?.name());
        let boot_snapshot = options.boot_snapshots.as_ref().map(|dir| dir.join(name));
        let cached = boot_snapshot.clone().map(|path| Source {
            path,
            on_failure: OnFailure::Discard,
        });
        for Source { path, on_failure } in options.snapshots.iter().chain(&cached) {
            if *on_failure != OnFailure::Fail && !path.exists() {
                continue;
            }
            if *on_failure == OnFailure::Discard
                && let Some(what) = starter.change_since(path)
            {
                log.note(format_args!("It is not resumed, as {what} has changed"));
                continue;
            }
            match starter.resume(path) {
                Ok(info) => {
                    log.note(format_args!("Resumed from {}", path.display()));
                    // The cache evicts by this time.
                    if Some(path) == boot_snapshot.as_ref() {
                        drop(
                            File::open(path).and_then(|file| file.set_modified(SystemTime::now())),
                        );
                    }
                    return Ok(BootInfo {
                        automatic_source: (*on_failure == OnFailure::Discard).then(|| path.clone()),
                        ..info
                    });
                }
                Err(Error::Snapshot(error)) if *on_failure != OnFailure::Fail => {
                    log.warn(format_args!("{error}; it starts without that"));
                    // A snapshot that is whole and fits may have met a passing fault of the host's.
                    if *on_failure == OnFailure::Discard
                        && !matches!(error, SnapshotError::Refused { .. })
                    {
                        drop(files::remove(path));
                    }
                }
                Err(error) => return Err(error),
            }
        }
        Ok(BootInfo {
            boot_snapshot,
            ..starter.boot(&image)?
        })
    }
}

fn kernel(home: &Home, settings: &Settings) -> Result<Kernel, Error> {
    Ok(match &settings.kernel {
        Some(path) => Kernel::at(&home.cache, path, settings.arch())?,
        None => Kernel::default(&home.cache, settings.arch())?,
    })
}
