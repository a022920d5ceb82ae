//! Peers that are killed, restarted or forked.

use std::time::{Duration, Instant};

use spinlane::{Blocks, Buffer, Device, ErrorKind, Event, KvCache, KvLayout, KvRegion, Offer, Peer, Ticket};
use spinlane_tests::*;

use crate::hosts::{Host, LONG_BYTES, Owner, await_first_byte, long_message, registered};

const CHANNEL: u8 = 0;
const TICKET: u8 = 1;
const LEASE: u8 = 2;
const PAGE_BYTES: usize = 32 << 10;
const PAGES: usize = LONG_BYTES / PAGE_BYTES;

on_both_drivers!(the_reader_is_killed_mid_transfer);

fn as_cache(node: &mut Node, memory: &Buffer) -> (KvCache, Vec<u32>) {
    let layout = KvLayout::new(Device::Cpu, [KvRegion::new(memory.as_ptr(), PAGE_BYTES, PAGE_BYTES, PAGES)]).unwrap();
    // SAFETY: the endpoint keeps registered memory, and only the one operation uses it.
    (unsafe { node.lane.register(&layout) }.unwrap(), (0..PAGES as u32).collect())
}

/// Starts a long message under the token 1, and tells the reader its ticket if it has one.
fn start_writing(node: &mut Node, peer: Peer, reader: &mut Line, form: u8) {
    let mut source = registered(node, LONG_BYTES);
    source.write(0, &long_message()).unwrap();
    let mut tickets = Vec::new();
    match form {
        CHANNEL => drop(node.lane.send(1, peer, long_message().into(), 0, &patient()).unwrap()),
        TICKET => tickets.push(node.lane.publish_ticket(1, node.endpoint, source, &patient()).unwrap().1),
        _ => {
            let (cache, ids) = as_cache(node, &source);
            node.lane.offer(1, node.endpoint, b"key", &Offer::new(&cache, &ids), &patient()).unwrap();
        }
    }
    reader.tell(tickets);
}

/// Returns when that message has begun to arrive, under the token 2.
fn start_reading(node: &mut Node, peer: Peer, writer: &mut Line, form: u8) {
    let (destination, tickets) = (registered(node, LONG_BYTES), node.hear::<Vec<Ticket>>(writer));
    let start = destination.as_ptr();
    match form {
        CHANNEL => node.lane.recv(2, peer, destination, &patient()).unwrap(),
        TICKET => node.lane.get(2, node.endpoint, &tickets[0], destination, &patient()).unwrap(),
        _ => {
            let (cache, ids) = as_cache(node, &destination);
            node.lane.pull(2, peer, b"key", &cache, &Blocks::new(&ids, &ids), &patient()).unwrap()
        }
    };
    await_first_byte(node, start);
}

fn assert_ends_with_the_peer(node: &mut Node, peer: Peer, token: u64) {
    let completion = node.completion(token);
    assert_eq!(completion.status, Err(ErrorKind::PeerGone));
    if completion.held {
        node.released(token);
    }
    assert_eq!(node.departure(peer), ErrorKind::PeerGone);
    node.await_credit(0);
}

fn the_reader_is_killed_mid_transfer(driver: Driver) {
    let mut owner = Host::any().open(driver);
    for (form, threads) in [(CHANNEL, 0), (TICKET, 0), (LEASE, 0), (LEASE, 2)] {
        let far = Host::any().reading_with(threads);
        let mut reader = Child::spawn((far, owner.address.clone(), form), |parent, (host, address, form)| {
            let mut node = host.settle();
            let peer = node.connect(&address);
            start_reading(&mut node, peer, parent, form);
            parent.tell(());
            parent.hear::<()>();
        });
        let peer = owner.accept();
        start_writing(&mut owner, peer, &mut reader, form);
        owner.hear::<()>(&mut reader);
        reader.kill();
        assert_ends_with_the_peer(&mut owner, peer, 1);
    }
    Owner::start(Host::any()).assert_reachable(&mut owner, 3);
}

#[test]
fn the_owner_is_killed_mid_transfer() {
    kill_owners_of(Host::any().open(Driver::Caller));
}

#[test]
fn the_owner_is_killed_while_threads_read() {
    kill_owners_of(Host::any().reading_with(3).open(Driver::Caller));
}

fn kill_owners_of(mut reader: Node) {
    for form in [CHANNEL, TICKET, LEASE] {
        let mut owner = Child::spawn((reader.address.clone(), form), |parent, (address, form)| {
            let mut node = Host::any().settle();
            let peer = node.connect(&address);
            start_writing(&mut node, peer, parent, form);
            node.hear::<()>(parent);
        });
        let peer = reader.accept();
        start_reading(&mut reader, peer, &mut owner, form);
        owner.kill();
        assert_ends_with_the_peer(&mut reader, peer, 2);
    }
    Owner::start(Host::any()).assert_reachable(&mut reader, 3);
}

#[test]
fn a_peer_killed_at_any_moment_of_its_start_leaves_nothing_behind() {
    let mut owner = Host::any().impatient().open(Driver::Caller);
    for delay_us in (0..10).map(|power| 100 << power) {
        let mut peer = Child::spawn(owner.address.clone(), |parent, address| {
            let mut node = Host::any().settle();
            parent.tell(());
            let peer = node.connect(&address);
            (0..u64::MAX).for_each(|seed| drop(node.expect_payload(peer, seed, 50_000)));
        });
        owner.hear::<()>(&mut peer);
        let start = Instant::now();
        while start.elapsed() < Duration::from_micros(delay_us) {
            if let Some(Event::PeerJoined { peer, .. }) = owner.lane.poll().unwrap() {
                // It may be an earlier one, which has left since.
                (0..8)
                    .for_each(|seed| drop(owner.lane.send(seed, peer, payload(seed, 50_000).into(), seed, &patient())));
            }
        }
        peer.kill();
    }
    owner.drive_until("all have left", |node| (node.info().peers, node.info().credit_bytes) == (0, 0));
    Owner::start(Host::any()).assert_reachable(&mut owner, 3);
}

#[test]
fn after_each_of_a_hundred_restarts_old_tickets_fail_and_new_ones_work() {
    isolated((), |_, ()| {
        // No other test uses this address, so none takes the port in between.
        let mut owner = Host::at("nixl://127.0.0.100:0").open(Driver::Worker);
        let (mut reader, again) = (Host::any().open(Driver::Caller), Host::at(&owner.address).endpoint());
        let (mut unread, mut early_descriptors) = (None, 0);
        for seed in 0..100 {
            let mut put = || owner.lane.put_blocking(owner.endpoint, &payload(seed, 1000), &patient()).unwrap();
            assert_payload(&reader.get(&put()).unwrap(), seed, 1000);
            if let Some(old) = unread.replace(put()) {
                assert_eq!(reader.get(&old), Err(ErrorKind::Stale));
            }
            owner.lane.close(owner.endpoint).unwrap();
            owner.endpoint = owner.lane.open(&again).unwrap();
            while owner.lane.poll().unwrap().is_some() {}
            if seed == 0 {
                early_descriptors = procfs::descriptors().len();
            }
        }
        reader.drive_until("old peers are forgotten", |_| procfs::descriptors().len() <= early_descriptors + 8);
    });
}

#[test]
fn reconnecting_to_a_living_peer_takes_no_more_descriptors() {
    isolated((), |_, ()| {
        let [mut caller, mut listener] = [(); 2].map(|()| Host::any().open(Driver::Worker));
        let mut reconnect = |seed: u64| {
            let (to, from) = (caller.connect(&listener.address), listener.accept());
            caller.lane.send(seed, to, payload(seed, 5000).into(), seed, &patient()).unwrap();
            listener.expect_payload(from, seed, 5000);
            caller.success(seed);
            let (leaving, peer, left, other) = if seed.is_multiple_of(2) {
                (&mut caller, to, &mut listener, from)
            } else {
                (&mut listener, from, &mut caller, to)
            };
            leaving.lane.disconnect(peer).unwrap();
            left.departure(other);
            // Some pauses last for a heartbeat.
            std::thread::sleep(Duration::from_millis(if seed % 10 == 9 { 250 } else { 5 }));
        };
        reconnect(0);
        let before = procfs::descriptors().len();
        (1..30).for_each(reconnect);
        eventually("the descriptors are as few as before", || procfs::descriptors().len() <= before + 2);
    });
}

#[test]
fn a_killed_owner_comes_back_at_its_address() {
    let mut reader = Host::any().open(Driver::Caller);
    let mut owner = Owner::start(Host::at("nixl://127.0.0.101:0"));
    for seed in 0..3 {
        owner.assert_reachable(&mut reader, seed);
        let (old, peer) = (owner.put(seed, 1000), reader.accept());
        owner.child.kill();
        assert_eq!(reader.get(&old), Err(ErrorKind::PeerGone));
        assert_eq!(reader.departure(peer), ErrorKind::PeerGone);
        owner = Owner::start(Host::at(&owner.address));
        assert_eq!(reader.get(&old), Err(ErrorKind::Stale));
    }
    owner.assert_reachable(&mut reader, 3);
}

#[test]
fn a_forked_child_neither_harms_its_parent_nor_keeps_it_alive() {
    let mut survivor = Host::any().impatient().open(Driver::Caller);
    let mut parent = Child::spawn(survivor.address.clone(), |test, address| {
        let mut node = Host::at("nixl://127.0.0.102:0").settle();
        let peer = node.connect(&address);
        for lingers in [false, true] {
            // SAFETY: the child only uses the inherited node, waits and exits.
            match unsafe { libc::fork() } {
                0 => {
                    assert_eq!(node.lane.metadata(node.endpoint).unwrap_err().kind(), ErrorKind::Forked);
                    drop(node);
                    while lingers && !test.has_news() {
                        std::thread::sleep(Duration::from_millis(20));
                    }
                    std::process::exit(0);
                }
                _ if lingers => {}
                child => {
                    let mut status = -1;
                    // SAFETY: the call writes one integer.
                    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
                }
            }
            node.send_payload(peer, lingers.into(), 50_000);
        }
        test.tell(node.address.clone());
        node.hear::<()>(test);
    });
    let peer = survivor.accept();
    (0..2).for_each(|seed| drop(survivor.expect_payload(peer, seed, 50_000)));
    let address: String = survivor.hear(&mut parent);
    parent.kill();
    assert_eq!(survivor.departure(peer), ErrorKind::PeerGone);
    Owner::start(Host::at(&address)).assert_reachable(&mut survivor, 2);
}
