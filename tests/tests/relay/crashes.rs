//! `kill -9` at each step, and restarts.

use std::time::Duration;

use spinlane::{ErrorKind, Ticket};
use spinlane_tests::*;

use crate::deadlines::{stream_from_stalled_writer, stream_to_stalled_reader};
use crate::fixtures::*;

on_both_drivers!(
    a_reader_is_killed_before_it_reads,
    either_side_is_killed_within_a_stream,
    a_reader_is_killed_with_loans,
    an_owner_is_killed_before_its_put_is_copied,
    an_owner_is_killed_under_a_loan,
    a_peer_restarts_a_hundred_times_at_one_address,
    a_kill_at_any_moment_of_set_up_blocks_no_restart,
);

const GONE: Result<(), ErrorKind> = Err(ErrorKind::PeerGone);

fn a_reader_is_killed_before_it_reads(driver: Driver) {
    let (mut node, peer, mut child) = pair_with_idler(driver);
    let (_, unclaimed) = put(&mut node, 9, 1000, &FOREVER);
    node.lane.publish(0, peer, shareable(0, 1000), 0, &FOREVER).unwrap();
    for (seed, len) in (1..7).zip(WAYS.into_iter().cycle()) {
        send(&mut node, peer, seed, len, &FOREVER);
    }
    node.lane.borrow(7, peer, &FOREVER).unwrap();
    node.catch_up();
    child.kill();
    for token in 0..8 {
        let completion = node.completion(token);
        assert_eq!((completion.status, completion.held), (GONE, false));
    }
    assert_eq!(node.departure(peer), ErrorKind::PeerGone);
    assert_fails(node.lane.send_blocking(peer, b"late", 0, &FOREVER), ErrorKind::PeerGone, &[]);
    assert_eq!(Reader::spawn(driver).get(&mut node, unclaimed, 9), Ok(()), "a put belongs to no peer");
    assert_pool_is_free(&mut node);
}

fn either_side_is_killed_within_a_stream(driver: Driver) {
    let (mut node, bystander, _bystander_child) = pair(driver, (), echo);
    for start in [stream_to_stalled_reader, stream_from_stalled_writer] {
        let (.., mut child) = start(&mut node);
        assert_echoes(&mut node, bystander, 2);
        child.kill();
        assert_eq!(node.completion(1).status, GONE);
        assert_echoes(&mut node, bystander, 3);
        assert_pool_is_free(&mut node);
    }
}

fn a_reader_is_killed_with_loans(driver: Driver) {
    for has_given_up in [false, true] {
        let mut node = Node::open(driver);
        let (put, ticket) = put(&mut node, 0, 5000, &FOREVER);
        let (peer, mut child) = node.spawn_peer(driver, ticket, |node, peer, parent, ticket| {
            let _loans = [borrow_ticket(node, &ticket), borrow(node, peer), borrow(node, peer), borrow(node, peer)];
            parent.tell(());
            parent.hear::<()>();
        });
        let buffer = reserved(&mut node, 2, 5000);
        let operations = [
            put,
            send(&mut node, peer, 1, 5000, &FOREVER),
            node.lane.publish(2, peer, buffer, 2, &FOREVER).unwrap(),
            node.lane.publish(3, peer, shareable(3, 5000), 3, &FOREVER).unwrap(),
        ];
        node.hear::<()>(&mut child);
        if has_given_up {
            operations.into_iter().for_each(|operation| node.lane.cancel(operation).unwrap());
            assert_eq!([0, 1, 2, 3].map(|token| node.completion(token).held), [false, false, true, true]);
            child.kill();
            assert!(node.released(2).is_some() && node.released(3).is_some());
        } else {
            child.kill();
            assert_eq!([0, 1, 2, 3].map(|token| node.completion(token).status), [GONE; 4]);
        }
        assert_pool_is_free(&mut node);
        assert_no_completion(&mut node);
    }
}

fn an_owner_is_killed_before_its_put_is_copied(driver: Driver) {
    let mut node = Node::open(driver);
    let (_, mut child) = node.spawn_peer(Driver::Caller, (), |node, _, parent, ()| {
        // One pass copies part of the first, and the second has no credit.
        let tickets = [1, 2].map(|seed| put(node, seed, POOL_BYTES, &FOREVER).1);
        assert!(node.lane.poll().unwrap().is_none());
        parent.tell(tickets.to_vec());
        parent.hear::<()>();
    });
    let tickets: Vec<Ticket> = child.hear();
    for (token, ticket) in (1..).zip(&tickets) {
        node.lane.get(token, node.endpoint, ticket, blank(POOL_BYTES), &FOREVER).unwrap();
    }
    assert_no_completion(&mut node);
    child.kill();
    assert_eq!([1, 2].map(|token| node.completion(token).status), [GONE; 2]);
    assert_eq!(node.get(&tickets[1]), Err(ErrorKind::PeerGone));
}

fn an_owner_is_killed_under_a_loan(driver: Driver) {
    let (mut node, peer, mut child) = pair(driver, (), |node, peer, _, ()| {
        node.lane.publish(1, peer, shareable(1, 5000), 1, &FOREVER).unwrap();
        node.send_payload(peer, 2, 5000);
    });
    let loans = [1, 2].map(|seed| (seed, borrow(&mut node, peer)));
    child.kill();
    node.departure(peer);
    for (seed, loan) in loans {
        assert_payload(&lent(&loan), seed, 5000);
        node.lane.release_blocking(loan).unwrap();
    }
    assert_serves_newcomer(&mut node);
}

fn a_peer_restarts_a_hundred_times_at_one_address(driver: Driver) {
    let (mut node, address) = (Node::open(driver), unique_address());
    let mut old_ticket = None;
    for seed in 0..100u64 {
        let mut child = Child::spawn((driver, address.clone(), seed), |parent, (driver, address, seed)| {
            let mut node = node_at(driver, &address);
            // Every run's tickets have the same slots and generations.
            parent.tell((put(&mut node, seed, 1000, &FOREVER).1, put(&mut node, seed, 1000, &FOREVER).1));
            node.hear::<()>(parent);
        });
        let (read, unread) = child.hear();
        if let Some(ticket) = old_ticket.replace(unread) {
            assert_eq!(node.get(&ticket), Err(ErrorKind::Stale), "restart {seed}");
        }
        assert_payload(&node.get(&read).unwrap(), seed, 1000);
        let peer = node.accept();
        child.kill();
        assert_eq!(node.departure(peer), ErrorKind::PeerGone);
    }
    assert_eq!(node.info().peers, 0);
}

fn a_kill_at_any_moment_of_set_up_blocks_no_restart(driver: Driver) {
    let (mut node, scratch) = (Node::open(driver), Scratch::new());
    for address in [unique_address(), scratch.socket().1] {
        for delay_us in (0..30).map(|round| round * round * 8) {
            let arguments = (driver, address.clone(), node.address.clone());
            let mut child = Child::spawn(arguments, |parent, (driver, address, parents_address)| {
                parent.tell(());
                let mut node = node_at(driver, &address);
                let peer = node.connect(&parents_address);
                node.send_payload(peer, 1, STREAM_BYTES);
            });
            child.hear::<()>();
            std::thread::sleep(Duration::from_micros(delay_us));
            child.kill();
            assert_eq!(child.wait().code(), None, "the child failed before it was killed");
        }
        assert_serves_newcomer(&mut node_at(driver, &address));
    }
    node.drive_until("every dead peer has left", |node| node.info().peers == 0);
    assert_eq!(scratch.0.path().read_dir().unwrap().count(), 0);
}
