//! A hand-made peer that misbehaves on the socket, while an honest one keeps flowing.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use spinlane::ErrorKind;
use spinlane_ring::parcel::{Claim, Descriptor, ParcelId};
use spinlane_ring::segment::{Access, Segment};
use spinlane_tests::*;

use crate::fixtures::*;
use crate::impostor::*;

on_both_drivers!(
    a_connector_of_another_version_is_told_so,
    a_listener_of_another_version_is_named,
    a_malformed_greeting_is_refused,
    memory_that_could_fault_is_refused,
    junk_at_any_step_ends_only_that_connection,
    a_connector_stalls_and_dies_at_each_step,
    a_listener_stalls_and_dies_at_each_step,
    a_peer_that_asks_and_never_listens_is_cut_off,
    a_reader_that_slept_before_its_link_was_known_is_woken,
    closing_during_a_handshake_frees_what_that_peer_has_claimed,
);

fn of_version(version: u16, len: usize) -> Vec<u8> {
    let mut hello = packet(HELLO, &PROFILE);
    hello[4..6].copy_from_slice(&version.to_le_bytes());
    hello.resize(len, 0);
    hello
}

fn a_connector_of_another_version_is_told_so(driver: Driver) {
    let (mut node, honest, _child) = pair(driver, (), echo);
    // Only the first six bytes are the same in every version.
    for (version, len) in [(0, 72), (2, 72), (2, 6), (u16::MAX, 1000)] {
        let impostor = Impostor::dial(&node.address, 0);
        impostor.send(&of_version(version, len), &impostor.greeting());
        let (answer, fds) = impostor.receive();
        assert_eq!((answer, fds.len()), (packet(REFUSAL, &[ErrorKind::Incompatible.code() as u64]), 0));
        assert_eq!(node.refusal(), ErrorKind::Incompatible);
    }
    assert_echoes(&mut node, honest, 1);
}

fn a_listener_of_another_version_is_named(driver: Driver) {
    let address = unique_address();
    let listener = listen(&address);
    let child = Child::spawn((driver, address), |_, (driver, address)| {
        let mut node = Node::open(driver);
        let result = node.lane.connect_blocking(node.endpoint, &address, &patient());
        assert_fails(result, ErrorKind::Incompatible, &[&address, "version 7", "version 1", "same release"]);
        let result = node.lane.connect_blocking(node.endpoint, &address, &patient());
        assert_fails(result, ErrorKind::Protocol, &[&address, "not a spinlane endpoint"]);
    });
    for answer in [&of_version(7, 100)[..], b"HTTP/1.1 400 Bad Request\r\n"] {
        Impostor::answer(&listener, 1).send(answer, &[]);
    }
    child.finish();
}

fn a_malformed_greeting_is_refused(driver: Driver) {
    let (mut node, honest, _child) = pair(driver, (), echo);
    let with = |index: usize, value| {
        let mut profile = PROFILE;
        profile[index] = value;
        packet(HELLO, &profile)
    };
    let out_of_range =
        [(1, 0), (1, 32_768 + 64 + 1), (2, 0), (2, u64::MAX), (3, u64::MAX), (4, 0), (4, 101), (5, 0), (5, 1 << 16)];
    let mut greetings: Vec<_> = out_of_range.into_iter().map(|(index, value)| (with(index, value), 4)).collect();
    greetings.extend([1, 6, 71, 73, 5000].map(|len| (of_version(1, len), 4)));
    greetings.extend([0, READY, WANT_REGION, REGION, 99].map(|kind| (packet(kind, &[]), 4)));
    greetings.extend([0, 1, 2, 3, 20].map(|fd_count| (packet(HELLO, &PROFILE), fd_count)));
    for (greeting, fd_count) in greetings {
        let impostor = Impostor::dial(&node.address, 0);
        impostor.send(&greeting, &impostor.greeting().repeat(5)[..fd_count]);
        assert_eq!(node.refusal(), ErrorKind::Protocol, "{greeting:?} with {fd_count} descriptors");
    }
    assert_echoes(&mut node, honest, 1);
    assert_eq!(node.info().peers, 1);
}

/// Descriptors that would kill a process which mapped and read them: one that can shrink, one that
/// is short, and one that is no memory.
fn treacherous_memory() -> [OwnedFd; 3] {
    let unsealed = memfd_create("unsealed", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&unsealed, 1 << 20).unwrap();
    [unsealed, Memory::new(64).as_fd().try_clone_to_owned().unwrap(), std::io::pipe().unwrap().0.into()]
}

fn memory_that_could_fault_is_refused(driver: Driver) {
    let (mut node, honest, _child) = pair(driver, (), echo);
    for bad in treacherous_memory() {
        for position in 0..3 {
            let impostor = Impostor::dial(&node.address, 0);
            let mut fds = impostor.greeting();
            fds[position] = bad.as_fd();
            impostor.send(&packet(HELLO, &PROFILE), &fds);
            assert_eq!(node.refusal(), ErrorKind::Protocol);
        }
        let impostor = Impostor::dial(&node.address, 2);
        impostor.send(&packet(READY, &[0]), &[bad.as_fd()]);
        assert_eq!(node.refusal(), ErrorKind::Protocol);

        let (impostor, peer) = Impostor::join(&mut node);
        impostor.descriptors.store(0, &[2, 7, 8192, 8193, FIRST_REGION + 1, 0, 8192, 4]);
        impostor.write_frame(0, PARCEL, &[0, 0, 1, 7]);
        node.lane.recv(1, peer, blank(8192), &patient()).unwrap();
        assert_no_completion(&mut node);
        impostor.expect(WANT_REGION);
        impostor.send(&packet(REGION, &[1, 8192]), &[bad.as_fd()]);
        assert_eq!(node.completion(1).status, Err(ErrorKind::PathUnavailable));
        assert_echoes(&mut node, honest, 1);
    }
}

fn junk_at_any_step_ends_only_that_connection(driver: Driver) {
    let ((mut node, honest, _child), mut rng) = (pair(driver, (), echo), Rng::new(1));
    for round in 0..30 {
        let steps = [0, 2, Impostor::STEPS][round % 3];
        let impostor = Impostor::dial(&node.address, steps);
        let junk = match round / 3 {
            0 if steps > 0 => packet(HELLO, &PROFILE),
            1 => packet(REGION, &[1, 4096]),
            2..5 => packet(7 + rng.below(1000) as u16, &[rng.word()]),
            _ => payload(rng.word(), 1 + rng.below(200)),
        };
        impostor.send(&junk, &impostor.greeting()[..rng.below(5)]);
        let reason = if steps == Impostor::STEPS {
            let peer = node.accept();
            node.departure(peer)
        } else {
            node.refusal()
        };
        assert_eq!(reason, ErrorKind::Protocol, "{junk:?} after {steps} steps");
        assert_echoes(&mut node, honest, round as u64);
    }
    assert_eq!(node.info().peers, 1);
}

fn a_connector_stalls_and_dies_at_each_step(driver: Driver) {
    isolated(driver, |_, driver| {
        let (mut node, honest, _child) = pair(driver, (), echo);
        assert_echoes(&mut node, honest, 0);
        let possessions = || (procfs::descriptors(), procfs::mappings(std::process::id(), "memfd:").len());
        let before = possessions();
        for steps in 0..=Impostor::STEPS {
            let mut child = Child::spawn((node.address.clone(), steps), |parent, (address, steps)| {
                let _impostor = Impostor::dial(&address, steps);
                parent.tell(());
                parent.hear::<()>();
            });
            child.hear::<()>();
            (steps == Impostor::STEPS).then(|| node.accept());
            assert_echoes(&mut node, honest, 1);
            assert_serves_newcomer(&mut node);
            drop(child);
            node.drive_until("nothing of the connection is left", |_| possessions() == before);
        }
    });
}

fn a_listener_stalls_and_dies_at_each_step(driver: Driver) {
    let (mut node, honest, _child) = pair(driver, (), echo);
    for steps in 0..Impostor::STEPS {
        let address = unique_address();
        node.lane.connect(1, node.endpoint, &address, &patient()).unwrap();
        let mut child = Child::spawn((address.clone(), steps), |parent, (address, steps)| {
            let _impostor = Impostor::answer(&listen(&address), steps);
            parent.tell(());
            parent.hear::<()>();
        });
        child.hear::<()>();
        assert_echoes(&mut node, honest, 1);
        assert_no_completion(&mut node);
        child.kill();

        // The same connect finds the listener's successor.
        let mut successor = node_at(Driver::Worker, &address);
        let peer = node.success(1).peer.unwrap();
        send(&mut node, peer, 2, 1000, &patient());
        successor.expect_payload(successor.endpoint, 2, 1000);
        node.success(2);
    }
}

fn a_peer_that_asks_and_never_listens_is_cut_off(driver: Driver) {
    let (mut node, honest, _child) = pair(driver, (), echo);
    let (impostor, peer) = Impostor::join(&mut node);
    let asked = (0..1_000_000).take_while(|&id| impostor.try_send(&packet(WANT_REGION, &[u64::MAX - id]), &[])).count();
    assert!(asked < 1_000_000, "the answers pile up without limit");
    assert_eq!(node.departure(peer), ErrorKind::Protocol);
    assert_echoes(&mut node, honest, 1);
}

/// A connector can wait for a ticket's bytes before the owner's lane has heard of it.
fn a_reader_that_slept_before_its_link_was_known_is_woken(driver: Driver) {
    const DOORBELL_WORD: usize = 256 / 8;
    const FIRST_NAP_FOR_ANY_WORK: u64 = 0x1ff;
    let mut node = Node::open(driver);
    let mut impostor = Impostor::dial(&node.address, Impostor::STEPS - 1);
    impostor.link.store(DOORBELL_WORD, &[FIRST_NAP_FOR_ANY_WORK]);
    node.lane.put_blocking(node.endpoint, b"late", &patient()).unwrap();
    impostor.send(&packet(READY, &[0]), &[impostor.link.as_fd()]);
    impostor.bell.0.set_nonblocking(true).unwrap();
    node.drive_until("the bell rings", |_| std::io::Read::read(&mut impostor.bell.0, &mut [0]).is_ok());
}

fn closing_during_a_handshake_frees_what_that_peer_has_claimed(driver: Driver) {
    let mut node = Node::open(driver);
    let (_, ticket) = node.lane.publish_ticket(1, node.endpoint, shareable(1, 300), &FOREVER).unwrap();
    node.catch_up();
    let impostor = Impostor::dial(&node.address, 0);
    impostor.send(&packet(HELLO, &PROFILE), &impostor.greeting());
    let (hello, fds) = impostor.receive();
    impostor.expect(READY);

    let word = |bytes: &[u8], at: usize| u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap());
    let (slots, claimant, bytes) = (word(&hello, 16) as usize, word(&hello, 48) as u16, ticket.as_bytes());
    let id = ParcelId { slot: (word(bytes, 0) >> 48) as u16, generation: word(bytes, 16), nonce: word(bytes, 24) };
    let descriptors = Segment::join(fds[0].as_fd(), slots * size_of::<Descriptor>(), Access::Read).unwrap();
    let claims = Segment::join(fds[1].as_fd(), slots * size_of::<Claim>(), Access::ReadWrite).unwrap();
    // SAFETY: both are atomics alone, and the descriptors are only read.
    let (descriptors, claims) = unsafe { (descriptors.view::<Descriptor>(0, slots), claims.view::<Claim>(0, slots)) };
    assert!(claims[usize::from(id.slot)].take(&descriptors[usize::from(id.slot)], id, claimant));

    node.lane.close(node.endpoint).unwrap();
    let completion = node.completion(1);
    assert!(completion.status == Err(ErrorKind::Closed) && !completion.held, "{completion:?}");
}
