//! Time limits on the sockets that join us to a VM.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::Errno;

/// Sets the timeouts of reads and writes. A time of zero is an error.
pub fn set_timeouts(socket: &UnixStream, time: Duration) -> io::Result<()> {
    let set = (socket.set_read_timeout(Some(time))).and(socket.set_write_timeout(Some(time)));
    match set {
        // macOS refuses once the peer has closed, and then nothing can block.
        Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => Ok(()),
        set => set,
    }
}
