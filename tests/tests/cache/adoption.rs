//! A new daemon, and the arena that a client hands back to it.

use spinlane::cache;
use spinlane_tests::*;

use crate::fixtures::*;
use crate::misbehaving::{assert_kept_from_others, spawn_writer};
use crate::raw::*;

/// Starts the next daemon, and hands it the client's arena as soon as it listens.
pub fn follow(daemon: &mut Daemon, capacity_bytes: usize, client: &Raw) -> Raw {
    daemon.process.kill();
    daemon.process = Daemon::spawn(&daemon.socket, capacity_bytes);
    let raw = Raw::join_with(&daemon.socket, &client.arena);
    daemon.process.hear::<()>();
    eventually("nothing waits to be copied", || daemon.status().memory.unwritten == 0);
    raw
}

#[test]
fn the_next_daemon_adopts_every_entry_after_a_kill_or_a_stop() {
    let mut daemon = Daemon::start(16 * STRIDE);
    let mut raw = Raw::join(&daemon.socket);
    let (arena_id, slots) = (raw.arena_id, raw.store(0..8));
    raw = follow(&mut daemon, 16 * STRIDE, &raw);
    daemon.shut_down();
    raw = follow(&mut daemon, 16 * STRIDE, &raw);
    assert_eq!((raw.arena_id, daemon.status().memory.entries), (arena_id, 8));

    // It knows the chain too, and so evicts its tail first.
    raw.store(100..108);
    assert_eq!(raw.store(200..201), [slots[7]]);
    assert!(raw.load(0..7));
}

#[test]
fn slots_that_it_finds_reserved_wait_for_their_writer() {
    let mut daemon = Daemon::start(16 * STRIDE);
    let (mut writer, dying_slots) = spawn_writer(&daemon);
    let mut before = Raw::join(&daemon.socket);
    let own_slots = before.reserve(0..2).1;
    let mut raw = follow(&mut daemon, 16 * STRIDE, &before);
    assert_ne!(raw.writer, before.writer);
    assert_kept_from_others(&mut raw, &[dying_slots, own_slots].concat());

    raw.abandon(before.arena_id, before.writer);
    assert_eq!(daemon.status().memory.pending_bytes, 4 * STRIDE as u64);
    writer.kill();
    daemon.await_pending_bytes(0);
}

#[test]
fn a_daemon_of_another_capacity_copies_the_entries() {
    let mut daemon = Daemon::start(16 * MIB);
    let mut first = Raw::join(&daemon.socket);
    first.store(0..600);
    let mut larger = follow(&mut daemon, 32 * MIB, &first);
    assert!(larger.arena_id != first.arena_id && larger.load(0..600));
    let mut smaller = follow(&mut daemon, 16 * STRIDE, &larger);
    assert_eq!(daemon.status().memory.entries, 16);
    assert!(smaller.load(0..16));
}

#[test]
fn a_client_that_comes_late_brings_its_entries_once() {
    let mut daemon = Daemon::start(MIB);
    let mut late = Raw::join(&daemon.socket);
    late.store(0..4);
    daemon.restart(MIB);
    Raw::join(&daemon.socket).store(3..6);
    let mut raw = Raw::join_with(&daemon.socket, &late.arena);
    eventually("the entries are copied", || raw.load(0..6));

    // Its arena is retired, and so no later daemon brings back what has been cleared.
    cache::clear(&daemon.socket, None, PATIENCE).unwrap();
    assert!(!follow(&mut daemon, MIB, &late).load(0..1));
}

#[test]
fn an_arena_that_comes_after_a_clear_or_that_a_daemon_has_is_not_used() {
    let [mut first, second] = [(); 2].map(|()| Daemon::start(MIB));
    let mut owner = Raw::join(&first.socket);
    owner.store(0..4);
    let mut raw = Raw::join_with(&second.socket, &owner.arena);
    raw.sync();
    assert!(!raw.load(0..1) && owner.load(0..4));

    first.process.kill();
    cache::clear(&second.socket, Some("model"), PATIENCE).unwrap();
    let mut raw = Raw::join_with(&second.socket, &owner.arena);
    assert!(second.status().memory.unwritten == 0 && !raw.load(0..1));
}
