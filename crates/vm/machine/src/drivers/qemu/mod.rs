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
use crate::{Error, Host, Settings};
pub use board::Board;
pub(crate) use guest::Guest;
pub use guest::Shape;
use start::Starter;

pub(crate) struct Qemu;

impl Driver for Qemu {
    fn check_host(&self, host: &Host, settings: &Settings) -> Result<(), Error> {
        settings.arch().check()?;
        Board::of(settings.arch()).qemu.find()?;
        kernel(host, settings).map(drop)
    }

    fn start(&self, launch: &Launch<'_>) -> Result<Started, Error> {
        let Launch {
            host, roster, vm, ..
        } = launch;
        let image = Image::ensure(&host.cache, launch.engine, &kernel(host, launch.settings)?)?;
        let mut starter = Starter::new(launch)?;
        let recipe = starter.recipe(&image)?;
        let ready = roster.shelf().map(|shelf| shelf.ready(recipe));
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

fn kernel(host: &Host, settings: &Settings) -> Result<Kernel, Error> {
    Ok(match &settings.kernel {
        Some(path) => Kernel::at(&host.cache, path, settings.arch())?,
        None => Kernel::default(&host.cache, settings.arch())?,
    })
}
