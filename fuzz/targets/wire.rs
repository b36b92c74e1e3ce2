//! Any bytes, as a request to the device and as a guest's side of the HTTP link.

#![no_main]

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
use wire::message::{ALIGN, Command, CommandHeader, Fixed, Request};
use wire::mux::{self, Side};
use zerocopy::IntoBytes;

/// Binding to no name gets a unique abstract one, which leaves no file behind.
static LISTENER: LazyLock<UnixListener> = LazyLock::new(|| {
    let socket = net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
    net::bind(&socket, &SocketAddrUnix::new_unnamed()).unwrap();
    net::listen(&socket, 1).unwrap();
    socket.into()
});

fuzz_target!(|bytes: &[u8]| {
    decode(bytes);
    demultiplex(bytes);
});

/// Checks that each command encodes to its source bytes, and that only an error leaves any over.
fn decode(bytes: &[u8]) {
    let mut request = Request::default();
    request.replace(bytes.len()).copy_from_slice(bytes);
    let mut rest = bytes;
    let mut commands = request.commands();
    while let Some(command) = commands.next() {
        let Ok(command) = command else {
            assert!(commands.next().is_none(), "nothing follows an error");
            return;
        };
        let encoded = encode(command);
        assert!(rest.starts_with(&encoded));
        rest = &rest[encoded.len().next_multiple_of(ALIGN)..];
        if let Command::Define(_, tensors) = command {
            let _ = check::Topology::check(tensors);
        }
    }
    assert!(rest.is_empty());
}

/// Encodes a command without the padding, which may hold anything.
fn encode(command: Command<'_>) -> Vec<u8> {
    fn bytes<C: Fixed>(fixed: C, tail: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        fixed.encode(tail, |piece| bytes.extend_from_slice(piece));
        bytes.truncate(size_of::<CommandHeader>() + size_of::<C>() + tail.len());
        bytes
    }
    match command {
        Command::Hello(fixed) => bytes(fixed, &[]),
        Command::QueryMemory(fixed) => bytes(fixed, &[]),
        Command::Allocate(fixed) => bytes(fixed, &[]),
        Command::MapFile(fixed) => bytes(fixed, &[]),
        Command::Free(fixed) => bytes(fixed, &[]),
        Command::SetUsage(fixed) => bytes(fixed, &[]),
        Command::Write(fixed, tail) => bytes(fixed, tail),
        Command::Sampler(fixed) => bytes(fixed, &[]),
        Command::OpenPrompt(fixed) => bytes(fixed, &[]),
        Command::WritePrompt(fixed, tail) => bytes(fixed, tail),
        Command::ReadPrompt(fixed) => bytes(fixed, &[]),
        Command::StorePrompt(fixed) => bytes(fixed, &[]),
        Command::LoadPrompt(fixed) => bytes(fixed, &[]),
        Command::CheckPrompt(fixed) => bytes(fixed, &[]),
        Command::Load(fixed) => bytes(fixed, &[]),
        Command::Read(fixed) => bytes(fixed, &[]),
        Command::ReadLogits(fixed, tail) => bytes(fixed, tail.as_bytes()),
        Command::Fill(fixed) => bytes(fixed, &[]),
        Command::CopyBytes(fixed) => bytes(fixed, &[]),
        Command::Define(fixed, tail) => bytes(fixed, tail.as_bytes()),
        Command::Run(fixed) => bytes(fixed, &[]),
        Command::SupportsOp(fixed, tail) => bytes(fixed, tail.as_bytes()),
        Command::AllocSize(fixed, tail) => bytes(fixed, tail.as_bytes()),
        Command::Optimize(fixed, tail) => bytes(fixed, tail.as_bytes()),
    }
}

/// Feeds `bytes` to a host that has one client, on stream 1. The host must end, report only
/// protocol errors, and forward no more than it was sent.
fn demultiplex(bytes: &[u8]) {
    let mut client = UnixStream::connect_addr(&LISTENER.local_addr().unwrap()).unwrap();
    client.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let (near, mut far) = UnixStream::pair().unwrap();
    let outcome = std::thread::scope(|scope| {
        let host = scope.spawn(|| mux::run(near.into(), Side::Host(LISTENER.try_clone().unwrap())));
        // The stream is open once the host says anything.
        far.read_exact(&mut [0]).unwrap();
        // The host may hang up part way.
        let _ = far.write_all(bytes);
        let _ = far.shutdown(Shutdown::Write);
        host.join().unwrap()
    });
    assert!(!matches!(outcome, Err(mux::Error::Io(_))), "{outcome:?}");
    let mut passed_on = Vec::new();
    if let Err(error) = client.read_to_end(&mut passed_on) {
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }
    assert!(passed_on.len() <= bytes.len());
}
