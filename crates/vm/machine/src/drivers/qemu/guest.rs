//! A running guest, as something that can be saved and brought back.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use wire::boot::Wake;
use zerocopy::IntoBytes;

use super::monitor::{MAX_STATE_BYTES, Monitor};
use crate::drivers::Accel;
use crate::snapshot::{self, Conditions, Draft, Part, Saved, Snapshot, pages};
use crate::{Error, Kernels};

/// Enough to write tens of gigabytes to a slow disk.
const DEVICE_DEADLINE: Duration = Duration::from_secs(10 * 60);

/// The virtual hardware. A saved guest runs only on the same.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VirtualHardware {
    pub accel: Accel,
    pub board: String,
    pub private_bytes: u64,
    /// Whether its device has the repacked weights.
    pub is_packed: bool,
    /// A guest resumes on the kernels that computed its KV cache.
    #[serde(default = "Kernels::stored_default")]
    pub kernels: Kernels,
}

#[derive(Debug)]
pub(crate) struct Guest {
    pub(super) hardware: VirtualHardware,
    pub(super) conditions: Conditions,
    pub(super) private: File,
    pub(super) shared: File,
    pub(super) monitor: Monitor,
    pub(super) wake: UnixStream,
    /// The device's control socket.
    pub(super) device: UnixStream,
    /// An honest device has no more state than there is memory for it.
    pub(super) most_device_bytes: u64,
}

impl Guest {
    /// Leaves it paused. `None` if it was in the middle of an exchange with its device. The draft
    /// keeps its own errors, so after one from here the guest cannot go on.
    pub fn save(&mut self, draft: &mut Draft) -> Result<Option<Saved>, Error> {
        self.monitor.pause()?;
        let frames = draft.part(Part::Device, |out| {
            copy_frames(&self.device, self.most_device_bytes, out)
        });
        if frames.map_err(silent("the device"))? == 0 {
            return Ok(None);
        }
        let machine = self.monitor.save()?;
        draft.part(Part::Machine, |out| out.write_all(&machine))?;
        draft.part(Part::Shared, |out| pages::save(&self.shared, out))?;
        draft.part(Part::Private, |out| pages::save(&self.private, out))?;
        self.hardware.board = self.monitor.board()?;
        Ok(Some(Saved {
            conditions: self.conditions.clone(),
            guest: self.hardware.clone(),
        }))
    }

    /// Lets it run again, with the right time and random numbers of its own.
    pub fn resume(&mut self) -> Result<(), Error> {
        self.monitor.resume()?;
        let mut wake = Wake::default();
        File::open("/dev/urandom")?.read_exact(&mut wake.seed)?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH);
        wake.nanoseconds = now.unwrap_or_default().as_nanos().try_into().unwrap_or(0);
        let mut port = &self.wake;
        let answer = port
            .write_all(wake.as_bytes())
            .and_then(|()| port.read_exact(&mut [0]));
        answer.map_err(silent("the guest"))
    }

    /// Its memory and its device must have been filled.
    pub(super) fn load_machine(&mut self, snapshot: &Snapshot) -> Result<(), Error> {
        let mut machine = Vec::new();
        snapshot.part(Part::Machine, |part| {
            part.take(MAX_STATE_BYTES).read_to_end(&mut machine)
        })?;
        self.monitor.load(&machine)
    }
}

/// Returns when the device has taken its state.
pub fn load_device(snapshot: &Snapshot, mut device: &UnixStream) -> Result<(), snapshot::Error> {
    snapshot.part(Part::Device, |part| {
        io::copy(part, &mut device)?;
        device.read_exact(&mut [0])
    })
}

/// Asks the device for its state, and returns how many frames that had.
fn copy_frames(device: &UnixStream, most: u64, out: &mut dyn Write) -> io::Result<usize> {
    { device }.write_all(&[1])?;
    let deadline = Instant::now() + DEVICE_DEADLINE;
    let mut device = Until { device, deadline }.take(most);
    let (mut frame, mut count) = (Vec::new(), 0);
    loop {
        frame.resize(control::frame_length(&mut device)?, 0);
        device.read_exact(&mut frame)?;
        out.write_all((frame.len() as u64).as_bytes())?;
        out.write_all(&frame)?;
        if frame.is_empty() {
            return Ok(count);
        }
        count += 1;
    }
}

/// A device that has been broken into cannot keep us waiting by sending slowly.
struct Until<'a> {
    device: &'a UnixStream,
    deadline: Instant,
}

impl Read for Until<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if Instant::now() > self.deadline {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.device.read(bytes)
    }
}

fn silent(who: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Ended(format!("{who} does not answer: {cause}"))
}
