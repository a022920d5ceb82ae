//! Small messages, which are not full operations until something goes wrong. One thread drives both lanes, so each test
//! knows which pass meets which message.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use spinlane::{Completion, DType, ErrorKind, Event, Label, Loan, Options, Path, Peer, TensorInfo};
use spinlane_tests::*;

use crate::fixtures::*;

/// Inline, and a parcel that a short receive takes.
const LENGTHS: [usize; 2] = [64, 4096];

/// Connects two nodes, and gives each one's handle of the other. An endpoint's first receive is never short.
fn link(sender: &mut Node, reader: &mut Node) -> (Peer, Peer) {
    let (to_reader, from_sender) = (sender.connect(&reader.info().address), reader.accept());
    send(sender, to_reader, 0, 1, &FOREVER);
    reader.expect_payload(from_sender, 0, 1);
    sender.success(0);
    send(reader, from_sender, 0, 1, &FOREVER);
    sender.expect_payload(to_reader, 0, 1);
    reader.success(0);
    // A pass that finds nothing leaves the endpoints idle, so that their link can be the sole one.
    [sender, reader].into_iter().for_each(assert_no_completion);
    (to_reader, from_sender)
}

fn linked_nodes() -> ([Node; 2], (Peer, Peer)) {
    let [mut sender, mut reader] = [(); 2].map(|()| Node::open(Driver::Caller));
    let peers = link(&mut sender, &mut reader);
    ([sender, reader], peers)
}

/// The same, with a reader that has borrowed, since an endpoint's first borrow is never short.
fn nodes_that_lend() -> ([Node; 2], (Peer, Peer)) {
    let config = Driver::Caller.config().max_operations(16);
    let [mut sender, mut reader] = [(); 2].map(|()| Node::with(&config, &small_endpoint()));
    let (to_reader, from_sender) = link(&mut sender, &mut reader);
    send(&mut sender, to_reader, 0, 4096, &FOREVER);
    drop(borrow(&mut reader, from_sender));
    assert_no_completion(&mut reader);
    sender.success(0);
    ([sender, reader], (to_reader, from_sender))
}

/// Publishes a payload of 1,000 bytes, and borrows it. A full loan would look the same: only the simulator can tell.
#[track_caller]
fn short_loan([sender, reader]: [&mut Node; 2], (to_reader, from_sender): (Peer, Peer), seed: u64) -> Loan {
    let message = reserved(sender, seed, 1000);
    sender.lane.publish(seed, to_reader, message, seed, &FOREVER).unwrap();
    reader.lane.borrow(seed, from_sender, &patient()).unwrap();
    let got = polled_once(reader);
    assert_eq!((got.token, got.tag, got.path, got.peer), (seed, seed, Some(Path::InPlace), Some(from_sender)));
    got.loan.unwrap()
}

#[track_caller]
fn polled_once(node: &mut Node) -> Completion {
    match node.lane.poll().unwrap() {
        Some(Event::Completed(completion)) => completion,
        other => panic!("the poll gave {other:?}"),
    }
}

#[test]
fn a_timeout_counts_from_the_call_however_seldom_the_lane_is_polled() {
    let ([mut sender, _reader], (peer, _)) = linked_nodes();
    let timeout = Duration::from_millis(50);
    let options = Options::new().timeout(timeout);
    let starts: [&dyn Fn(&mut Node); 5] = [
        &|node| _ = node.lane.recv(1, peer, blank(64), &options).unwrap(),
        &|node| _ = send(node, peer, 1, 64, &options),
        &|node| _ = send(node, peer, 1, 4096, &options),
        &|node| _ = put(node, 1, 64, &options),
        &|node| _ = node.lane.recv(1, node.endpoint, blank(64), &options).unwrap(),
    ];
    for start in starts {
        start(&mut sender);
        std::thread::sleep(timeout);
        assert_eq!(polled_once(&mut sender).status, Err(ErrorKind::TimedOut));

        let called = Instant::now();
        start(&mut sender);
        assert_eq!(sender.completion(1).status, Err(ErrorKind::TimedOut));
        assert!(called.elapsed() >= timeout);
        assert_no_completion(&mut sender);
    }
    assert_pool_is_free(&mut sender);
}

#[test]
fn a_cancel_or_a_timeout_spares_the_messages_around_it() {
    let ([mut sender, mut reader], (to_reader, from_sender)) = linked_nodes();
    for len in LENGTHS {
        let before = sender.lane.stats();
        let options = [patient(), FOREVER, Options::new().timeout(Duration::ZERO), FOREVER];
        let sends = [0, 1, 2, 3].map(|seed| send(&mut sender, to_reader, seed, len, &options[seed as usize]));
        assert_eq!(sender.completion(2).status, Err(ErrorKind::TimedOut));
        send(&mut sender, to_reader, 4, len, &patient());
        sender.lane.cancel(sends[1]).unwrap();
        assert_eq!(sender.completion(1).status, Err(ErrorKind::Cancelled));
        send(&mut sender, to_reader, 5, len, &patient());
        for seed in [0, 3, 4, 5] {
            reader.expect_payload(from_sender, seed, len);
            let sent = sender.success(seed);
            assert_eq!((sent.len, sent.tag, sent.peer, sent.buffer.is_some()), (len, seed, Some(to_reader), true));
        }
        let after = sender.lane.stats();
        assert_eq!(
            [after.submitted - before.submitted, after.succeeded - before.succeeded, after.bytes - before.bytes],
            [6, 4, 4 * len as u64]
        );
    }
    assert_pool_is_free(&mut sender);
}

/// A receive that insists on a path is a full operation.
#[test]
fn short_and_full_receives_take_their_messages_in_order_even_at_their_deadline() {
    let ([mut sender, mut reader], (to_reader, from_sender)) = linked_nodes();
    let at_once = Options::new().timeout(Duration::ZERO);
    for (len, path) in LENGTHS.into_iter().zip([Path::Inline, Path::HostSlot]) {
        let tensor = TensorInfo::new(DType::U8, &[len as u64]).unwrap();
        for seed in 0..8 {
            let label = if seed < 4 { Label::new(seed) } else { Label::new(seed).tensor(tensor) };
            sender.lane.send(seed, to_reader, payload(seed, len).into(), label, &FOREVER).unwrap();
            let options = if seed % 3 == 1 { at_once.path(path) } else { at_once };
            reader.lane.recv(seed, from_sender, blank(len), &options).unwrap();
        }
        for seed in 0..8 {
            let got = polled_once(&mut reader);
            assert_eq!((got.status, got.token, got.tag, got.path), (Ok(()), seed, seed, Some(path)));
            assert_eq!(got.tensor, (seed >= 4).then_some(tensor));
            assert_payload(received(&got), seed, len);
            sender.success(seed);
        }
    }
}

#[test]
fn a_short_operation_wakes_the_peer_that_it_ends_a_wait_for() {
    let ([mut sender, mut reader], (to_reader, from_sender)) = linked_nodes();
    let fall_asleep = |node: &mut Node| eventually("the lane may sleep", || node.lane.prepare_to_sleep().unwrap());
    let wakes_with = |node: &mut Node, token| {
        let (fd, at_once) = (node.lane.as_fd(), Timespec::default());
        assert_eq!(poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&at_once)), Ok(1));
        node.success(token);
    };
    for len in LENGTHS {
        reader.lane.recv(1, from_sender, blank(len), &patient()).unwrap();
        fall_asleep(&mut reader);
        send(&mut sender, to_reader, 1, len, &patient());
        wakes_with(&mut reader, 1);
        sender.success(1);

        send(&mut sender, to_reader, 2, len, &patient());
        fall_asleep(&mut sender);
        reader.expect_payload(from_sender, 2, len);
        wakes_with(&mut sender, 2);

        let (_, ticket) = put(&mut sender, 3, len, &patient());
        fall_asleep(&mut sender);
        assert_payload(&reader.get(&ticket).unwrap(), 3, len);
        wakes_with(&mut sender, 3);
    }
}

#[test]
fn bursts_longer_than_the_ring_arrive_in_order() {
    let ([mut sender, mut reader], (to_reader, from_sender)) = linked_nodes();
    for count in [100, 255, 256, 257, 600] {
        for seed in 0..count {
            send(&mut sender, to_reader, seed, 64, &patient());
            reader.lane.recv(seed, from_sender, blank(64), &patient()).unwrap();
        }
        for seed in 0..count {
            assert_payload(received(&polled_once(&mut reader)), seed, 64);
            let sent = polled_once(&mut sender);
            assert_eq!((sent.status, sent.token), (Ok(()), seed));
        }
        [&mut sender, &mut reader].into_iter().for_each(assert_no_completion);
    }
}

#[test]
fn a_steady_flow_of_sends_does_not_put_off_a_timeout() {
    let ([mut sender, mut reader], (to_reader, from_sender)) = linked_nodes();
    let timeout = Duration::from_millis(50);
    sender.lane.recv(1, to_reader, blank(64), &Options::new().timeout(timeout)).unwrap();
    send(&mut sender, to_reader, 2, 64, &FOREVER);
    reader.expect_payload(from_sender, 2, 64);
    std::thread::sleep(timeout);
    // The first poll has ended both, so the second needs no pass.
    let failed_before = sender.lane.stats().failed;
    assert_eq!(polled_once(&mut sender).token, 2);
    assert_eq!(sender.lane.stats().failed, failed_before + 1);
}

#[test]
fn more_links_than_the_short_pass_visits_are_all_served() {
    let [mut sender, mut reader] = [(); 2].map(|()| Node::open(Driver::Caller));
    let links = Vec::from_iter((0..40).map(|_| link(&mut sender, &mut reader)));
    for len in LENGTHS {
        for (&(to_reader, from_sender), seed) in links.iter().zip(0..) {
            reader.lane.recv(seed, from_sender, blank(len), &patient()).unwrap();
            send(&mut sender, to_reader, seed, len, &patient());
        }
        (0..40).for_each(|seed| assert_payload(received(&reader.success(seed)), seed, len));
        (0..40).for_each(|seed| drop(sender.success(seed)));
    }
    assert_pool_is_free(&mut sender);
}

#[test]
fn borrows_and_receives_take_their_messages_in_order() {
    let ([mut sender, mut reader], (to_reader, from_sender)) = nodes_that_lend();
    let len_of = |seed| LENGTHS[seed as usize / 3 % 2];
    let tensor_of = |seed| (seed >= 6).then(|| TensorInfo::new(DType::U8, &[len_of(seed) as u64]).unwrap());
    for from in [from_sender.into(), spinlane::Sender::from(reader.endpoint)] {
        let cancelled = reader.lane.borrow(99, from, &FOREVER).unwrap();
        reader.lane.cancel(cancelled).unwrap();
        assert_eq!(polled_once(&mut reader).status, Err(ErrorKind::Cancelled));
        for seed in 0..12 {
            let label = tensor_of(seed).into_iter().fold(Label::new(seed), Label::tensor);
            sender.lane.send(seed, to_reader, payload(seed, len_of(seed)).into(), label, &FOREVER).unwrap();
            match seed % 3 {
                1 => drop(reader.lane.recv(seed, from, blank(4096), &patient()).unwrap()),
                _ => drop(reader.lane.borrow(seed, from, &patient()).unwrap()),
            }
        }
        for seed in 0..12 {
            let got = reader.next_completion();
            assert_eq!((got.status, got.token, got.tag, got.tensor), (Ok(()), seed, seed, tensor_of(seed)));
            assert_payload(&got.loan.as_ref().map_or_else(|| received(&got).into(), lent), seed, len_of(seed));
        }
        assert_no_completion(&mut reader);
        (0..12).for_each(|seed| drop(sender.success(seed)));
    }
    assert_pool_is_free(&mut sender);
}

#[test]
fn a_loan_outlasts_cancels_and_sleeps_and_its_end_wakes_the_sender() {
    let ([mut sender, mut reader], peers) = nodes_that_lend();
    let before = reader.lane.stats();
    // They are more than the lane's slots, so a slot that stayed taken would be missed.
    for seed in 1..=20 {
        let loan = short_loan([&mut sender, &mut reader], peers, seed);
        let receive = reader.lane.recv(0, peers.1, blank(1), &FOREVER).unwrap();
        reader.lane.cancel(receive).unwrap();
        assert_eq!(polled_once(&mut reader).status, Err(ErrorKind::Cancelled));
        for node in [&mut reader, &mut sender] {
            assert_no_completion(node);
            eventually("the lane may sleep", || node.lane.prepare_to_sleep().unwrap());
        }
        assert_payload(&lent(&loan), seed, 1000);
        if seed == 1 {
            reader.lane.release(seed, loan, &patient()).unwrap();
            let released = polled_once(&mut reader);
            assert_eq!((released.token, released.status), (seed, Ok(())));
        } else {
            drop(loan);
            assert!(reader.lane.poll().unwrap().is_none());
        }
        assert_eq!(poll(&mut [PollFd::new(&sender.lane, PollFlags::IN)], Some(&Timespec::default())), Ok(1));
        sender.success(seed);
    }
    let after = reader.lane.stats();
    assert_eq!([after.succeeded - before.succeeded, after.bytes - before.bytes], [21, 20 * 1000]);
    assert_pool_is_free(&mut sender);
}

#[test]
fn a_loan_stays_mapped_when_its_link_ends_and_its_release_says_so() {
    // Each case has a process of its own, so that it can count its mappings.
    let case = |_: &mut Line, closes_reader: bool| {
        let ([mut sender, mut reader], peers) = nodes_that_lend();
        let loan = short_loan([&mut sender, &mut reader], peers, 1);
        if closes_reader {
            reader.lane.close(reader.endpoint).unwrap();
            sender.departure(peers.0);
        } else {
            sender.lane.disconnect(peers.0).unwrap();
            reader.departure(peers.1);
        }
        assert!(sender.completion(1).status.is_err());
        drop(sender);
        (0..3).for_each(|_| assert!(reader.lane.poll().unwrap().is_none()));
        assert_eq!(lent(&loan).len(), 1000);
        assert_eq!(reader.lane.release_blocking(loan).unwrap_err().kind(), ErrorKind::Aborted);
        let pools = || procfs::mappings(std::process::id(), "spinlane-pool").len();
        reader.drive_until("only an open endpoint's pool is left", |_| pools() == usize::from(!closes_reader));
    };
    [false, true].into_iter().for_each(|closes_reader| Child::spawn(closes_reader, case).finish());
}

#[test]
fn repeated_messages_take_turns_in_two_windows() {
    let ([mut sender, mut reader], (to_reader, from_sender)) = nodes_that_lend();
    let windows = [1, 2, 3, 4].map(|seed| {
        send(&mut sender, to_reader, seed, 4096, &patient());
        let loan = borrow(&mut reader, from_sender);
        assert_payload(&lent(&loan), seed, 4096);
        let window = loan.as_ptr();
        reader.lane.release_blocking(loan).unwrap();
        sender.success(seed);
        window
    });
    assert!(windows[0] != windows[1] && windows[..2] == windows[2..], "{windows:?}");
    assert_pool_is_free(&mut sender);
}
