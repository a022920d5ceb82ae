//! `reserve`, `publish`, `borrow` and `release`, and regions that are lent as they are.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use spinlane::{Buffer, Device, ErrorKind, Path, Peer};
use spinlane_tests::*;

use crate::fixtures::*;

on_both_drivers!(
    reservations_and_regions_of_every_length_are_borrowed,
    a_borrower_sees_the_senders_own_memory,
    a_publish_completes_only_when_its_loan_ends,
    loans_end_in_any_order,
    a_published_message_can_be_copied_out,
    a_copied_message_can_be_borrowed_unless_it_streams,
    the_parts_of_a_region_travel_separately,
    a_memfd_made_elsewhere_is_lent,
    a_freed_region_is_unmapped_in_its_reader,
    a_freed_region_stays_mapped_under_a_loan,
);

/// Borrows each message and checks it against its tag, until the peer leaves.
fn check_loans(node: &mut Node, peer: Peer, _: &mut Line, (): ()) {
    while let Ok(completion) = node.lane.borrow_blocking(peer, &patient()) {
        let loan = completion.loan.unwrap();
        assert_eq!((completion.path, loan.device()), (Some(Path::InPlace), Device::Cpu));
        // SAFETY: the sender leaves the bytes alone until the loan ends.
        assert_payload(unsafe { loan.as_slice() }.unwrap(), completion.tag, completion.len);
        node.lane.release_blocking(loan).unwrap();
    }
}

/// Publishes a payload, and returns its buffer once it has been read.
#[track_caller]
fn lend(node: &mut Node, peer: Peer, buffer: Buffer, seed: u64) -> Buffer {
    let len = buffer.len();
    node.lane.publish(seed, peer, buffer, seed, &patient()).unwrap();
    let completion = node.success(seed);
    assert_eq!((completion.len, completion.path), (len, Some(Path::InPlace)));
    completion.buffer.unwrap()
}

fn reservations_and_regions_of_every_length_are_borrowed(driver: Driver) {
    let (mut node, peer, _child) = pair(driver, (), check_loans);
    for len in boundary_lengths(STREAM_BYTES) {
        lend(&mut node, peer, shareable(1, len), 1);
        assert_eq!(node.info().credit_bytes, 0, "a region needs no credit");
        if len <= POOL_BYTES {
            let buffer = reserved(&mut node, 2, len);
            let mut buffer = lend(&mut node, peer, buffer, 2);
            buffer.set_len(len / 2).unwrap();
            buffer.write(0, &payload(3, len / 2)).unwrap();
            drop(lend(&mut node, peer, buffer, 3));
            node.await_credit(0);
        }
    }
    assert_pool_is_free(&mut node);
}

fn a_borrower_sees_the_senders_own_memory(driver: Driver) {
    let (mut node, _, mut child) = pair(driver, (), |node, _, parent, ()| {
        for _ in 0..2 {
            node.lane.borrow_ticket(0, node.endpoint, &parent.hear(), &patient()).unwrap();
            let loan = node.success(0).loan.unwrap();
            assert_payload(&lent(&loan), 1, 1000);
            parent.tell(());
            parent.hear::<()>();
            assert_eq!(lent(&loan)[0], !payload(1, 1)[0]);
            node.lane.release(1, loan, &patient()).unwrap();
            node.success(1);
        }
    });
    for buffer in [reserved(&mut node, 1, 1000), shareable(1, 1000)] {
        let first_byte = buffer.as_ptr();
        child.tell(node.lane.publish_ticket(1, node.endpoint, buffer, &patient()).unwrap().1);
        node.hear::<()>(&mut child);
        // SAFETY: the operation keeps the memory, and its reader is waiting for our word.
        unsafe { *first_byte = !*first_byte };
        child.tell(());
        assert_eq!(node.success(1).buffer.unwrap().as_ptr(), first_byte);
    }
    node.finish(child);
}

fn a_publish_completes_only_when_its_loan_ends(driver: Driver) {
    let (mut node, peer, mut child) = pair(driver, (), |node, peer, parent, ()| {
        let loan = borrow(node, peer);
        parent.tell(());
        node.hear::<()>(parent);
        std::thread::spawn(move || drop(loan));
        // The drop on the other thread must wake the lane.
        assert_eq!(node.departure(peer), ErrorKind::PeerGone);
    });
    let buffer = reserved(&mut node, 1, 1000);
    node.lane.publish(1, peer, buffer, 1, &patient()).unwrap();
    node.hear::<()>(&mut child);
    assert_no_completion(&mut node);
    child.tell(());
    node.success(1);
    drop(node);
    child.finish();
}

fn loans_end_in_any_order(driver: Driver) {
    const ORDER: [usize; 6] = [3, 5, 0, 4, 1, 2];
    let (mut node, peer, mut child) = pair(driver, (), |node, peer, parent, ()| {
        let mut loans = ORDER.map(|_| Some(borrow(node, peer)));
        for index in ORDER {
            let loan = loans[index].take().unwrap();
            assert_payload(&lent(&loan), index as u64, 10_000);
            node.lane.release_blocking(loan).unwrap();
            parent.hear::<()>();
        }
    });
    for seed in 0..ORDER.len() as u64 {
        let buffer = reserved(&mut node, seed, 10_000);
        node.lane.publish(seed, peer, buffer, seed, &patient()).unwrap();
    }
    for index in ORDER {
        let completion = node.next_completion();
        assert_eq!((completion.token, completion.status), (index as u64, Ok(())));
        child.tell(());
    }
    node.finish(child);
    assert_pool_is_free(&mut node);
}

fn a_published_message_can_be_copied_out(driver: Driver) {
    let ((mut node, peer, _child), mut reader) = (pair(driver, (), echo), Reader::spawn(driver));
    for buffer in [reserved(&mut node, 1, POOL_BYTES), shareable(1, STREAM_BYTES)] {
        let buffer = lend(&mut node, peer, buffer, 1);
        node.expect_payload(peer, 1, buffer.len());
        let (_, ticket) = node.lane.publish_ticket(2, node.endpoint, buffer, &patient()).unwrap();
        assert_eq!(reader.get(&mut node, ticket, 1), Ok(()));
        node.success(2);
    }
}

fn a_copied_message_can_be_borrowed_unless_it_streams(driver: Driver) {
    let (mut node, peer, mut child) = pair(driver, (), |node, peer, parent, ()| {
        boundary_lengths(QUOTA_BYTES + 1).into_iter().for_each(|len| drop(node.send_payload(peer, 1, len)));
        parent.tell(put(node, 2, POOL_BYTES, &patient()).1);
        node.success(2);
    });
    for len in boundary_lengths(QUOTA_BYTES) {
        let loan = borrow(&mut node, peer);
        assert_payload(&lent(&loan), 1, len);
        node.lane.release_blocking(loan).unwrap();
    }
    assert_fails(node.lane.borrow_blocking(peer, &patient()), ErrorKind::TooLarge, &["quota"]);
    node.expect_payload(peer, 1, QUOTA_BYTES + 1);

    let loan = borrow_ticket(&mut node, &child.hear());
    assert_payload(&lent(&loan), 2, POOL_BYTES);
    drop(loan);
    node.finish(child);
}

fn the_parts_of_a_region_travel_separately(driver: Driver) {
    let (mut node, peer, child) = pair(driver, (), check_loans);
    let mut head = shareable(1, 10_000);
    let mut tail = head.split_off(4001).unwrap();
    head.write(0, &payload(1, 4001)).unwrap();
    tail.write(0, &payload(2, 5999)).unwrap();
    drop(lend(&mut node, peer, head, 1));
    let _tail = lend(&mut node, peer, tail, 2);
    assert_eq!(procfs::mappings(child.id(), "spinlane-region").len(), 1);
}

fn a_memfd_made_elsewhere_is_lent(driver: Driver) {
    let (mut node, peer, _child) = pair(driver, (), check_loans);
    let memfd = |flags| File::from(memfd_create("made-elsewhere", MemfdFlags::CLOEXEC | flags).unwrap());
    let adopt = |file: &File, len| {
        file.set_len(50_000).unwrap();
        // SAFETY: the file is written only while no operation has the buffer.
        unsafe { Buffer::from_fd(file.try_clone().unwrap().into(), len, Device::Cpu) }
    };
    assert_fails(adopt(&memfd(MemfdFlags::empty()), 50_000), ErrorKind::InvalidArgument, &["sealed"]);
    let file = memfd(MemfdFlags::ALLOW_SEALING);
    assert_fails(adopt(&file, 50_001), ErrorKind::InvalidArgument, &["50000", "50001"]);

    let mut buffer = adopt(&file, 50_000).unwrap();
    for seed in 0..2 {
        file.write_all_at(&payload(seed, 50_000), 0).unwrap();
        buffer = lend(&mut node, peer, buffer, seed);
    }
    assert!(file.set_len(0).is_err(), "a reader would crash if the file could shrink");
}

fn a_freed_region_is_unmapped_in_its_reader(driver: Driver) {
    let (mut node, peer, child) = pair(driver, (), check_loans);
    let mut regions: Vec<_> = (0..20).map(|seed| lend(&mut node, peer, shareable(seed, 5000), seed)).collect();
    let mapped = || procfs::mappings(child.id(), "spinlane-region").len();
    assert_eq!(mapped(), 20);
    regions.truncate(1);
    eventually("one region is left", || mapped() == 1);
    lend(&mut node, peer, regions.remove(0), 0);
    eventually("no region is left", || mapped() == 0);
}

fn a_freed_region_stays_mapped_under_a_loan(driver: Driver) {
    let (mut node, peer, mut child) = pair(driver, (), |node, peer, parent, ()| {
        let loan = borrow(node, peer);
        parent.tell(());
        node.departure(peer);
        // An owner that closes hangs up first, and only then takes its messages back.
        parent.hear::<()>();
        assert_payload(&lent(&loan), 1, 5000);
        assert_fails(node.lane.release_blocking(loan), ErrorKind::Aborted, &[]);
        node.drive_until("it is unmapped", |_| procfs::mappings(std::process::id(), "spinlane-region").is_empty());
    });
    node.lane.publish(1, peer, shareable(1, 5000), 1, &patient()).unwrap();
    node.hear::<()>(&mut child);
    drop(node);
    child.tell(());
    child.finish();
}
