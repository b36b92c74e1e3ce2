//! Copies a slot's state between the guest's buffers and a file of the host's prompt cache.
//!
//! The device does not know the file's layout. It only keeps the guest within the file that the host
//! has offered, and within its own buffers.

use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use control::Offer;
use wire::channel::CAPACITY;
use wire::message::{LoadPrompt, ReadPrompt, StorePrompt};

use crate::Error;
use crate::buffers::Buffers;

/// The bytes copied at once, which bounds the copy that a GPU's memory needs on the host.
const CHUNK: usize = 4 << 20;

/// The most loads that are put off. A model has two for each layer, unless its values are transposed.
const MAX_DEFERRED: usize = 1 << 16;

#[derive(Debug, Default)]
pub struct PromptFile {
    /// The socket on which the host's offers arrive.
    pub offers: Option<UnixStream>,
    open: Option<Offer>,
    /// Whether a write has failed or was past the limit. The guest survives that, and saves nothing.
    has_failed: bool,
    /// Loads that have been checked, and are put off until the guest has its reply. They then run while
    /// the guest parses and tokenises the request that they are for.
    deferred: Vec<LoadPrompt>,
}

impl PromptFile {
    /// Opens the latest offer, and returns the bytes that may be used.
    pub fn open(&mut self, writes: bool) -> u64 {
        let offer = self.offers.as_ref().and_then(Offer::latest);
        self.open = offer.filter(|offer| offer.writes == writes);
        self.has_failed = false;
        self.open.as_ref().map_or(0, |offer| offer.bytes)
    }

    /// Lets go of the file, whose memory the host may want back.
    pub fn close(&mut self) {
        self.open = None;
    }

    pub fn is_intact(&self) -> bool {
        !self.has_failed
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) {
        let offer = self.range(offset, bytes.len() as u64, true).ok();
        let offer = offer.filter(|_| !self.has_failed);
        self.has_failed = offer.is_none_or(|offer| offer.file.write_all_at(bytes, offset).is_err());
    }

    pub fn read(&self, ReadPrompt { offset, size }: ReadPrompt) -> Result<Vec<u8>, Error> {
        let offer = self.range(offset, size, false)?;
        let length = usize::try_from(size).ok().filter(|&size| size <= CAPACITY);
        let mut bytes = vec![0; length.ok_or(Error::PromptRange { offset, size })?];
        offer
            .file
            .read_exact_at(&mut bytes, offset)
            .map_err(unreadable)?;
        Ok(bytes)
    }

    pub fn store(&mut self, buffers: &mut Buffers, store: StorePrompt) -> Result<(), Error> {
        buffers.extent(store.from, store.size, false)?;
        for (done, size) in chunks(store.size) {
            let bytes = buffers.read(store.from.plus(done), size as u64)?;
            self.write(store.offset.saturating_add(done as u64), &bytes);
        }
        Ok(())
    }

    /// Checks a load, and puts it off. The caller calls [`Self::finish_loads`] before any other command.
    pub fn load(&mut self, buffers: &mut Buffers, load: LoadPrompt) -> Result<(), Error> {
        buffers.extent(load.to, load.size, true)?;
        self.range(load.offset, load.size, false)?;
        if self.deferred.len() == MAX_DEFERRED {
            self.finish_loads(buffers)?;
        }
        self.deferred.push(load);
        Ok(())
    }

    pub fn has_loads(&self) -> bool {
        !self.deferred.is_empty()
    }

    pub fn finish_loads(&mut self, buffers: &mut Buffers) -> Result<(), Error> {
        for load in std::mem::take(&mut self.deferred) {
            let file = &self.range(load.offset, load.size, false)?.file;
            for (done, size) in chunks(load.size) {
                let read = |to: &mut [u8]| file.read_exact_at(to, load.offset + done as u64);
                buffers
                    .write_with(load.to.plus(done), size, read)?
                    .map_err(unreadable)?;
            }
        }
        Ok(())
    }

    /// The open file, if that range of it may be used in that way.
    fn range(&self, offset: u64, size: u64, writes: bool) -> Result<&Offer, Error> {
        let allows = |offer: &&Offer| {
            offer.writes == writes
                && offset
                    .checked_add(size)
                    .is_some_and(|end| end <= offer.bytes)
        };
        (self.open.as_ref().filter(allows)).ok_or(Error::PromptRange { offset, size })
    }
}

/// The start and the length of each chunk of a checked extent.
fn chunks(size: u64) -> impl Iterator<Item = (usize, usize)> {
    let size = usize::try_from(size).expect("an extent lies in memory");
    (0..size)
        .step_by(CHUNK)
        .map(move |done| (done, CHUNK.min(size - done)))
}

fn unreadable(cause: io::Error) -> Error {
    Error::io("read a cached prompt")(cause)
}
