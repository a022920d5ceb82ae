//! How the pool is shared out.

use spinlane::{Device, ErrorKind};
use spinlane_tests::*;

use crate::fixtures::*;

on_both_drivers!(
    credit_is_counted_in_bytes,
    a_put_may_fill_a_pool_of_any_size,
    an_emptied_pool_is_in_one_piece,
    credit_is_given_in_order_of_arrival,
    a_blocking_call_waits_its_turn,
    a_channel_holds_no_more_than_its_quota,
    a_borrower_holds_no_more_than_its_quota,
    a_send_waits_for_the_pool_and_keeps_its_place,
    stopped_peers_leave_room_for_a_healthy_one,
    one_of_many_idle_peers_is_heard_by_a_receive_that_does_not_wait,
    late_borrowers_get_whole_messages_from_a_full_pool,
);

fn credit_is_counted_in_bytes(driver: Driver) {
    let mut node = Node::open(driver);
    let mut frames: Vec<_> = (0..2000).map(|seed| (seed, reserved(&mut node, seed, 128))).collect();
    assert_eq!(node.info().credit_bytes, 2000 * 256);
    let mut rng = Rng::new(1);
    while !frames.is_empty() {
        let (seed, frame) = frames.swap_remove(rng.below(frames.len()));
        assert_payload(frame.as_slice().unwrap(), seed, 128);
    }
    assert_pool_is_free(&mut node);
}

fn a_put_may_fill_a_pool_of_any_size(driver: Driver) {
    let mut reader = Reader::spawn(driver);
    for asked_bytes in [4096, 4097, 33 * 4096, 1_000_001] {
        let mut node = Node::with(&driver.config(), &small_endpoint().pool_bytes(asked_bytes));
        let pool_bytes = node.info().pool_bytes;
        assert_eq!(pool_bytes, asked_bytes.next_multiple_of(4096));
        let (_, ticket) = put(&mut node, 1, pool_bytes, &patient());
        assert_eq!(reader.get(&mut node, ticket, 1), Ok(()));
    }
}

fn an_emptied_pool_is_in_one_piece(driver: Driver) {
    let mut node = Node::open(driver);
    let eighth = POOL_BYTES / 8;
    for reservation in [3, 2].map(|eighths| reserved(&mut node, 0, eighths * eighth)) {
        let left_bytes = node.info().credit_bytes - reservation.len();
        drop(reservation);
        eventually("its credit is back", || node.lane.poll().is_ok() && node.info().credit_bytes == left_bytes);
    }
    let (first, second) = (reserved(&mut node, 1, 2 * eighth), reserved(&mut node, 2, 6 * eighth));
    assert_eq!(first.len() + second.len(), node.info().credit_bytes);
}

fn credit_is_given_in_order_of_arrival(driver: Driver) {
    let mut node = Node::open(driver);
    let half = reserved(&mut node, 0, POOL_BYTES / 2);
    for (token, len) in [(1, POOL_BYTES), (2, 1), (3, POOL_BYTES), (4, 1)] {
        node.lane.reserve(token, node.endpoint, Device::Cpu, len, &patient()).unwrap();
    }
    // The small ones would fit, but must not overtake.
    let mut held = half;
    for token in 1..=4 {
        assert_no_completion(&mut node);
        drop(held);
        held = node.success(token).buffer.unwrap();
    }
}

fn a_blocking_call_waits_its_turn(driver: Driver) {
    let (mut node, mut reader) = (Node::open(driver), Reader::spawn(driver));
    let tickets =
        [(1, POOL_BYTES / 2), (2, POOL_BYTES)].map(|(seed, len)| (put(&mut node, seed, len, &FOREVER).1, seed));
    assert_fails(node.lane.put_blocking(node.endpoint, b"small", &hasty()), ErrorKind::TimedOut, &[]);
    assert_fails(node.lane.reserve_blocking(node.endpoint, Device::Cpu, 1, &hasty()), ErrorKind::TimedOut, &[]);

    tickets.into_iter().for_each(|job| reader.0.tell(job));
    let last = node.lane.put_blocking(node.endpoint, &payload(3, 5), &patient()).unwrap();
    // The call left the others' completions in the queue.
    assert_eq!(
        [(); 2].map(|()| node.next_completion()).map(|done| (done.token, done.status)),
        [(1, Ok(())), (2, Ok(()))]
    );
    assert_eq!([(); 2].map(|()| reader.0.hear::<Result<(), ErrorKind>>()), [Ok(()); 2]);
    assert_eq!(reader.get(&mut node, last, 3), Ok(()));
    node.lane.flush(Some(PATIENCE)).unwrap();
}

fn a_channel_holds_no_more_than_its_quota(driver: Driver) {
    for percent in [25, 50, 100] {
        let mut node = Node::with(&driver.config(), &small_endpoint().peer_quota_percent(percent));
        let (peer, _child) = node.spawn_peer(driver, (), idle);
        for seed in 0..40 {
            send(&mut node, peer, seed, POOL_BYTES / 16, &FOREVER);
        }
        node.await_credit(POOL_BYTES * percent / 100);
        assert_no_completion(&mut node);
        assert_eq!(node.info().credit_bytes, POOL_BYTES * percent / 100);
    }
}

fn a_borrower_holds_no_more_than_its_quota(driver: Driver) {
    let mut node = Node::open(driver);
    let [first, second] = [1, 2].map(|seed| put(&mut node, seed, QUOTA_BYTES, &patient()).1);
    let (_, child) = node.spawn_peer(driver, (first, second), |node, _, _, (first, second)| {
        let loan = borrow_ticket(node, &first);
        assert_fails(node.lane.borrow_ticket_blocking(node.endpoint, &second, &hasty()), ErrorKind::TimedOut, &[]);
        node.lane.borrow_ticket(2, node.endpoint, &second, &patient()).unwrap();
        drop(loan);
        assert_payload(&lent(&node.success(2).loan.unwrap()), 2, QUOTA_BYTES);
    });
    node.finish(child);
    assert_eq!([1, 2].map(|token| node.completion(token).status), [Ok(()); 2]);
}

fn a_send_waits_for_the_pool_and_keeps_its_place(driver: Driver) {
    let (mut node, peer, child) = pair(driver, (), |node, peer, _, ()| {
        node.expect_payload(peer, 1, 1000);
        node.expect_payload(peer, 2, 8);
    });
    let whole_pool = reserved(&mut node, 0, POOL_BYTES);
    send(&mut node, peer, 1, 1000, &patient());
    send(&mut node, peer, 2, 8, &patient());
    assert_no_completion(&mut node);
    drop(whole_pool);
    node.success(1);
    node.success(2);
    node.finish(child);
}

fn stopped_peers_leave_room_for_a_healthy_one(driver: Driver) {
    let mut node = Node::open(driver);
    let join = |node: &mut Node, driver| {
        let mut other = Node::open(driver);
        other.connect(&node.address);
        (node.accept(), other)
    };
    // Each is sent its whole quota, in one message or in many, and is never polled.
    let mut stopped = Vec::from_iter((0..40).map(|_| join(&mut node, Driver::Caller)));
    for ((peer, _), count) in stopped.iter().zip([1, 16].into_iter().cycle()) {
        (0..count).for_each(|_| _ = send(&mut node, *peer, 0, QUOTA_BYTES / count, &FOREVER));
    }
    let (peer, mut healthy) = join(&mut node, Driver::Worker);
    for (seed, len) in (1..).zip([QUOTA_BYTES, 300, STREAM_BYTES, QUOTA_BYTES]) {
        healthy.lane.recv(seed, healthy.endpoint, blank(len), &patient()).unwrap();
        node.send_payload(peer, seed, len);
        assert_payload(received(&healthy.success(seed)), seed, len);
    }
    // Once they have gone, a message of a whole quota is whole again.
    stopped.clear();
    node.await_credit(0);
    send(&mut node, peer, 9, QUOTA_BYTES, &patient());
    healthy.lane.borrow(9, healthy.endpoint, &patient()).unwrap();
    node.await_credit(QUOTA_BYTES);
    assert_payload(&lent(&healthy.success(9).loan.unwrap()), 9, QUOTA_BYTES);
}

fn late_borrowers_get_whole_messages_from_a_full_pool(driver: Driver) {
    let mut node = Node::open(driver);
    let mut borrowers = Vec::from_iter((1..=5).map(|seed| {
        let mut other = Node::open(Driver::Worker);
        other.connect(&node.address);
        let peer = node.accept();
        send(&mut node, peer, seed, QUOTA_BYTES, &patient());
        (seed, other)
    }));
    // By then, a message to a peer that only copies would have been given a part of the room.
    let start = std::time::Instant::now();
    node.drive_until("the sends have starved", |_| start.elapsed().as_millis() > 700);
    let mut loans = Vec::new();
    for (seed, other) in &mut borrowers {
        if loans.len() == 4 {
            loans.remove(0);
            node.success(1);
        }
        other.lane.borrow(*seed, other.endpoint, &patient()).unwrap();
        node.await_credit((loans.len() + 1).max(3) * QUOTA_BYTES);
        loans.push(other.success(*seed).loan.unwrap());
        assert_payload(&lent(&loans[loans.len() - 1]), *seed, QUOTA_BYTES);
    }
}

fn one_of_many_idle_peers_is_heard_by_a_receive_that_does_not_wait(driver: Driver) {
    let (mut node, mut others) = (Node::open(driver), Node::open(Driver::Caller));
    let peers = Vec::from_iter((0..100).map(|_| others.connect(&node.address)));
    peers.iter().for_each(|_| _ = node.accept());
    let at_once = spinlane::Options::new().timeout(std::time::Duration::ZERO);
    for (seed, &peer) in (1..).zip(peers.iter().rev().step_by(7)) {
        send(&mut others, peer, seed, 64, &patient());
        node.lane.recv(seed, node.endpoint, blank(64), &at_once).unwrap();
        assert_payload(received(&node.success(seed)), seed, 64);
    }
}
