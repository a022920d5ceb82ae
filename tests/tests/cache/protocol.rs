//! What the daemon's requests do, and what it tells of itself.

use std::time::Duration;

use spinlane::{ErrorKind, cache};
use spinlane_tests::*;

use crate::fixtures::*;
use crate::raw::*;

#[test]
fn an_entry_is_visible_only_once_published_and_two_writers_make_one() {
    let daemon = Daemon::start(MIB);
    let [mut first, mut second] = [(); 2].map(|()| Raw::join(&daemon.socket));
    let (id, slots) = first.reserve(0..3);
    assert!(!second.load(0..1));
    let won = second.store(0..2);
    first.fill(&slots, 0..3);
    first.publish(id);

    let (_, held) = first.hold(0..3).unwrap();
    first.check(&held, 0..3);
    assert_eq!(held, [won[0], won[1], slots[2]]);
    assert_eq!(second.store(1..3), [PRESENT; 2]);
    let memory = daemon.status().memory;
    assert_eq!((memory.entries, memory.used_bytes, memory.pending_bytes), (3, 3 * STRIDE as u64, 0));
}

#[test]
fn a_held_entry_is_never_evicted() {
    let daemon = Daemon::start(16 * STRIDE);
    let [mut reader, mut writer] = [(); 2].map(|()| Raw::join(&daemon.socket));
    writer.store(0..8);
    writer.store(8..16);
    let ((_, kept), (released, _)) = (reader.hold(0..8).unwrap(), reader.hold(8..16).unwrap());
    assert_eq!(writer.reserve(100..101).1, [NO_ROOM]);
    reader.send(RELEASE, released, &[]);
    reader.sync();
    (100..200).for_each(|key| _ = writer.store(key..key + 1));
    reader.check(&kept, 0..8);
    assert!(writer.load(0..8) && !writer.load(8..9));
}

#[test]
fn a_namespace_keeps_its_format_until_it_is_cleared() {
    let daemon = Daemon::start(MIB);
    let mut raw = Raw::join(&daemon.socket);
    raw.store(0..2);
    let mut other_digest = key_list("model", CHUNK_BYTES, 0..1);
    other_digest[20] ^= 1;
    for (list, cause) in [(key_list("model", 4096, 0..1), "5000 bytes, and these have 4096"), (other_digest, "dtype")] {
        for kind in [HOLD, RESERVE] {
            let refusal = raw.call(kind, &[&list[..], &[0; 2]].concat()).unwrap_err();
            assert!(refusal.0 == ErrorKind::Mismatch && refusal.1.contains(cause), "{refusal:?}");
        }
    }
    let too_large = raw.call(RESERVE, &[key_list("other", MIB, 0..1), vec![0; 2]].concat()).unwrap_err();
    assert!(too_large.0 == ErrorKind::TooLarge && too_large.1.contains("larger capacity"), "{too_large:?}");
    cache::clear(&daemon.socket, Some("model"), PATIENCE).unwrap();
    raw.call(RESERVE, &[key_list("model", 4096, 0..1), vec![0; 2]].concat()).unwrap();
}

#[test]
fn a_clear_takes_one_namespace_or_all_and_the_stores_in_flight() {
    let daemon = Daemon::start(MIB);
    let [mut cleared, mut kept] = [(); 2].map(|()| Raw::join(&daemon.socket));
    kept.namespace = "kept";
    cleared.store(0..2);
    assert!(!kept.load(0..1));
    kept.store(0..2);
    let (late, _) = cleared.reserve(2..3);
    for name in ["model", "unknown"] {
        cache::clear(&daemon.socket, Some(name), PATIENCE).unwrap();
    }
    cleared.publish(late);
    assert!(!cleared.load(0..1) && !cleared.load(2..3) && kept.load(0..2));
    cache::clear(&daemon.socket, None, Duration::MAX).unwrap();
    assert!(!kept.load(0..1));
    let status = daemon.status();
    assert_eq!((status.memory.used_bytes, status.memory.pending_bytes, status.namespaces.len()), (0, 0, 0));
    assert_refused(cache::clear(&daemon.socket, Some(""), PATIENCE), ErrorKind::InvalidArgument, "1 to 255 bytes");
}

#[test]
fn the_status_counts_by_namespace_and_can_be_read_while_the_daemon_is_stopped() {
    let daemon = Daemon::start(MIB);
    let mut raw = Raw::join(&daemon.socket);
    raw.store(0..3);
    assert!(raw.load(0..2) && !raw.load(2..5));
    for (name, counts) in [("model", [3u32, 1]), ("elsewhere", [0, 4])] {
        raw.send(LOOKED_UP, 0, &[text(name), counts.map(u32::to_le_bytes).concat(), key(2)].concat());
    }
    raw.sync();
    let found = || cache::on_host().unwrap().into_iter().find(|status| status.pid == daemon.process.id()).unwrap();
    eventually("the page shows the look-ups", || found().misses == 5);

    let status = daemon.status();
    assert_eq!((status.socket.to_str().unwrap(), status.clients, status.hits), (&*daemon.socket, 1, 3));
    let memory = &status.memory;
    assert_eq!((memory.capacity_bytes, memory.stores, memory.hits, memory.misses), (MIB as u64, 3, 2, 2));
    let namespaces =
        status.namespaces.iter().map(|one| (&*one.name, one.chunk_bytes, one.memory_entries, one.hits, one.misses));
    assert_eq!(Vec::from_iter(namespaces), [("elsewhere", 0, 0, 0, 4), ("model", CHUNK_BYTES as u64, 3, 3, 1)]);

    daemon.process.stop();
    assert_eq!(found(), status);
    assert_refused(cache::status(&daemon.socket, Duration::from_millis(20)), ErrorKind::TimedOut, "silent");
}
