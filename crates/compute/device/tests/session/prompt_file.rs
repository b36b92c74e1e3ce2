//! A guest reaches only the prompt file that the host has offered last, and only as it was offered.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use control::Offer;
use wire::message::{CheckPrompt, LoadPrompt, OpenPrompt, ReadPrompt, StorePrompt, WritePrompt};

use crate::builder::MEMORY;
use crate::guest::{Guest, SIZE, assert_refused, at, encode};

fn connected() -> (Guest, UnixStream) {
    let (mut guest, (host, device)) = (Guest::new(), UnixStream::pair().unwrap());
    guest.session.take_offers(device);
    (guest, host)
}

/// Offers 8 bytes of a file that has `contents`.
fn offer(host: &UnixStream, contents: &[u8], writes: bool) -> File {
    let offer = Offer {
        file: tempfile::tempfile().unwrap(),
        bytes: 8,
        writes,
    };
    offer.file.write_all_at(contents, 0).unwrap();
    offer.send(host).unwrap();
    offer.file
}

fn open(guest: &mut Guest, writes: u64) -> u64 {
    guest.ask(OpenPrompt { writes }, &[]).unwrap()
}

fn is_intact(guest: &mut Guest) -> bool {
    guest.ask::<u64>(CheckPrompt {}, &[]).unwrap() == 1
}

#[test]
fn a_state_is_saved_within_its_limit_and_a_write_past_that_only_fails() {
    let (mut guest, host) = connected();
    let file = offer(&host, b"", true);
    guest.write(at(MEMORY, 16), b"keys").unwrap();
    let store = |offset| StorePrompt {
        from: at(MEMORY, 16),
        offset,
        size: 4,
    };
    for past in [5, u64::MAX - 1] {
        Offer {
            file: file.try_clone().unwrap(),
            bytes: 8,
            writes: true,
        }
        .send(&host)
        .unwrap();
        assert_eq!(open(&mut guest, 1), 8);
        guest
            .request(&encode(WritePrompt { offset: 0 }, b"head"))
            .unwrap();
        guest.send(store(4)).unwrap();
        assert!(is_intact(&mut guest));
        guest.send(store(past)).unwrap();
        guest
            .request(&encode(WritePrompt { offset: 0 }, b"late"))
            .unwrap();
        assert!(!is_intact(&mut guest));
    }
    assert_refused(
        guest.send(ReadPrompt { offset: 0, size: 4 }),
        "no open prompt file",
    );
    assert_eq!(std::io::read_to_string(file).unwrap(), "headkeys");
}

#[test]
fn a_load_is_done_before_the_next_command_sees_the_buffer() {
    let (mut guest, host) = connected();
    offer(&host, b"earlier!", false);
    let file = offer(&host, b"headkeys and more", false);
    assert_eq!(open(&mut guest, 0), 8);
    assert_eq!(
        guest.send(ReadPrompt { offset: 0, size: 4 }).unwrap(),
        b"head"
    );
    let load = |to, offset| LoadPrompt {
        to: at(MEMORY, to),
        offset,
        size: 4,
    };
    guest.send(load(32, 4)).unwrap();
    assert_eq!(guest.read(at(MEMORY, 32), 4).unwrap(), b"keys");

    assert_refused(guest.send(load(32, 5)), "4 bytes to read at 5");
    assert_refused(guest.send(load(SIZE - 3, 0)), "rule");
    guest
        .request(&encode(WritePrompt { offset: 0 }, b"evil"))
        .unwrap();
    assert_eq!(std::io::read_to_string(file).unwrap(), "headkeys and more");
}

#[test]
fn an_offer_is_opened_once_and_only_for_its_own_use() {
    let (mut guest, host) = connected();
    offer(&host, b"headkeys", false);
    assert_eq!(open(&mut guest, 1), 0);
    assert_eq!(open(&mut guest, 0), 0);
    assert_refused(
        guest.send(ReadPrompt { offset: 0, size: 1 }),
        "no open prompt file",
    );
}
