use std::os::unix::net::UnixStream;

use super::*;

/// Both ends, after one good round trip.
fn pair() -> (Channel, Channel) {
    let memory = mailbox::tests::file(mailbox::PAGES);
    let (near, far) = UnixStream::pair().unwrap();
    announce(&near, &mailbox::IN_ORDER).unwrap();
    let mut guest = Channel::guest(&memory, near.into()).unwrap();
    let mut device = Channel::device(&memory, far.into()).unwrap();
    assert_eq!(pass(&mut guest, &mut device, b"ping"), b"ping");
    assert_eq!(pass(&mut device, &mut guest, b"pong!"), b"pong!");
    (guest, device)
}

fn pass(from: &mut Channel, to: &mut Channel, bytes: &[u8]) -> Vec<u8> {
    from.write(bytes).unwrap();
    from.send().unwrap();
    let mut copy = vec![0; to.receive().unwrap()];
    to.read(0, &mut copy);
    copy
}

fn swallow_ring(channel: &mut Channel) {
    channel.doorbell.read_exact(&mut [0; 8]).unwrap();
}

#[test]
fn a_full_message_fits_and_one_more_byte_does_not() {
    let (mut guest, mut device) = pair();
    let full = vec![7; CAPACITY];
    assert!(pass(&mut guest, &mut device, &full) == full);
    assert!(pass(&mut device, &mut guest, &full) == full);
    guest.write(&full).unwrap();
    assert!(matches!(guest.write(&[0]), Err(Error::TooLong(_))));
}

#[test]
fn a_repeated_ring_is_an_error() {
    let (mut guest, mut device) = pair();
    guest.doorbell.write_all(1u64.as_bytes()).unwrap();
    assert!(matches!(
        device.receive(),
        Err(Error::Repeated {
            expected: 2,
            got: 1
        })
    ));
}

#[test]
fn a_skipped_message_is_an_error() {
    let (mut guest, mut device) = pair();
    guest.send().unwrap();
    swallow_ring(&mut device);
    guest.send().unwrap();
    assert!(matches!(device.receive(), Err(Error::Lost(2))));
}

#[test]
fn a_ring_over_old_memory_is_an_error() {
    let (mut guest, mut device) = pair();
    device.doorbell.write_all(2u64.as_bytes()).unwrap();
    assert!(matches!(
        guest.receive(),
        Err(Error::Stale {
            expected: 2,
            got: 1
        })
    ));
}

#[test]
fn a_new_header_over_an_old_body_is_an_error() {
    let (mut guest, mut device) = pair();
    guest.mailbox.store(REQUESTS + NUMBER, 2);
    guest.doorbell.write_all(2u64.as_bytes()).unwrap();
    assert!(matches!(
        device.receive(),
        Err(Error::Stale {
            expected: 2,
            got: 1
        })
    ));
}

#[test]
fn an_unbounded_length_is_refused() {
    let (mut guest, mut device) = pair();
    guest.send().unwrap();
    guest.mailbox.store(REQUESTS + LENGTH, u64::MAX);
    assert!(matches!(device.receive(), Err(Error::TooLong(u64::MAX))));
}

#[test]
fn the_device_notices_a_lost_ring_in_either_direction() {
    let tick = Duration::from_millis(1);
    let (mut guest, mut device) = pair();
    guest.send().unwrap();
    swallow_ring(&mut device);
    assert!(matches!(
        device.await_message(tick, None),
        Err(Error::Lost(2))
    ));

    let (mut guest, mut device) = pair();
    pass(&mut guest, &mut device, b"");
    device.send().unwrap();
    swallow_ring(&mut guest);
    assert!(matches!(
        device.await_message(tick, None),
        Err(Error::Lost(2))
    ));
}

#[test]
fn an_idle_channel_has_nothing_overdue() {
    assert_eq!(pair().1.unannounced(), None);
}

#[test]
fn sides_that_poll_do_not_ring() {
    let (mut guest, mut device) = pair();
    device.allow_polling(true);
    for round in 0..3 {
        assert_eq!(pass(&mut guest, &mut device, &[round]), [round]);
        assert_eq!(pass(&mut device, &mut guest, &[round, 1]), [round, 1]);
    }
    guest.send().unwrap();
    let doorbell = &mut [PollFd::new(&device.doorbell, PollFlags::IN)];
    assert_eq!(poll(doorbell, Some(&Timespec::default())), Ok(0));
    device.receive().unwrap();

    device.send().unwrap();
    device.send().unwrap();
    assert!(matches!(guest.receive(), Err(Error::Stale { .. })));
}

#[test]
fn the_guest_stops_polling_when_the_device_does() {
    let (mut guest, mut device) = pair();
    for polls in [true, false, true] {
        device.allow_polling(polls);
        for round in 0..2 {
            assert_eq!(pass(&mut guest, &mut device, &[round]), [round]);
            assert_eq!(pass(&mut device, &mut guest, &[round]), [round]);
        }
        assert_eq!((guest.polling, device.polling), (polls, polls));
    }
}

#[test]
fn a_silent_message_that_comes_after_polling_ends_is_found() {
    let (mut guest, mut device) = pair();
    device.allow_polling(true);
    pass(&mut guest, &mut device, b"");
    pass(&mut device, &mut guest, b"");
    let waiting = std::thread::spawn(move || device.receive_unless(None));
    while guest.mailbox.load(REPLIES + POLLING) != 0 {
        std::thread::sleep(POLL_TIME / 10);
    }
    // What the guest would have seen a moment earlier.
    guest.mailbox.store(REPLIES + POLLING, 1);
    guest.write(b"late").unwrap();
    guest.send().unwrap();
    assert_eq!(waiting.join().unwrap().unwrap(), Some(4));
}
