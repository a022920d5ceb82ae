//! Backends whose calls may wait for a peer. Their agent has a thread of its own.

use std::time::Duration;

use spinlane::{ErrorKind, NixlConfig, Path};
use spinlane_tests::network::Network;
use spinlane_tests::*;

use crate::hosts::{ANY_PORT, Host, registered};

fn open(backend: &str, driver: Driver) -> Node {
    let nixl = match backend {
        "UCX" => Host::any().nixl().parameter("UCX_TCP_CONN_NB", "n"),
        _ => NixlConfig::new().backend(backend),
    };
    Node::with(&driver.config(), &small_endpoint().address(ANY_PORT).nixl(nixl.peer_timeout(Duration::from_secs(3))))
}

/// Passes messages over one connection after another, and kills the peer. Returns the survivor.
fn outlive_a_peer(backend: &str, connections: u64) -> Node {
    const LEN: usize = 3 * POOL_BYTES;
    let mut node = open(backend, Driver::Caller);
    assert!(procfs::threads().iter().any(|(_, name)| name == "spinlane-agent"));
    let mut child = Child::spawn((backend.to_owned(), node.address.clone()), |parent, (backend, address)| {
        let mut node = open(&backend, Driver::Caller);
        loop {
            let (seed, len): (u64, usize) = node.hear(parent);
            let peer = node.connect(&address);
            node.send_payload(peer, seed, len);
        }
    });
    let mut destinations = vec![registered(&mut node, LEN), vec![0; LEN].into()];
    for seed in 0..connections {
        let len = if seed < 2 { LEN } else { 5000 };
        child.tell((seed, len));
        let (peer, mut destination) = (node.accept(), destinations.remove(0));
        destination.set_len(len).unwrap();
        node.lane.recv(seed, peer, destination, &patient()).unwrap();
        let completion = node.success(seed);
        assert_payload(received(&completion), seed, len);
        assert_eq!(completion.path, Some([Path::Nixl, Path::NixlStaged][seed as usize % 2]));
        destinations.extend(completion.buffer);
        node.lane.disconnect(peer).unwrap();
    }
    child.tell((0u64, LEN));
    let peer = node.accept();
    child.kill();
    node.lane.send(0, peer, payload(1, 5000).into(), 0, &patient()).unwrap();
    assert_eq!(node.completion(0).status, Err(ErrorKind::PeerGone));

    let mut neighbour = Node::open(Driver::Worker);
    let ticket = neighbour.lane.put_blocking(neighbour.endpoint, &payload(2, 5000), &patient()).unwrap();
    assert_payload(&node.get(&ticket).unwrap(), 2, 5000);
    node
}

#[test]
fn ucx_that_waits_to_connect_carries_messages_and_reports_a_death() {
    isolated((), |_, ()| drop(outlive_a_peer("UCX", 4)));
}

#[test]
#[ignore = "needs NIXL's LIBFABRIC backend, and network namespaces"]
fn on_libfabric_a_dead_peer_does_not_hold_up_the_lane() {
    isolated((), |_, ()| {
        // The backend listens on every device.
        let _network = Network::enter();
        // Closing would wait for the call that is stuck.
        std::mem::forget(outlive_a_peer("LIBFABRIC", 300));
        // SAFETY: it takes no pointer. The backend's destructors would run under that call.
        unsafe { libc::_exit(0) }
    });
}
