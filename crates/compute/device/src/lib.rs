//! The host's half of the device. For each request it copies, checks, meters and runs.
//!
//! All of this runs in a jailed process of its own, because all of it may call ggml's C code.

mod backend;
mod buffers;
mod compiler;
mod error;
mod front;
mod ggml;
mod ggml_graph;
mod logits;
mod offload;
pub mod pack;
mod persist;
mod probe;
mod program;
mod prompt_file;
mod query;
mod remote;
mod session;
mod speculation;
mod state;
pub mod worker;

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use control::DeviceConfig;
use wire::channel::{self, Channel};
use wire::message::Request;

pub use error::{Error, MAX_BUFFERS};
pub use ggml::Ggml;
pub use session::Session;

/// All of a device's connections to other processes.
#[derive(Debug)]
pub struct Links {
    pub memory: OwnedFd,
    pub doorbell: OwnedFd,
    pub meter: File,
    /// The socket for the device's [saved state](persist). A byte on it requests a save.
    pub control: Option<UnixStream>,
    /// Whether a saved state arrives first on `control`. The device acknowledges it with a byte.
    pub resumes: bool,
    /// The socket on which the device asks for its [turns](control::turn).
    pub scheduler: Option<UnixStream>,
    /// The socket on which the host [offers](control::Offer) prompt files.
    pub offers: Option<UnixStream>,
    pub executor: Option<control::Link>,
}

/// Serves one guest until it disconnects. Any error ends that guest.
pub fn serve(config: &DeviceConfig, links: Links) -> Result<(), Error> {
    match exchange(config, links) {
        Err(Error::Channel(channel::Error::Closed)) => Ok(()),
        other => other,
    }
}

fn exchange(config: &DeviceConfig, links: Links) -> Result<(), Error> {
    let mut session = Session::new(config, Some(links.meter), links.executor)?;
    if let Some(scheduler) = links.scheduler {
        session.take_turns(scheduler)?;
    }
    if let Some(offers) = links.offers {
        session.take_offers(offers);
    }
    let control = links.control.as_ref();
    let mut channel = match control.filter(|_| links.resumes) {
        Some(mut control) => {
            let position = session.restore(control)?;
            let channel = Channel::resume(&links.memory, links.doorbell, position)?;
            control.write_all(&[1]).map_err(channel::Error::from)?;
            channel
        }
        None => Channel::device(&links.memory, links.doorbell)?,
    };
    // With a GPU at work, cores are idle: one each for the guest, the device and the rest.
    let polls = config.gpu.is_some() && config.threads >= 3;
    let mut request = Request::default();
    loop {
        let Some(length) = channel.receive_unless(control.map(AsFd::as_fd))? else {
            let mut control = control.expect("nothing else interrupts");
            control.read_exact(&mut [0]).map_err(channel::Error::from)?;
            session.save(channel.position(), control)?;
            continue;
        };
        session.add_pause(channel.pause());
        channel.read(0, request.replace(length));
        session.handle(&request, &mut |answer| channel.write(answer))?;
        channel.allow_polling(polls && !session.is_crowded());
        channel.send()?;
        session.finish_loads()?;
        session.speculate()?;
    }
}
