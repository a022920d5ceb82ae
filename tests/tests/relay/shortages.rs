//! Running out of descriptors or memory fails only the call that needed them, and passes.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use spinlane::ErrorKind;
use spinlane_tests::*;

use crate::fixtures::*;

on_both_drivers!(
    a_connect_waits_out_its_listeners_shortage,
    a_listener_that_runs_short_at_any_step_says_so_and_recovers,
    a_region_that_could_not_be_mapped_fails_one_read_and_keeps_the_link,
);

fn a_connect_waits_out_its_listeners_shortage(driver: Driver) {
    let mut listener = Child::spawn(driver, |parent, driver| {
        let mut node = Node::open(driver);
        without_descriptors(|| {
            parent.tell(node.address.clone());
            parent.hear::<()>();
            assert_idle();
        });
        let peer = node.accept();
        echo(&mut node, peer, parent, ());
    });
    let mut node = Node::open(driver);
    node.lane.connect(1, node.endpoint, &listener.hear::<String>(), &patient()).unwrap();
    node.catch_up();
    listener.tell(());
    let peer = node.success(1).peer.unwrap();
    assert_echoes(&mut node, peer, 1);
}

fn a_listener_that_runs_short_at_any_step_says_so_and_recovers(driver: Driver) {
    let mut listener = Child::spawn(driver, |parent, driver| {
        let mut node = Node::open(driver);
        let before = procfs::descriptors();
        parent.tell(node.address.clone());
        for spare in 1.. {
            let _taken = exhaust_descriptors(spare);
            parent.tell(());
            if node.hear(parent) {
                break;
            }
        }
        let peer = node.accept();
        echo(&mut node, peer, parent, ());
        node.drive_until("no descriptor is left over", |_| procfs::descriptors() == before);
    });
    let (mut node, address, mut failures) = (Node::open(driver), listener.hear::<String>(), 0);
    let peer = loop {
        listener.hear::<()>();
        let connected = node.lane.connect_blocking(node.endpoint, &address, &patient());
        listener.tell(connected.is_ok());
        match connected {
            Ok(peer) => break peer,
            failed => assert_fails(failed, ErrorKind::System, &[&address, "short of descriptors"]),
        }
        failures += 1;
    };
    assert!(failures >= 4, "a greeting brings four descriptors");
    assert_echoes(&mut node, peer, 1);
    node.lane.disconnect(peer).unwrap();
    node.finish(listener);
}

/// Runs `body` while this process can map only a little more.
fn without_address_space<T>(body: impl FnOnce() -> T) -> T {
    let used = procfs::status(std::process::id() as i32, "VmSize");
    let (used_bytes, generous) = (used.trim_end_matches(" kB").parse::<u64>().unwrap() << 10, getrlimit(Resource::As));
    setrlimit(Resource::As, Rlimit { current: Some(used_bytes + (4 << 20)), ..generous }).unwrap();
    let result = body();
    setrlimit(Resource::As, generous).unwrap();
    result
}

fn a_region_that_could_not_be_mapped_fails_one_read_and_keeps_the_link(driver: Driver) {
    const LEN: usize = 16 << 20;
    let (mut node, peer, child) = pair(driver, (), |node, peer, _, ()| {
        let mut borrow = || node.lane.borrow_blocking(peer, &patient());
        assert_fails(without_descriptors(&mut borrow), ErrorKind::System, &["ulimit -n"]);
        assert_fails(without_address_space(&mut borrow), ErrorKind::OutOfMemory, &[]);
        assert_payload(&lent(&borrow().unwrap().loan.unwrap())[..1000], 1, 1000);
        node.expect_payload(peer, 2, 8);
    });
    let mut buffer = spinlane::Buffer::shareable(spinlane::Device::Cpu, LEN).unwrap();
    buffer.write(0, &payload(1, 1000)).unwrap();
    node.lane.publish(1, peer, buffer, 1, &patient()).unwrap();
    node.success(1);
    node.send_payload(peer, 2, 8);
    node.finish(child);
}
