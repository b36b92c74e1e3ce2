//! Messages that lie about their length, or change after the doorbell, through a real mailbox.

use std::fs::File;
use std::io::Write as _;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};

use control::{Kernels, Meter};
use device::Error;
use ggml_sys::{Op, Type};
use wire::channel::{self, CAPACITY, Channel, NUMBER, REQUESTS};
use wire::mailbox;
use wire::message::{Allocate, CommandHeader, Define, Fill, Fixed, Read, Run, Write};
use zerocopy::IntoBytes;

use crate::builder::{Builder, MEMORY};
use crate::guest::{QUOTA, assert_refused, at, config, encode, floats};

/// A guest's end of a device that is served on another thread.
struct Link {
    channel: Channel,
    memory: File,
    doorbell: UnixStream,
    meter: File,
    device: JoinHandle<Result<(), Error>>,
}

impl Link {
    /// A guest that has allocated its whole quota, as [`MEMORY`].
    fn new() -> Self {
        let [memory, meter] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        memory.set_len(mailbox::BYTES as u64).unwrap();
        let (doorbell, far) = UnixStream::pair().unwrap();
        channel::announce(&doorbell, &mailbox::IN_ORDER).unwrap();
        let [its_memory, its_meter] = [&memory, &meter].map(|file| file.try_clone().unwrap());
        let config = config(Kernels::Auto, Vec::new());
        let mut link = Self {
            channel: Channel::guest(&memory, doorbell.try_clone().unwrap().into()).unwrap(),
            device: thread::spawn(move || {
                let links = device::Links {
                    executor: None,
                    memory: its_memory.into(),
                    doorbell: far.into(),
                    meter: its_meter,
                    control: None,
                    resumes: false,
                    scheduler: None,
                    offers: None,
                };
                device::serve(&config, links)
            }),
            memory,
            doorbell,
            meter,
        };
        link.send(&encode(
            Allocate {
                device: 0,
                size: QUOTA,
            },
            &[],
        ));
        assert_eq!(link.receive(), MEMORY.as_bytes());
        link
    }

    fn send(&mut self, request: &[u8]) {
        self.channel.write(request).unwrap();
        self.channel.send().unwrap();
    }

    fn receive(&mut self) -> Vec<u8> {
        let mut reply = vec![0; self.channel.receive().unwrap()];
        self.channel.read(0, &mut reply);
        reply
    }

    /// The offset of `bytes` in the shared memory.
    fn find(&self, bytes: &[u8]) -> u64 {
        let mut head = vec![0; 1 << 20];
        self.memory
            .read_exact_at(&mut head, REQUESTS as u64)
            .unwrap();
        (REQUESTS
            + head
                .windows(bytes.len())
                .position(|window| window == bytes)
                .unwrap()) as u64
    }

    /// The device's outcome. It must end without a reply.
    fn end(mut self) -> Result<(), Error> {
        assert!(matches!(
            self.channel.receive(),
            Err(channel::Error::Closed)
        ));
        self.device.join().unwrap()
    }
}

/// A graph, and a request that runs it and is answered with 9.
fn square() -> (Builder, Vec<u8>) {
    let mut graph = Builder::default();
    let x = graph.leaf(Type::F32, &[1]);
    let square = graph.node(Op::Sqr, &[x], Type::F32, &[1]);
    let request = [
        encode(
            Write {
                to: graph[x].address,
            },
            3f32.as_bytes(),
        ),
        encode(Define { device: 0, slot: 0 }, graph.tensors.as_bytes()),
        encode(Run { slot: 0 }, &[]),
        encode(
            Read {
                from: graph[square].address,
                size: 4,
            },
            &[],
        ),
    ];
    (graph, request.concat())
}

#[test]
fn the_device_serves_until_its_guest_goes() {
    let mut link = Link::new();
    link.send(&square().1);
    assert_eq!(floats(&link.receive()), [9.]);
    let meter = Meter::read(&link.meter);
    assert_eq!(
        (meter.replies, meter.graphs_run, meter.bytes_written),
        (2, 1, 4)
    );
    drop((link.channel, link.doorbell));
    link.device.join().unwrap().unwrap();
}

#[test]
fn a_request_has_a_bounded_length() {
    for length in [CAPACITY as u64 + 1, u64::MAX] {
        let mut link = Link::new();
        let to = at(MEMORY, 0);
        link.send(&encode(
            Write { to },
            &vec![1; CAPACITY - Write::encoded_len(0)],
        ));
        assert_eq!(link.receive(), b"");

        let number = 3u64;
        link.memory
            .write_all_at([number, length].as_bytes(), (REQUESTS + NUMBER) as u64)
            .unwrap();
        link.doorbell.write_all(number.as_bytes()).unwrap();
        assert!(
            matches!(link.end(), Err(Error::Channel(channel::Error::TooLong(n))) if n == length)
        );
    }
}

#[test]
fn a_reply_has_a_bounded_length() {
    let mut link = Link::new();
    let read = |size: usize| {
        encode(
            Read {
                from: at(MEMORY, 0),
                size: size as u64,
            },
            &[],
        )
    };
    link.send(&read(CAPACITY));
    assert_eq!(link.receive().len(), CAPACITY);
    link.send(&[read(CAPACITY), read(1)].concat());
    assert!(matches!(
        link.end(),
        Err(Error::Channel(channel::Error::TooLong(_)))
    ));
}

#[test]
fn a_command_lies_inside_its_request() {
    for (kind, length, words) in [
        (Write::KIND, u32::MAX, "ends inside a command"),
        (Write::KIND, 32, "ends inside a command"),
        (Write::KIND, 8, "a Write command cannot be 8 bytes long"),
        (Define::KIND, 24, "a Define command cannot be 24 bytes long"),
        (0, 8, "0 is not a command"),
    ] {
        let mut link = Link::new();
        link.send(&[CommandHeader { kind, length }.as_bytes(), &[0; 24]].concat());
        assert_refused(link.end(), words);
    }
}

#[test]
fn rewriting_a_request_after_the_doorbell_changes_nothing() {
    let (graph, request) = square();
    let mut evil = graph[1];
    evil.address.offset = QUOTA;
    let mut link = Link::new();

    // Slow commands go first, and more of them until the rewriting has beaten the device.
    let slow = encode(
        Fill {
            to: at(MEMORY, 0),
            size: QUOTA,
            value: 1,
        },
        &[],
    );
    let won_the_race = (4..12).any(|doublings| {
        let requests = Meter::read(&link.meter).requests;
        link.channel
            .write(&[&slow.repeat(1 << doublings)[..], &request].concat())
            .unwrap();
        let node = link.find(graph[1].as_bytes());
        link.channel.send().unwrap();
        while Meter::read(&link.meter).requests == requests {
            assert!(!link.device.is_finished());
            thread::yield_now();
        }
        link.memory.write_all_at(evil.as_bytes(), node).unwrap();
        let in_time = Meter::read(&link.meter).is_busy();
        assert_eq!(floats(&link.receive()), [9.]);
        in_time
    });
    assert!(won_the_race);

    // The same change is refused when it is made before the device takes its copy.
    link.channel.write(&request).unwrap();
    link.memory
        .write_all_at(evil.as_bytes(), link.find(graph[1].as_bytes()))
        .unwrap();
    link.channel.send().unwrap();
    assert_refused(link.end(), "rule on extent:");
}
