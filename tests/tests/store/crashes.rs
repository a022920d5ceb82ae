//! `kill -9` of writers, readers and the daemon, at each step.

use rmpv::Value::Nil;
use spinlane::store::{Lock, State};
use spinlane::{Device, ErrorKind};
use spinlane_tests::*;

use crate::fixtures::*;
use crate::raw::Raw;

on_both_devices!(a_writer_is_killed_at_each_step, a_reader_is_killed_at_each_step, a_reader_outlives_its_daemon);

/// Lets a child run for `steps` steps, and kills it.
fn kill_after(steps: usize, daemon: &Daemon, body: fn(&mut Line, String)) {
    let mut child = Child::spawn(daemon.socket.clone(), body);
    child.hear::<()>();
    for _ in 1..steps {
        child.tell(());
        child.hear::<()>();
    }
    child.kill();
}

fn step(parent: &mut Line) {
    parent.tell(());
    parent.hear::<()>();
}

fn a_writer_is_killed_at_each_step(device: Device) {
    const STEPS: usize = 5;
    let body = |parent: &mut Line, socket: String| {
        let mut writer = connect(&socket, Lock::Write);
        step(parent);
        let id = writer.allocate(LEN, "test").unwrap().id;
        step(parent);
        let mut mapping = writer.map(&id).unwrap();
        mapping.write(0, &payload(2, LEN)).unwrap();
        step(parent);
        writer.put("data", &id, 0, b"").unwrap();
        step(parent);
        writer.commit().unwrap();
        step(parent);
    };
    for keep_last_commit in [false, true] {
        let daemon = Daemon::with(Settings { device, keep_last_commit, ..HOST });
        for steps in 1..=STEPS {
            daemon.commit(1, LEN);
            let before = daemon.status();
            kill_after(steps, &daemon, body);
            if steps < STEPS && !keep_last_commit {
                daemon.await_state(State::Empty);
                let status = daemon.status();
                assert_eq!((status.allocation_count, status.used_bytes, status.layout_hash), (0, Some(0), None));
                continue;
            }
            daemon.await_state(State::Committed);
            assert_eq!(daemon.status(), before);
            assert_holds(&map_data(&mut daemon.connect(Lock::Read)), if steps == STEPS { 2 } else { 1 }, LEN);
        }
    }
}

fn a_reader_is_killed_at_each_step(device: Device) {
    let body = |parent: &mut Line, socket: String| {
        let mut reader = connect(&socket, Lock::Read);
        step(parent);
        let mapping = map_data(&mut reader);
        step(parent);
        reader.unmap().unwrap();
        step(parent);
        reader.remap(Some(PATIENCE)).unwrap();
        assert_holds(&mapping, 1, LEN);
        step(parent);
    };
    let daemon = Daemon::on(device);
    daemon.commit(1, LEN);
    let mut bystander = daemon.connect(Lock::Read);
    let mapping = map_data(&mut bystander);
    // Once this is answered, the daemon has closed what it exported.
    bystander.keys("").unwrap();
    let descriptors = daemon.descriptor_count();
    for steps in 1..=4 {
        kill_after(steps, &daemon, body);
        eventually("the dead reader's lock is free", || daemon.status().readers == 1);
        daemon.await_descriptor_count(descriptors);
        assert_holds(&mapping, 1, LEN);
    }
}

#[test]
fn a_writer_that_dies_before_its_turn_clears_nothing() {
    let daemon = Daemon::on(Device::Cpu);
    daemon.commit(1, LEN);
    let (reader, writer) = (Raw::holding(&daemon, "ro"), Raw::asking(&daemon, "rw", Nil));
    // The daemon learns of the reader's leaving first.
    daemon.process.stop();
    drop(reader);
    drop(writer);
    daemon.process.resume();
    daemon.await_state(State::Committed);
    assert_eq!(daemon.events(), ["rw_connected", "committed"]);
}

#[test]
fn readers_beside_a_writer_that_dies_have_the_kept_commit() {
    let daemon = Daemon::with(Settings { keep_last_commit: true, ..HOST });
    daemon.commit(1, LEN);
    let mut writer = Raw::holding(&daemon, "rw");
    assert_eq!(writer.call("allocate", &[("size", 1.into())])["layout_slot"], 0.into());
    writer.expect("metadata_list", &[], &[("keys", rmpv::Value::Array(Vec::new()))]);
    let state = writer.call("get_lock_state", &[]);
    assert_eq!((&state["committed"], &state["is_ready"]), (&true.into(), &true.into()));
    let mut readers = ["ro", "rw_or_ro"].map(|lock| Raw::asking(&daemon, lock, Nil));
    readers.iter_mut().for_each(|reader| reader.is_granted("ro"));
    drop(writer);
    daemon.await_state(State::Reading);
    for reader in &mut readers {
        assert_eq!(reader.call("metadata_get", &[("key", "data".into())])["found"], true.into());
    }
}

fn a_reader_outlives_its_daemon(device: Device) {
    let mut daemon = Daemon::on(device);
    daemon.commit(1, LEN);
    let mut reader = daemon.connect(Lock::Read);
    let mapping = map_data(&mut reader);
    daemon.process.kill();
    assert_refused(reader.keys(""), ErrorKind::PeerGone, "has exited");
    assert_eq!(reader.lock(), None);
    // A try that finds no daemon must not cost the only copy there is.
    assert_refused(reader.remap(None), ErrorKind::Unreachable, "no store listens");
    assert_holds(&mapping, 1, LEN);

    daemon.process = Daemon::spawn(&daemon.socket, Settings { device, ..HOST });
    daemon.commit(2, LEN);
    reader.remap(Some(PATIENCE)).unwrap();
    assert_holds(&mapping, 2, LEN);
}

#[test]
fn a_writer_learns_that_its_daemon_has_died() {
    let mut daemon = Daemon::on(Device::Cpu);
    let mut writer = daemon.connect(Lock::Write);
    let _mapping = write(&mut writer, 1, LEN);
    daemon.process.kill();
    assert_refused(writer.commit(), ErrorKind::PeerGone, "has exited");
    assert_refused(writer.remap(None), ErrorKind::Stale, "lost its connection");
}
