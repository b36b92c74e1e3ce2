//! llama-server in a Linux VM that has no network card.

pub mod accel;
mod board;
mod command;
mod guest;
mod memory;
mod monitor;
mod start;

use engine::{Image, Kernel};

use super::{Driver, Launch, Started};
use crate::snapshot::Source;
use crate::{Error, Home, Settings};
pub use board::Board;
pub(crate) use guest::Guest;
pub use guest::VirtualHardware;
use start::Starter;

pub(crate) struct Qemu;

impl Driver for Qemu {
    fn check_host(&self, home: &Home, settings: &Settings) -> Result<(), Error> {
        settings.arch().check()?;
        Board::of(settings.arch()).qemu.find()?;
        kernel(home, settings).map(drop)
    }

    fn start(&self, launch: &Launch<'_>) -> Result<Started, Error> {
        let Launch {
            home, roster, vm, ..
        } = launch;
        let image = Image::ensure(&home.cache, launch.engine, &kernel(home, launch.settings)?)?;
        let mut starter = Starter::new(launch)?;
        let cache_key = starter.cache_key(&image)?;
        let ready = roster.shelf().map(|shelf| shelf.ready(cache_key));
        for source in Source::all(roster, vm, ready.clone()) {
            match source.open().and_then(|snapshot| starter.resume(&snapshot)) {
                Ok(started) => {
                    source.served(vm);
                    return Ok(started);
                }
                Err(error) => source.failed(vm, error)?,
            }
        }
        Ok(Started {
            ready,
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
