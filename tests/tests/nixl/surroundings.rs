//! A host that lacks something: descriptors for a moment, or the network device that is named.

use std::time::Duration;

use spinlane::{NixlConfig, Options};
use spinlane_tests::*;

use crate::hosts::{ANY_PORT, Host};

#[test]
fn an_endpoint_hears_again_after_a_shortage_of_descriptors() {
    let mut child = Child::spawn((), |parent, ()| {
        let mut node = Host::any().open(Driver::Worker);
        parent.tell(node.address.clone());
        loop {
            let taken = exhaust_descriptors(parent.hear());
            parent.tell(());
            parent.hear::<()>();
            drop(taken);
            let ticket = node.lane.put_blocking(node.endpoint, &payload(1, 5000), &patient()).unwrap();
            parent.tell(ticket);
        }
    });
    let address: String = child.hear();
    // Each step of a connection needs one more.
    for spare in [0usize, 1, 2, 5] {
        let mut caller = Host::any().open(Driver::Worker);
        child.tell(spare);
        child.hear::<()>();
        let brief = Options::new().timeout(Duration::from_millis(300));
        drop(caller.lane.connect_blocking(caller.endpoint, &address, &brief));
        child.tell(());
        let ticket = child.hear();
        assert_payload(&Host::any().open(Driver::Worker).get(&ticket).unwrap(), 1, 5000);
        caller.connect(&address);
    }
}

/// UCX chooses its protocols with an endpoint's first peer, so each round has a new endpoint.
#[test]
fn a_shortage_during_an_endpoints_first_connection_passes() {
    for (spare, is_caller_short) in [1usize, 2, 3].into_iter().flat_map(|spare| [(spare, false), (spare, true)]) {
        let mut healthy = Host::any().open(Driver::Worker);
        let arguments = (spare, is_caller_short, healthy.address.clone());
        let mut child = Child::spawn(arguments, |parent, (spare, is_caller_short, address)| {
            let mut node = Host::any().open(Driver::Worker);
            let taken = exhaust_descriptors(spare);
            parent.tell(node.address.clone());
            if is_caller_short {
                try_briefly(&mut node, &address);
            }
            parent.hear::<()>();
            drop(taken);
            let peer = node.connect(&address);
            node.send_payload(peer, 1, 5000);
        });
        let address: String = child.hear();
        if !is_caller_short {
            try_briefly(&mut Host::any().open(Driver::Worker), &address);
        }
        child.tell(());
        healthy.expect_payload(healthy.endpoint, 1, 5000);
        child.finish();
    }
}

fn try_briefly(node: &mut Node, address: &str) {
    drop(node.lane.connect_blocking(node.endpoint, address, &Options::new().timeout(Duration::from_millis(500))));
}

#[test]
fn a_connect_waits_out_its_listeners_shortage() {
    let mut listener = Child::spawn((), |parent, ()| {
        let mut node = Host::any().open(Driver::Caller);
        // A new agent connects to itself over several polls, and UCX spins while it cannot accept that connection.
        for _ in 0..100 {
            node.unread.extend(node.lane.poll().unwrap());
            std::thread::sleep(Duration::from_millis(5));
        }
        let taken = exhaust_descriptors(0);
        parent.tell(node.address.clone());
        parent.hear::<()>();
        assert_idle();
        drop(taken);
        node.hear::<()>(parent);
    });
    let mut node = Host::any().open(Driver::Worker);
    node.lane.connect(1, node.endpoint, &listener.hear::<String>(), &patient()).unwrap();
    node.catch_up();
    listener.tell(());
    node.success(1);
}

#[test]
fn a_first_read_without_descriptors_says_so_and_later_ones_work() {
    let mut owner = Host::any().open(Driver::Worker);
    let tickets = [1, 2].map(|seed| owner.lane.put_blocking(owner.endpoint, &payload(seed, 5000), &patient()).unwrap());
    isolated((owner.address.clone(), tickets.to_vec()), |_, (address, tickets)| {
        let mut node = Host::any().open(Driver::Caller);
        node.connect(&address);
        let get = || node.lane.get_blocking(node.endpoint, &tickets[0], &mut [0; 5000], &patient());
        let error = without_descriptors(get).unwrap_err();
        assert!(error.to_string().contains("ulimit -n"), "{error}");
        assert_payload(&node.get(&tickets[1]).unwrap(), 2, 5000);
    });
}

#[test]
fn opening_without_descriptors_says_so_and_works_later() {
    isolated((), |_, ()| {
        let mut node = Node::open(Driver::Caller);
        spinlane::nixl_library().unwrap();
        for spare in 0.. {
            let _taken = exhaust_descriptors(spare);
            let Err(error) = node.lane.open(&Host::any().endpoint()) else { return };
            assert!(spare < 64 && error.to_string().contains("ulimit -n"), "with {spare}: {error}");
        }
    });
}

#[test]
fn a_connect_without_descriptors_says_so_and_works_later() {
    let listener = Host::any().open(Driver::Worker);
    isolated(listener.address.clone(), |_, address| {
        let mut node = Host::any().open(Driver::Worker);
        let error =
            without_descriptors(|| node.lane.connect_blocking(node.endpoint, &address, &patient())).unwrap_err();
        assert!(error.to_string().contains("ulimit -n"), "{error}");
        // Each step of a connection needs one more.
        for spare in 1..8 {
            let _taken = exhaust_descriptors(spare);
            drop(node.lane.connect_blocking(
                node.endpoint,
                &address,
                &Options::new().timeout(Duration::from_millis(300)),
            ));
        }
        node.connect(&address);
    });
}

#[test]
fn a_network_device_that_is_not_there_is_named() {
    isolated((), |_, ()| {
        // SAFETY: there is one thread.
        unsafe { std::env::remove_var("UCX_NET_DEVICES") };
        let config = small_endpoint().address(ANY_PORT).nixl(NixlConfig::new().parameter("UCX_NET_DEVICES", "eth99"));
        let text = Node::open(Driver::Caller).lane.open(&config).unwrap_err().to_string();
        assert!(text.contains("\"eth99\"") && text.contains(" lo"), "{text}");
    });
}
