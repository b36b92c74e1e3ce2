use std::thread::{self, JoinHandle};
use std::time::Duration;

use tempfile::TempDir;

use super::stream::WINDOW;
use super::*;

struct Host {
    dir: TempDir,
    mux: JoinHandle<Result<(), Error>>,
}

impl Host {
    /// Starts a host, and also returns the guest's end of the link.
    fn start() -> (Self, UnixStream) {
        let dir = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(dir.path().join("host")).unwrap();
        let (near, far) = UnixStream::pair().unwrap();
        (
            Self {
                dir,
                mux: thread::spawn(|| run(near.into(), Side::Host(listener))),
            },
            far,
        )
    }

    /// A host with a guest whose server, if `listening`, echoes.
    fn with_guest(listening: bool) -> Self {
        let (host, link) = Self::start();
        let path = host.dir.path().join("guest");
        if listening {
            let server = UnixListener::bind(&path).unwrap();
            thread::spawn(move || {
                for socket in server.incoming().flatten() {
                    thread::spawn(move || io::copy(&mut &socket, &mut &socket));
                }
            });
        }
        thread::spawn(|| run(link.into(), Side::Guest(path)));
        host
    }

    fn connect(&self) -> UnixStream {
        let socket = UnixStream::connect(self.dir.path().join("host")).unwrap();
        socket
            .set_read_timeout(Some(Duration::from_secs(60)))
            .unwrap();
        socket
    }

    fn assert_echoes(&self, seed: u8, length: usize) {
        let socket = self.connect();
        let sent: Vec<u8> = (0..=250).cycle().skip(seed.into()).take(length).collect();
        let mut received = vec![0; length];
        thread::scope(|scope| {
            scope.spawn(|| (&socket).write_all(&sent).unwrap());
            (&socket).read_exact(&mut received).unwrap();
        });
        assert!(
            received == sent,
            "stream {seed} got other bytes than it sent"
        );
    }
}

#[test]
fn many_streams_keep_their_own_bytes() {
    let host = Host::with_guest(true);
    thread::scope(|scope| {
        for seed in 0..24 {
            let host = &host;
            scope.spawn(move || host.assert_echoes(seed, 5 * WINDOW + 17));
        }
    });
}

#[test]
fn a_client_that_stops_reading_holds_up_no_other() {
    let host = Host::with_guest(true);
    let mut stalled = host.connect();
    stalled
        .set_write_timeout(Some(Duration::from_millis(300)))
        .unwrap();
    assert!(
        stalled.write_all(&vec![0; 64 << 20]).is_err(),
        "the link buffered without bound"
    );
    host.assert_echoes(1, 3 * WINDOW);
}

#[test]
fn closed_streams_make_room_for_new_ones() {
    let host = Host::with_guest(true);
    (0..2 * MAX_STREAMS).for_each(|_| host.assert_echoes(0, 10));
}

#[test]
fn a_server_that_is_not_listening_closes_the_connection() {
    assert_eq!(Host::with_guest(false).connect().read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_guest_that_breaks_the_protocol_is_cut_off() {
    let data = vec![0; MAX_DATA + 1];
    let flood = vec![Frame::Data(&data[1..]); 256];
    for (frames, rule) in [
        (&[Frame::Open][..], "cannot open"),
        (&[Frame::Credit(1)], "not sent"),
        (&[Frame::Data(&data)], "too long"),
        (&flood, "its window"),
    ] {
        let (host, mut link) = Host::start();
        let _client = host.connect();
        link.read_exact(&mut [0; 16]).unwrap();
        let mut bytes = Vec::new();
        frames.iter().for_each(|frame| frame.encode(1, &mut bytes));
        // The host may hang up before it has read everything.
        drop(link.write_all(&bytes));
        let error = host.mux.join().unwrap().unwrap_err().to_string();
        assert!(error.contains(rule), "{error}");
    }
}
