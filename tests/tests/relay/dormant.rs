//! Among many peers, idle links lie dormant. Whatever their peers then do is still noticed, awake or asleep.

use std::time::Duration;

use spinlane::{Buffer, Device, Idle, KvLayout, KvRegion, LaneConfig, Offer, Options, Peer};
use spinlane_tests::{Driver, Node, Rng, assert_payload, patient, payload, received, small_endpoint};

/// More than a pass looks at.
const PEERS: usize = 40;

/// The hub has a worker, so that it sleeps whenever its policy says so.
fn crowd(idle: Idle) -> (Node, Vec<(Node, Peer)>) {
    let hub = Node::with(&LaneConfig::new().worker_unpinned().idle(idle), &small_endpoint());
    let peers = Vec::from_iter((0..PEERS).map(|_| {
        let mut node = Node::open(Driver::Caller);
        let peer = node.connect(&hub.address);
        (node, peer)
    }));
    (hub, peers)
}

fn check_crowd(idle: Idle) {
    let ((mut hub, mut peers), mut rng) = (crowd(idle), Rng::new(1));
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

#[test]
fn a_question_before_the_first_offer_is_heard() {
    let (mut hub, mut peers) = crowd(Idle::default());
    hub.lane.recv(1, hub.endpoint, Buffer::from(vec![0; 8]), &Options::new()).unwrap();
    let (reader, owner) = &mut peers[0];
    reader.lane.release_lease(2, *owner, b"key", &patient()).unwrap();
    // Each message makes the hub look at its links, which have all been idle since the last.
    for (seed, (node, peer)) in (3..).zip(&mut peers[1..4]) {
        std::thread::sleep(Duration::from_millis(5));
        hub.lane.recv(seed, hub.endpoint, Buffer::from(vec![0; 8]), &Options::new()).unwrap();
        node.send_payload(*peer, seed, 8);
    }
    let mut block = [0; 8];
    let layout = KvLayout::new(Device::Cpu, [KvRegion::new(block.as_mut_ptr(), 8, 8, 1)]).unwrap();
    // SAFETY: the block outlives the offer.
    let cache = unsafe { hub.lane.register(&layout) }.unwrap();
    hub.lane.offer(9, hub.endpoint, b"key", &Offer::new(&cache, &[0]), &patient()).unwrap();
    peers[0].0.success(2);
    hub.success(9);
}
