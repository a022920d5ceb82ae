//! Replacing a model while it is served, and clients that start before their daemon.

use std::time::Duration;

use spinlane::store::{Client, ClientConfig, Lock, State};
use spinlane::{Device, ErrorKind};
use spinlane_tests::*;

use crate::fixtures::*;

on_both_devices!(a_writer_builds_while_readers_serve_and_restart);

fn a_writer_builds_while_readers_serve_and_restart(device: Device) {
    let daemon = Daemon::with(Settings { device, keep_last_commit: true, ..HOST });
    daemon.commit(1, LEN);
    let (mut serving, one_model) = (daemon.connect(Lock::Read), daemon.status().used_bytes.unwrap());
    let served = map_data(&mut serving);

    let mut writer = daemon.connect(Lock::Write);
    write(&mut writer, 2, LEN);
    let mut restarted = daemon.connect(Lock::WriteIfEmpty);
    let status = daemon.status();
    assert_eq!((restarted.lock(), status.state, status.readers), (Some(Lock::Read), State::Writing, 2));

    // A commit in the middle of a reader's attach does not give it parts of two models.
    let id = restarted.get("data").unwrap().unwrap().allocation_id;
    writer.commit().unwrap();
    assert_holds(&restarted.map(&id).unwrap(), 1, LEN);
    assert_holds(&served, 1, LEN);
    assert_holds(&map_data(&mut daemon.connect(Lock::Read)), 2, LEN);

    serving.unmap().and_then(|()| serving.remap(Some(PATIENCE))).unwrap();
    assert_holds(&served, 2, LEN);
    let usage = || (daemon.status().allocation_count, daemon.status().used_bytes.unwrap());
    assert_eq!(usage(), (2, 2 * one_model));
    drop(restarted);
    eventually("the old model is freed with its last reader", || usage() == (1, one_model));
}

#[test]
fn a_client_with_a_time_out_waits_for_a_daemon_that_starts_late() {
    let socket = unique_socket();
    for config in [ClientConfig::new(), ClientConfig::new().timeout(Duration::from_millis(50))] {
        assert_refused(Client::connect(&socket, &config), ErrorKind::Unreachable, "no store listens");
    }
    let start_late = || {
        std::thread::sleep(Duration::from_millis(100));
        Daemon { process: Daemon::spawn(&socket, HOST), socket: socket.clone() }
    };
    std::thread::scope(|scope| {
        let early = scope.spawn(|| connect(&socket, Lock::Write));
        let mut first = start_late();
        let mut client = early.join().unwrap();
        let mapping = write(&mut client, 1, LEN);
        client.commit().unwrap();

        // This one leaves its socket behind.
        first.process.kill();
        let waking = scope.spawn(move || client.remap(Some(PATIENCE)));
        let second = start_late();
        second.commit(2, LEN);
        waking.join().unwrap().unwrap();
        assert_holds(&mapping, 2, LEN);
    });
}
