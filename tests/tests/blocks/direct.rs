//! Direct pulls: one copy, out of a cache that the reader has mapped.

use spinlane::ErrorKind::{Cancelled, PathUnavailable, PeerGone, Stale};
use spinlane::{Device, KvLayout, MemoryKind, Offer, Options, Path, Peer};
use spinlane_tests::{Child, Driver, Node, assert_refused, isolated, on_both_drivers, patient, procfs};

use crate::cache::{Cache, Geometry, Image, Selection};
use crate::leases::{Pair, check_random_pulls, first_ids, kind_at, node_for, number_of};

on_both_drivers!(
    random_direct_pulls_match_the_reference,
    many_pulls_at_once_keep_their_own_blocks,
    blocks_that_are_reused_never_arrive,
    a_pull_that_is_given_up_writes_nothing_later,
    a_cache_that_is_dropped_is_unmapped,
    only_a_cache_that_allows_it_is_pulled_directly,
);

const HOST: MemoryKind = MemoryKind::Host;

/// Many passes long, or many launches.
fn large() -> Geometry {
    Geometry::plain(4, 64, 128 << 10)
}

/// What an owner in another process is told to do.
const OFFER: u8 = 0;
const REUSE: u8 = 1;
const EXIT: u8 = 2;

/// Its cache holds the payload of seed 1, and after `REUSE` of the next seed. It offers all of that under any key.
fn spawn_owner(reader: &mut Node, kind: MemoryKind) -> (Peer, Child) {
    let mut child = Child::spawn(number_of(kind), |parent, kind| {
        let mut node = node_for(Driver::Caller, kind_at(kind));
        let (mut cache, mut offers) = (Cache::direct(&mut node.lane, kind_at(kind), &large(), 1), Vec::new());
        parent.tell(node.address.clone());
        while let (order @ (OFFER | REUSE), number) = node.hear::<(u8, u64)>(parent) {
            if order == OFFER {
                let ids = first_ids(64);
                offers.push(
                    node.lane
                        .offer(
                            0,
                            node.endpoint,
                            &number.to_le_bytes(),
                            &Offer::new(&cache.handle, &ids),
                            &Options::new(),
                        )
                        .unwrap(),
                );
            } else {
                for offer in offers.drain(..) {
                    node.lane.cancel(offer).unwrap();
                    assert!(!node.completion(0).held);
                }
                cache.refill(number);
            }
            parent.tell(());
        }
    });
    (reader.connect(&child.hear::<String>()), child)
}

fn order(child: &mut Child, order: u8, number: u64) {
    child.tell((order, number));
    child.hear::<()>();
}

fn pull(
    reader: &mut Node,
    owner: Peer,
    key: u64,
    to: &Cache,
    selection: &Selection,
    options: &Options,
) -> spinlane::Operation {
    reader
        .lane
        .pull(key, owner, &key.to_le_bytes(), &to.handle, &selection.blocks(), &options.path(Path::Direct))
        .unwrap()
}

/// More of them than there are turns, and than the GPU has descriptor arrays.
pub fn check_many_at_once(driver: Driver, kind: MemoryKind) {
    let mut reader = node_for(driver, kind);
    let ((owner, mut child), from) = (spawn_owner(&mut reader, kind), Image::new(&large(), 1));
    let mut to = Cache::new(&mut reader.lane, kind, &Geometry::plain(4, 200, 128 << 10), 2);
    let selection = |key: u64| Selection::new([key as u32 * 7 % 64], [key as u32]);
    for key in 0..200 {
        let options = [patient(), patient().background(), patient().max_sms(2)][key as usize % 3];
        pull(&mut reader, owner, key, &to, &selection(key), &options);
    }
    (0..200).rev().for_each(|key| order(&mut child, OFFER, key));
    for key in 0..200 {
        let completion = reader.success(key);
        assert_eq!((completion.path, completion.len), (Some(Path::Direct), to.image.take(&from, &selection(key))));
    }
    to.verify("after them all");
    child.tell((EXIT, 0u64));
    reader.finish(child);
}

/// The owner ends its offer and overwrites the blocks, at every moment of a pull.
pub fn check_reuse(driver: Driver, kind: MemoryKind) {
    let mut reader = node_for(driver, kind);
    let ((owner, mut child), all) = (spawn_owner(&mut reader, kind), Selection::reversed(0..64));
    let (mut to, mut failures) = (Cache::new(&mut reader.lane, kind, &large(), 0), 0);
    for seed in 1..10 {
        order(&mut child, OFFER, seed);
        // It asks for its rounds only as it is polled, and on the GPU a pull in the background has two launches under way.
        (0..8).for_each(|_| _ = pull(&mut reader, owner, seed, &to, &all, &patient().background().max_sms(1)));
        let mut passes = 0..(seed - 1).pow(3);
        reader.drive_until("some passes are made", |_| passes.next().is_none());
        order(&mut child, REUSE, seed + 1);
        let statuses = [(); 8].map(|()| reader.completion(seed));
        statuses.iter().filter(|completion| completion.held).for_each(|_| drop(reader.released(seed)));
        assert!(statuses.iter().all(|completion| matches!(completion.status, Ok(()) | Err(Stale))), "{statuses:?}");
        if statuses.iter().all(|completion| completion.status.is_ok()) {
            to.expect(&Image::new(&large(), seed), &all);
        }
        failures += statuses.iter().filter(|completion| completion.status.is_err()).count();
    }
    assert!(failures > 0 || driver == Driver::Worker);
    child.tell((EXIT, 0u64));
    reader.finish(child);
}

/// The reader's process, and its GPU's context, go on as before.
pub fn check_a_killed_owner(driver: Driver, kind: MemoryKind) {
    let (mut reader, all) = (node_for(driver, kind), Selection::reversed(0..64));
    let mut to = Cache::new(&mut reader.lane, kind, &large(), 0);
    // A GPU goes on while the owner is being killed, and must not run out of work. The CPU copies only when polled.
    let pulls = if kind == HOST { 10 } else { 1000 };
    for _ in 0..2 {
        let (owner, mut child) = spawn_owner(&mut reader, kind);
        order(&mut child, OFFER, 1);
        to.refill(0);
        pull(&mut reader, owner, 1, &to, &all, &patient());
        reader.success(1);
        to.expect(&Image::new(&large(), 1), &all);
        (0..pulls).for_each(|_| _ = pull(&mut reader, owner, 1, &to, &all, &patient().max_sms(1)));
        reader.success(1);
        child.kill();
        let rest = Vec::from_iter((1..pulls).map(|_| reader.completion(1)));
        rest.iter().filter(|completion| completion.held).for_each(|_| drop(reader.released(1)));
        assert!(rest.iter().all(|completion| matches!(completion.status, Ok(()) | Err(PeerGone))));
        assert!(rest.iter().any(|completion| completion.status.is_err()));
        to.verify("after the owner's death");
    }
}

/// Once the blocks have been given back, nothing of the pull lands in them.
pub fn check_giving_up(driver: Driver, kind: MemoryKind) {
    let mut reader = node_for(driver, kind);
    let ((owner, mut child), all) = (spawn_owner(&mut reader, kind), Selection::reversed(0..64));
    let (mut to, mut failures) = (Cache::new(&mut reader.lane, kind, &large(), 0), 0);
    order(&mut child, OFFER, 1);
    for attempt in 0..12 {
        let (operation, mut passes) =
            (pull(&mut reader, owner, 1, &to, &all, &patient().max_sms(1)), 0..attempt * attempt);
        reader.drive_until("some passes are made", |_| passes.next().is_none());
        reader.lane.cancel(operation).unwrap();
        let completion = reader.completion(1);
        assert!(matches!(completion.status, Ok(()) | Err(Cancelled)));
        failures += usize::from(completion.status.is_err());
        completion.held.then(|| reader.released(1));
        to.refill(attempt);
        pull(&mut reader, owner, 1, &to, &Selection::new([1], [2]), &patient());
        reader.success(1);
        to.expect(&Image::new(&large(), 1), &Selection::new([1], [2]));
    }
    assert!(failures > 0);
    child.tell((EXIT, 0u64));
    reader.finish(child);
}

fn random_direct_pulls_match_the_reference(driver: Driver) {
    check_random_pulls(driver, [HOST; 2], &[Some(Path::Direct), None, Some(Path::HostSlot)], 2000..2100);
}

fn many_pulls_at_once_keep_their_own_blocks(driver: Driver) {
    check_many_at_once(driver, HOST);
}

fn blocks_that_are_reused_never_arrive(driver: Driver) {
    check_reuse(driver, HOST);
}

#[test]
fn a_killed_owner_fails_its_pulls() {
    check_a_killed_owner(Driver::Caller, HOST);
}

fn a_pull_that_is_given_up_writes_nothing_later(driver: Driver) {
    check_giving_up(driver, HOST);
}

/// The reader has copied a part, and the owner then changes that part and one that is still to come.
#[test]
fn a_pull_that_has_begun_fails_with_its_offer() {
    let (mut pair, all) = (Pair::new(Driver::Caller), Selection::reversed(0..64));
    let (mut from, to) =
        (Cache::direct(&mut pair.owner.lane, HOST, &large(), 1), Cache::new(&mut pair.reader.lane, HOST, &large(), 2));
    let offer = pair.offer(1, "key", &Offer::new(&from.handle, &first_ids(64)), &patient());
    pair.pull(2, "key", &to, &all, &patient());
    let last_of_first_layer = 63 * (128 << 10)..64 * (128 << 10);
    pair.drive_until("the pull has begun", |_| {
        to.buffer.as_slice().unwrap()[last_of_first_layer.clone()] != to.image.bytes[last_of_first_layer.clone()]
    });
    pair.owner.lane.cancel(offer).unwrap();
    assert!(!pair.owner.completion(1).held);
    from.refill(3);
    pair.offer(3, "key", &Offer::new(&from.handle, &first_ids(64)), &patient());
    let completion = pair.completion(2);
    assert_eq!((completion.status, completion.path), (Err(Stale), Some(Path::Direct)));
}

fn a_cache_that_is_dropped_is_unmapped(driver: Driver) {
    isolated(driver, |_, driver| {
        let (mut pair, geometry, all) = (Pair::new(driver), Geometry::plain(2, 8, 500), Selection::reversed(0..8));
        let mapped = || procfs::mappings(std::process::id(), "spinlane-region").len();
        let mut to = Cache::new(&mut pair.reader.lane, HOST, &geometry, 0);
        for seed in 1..3 {
            let from = Cache::direct(&mut pair.owner.lane, HOST, &geometry, seed);
            pair.offer(1, "key", &Offer::new(&from.handle, &first_ids(8)), &patient());
            pair.pull(2, "key", &to, &all, &patient());
            pair.release(3, "key");
            assert_eq!(
                (pair.completion(2).path, pair.completion(1).len),
                (Some(Path::Direct), to.expect(&from.image, &all))
            );
            assert_eq!(mapped(), 2);
            drop(from);
            pair.drive_until("both mappings are gone", |_| mapped() == 0);
        }
    });
}

fn only_a_cache_that_allows_it_is_pulled_directly(driver: Driver) {
    let (mut pair, geometry, all) = (Pair::new(driver), Geometry::plain(2, 8, 500), Selection::reversed(0..8));
    let (plain, mut to) = pair.caches([HOST; 2], &geometry);
    let layout: KvLayout = geometry.layout(Device::Cpu, plain.buffer.as_ptr()).direct(true);
    // SAFETY: the buffer outlives the call, which fails.
    assert_refused(unsafe { pair.owner.lane.register(&layout) }, PathUnavailable, "not in shareable buffers");

    let shareable = spinlane::Buffer::shareable(Device::Cpu, geometry.len()).unwrap();
    let from = Cache::within(&mut pair.owner.lane, shareable, &geometry, 1);
    pair.offer(1, "key", &Offer::new(&from.handle, &first_ids(8)), &patient());
    pair.pull(2, "key", &to, &all, &patient().path(Path::Direct));
    pair.fails_saying(2, PathUnavailable, &["not registered its cache for direct"]);
    pair.pull(2, "key", &to, &all, &patient());
    assert_eq!(pair.completion(2).path, Some(Path::HostSlot));
    to.expect(&from.image, &all);
}
