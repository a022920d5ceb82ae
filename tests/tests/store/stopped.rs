//! A client's time-out and its cancelling hold when the daemon does not answer at all.

use std::time::Duration;

use spinlane::store::{self, Client, ClientConfig, Lock};
use spinlane::{Device, ErrorKind};
use spinlane_tests::{PATIENCE, assert_refused};

use crate::fixtures::*;

/// Silence with no time-out ends as `Unreachable`, so the kind shows which limit was applied.
#[test]
fn every_call_that_takes_a_time_out_keeps_it() {
    let daemon = Daemon::on(Device::Cpu);
    daemon.commit(1, LEN);
    let (socket, timeout) = (&daemon.socket, Duration::from_millis(10));
    let [mut awake, mut asleep] = [(); 2].map(|()| daemon.connect(Lock::Read));
    let mapping = map_data(&mut asleep);
    asleep.unmap().unwrap();
    daemon.process.stop();
    std::thread::scope(|scope| {
        let times_out = |result| assert_refused(result, ErrorKind::TimedOut, "does not answer");
        for lock in [Lock::Read, Lock::Write, Lock::WriteIfEmpty] {
            let config = ClientConfig::new().lock(lock).timeout(timeout);
            scope.spawn(move || times_out(Client::connect(socket, &config).map(drop)));
        }
        for client in [&mut awake, &mut asleep] {
            scope.spawn(move || times_out(client.remap(Some(timeout))));
        }
        times_out(store::status_within(socket, timeout).map(drop));
    });
    daemon.process.resume();
    asleep.remap(Some(PATIENCE)).unwrap();
    assert_holds(&mapping, 1, LEN);
    assert_eq!(daemon.events(), ["rw_connected", "committed"]);
}

#[test]
fn a_writer_can_be_cancelled_before_its_handshake() {
    let daemon = Daemon::on(Device::Cpu);
    daemon.process.stop();
    let config = ClientConfig::new().lock(Lock::Write).cancel_when(|| true);
    assert_refused(Client::connect(&daemon.socket, &config), ErrorKind::Cancelled, "cancelled");
}
