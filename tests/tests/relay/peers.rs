//! Connecting, and many peers on one endpoint.

use std::collections::HashMap;
use std::time::Duration;

use spinlane::{ErrorKind, Peer};
use spinlane_tests::*;

use crate::fixtures::*;

on_both_drivers!(
    a_connect_waits_for_its_listener,
    a_connect_that_failed_leaves_no_peer,
    a_connect_that_fails_later_names_its_cause,
    accept_takes_only_its_own_event,
    any_peer_receives_keep_each_peers_order,
    any_peer_receives_take_turns,
    asking_for_a_messages_length_costs_no_peer_its_turn,
    an_any_peer_receive_outlasts_peers,
    a_receive_for_one_peer_ignores_the_others,
    two_hundred_peers_share_an_endpoint,
    a_stopped_consumer_does_not_stop_another,
    a_peer_past_the_limit_is_refused_until_one_leaves,
);

fn a_connect_waits_for_its_listener(driver: Driver) {
    let (mut node, address) = (Node::open(driver), unique_address());
    assert_fails(node.lane.connect_blocking(node.endpoint, &address, &hasty()), ErrorKind::TimedOut, &[&address]);
    node.lane.connect(1, node.endpoint, &address, &patient()).unwrap();
    assert_no_completion(&mut node);
    let _child = Child::spawn((driver, address), |parent, (driver, address)| {
        let mut node = node_at(driver, &address);
        let peer = node.lane.accept_blocking(node.endpoint, Some(PATIENCE)).unwrap();
        echo(&mut node, peer, parent, ());
    });
    let peer = node.success(1).peer.unwrap();
    assert_echoes(&mut node, peer, 1);
    assert_eq!((node.info().peers, node.unread.len()), (1, 0), "a connect has no event but its completion");
}

fn a_connect_that_fails_later_names_its_cause(driver: Driver) {
    let (mut node, nowhere) = (Node::open(driver), unique_address());
    let full = Node::with(&driver.config(), &small_endpoint().max_peers(1));
    node.connect(&full.address);
    for (address, options, kind, cause) in [
        (&nowhere, hasty(), ErrorKind::TimedOut, "nothing answered"),
        (&full.address, patient(), ErrorKind::Full, "peers"),
    ] {
        node.lane.connect(1, node.endpoint, address, &options).unwrap();
        assert_fails(node.completion(1).error().map_or(Ok(()), Err), kind, &[address, cause]);
    }
}

/// The cancel meets the handshake at every stage.
fn a_connect_that_failed_leaves_no_peer(driver: Driver) {
    let (mut node, mut listener) = (Node::open(driver), Node::open(Driver::Worker));
    for delay_us in (0..100).map(|round| round * 10) {
        let operation = node.lane.connect(1, node.endpoint, &listener.address, &patient()).unwrap();
        std::thread::sleep(Duration::from_micros(delay_us));
        node.lane.cancel(operation).unwrap();
        let completion = node.completion(1);
        match completion.status {
            Ok(()) => node.lane.disconnect(completion.peer.unwrap()).unwrap(),
            status => assert_eq!(status, Err(ErrorKind::Cancelled)),
        }
    }
    node.drive_until("no side has a peer", |node| node.info().peers + listener.info().peers == 0);
    assert_no_completion(&mut listener);
}

fn accept_takes_only_its_own_event(driver: Driver) {
    let (mut node, mut visitor) = (Node::open(driver), Node::open(Driver::Worker));
    let second = node.lane.open(&small_endpoint()).unwrap();
    put(&mut node, 1, 8, &hasty());
    visitor.connect(&node.address);
    let brief = Some(Duration::from_millis(20));
    assert_fails(node.lane.accept_blocking(second, brief), ErrorKind::TimedOut, &[]);

    let address = node.lane.endpoint_info(second).unwrap().address;
    let to_second = visitor.connect(&address);
    send(&mut visitor, to_second, 2, 8, &patient());
    let at_second = node.lane.accept_blocking(second, Some(PATIENCE)).unwrap();
    assert_eq!(node.expect_payload(second, 2, 8).peer, Some(at_second));
    assert_ne!(node.accept(), at_second);
    assert_eq!(node.completion(1).status, Err(ErrorKind::TimedOut));
}

fn any_peer_receives_keep_each_peers_order(driver: Driver) {
    const COUNT: u64 = 60;
    let mut node = Node::open(driver);
    let senders = [0, 100, 200, 300].map(|first: u64| {
        let (peer, child) = node.spawn_peer(driver, first, |node, peer, _, first| {
            for seed in first..first + COUNT {
                send(node, peer, seed, WAYS[seed as usize % 3], &patient());
            }
            (first..first + COUNT).for_each(|seed| drop(node.success(seed)));
        });
        (peer, first, child)
    });
    let mut next_seeds: HashMap<Peer, u64> = senders.iter().map(|&(peer, first, _)| (peer, first)).collect();
    for _ in 0..8 {
        node.lane.recv(0, node.endpoint, blank(WAYS[2]), &patient()).unwrap();
    }
    for _ in 0..4 * COUNT {
        let completion = node.success(0);
        let seed = next_seeds.get_mut(&completion.peer.unwrap()).unwrap();
        assert_payload(received(&completion), *seed, WAYS[*seed as usize % 3]);
        *seed += 1;
        node.lane.recv(0, node.endpoint, completion.buffer.unwrap(), &patient()).unwrap();
    }
    senders.into_iter().for_each(|(.., child)| node.finish(child));
}

fn any_peer_receives_take_turns(driver: Driver) {
    let mut node = Node::open(driver);
    let senders = [8, 8, 1000].map(|len: usize| {
        let (peer, mut child) = node.spawn_peer(driver, len, |node, peer, parent, len| {
            for seed in 0..30 {
                send(node, peer, seed, len, &patient());
            }
            node.catch_up();
            parent.tell(());
            node.hear::<()>(parent);
        });
        child.hear::<()>();
        (peer, child)
    });
    let mut everyone = senders.each_ref().map(|(peer, _)| Some(*peer));
    everyone.sort();
    for _ in 0..30 {
        let mut served =
            [(); 3].map(|()| node.lane.recv_blocking(node.endpoint, &mut [0; 1000], &patient()).unwrap().peer);
        served.sort();
        assert_eq!(served, everyone);
    }
}

fn an_any_peer_receive_outlasts_peers(driver: Driver) {
    let (mut node, first, mut child) = pair_with_idler(driver);
    node.lane.recv(1, node.endpoint, blank(8), &patient()).unwrap();
    node.lane.recv(2, first, blank(8), &patient()).unwrap();
    child.kill();
    assert_eq!(node.completion(2).status, Err(ErrorKind::PeerGone));
    let (second, child) = node.spawn_peer(driver, (), |node, peer, _, ()| drop(node.send_payload(peer, 3, 8)));
    let completion = node.completion(1);
    assert_payload(received(&completion), 3, 8);
    assert_eq!(completion.peer, Some(second));
    assert_ne!(first, second);
    node.finish(child);
}

fn a_receive_for_one_peer_ignores_the_others(driver: Driver) {
    let (mut node, first, _first_child) = pair(driver, (), echo);
    let (second, _second_child) = node.spawn_peer(driver, (), echo);
    node.send_payload(first, 1, 1000);
    assert_echoes(&mut node, second, 2);
    node.expect_payload(first, 1, 1000);
}

fn two_hundred_peers_share_an_endpoint(driver: Driver) {
    isolated(driver, |_, driver| {
        raise_descriptor_limit();
        let mut node = Node::with(&driver.config().max_operations(256), &small_endpoint());
        let children = [(); 4].map(|()| {
            Child::spawn((driver, node.address.clone()), |_, (driver, address)| {
                let mut node = Node::with(&driver.config().max_operations(64), &small_endpoint());
                (0..50).for_each(|_| _ = node.connect(&address));
                let mut bytes = vec![0; 10_000];
                for _ in 0..50 {
                    let got = node.lane.recv_blocking(node.endpoint, &mut bytes, &patient()).unwrap();
                    node.lane.send(0, got.peer.unwrap(), bytes.clone().into(), got.tag, &patient()).unwrap();
                }
                (0..50).for_each(|_| drop(node.success(0)));
            })
        });
        let peers: Vec<_> = (0..200).map(|seed| (seed, node.accept())).collect();
        assert_eq!(node.info().peers, 200);
        // Together they are more than the pool.
        for &(seed, peer) in &peers {
            send(&mut node, peer, seed, 10_000, &patient());
        }
        for &(seed, peer) in peers.iter().rev() {
            node.success(seed);
            node.expect_payload(peer, seed, 10_000);
        }
        children.into_iter().for_each(|child| node.finish(child));
        node.drive_until("all have left", |node| node.info().peers == 0);
        assert_pool_is_free(&mut node);
    });
}

fn a_stopped_consumer_does_not_stop_another(driver: Driver) {
    let (mut node, flowing, _flowing_child) = pair(driver, (), echo);
    let (stuck, child) = node.spawn_peer(driver, (), |node, peer, _, ()| {
        (100..400).for_each(|seed| drop(node.expect_payload(peer, seed, WAYS[seed as usize % 2])));
    });
    child.stop();
    for seed in 100..400 {
        send(&mut node, stuck, seed, WAYS[seed as usize % 2], &FOREVER);
    }
    let mut reader = Reader::spawn(driver);
    for seed in 0..10 {
        assert_echoes(&mut node, flowing, seed);
        let (_, ticket) = put(&mut node, seed, QUOTA_BYTES, &patient());
        assert_eq!(reader.get(&mut node, ticket, seed), Ok(()));
        node.success(seed);
    }
    assert_no_completion(&mut node);
    child.resume();
    (100..400).for_each(|seed| drop(node.success(seed)));
    node.finish(child);
}

fn a_peer_past_the_limit_is_refused_until_one_leaves(driver: Driver) {
    let mut node = Node::with(&driver.config(), &small_endpoint().max_peers(1));
    let (first, mut child) = node.spawn_peer(driver, (), idle);
    let mut latecomer = Node::open(driver);
    let refused = latecomer.lane.connect_blocking(latecomer.endpoint, &node.address, &patient());
    assert_fails(refused, ErrorKind::Full, &["peers"]);
    assert_eq!(node.refusal(), ErrorKind::Full);
    assert_fails(
        node.lane.connect_blocking(node.endpoint, &latecomer.address, &patient()),
        ErrorKind::Full,
        &["peers"],
    );

    child.kill();
    node.departure(first);
    assert_serves_newcomer(&mut node);
}

#[test]
fn a_lane_that_is_not_polled_keeps_nothing_of_readers_that_have_left() {
    isolated((), |_, ()| {
        let mut node = Node::open(Driver::Caller);
        let tickets = [0, 1, 2, 3].map(|seed| put(&mut node, seed, 1000, &patient()).1);
        let possessions = || (procfs::descriptors(), procfs::mappings(std::process::id(), "memfd:"));
        let before = possessions();
        for (seed, ticket) in (0u64..).zip(tickets) {
            isolated((seed, ticket), |_, (seed, ticket)| {
                let mut reader = Node::open(Driver::Caller);
                if seed == 3 {
                    let _loan = borrow_ticket(&mut reader, &ticket);
                    std::process::exit(0);
                }
                assert_payload(&reader.get(&ticket).unwrap(), seed, 1000);
            });
        }
        eventually("the readers' memory and sockets are gone", || possessions() == before);
        // What they did still counts.
        for seed in 0..4 {
            let (peer, completion) = (node.accept(), node.completion(seed));
            match seed {
                3 => assert_eq!(completion.status, Err(ErrorKind::PeerGone)),
                _ => assert_eq!((completion.status, completion.peer), (Ok(()), Some(peer))),
            }
            assert_eq!(node.departure(peer), ErrorKind::PeerGone);
        }
        assert_eq!(node.info().peers, 0);
        assert_pool_is_free(&mut node);
    });
}

fn asking_for_a_messages_length_costs_no_peer_its_turn(driver: Driver) {
    let mut node = Node::open(driver);
    let _senders = [(); 2].map(|()| {
        let mut sender = Node::open(Driver::Worker);
        let peer = sender.connect(&node.address);
        (0..20).for_each(|seed| _ = send(&mut sender, peer, seed, 64, &patient()));
        sender.catch_up();
        node.accept();
        sender
    });
    let receive = |node: &mut Node, from: spinlane::Sender, room| {
        node.lane.recv(0, from, blank(room), &patient()).unwrap();
        let completion = node.completion(0);
        assert_eq!(completion.status, if room < 64 { Err(ErrorKind::TooSmall) } else { Ok(()) });
        completion.peer.unwrap()
    };
    let (any, mut last) = (node.endpoint.into(), None);
    for names_the_peer in [false, false, false, true, true, true] {
        let asked = receive(&mut node, any, 0);
        assert_eq!(receive(&mut node, if names_the_peer { asked.into() } else { any }, 64), asked);
        assert_ne!(last.replace(asked), Some(asked));
    }
    // A caller who never makes room still hears of the other peer.
    let asked = [(); 3].map(|()| receive(&mut node, any, 0));
    assert!(asked[0] != asked[2]);
}
