//! The device's state, saved as the commands that would recreate it.
//!
//! So a restore is no separate entry point: it passes the same checks as a guest's requests.
//!
//! The state is a list of frames, each a `u64` length and that many bytes. An empty frame ends it.
//! The first holds a [`Header`]. Each later frame holds one command, after the handle of the buffer
//! that the command makes, if any. In the middle of an exchange, a device sends only the end.

use std::io::{BufReader, BufWriter, Read, Write};
use std::ops::Range;

use control::frame_length;
use ggml_sys::backend::USAGE_COMPUTE;
use wire::channel::ChannelState;
use wire::message::{
    self, Address, Allocate, Command, Define, Fixed, Handle, MapFile, Request, SetUsage,
};
use wire::sparse;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Error;
use crate::buffers::BufferSpec;
use crate::state::State;

/// The bytes saved at once: few enough to stay in the CPU's cache between copies.
const CHUNK: usize = 256 << 10;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    position: ChannelState,
    last_handle: Handle,
}

pub(crate) fn save(
    state: &mut State,
    at: Option<ChannelState>,
    out: impl Write,
) -> Result<(), Error> {
    let mut out = Frames(BufWriter::new(out));
    if let Some(position) = at {
        let header = Header {
            position,
            last_handle: state.buffers.last_handle(),
        };
        out.frame(&[header.as_bytes()])?;
        for buffer in state.buffers.list() {
            save_buffer(state, &buffer, &mut out)?;
        }
        for (slot, program) in state.programs() {
            let device = state.device_number(program.resource);
            let tensors = program.source().as_bytes();
            out.command(Handle::NONE, &Define { device, slot }, tensors)?;
        }
    }
    out.frame(&[])?;
    out.0.flush().map_err(Error::io("save the state"))
}

fn save_buffer(
    state: &mut State,
    buffer: &BufferSpec,
    out: &mut Frames<impl Write>,
) -> Result<(), Error> {
    let (handle, size, usage) = (buffer.handle, buffer.size, buffer.usage.into());
    let device = state.device_number(buffer.resource);
    match buffer.file {
        Some((file, offset)) => {
            let file = file as u64;
            out.command(
                handle,
                &MapFile {
                    device,
                    file,
                    offset,
                    size,
                },
                &[],
            )?;
        }
        None => out.command(handle, &Allocate { device, size }, &[])?,
    }
    out.command(
        Handle::NONE,
        &SetUsage {
            buffer: handle,
            usage,
        },
        &[],
    )?;
    // ggml sets a graph's inputs before each run, so scratch space carries nothing between requests.
    if buffer.file.is_some() || buffer.usage == USAGE_COMPUTE {
        return Ok(());
    }
    // A GPU holds copies of the weights. Those that still match their file are saved as loads.
    let mut done = 0;
    for load in state.loads_into(handle) {
        if load.to.offset >= done && state.is_as_loaded(&load, CHUNK)? {
            save_bytes(state, handle, done..load.to.offset, out)?;
            out.command(Handle::NONE, &load, &[])?;
            done = load.to.offset + load.size;
        }
    }
    save_bytes(state, handle, done..size, out)
}

fn save_bytes(
    state: &mut State,
    buffer: Handle,
    range: Range<u64>,
    out: &mut Frames<impl Write>,
) -> Result<(), Error> {
    let chunks = |run: Range<u64>| {
        run.clone()
            .step_by(CHUNK)
            .map(move |offset| (offset, run.end))
    };
    for (offset, end) in state
        .buffers
        .touched(buffer, range)
        .into_iter()
        .flat_map(chunks)
    {
        let start = Address { buffer, offset };
        let bytes = state
            .buffers
            .read(start, (end - offset).min(CHUNK as u64))?;
        for run in sparse::runs(&bytes) {
            let to = start.plus(run.start);
            out.command(Handle::NONE, &message::Write { to }, &bytes[run])?;
        }
    }
    Ok(())
}

struct Frames<W: Write>(BufWriter<W>);

impl<W: Write> Frames<W> {
    fn command(&mut self, made: Handle, command: &impl Fixed, tail: &[u8]) -> Result<(), Error> {
        let mut bytes = Vec::new();
        command.encode(tail, |piece| bytes.extend_from_slice(piece));
        self.frame(&[made.as_bytes(), &bytes])
    }

    fn frame(&mut self, parts: &[&[u8]]) -> Result<(), Error> {
        let length: u64 = parts.iter().map(|part| part.len() as u64).sum();
        let mut all = [length.as_bytes()].into_iter().chain(parts.iter().copied());
        all.try_for_each(|part| self.0.write_all(part))
            .map_err(Error::io("save the state"))
    }
}

/// Restores into a new `state`. Nothing may follow the saved state on `from` until this returns.
pub(crate) fn restore(state: &mut State, from: impl Read) -> Result<ChannelState, Error> {
    let mut from = BufReader::new(from);
    let unreadable = |cause| Error::io("read the saved state")(cause);
    if frame_length(&mut from).map_err(unreadable)? != size_of::<Header>() {
        return Err(Error::Saved);
    }
    let header = Header::read_from_io(&mut from).map_err(unreadable)?;
    let mut request = Request::default();
    while let length @ 1.. = frame_length(&mut from).map_err(unreadable)? {
        let length = length
            .checked_sub(size_of::<Handle>())
            .ok_or(Error::Saved)?;
        let made = Handle::read_from_io(&mut from).map_err(unreadable)?;
        from.read_exact(request.replace(length))
            .map_err(unreadable)?;
        for command in request.commands() {
            replay(state, made, command?)?;
        }
    }
    state.buffers.finish();
    state.buffers.skip_to(header.last_handle)?;
    Ok(header.position)
}

fn replay(state: &mut State, made: Handle, command: Command<'_>) -> Result<(), Error> {
    match command {
        Command::Allocate(_) | Command::MapFile(_) => {
            state.buffers.skip_to(Handle(made.0.wrapping_sub(1)))?;
            state.execute(command, &mut |_| Ok(()))?;
            (state.buffers.last_handle() == made)
                .then_some(())
                .ok_or(Error::NoRoom)
        }
        Command::SetUsage(_) | Command::Write(..) | Command::Load(_) | Command::Define(..) => {
            state.execute(command, &mut |_| Ok(()))
        }
        _ => Err(Error::Saved),
    }
}
