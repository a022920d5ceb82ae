//! Among many peers, idle links lie dormant. Whatever their peers then do is still noticed, awake or asleep.

use std::time::Duration;

use spinlane::{Buffer, Idle, LaneConfig, Options};
use spinlane_tests::{Driver, Node, Rng, assert_payload, patient, payload, received, small_endpoint};

/// More than a pass looks at.
const PEERS: usize = 40;

/// The hub has a worker, so that it sleeps whenever its policy says so.
fn check_crowd(idle: Idle) {
    let mut hub = Node::with(&LaneConfig::new().worker_unpinned().idle(idle), &small_endpoint());
    let mut peers = Vec::from_iter((0..PEERS).map(|_| {
        let mut node = Node::open(Driver::Caller);
        let peer = node.connect(&hub.address);
        (node, peer)
    }));
    let mut rng = Rng::new(1);
    for seed in 0..300 {
        let ((node, peer), len) = (&mut peers[rng.below(PEERS)], rng.pick(&[8, 5000]));
        // With no time-out, nothing but its peers can wake the hub. Links go dormant at some moment of the pause.
        let pause = Duration::from_micros(rng.below(2500) as u64);
        if seed % 2 == 0 {
            hub.lane.recv(seed, hub.endpoint, Buffer::from(vec![0; len]), &Options::new()).unwrap();
            std::thread::sleep(pause);
            node.lane.send_blocking(*peer, &payload(seed, len), seed, &patient()).unwrap();
            assert_payload(received(&hub.success(seed)), seed, len);
        } else {
            let (_, ticket) = hub.lane.put(seed, hub.endpoint, payload(seed, len).into(), &Options::new()).unwrap();
            std::thread::sleep(pause);
            assert_payload(&node.get(&ticket).unwrap(), seed, len);
            hub.success(seed);
        }
    }
}

#[test]
fn a_lane_that_sleeps_hears_every_idle_peer() {
    check_crowd(Idle::SpinThenPark(Duration::from_micros(20)));
}

#[test]
fn a_lane_that_spins_hears_every_idle_peer() {
    check_crowd(Idle::Spin);
}
