//! Clients that are slow, stopped, dead or malformed harm only themselves.

use std::fs::File;

use rustix::io::Errno;
use rustix::net::SendFlags;
use spinlane::ErrorKind;
use spinlane_tests::*;

use crate::fixtures::*;
use crate::raw::*;

/// A process that has reserved four slots, and closes its socket when it is told to. It says when it has.
pub fn spawn_writer(daemon: &Daemon) -> (Child, Vec<u32>) {
    let mut writer = Child::spawn(daemon.socket.clone(), |parent, socket| {
        let mut raw = Raw::join(&socket);
        parent.tell(raw.reserve(0..4).1);
        parent.hear::<()>();
        raw.hang_up();
        parent.tell(());
        parent.hear::<()>();
    });
    let slots = writer.hear();
    (writer, slots)
}

/// Stores the writer's keys and many others, and checks that none gets one of its slots.
#[track_caller]
pub fn assert_kept_from_others(raw: &mut Raw, slots: &[u32]) {
    let given = Vec::from_iter((0..64).flat_map(|key| raw.store(key..key + 1)));
    assert!(!given.iter().any(|slot| slots.contains(slot)));
}

#[test]
fn a_writers_slots_are_reused_only_once_its_process_has_gone() {
    let daemon = Daemon::start(16 * STRIDE);
    let (mut writer, slots) = spawn_writer(&daemon);
    writer.tell(());
    writer.hear::<()>();
    eventually("the daemon has seen it leave", || daemon.status().clients == 0);
    let mut raw = Raw::join(&daemon.socket);
    assert_kept_from_others(&mut raw, &slots);
    assert_eq!(daemon.status().memory.pending_bytes, 4 * STRIDE as u64);

    writer.kill();
    daemon.await_pending_bytes(0);
    assert!(raw.store(100..104).iter().all(|slot| slots.contains(slot)));
}

#[test]
fn a_live_writer_gives_its_slots_up_itself() {
    let daemon = Daemon::start(MIB);
    let [mut leaving, mut cut_off, mut back] = [(); 3].map(|()| Raw::join(&daemon.socket));
    leaving.reserve(0..2);
    cut_off.reserve(0..3);
    cut_off.hang_up();
    // The daemon reads these only once the client has closed, with a reply unread and another to come.
    leaving.send(PING, 8, &[]);
    daemon.status();
    daemon.process.stop();
    leaving.send(PING, 9, &[]);
    leaving.send(ABANDON, 0, &[leaving.arena_id, leaving.writer].map(u64::to_le_bytes).concat());
    drop(leaving);
    daemon.process.resume();
    daemon.await_pending_bytes(3 * STRIDE);

    back.abandon(!back.arena_id, cut_off.writer);
    assert_eq!(daemon.status().memory.pending_bytes, 3 * STRIDE as u64);
    back.abandon(back.arena_id, cut_off.writer);
    daemon.await_pending_bytes(0);
}

#[test]
fn a_stopped_writer_has_at_most_half_and_a_dead_readers_holds_end() {
    let daemon = Daemon::start(16 * STRIDE);
    let [mut stopped, mut reader, mut other] = [(); 3].map(|()| Raw::join(&daemon.socket));
    let slots = [stopped.reserve(0..5).1, stopped.reserve(5..100).1].concat();
    assert_eq!(slots.iter().position(|&slot| slot == NO_ROOM), Some(8));
    other.store(0..8);
    reader.hold(0..8).unwrap();
    drop(reader);
    eventually("the reader has gone", || daemon.status().clients == 2);
    other.store(8..16);
}

#[test]
fn a_client_that_reads_no_replies_holds_nobody_up_and_loses_none() {
    let daemon = Daemon::start(MIB);
    let [deaf, mut other] = [(); 2].map(|()| Raw::join(&daemon.socket));
    let send_some = || {
        let send = || rustix::net::send(&deaf.socket, &message(PING, 1, &[]), SendFlags::DONTWAIT);
        std::iter::repeat_with(send).take_while(|sent| *sent != Err(Errno::AGAIN)).count()
    };
    let mut sent = 0;
    while let more @ 1.. = send_some() {
        sent += more;
        assert!(sent < 100_000, "the daemon queues replies without end");
        other.store(0..2);
    }
    assert!(other.load(0..2));
    (0..sent).for_each(|_| assert!(deaf.receive().unwrap().is_ok()));
}

#[test]
fn a_client_has_only_so_many_keys_in_flight() {
    let daemon = Daemon::start(MIB);
    let mut raw = Raw::join(&daemon.socket);
    raw.store(0..1);
    let mut list = key_list("model", CHUNK_BYTES, 0..0);
    list.splice(list.len() - 2.., [&1024u16.to_le_bytes()[..], &key(0).repeat(1024)].concat());
    let ids = Vec::from_iter((0..1024).map(|_| raw.call(HOLD, &list).unwrap().0));
    assert_eq!(raw.hold(0..1).unwrap_err().0, ErrorKind::Full);
    assert!(Raw::join(&daemon.socket).load(0..1));
    raw.send(RELEASE, ids[0], &[]);
    assert!(raw.load(0..1));
}

#[test]
fn a_malformed_request_ends_its_connection_and_leaks_nothing() {
    let daemon = Daemon::start(MIB);
    let mut good = Raw::join(&daemon.socket);
    good.store(0..2);
    let (descriptors, list) = (procfs::descriptor_count(daemon.process.id()), key_list("model", CHUNK_BYTES, 0..2));
    let cases = [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "does not speak"),
        (message(99, 5, &[]), "kind 99"),
        (message(HOLD, 5, &list[..list.len() - 1]), "malformed"),
        (message(HOLD, 5, &key_list("", CHUNK_BYTES, 0..1)), "malformed"),
        (message(HOLD, 5, &key_list(&"n".repeat(256), CHUNK_BYTES, 0..1)), "malformed"),
        (message(HOLD, 5, &key_list("model", 0, 0..1)), "malformed"),
        (message(HOLD, 5, &key_list("model", usize::MAX, 0..1)), "malformed"),
        (message(HOLD, 5, &key_list("model", CHUNK_BYTES, 0..0)), "malformed"),
        (message(HOLD, 5, &key_list("model", CHUNK_BYTES, 0..2000)), "malformed"),
        (message(HOLD, 1, &list), "id is in use"),
        (message(PUBLISH, 1, &[]), "had not reserved"),
        (message(PUBLISH, 5, &[]), "had not reserved"),
        (message(HELLO, 5, &[1]), "hello before"),
    ];
    let strays = [(); 2].map(|()| File::open("/dev/null").unwrap());
    for (packet, cause) in cases {
        let mut raw = Raw::join_with(&daemon.socket, &strays);
        raw.hold(0..2).unwrap();
        raw.send_with(&packet, &strays);
        raw.assert_turned_away(ErrorKind::Protocol, cause);
    }
    let [newer, unannounced, mut curious] = [(); 3].map(|()| Raw::dial(&daemon.socket));
    newer.send_with(&[b"SPLC\x02\0", &[0; 10][..]].concat(), &[]);
    newer.assert_turned_away(ErrorKind::Incompatible, "versions 2 and 1");
    unannounced.send(HOLD, 1, &list);
    unannounced.assert_turned_away(ErrorKind::Protocol, "has not asked for the arena");
    curious.call(STATUS, &[]).unwrap();
    curious.send(STATUS, 2, &[]);
    curious.assert_turned_away(ErrorKind::Protocol, "status before");

    assert!(good.load(0..2));
    eventually("its descriptors are back", || procfs::descriptor_count(daemon.process.id()) <= descriptors);
    spinlane::cache::clear(&daemon.socket, None, PATIENCE).unwrap();
    daemon.await_pending_bytes(0);
}
