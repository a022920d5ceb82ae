//! Operations and clients that end early.

use std::time::Duration;

use rustix::process::{Pid, WaitOptions, waitpid};
use spinlane::cache::Entries;
use spinlane::{Device, ErrorKind, Options};
use spinlane_tests::{Driver, eventually, isolated, on_both_drivers, patient, procfs};

use super::fixtures::*;

on_both_drivers!(
    cancels_and_timeouts_at_any_time_leak_nothing,
    operations_outlive_their_client,
    a_dropped_lane_gives_its_slots_up,
);

fn cancels_and_timeouts_at_any_time_leak_nothing(driver: Driver) {
    let daemon = Daemon::start(CAPACITY_BYTES);
    let geometry = crate::blocks::Geometry::plain(4, SLOTS as usize, CHUNK_BYTES / 4);
    // With one slot, an operation that never retired would refuse the next.
    let (lane, client) = (driver.config().max_operations(1), client(&daemon.socket, Device::Cpu));
    let mut user = User::with(client, &lane, spinlane::MemoryKind::Host, &geometry, 1);
    user.store(0..4).unwrap();
    for step in 0..120 {
        let (delay, is_timed) = (Duration::from_micros(u64::from(step / 4).pow(2)), step % 4 < 2);
        let options = if is_timed { Options::new().timeout(delay) } else { Options::new() };
        user.node.catch_up();
        let operation = match step % 2 {
            0 => user.start_load(1, 0..4, &options),
            _ => user.start_store(1, SLOTS * step + 4..SLOTS * step + 8, &options),
        };
        if !is_timed {
            user.node.unread.extend(user.node.lane.wait(Some(delay)).unwrap());
            user.node.lane.cancel(operation).unwrap();
        }
        let (completion, early) =
            (user.node.completion(1), if is_timed { ErrorKind::TimedOut } else { ErrorKind::Cancelled });
        // Those after a time-out find the daemon silent if this machine is very busy.
        let allowed = [Ok(()), Err(early), Err(ErrorKind::Stale), Err(ErrorKind::Unreachable)];
        assert!(allowed.contains(&completion.status) && !completion.held, "{completion:?}");
    }
    user.cache.verify("the loads wrote what was there");
    daemon.assert_nothing_leaked();
}

#[test]
fn a_store_that_is_cancelled_halfway_leaves_no_entry() {
    let daemon = Daemon::start(CAPACITY_BYTES);
    let mut user = User::new(&daemon, Driver::Caller, 1);
    let store = user.start_store(1, 0..4, &patient());
    user.begin_copy();
    user.node.lane.cancel(store).unwrap();
    assert_eq!([user.outcome(1).unwrap_err(), user.load(0..1).unwrap_err()], [ErrorKind::Cancelled, ErrorKind::Stale]);
    daemon.assert_nothing_leaked();
}

#[test]
fn entries_that_are_cleared_during_a_load_are_not_overwritten() {
    let daemon = Daemon::start(CAPACITY_BYTES);
    let [mut writer, mut reader, mut other] = [1, 2, 3].map(|seed| User::new(&daemon, Driver::Caller, seed));
    writer.store(0..4).unwrap();
    reader.start_load(1, 0..4, &patient());
    reader.begin_copy();
    daemon.clear();
    (0..2 * SLOTS).step_by(4).for_each(|start| drop(other.store(start..start + 4).unwrap()));
    match reader.outcome(1) {
        Ok(_) => reader.expect(&writer, 0..4),
        Err(reason) => assert_eq!(reason, ErrorKind::Stale),
    }
    daemon.assert_nothing_leaked();
}

fn operations_outlive_their_client(driver: Driver) {
    let daemon = Daemon::start(CAPACITY_BYTES);
    let [mut writer, mut reader] = [1, 2].map(|seed| User::new(&daemon, driver, seed));
    writer.start_store(1, 0..4, &patient());
    writer.client.close();
    let (keys, User { node, client: closed, cache }) = (keys(0..1), &mut writer);
    let late = node.lane.load_blocks(2, closed, &cache.handle, &Entries::new(NAMESPACE, &keys, &[0]), &patient());
    let refusals = [late.map(drop), closed.lookup(NAMESPACE, &keys).map(drop), closed.wait_ready(None)];
    assert_eq!(refusals.map(|refusal| refusal.unwrap_err().kind()), [ErrorKind::Closed; 3]);
    writer.node.success(1);

    reader.start_load(1, 0..4, &patient());
    reader.client = client(&daemon.socket, Device::Cpu);
    reader.node.success(1);
    reader.expect(&writer, 0..4);
}

fn a_dropped_lane_gives_its_slots_up(driver: Driver) {
    let daemon = Daemon::start(CAPACITY_BYTES);
    let mut user = User::new(&daemon, driver, 1);
    user.store(0..4).unwrap();
    user.start_store(1, 4..12, &patient());
    user.start_load(2, 0..4, &patient());
    user.await_answers();
    user.start_store(3, 12..16, &patient());
    drop(user.node);
    daemon.assert_nothing_leaked();
}

#[test]
fn a_closed_client_leaves_nothing_in_its_process() {
    isolated((), |_, ()| {
        let daemon = Daemon::start(CAPACITY_BYTES);
        let mut user = User::new(&daemon, Driver::Caller, 1);
        let of_the_client = || {
            let threads = procfs::threads().into_iter().map(|(_, name)| name);
            let all = threads.chain(procfs::descriptors()).chain(procfs::mappings(std::process::id(), "memfd:"));
            Vec::from_iter(all.filter(|name| name.contains("spinlane-cache") || name == "spinlane-pin"))
        };
        user.store(0..4).unwrap();
        assert!(of_the_client().len() >= 6, "{:?}", of_the_client());
        user.client.close();
        assert_eq!(procfs::mappings(std::process::id(), "spinlane-cache"), [""; 0]);
        eventually("the threads have gone", || of_the_client().is_empty());

        user.client = client(&daemon.socket, Device::Cpu);
        user.start_load(1, 0..4, &patient());
        drop(user);
        eventually("a dropped client has gone too", || of_the_client().is_empty());
    });
}

#[test]
fn a_forked_child_loses_the_client_and_makes_its_own() {
    isolated((), |_, ()| {
        let daemon = Daemon::start(CAPACITY_BYTES);
        let mut parent = User::new(&daemon, Driver::Caller, 1);
        parent.store(0..4).unwrap();
        // SAFETY: the process is a test's child, whose only other threads are the engine's.
        let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
            assert_eq!(procfs::mappings(std::process::id(), "spinlane-cache"), [""; 0]);
            assert_eq!(parent.client.lookup(NAMESPACE, &keys(0..4)).unwrap_err().kind(), ErrorKind::Forked);
            assert!(!parent.client.is_ready());
            parent.client.close();
            parent.client = client(&daemon.socket, Device::Cpu);
            let mut own = User::new(&daemon, Driver::Caller, 2);
            own.load(0..4).unwrap();
            own.expect(&parent, 0..4);
            // SAFETY: the call only ends the process, without stopping the parent's daemon.
            unsafe { libc::_exit(0) }
        };
        assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
        parent.load(0..4).unwrap();
    });
}
