//! Many requests on one link: which of them goes first, and what a serving engine may say of each.

use std::time::Duration;

use spinlane::ErrorKind::{KeyInUse, Stale, TimedOut};
use spinlane::{Device, Event, MemoryKind, Offer, Options, Path};
use spinlane_tests::{Driver, Node, POOL_BYTES, on_both_drivers, patient, small_endpoint};

use crate::cache::{Cache, Geometry, Selection};
use crate::leases::{Pair, first_ids};

on_both_drivers!(
    a_key_that_is_used_once_fails_whoever_comes_late,
    releases_say_how_many_there_are,
    the_wait_for_an_offer_has_a_limit_of_its_own,
    a_pull_that_waits_outlasts_many_that_gave_up,
);

const HOST: MemoryKind = MemoryKind::Host;

fn small() -> Geometry {
    Geometry::plain(2, 8, 100)
}

/// 16 MiB, in blocks of 64 KiB.
fn large() -> Geometry {
    Geometry::plain(2, 256, 32 << 10)
}

/// The tokens of the reader's completions so far, in their order.
fn completed(pair: &Pair) -> Vec<u64> {
    let token = |event: &Event| if let Event::Completed(completion) = event { Some(completion.token) } else { None };
    pair.reader.unread.iter().filter_map(token).collect()
}

/// An owner that offers all of a large cache under "large" and its first block under "small", and the reader's caches.
fn offering(path: Path, readers_caches: u64) -> (Pair, Cache, Vec<Cache>) {
    let mut pair = Pair::new(Driver::Caller);
    let from = Cache::direct(&mut pair.owner.lane, HOST, &large(), 1);
    let mut to = Vec::from_iter((0..readers_caches).map(|_| Cache::new(&mut pair.reader.lane, HOST, &large(), 2)));
    pair.offer(100, "large", &Offer::new(&from.handle, &first_ids(256)), &patient());
    pair.offer(101, "small", &Offer::new(&from.handle, &[0]), &patient());
    // The first pull maps the cache, which takes the control thread's time and not the lane's.
    pair.pull(102, "small", &to[0], &Selection::new([0], [0]), &patient().path(path));
    pair.succeeds(102);
    to[0].refill(2);
    (pair, from, to)
}

/// Progress is counted in bytes that have arrived, and not in time.
#[test]
fn a_small_pull_ends_early_among_large_ones() {
    for path in [Path::Direct, Path::HostSlot] {
        let ((mut pair, from, mut to), all) = (offering(path, 5), Selection::reversed(0..256));
        (0..4).for_each(|index| _ = pair.pull(index, "large", &to[index as usize], &all, &patient().path(path)));
        pair.pull(4, "small", &to[4], &Selection::new([0], [0]), &patient().path(path));
        pair.succeeds(4);
        let changed = |cache: &Cache| {
            cache
                .buffer
                .as_slice()
                .unwrap()
                .chunks(4096)
                .zip(cache.image.bytes.chunks(4096))
                .filter(|(now, before)| now != before)
                .count()
        };
        let arrived: usize = to[..4].iter().map(changed).sum();
        assert!(arrived * 4096 < 4 * large().len() * 15 / 100, "{arrived} pages had arrived by {path}");
        (0..4).for_each(|token| pair.succeeds(token));
        to[..4].iter_mut().for_each(|cache| _ = cache.expect(&from.image, &all));
    }
}

#[test]
fn renewals_and_releases_wait_for_no_other_keys_pulls() {
    let (mut pair, _from, to) = offering(Path::HostSlot, 1);
    (0..50)
        .for_each(|_| _ = pair.pull(1, "large", &to[0], &Selection::reversed(0..256), &patient().path(Path::HostSlot)));
    pair.release(2, "large");
    pair.reader.lane.renew(3, pair.peer, b"small", Duration::MAX, &patient()).unwrap();
    pair.release(4, "small");
    pair.drive_until("a large pull has ended", |pair| completed(pair).contains(&1));
    assert_eq!(completed(&pair)[..3], [3, 4, 1]);
    pair.drive_until("all have ended", |pair| completed(pair).len() == 53);
    assert_eq!(completed(&pair).last(), Some(&2));
}

#[test]
fn a_pull_in_the_background_is_overtaken() {
    for path in [Path::Direct, Path::HostSlot] {
        let ((mut pair, from, mut to), all) = (offering(path, 2), Selection::reversed(0..256));
        pair.pull(1, "large", &to[0], &Selection::reversed(0..128), &patient().path(path).background());
        pair.pull(2, "large", &to[1], &all, &patient().path(path));
        pair.drive_until("both have ended", |pair| completed(pair).len() == 2);
        assert_eq!(completed(&pair), [2, 1], "by {path}");
        to[0].expect(&from.image, &Selection::reversed(0..128));
        to[1].expect(&from.image, &all);
    }
}

/// They have more pulls than the owner has slots, and the pool is mostly a reservation's.
#[test]
fn many_readers_stream_through_what_is_free() {
    let (mut owner, geometry, all) =
        (Node::open(Driver::Worker), Geometry::plain(2, 20, 20_000), Selection::reversed(0..20));
    let from = Cache::new(&mut owner.lane, HOST, &geometry, 1);
    let _reserved =
        owner.lane.reserve_blocking(owner.endpoint, Device::Cpu, POOL_BYTES - (64 << 10), &patient()).unwrap();
    owner.lane.offer(1, owner.endpoint, b"key", &Offer::new(&from.handle, &first_ids(20)), &Options::new()).unwrap();
    let mut readers = Vec::from_iter((0..8).map(|_| {
        let mut reader = Node::open(Driver::Caller);
        let (peer, to) = (reader.connect(&owner.address), Cache::new(&mut reader.lane, HOST, &geometry, 2));
        for block in 0..20 {
            reader
                .lane
                .pull(0, peer, b"key", &to.handle, &Selection::new([block], [19 - block]).blocks(), &patient())
                .unwrap();
        }
        (reader, to)
    }));
    owner.drive_until("every pull has ended", |_| {
        readers.iter_mut().for_each(|(reader, _)| reader.unread.extend(reader.lane.poll().unwrap()));
        readers.iter().all(|(reader, _)| reader.unread.len() == 20)
    });
    for (reader, to) in &mut readers {
        (0..20).for_each(|_| drop(reader.success(0)));
        to.expect(&from.image, &all);
    }
}

#[test]
fn an_offer_counts_as_found_while_its_pull_waits_for_the_pool() {
    let (mut pair, one) = (Pair::new(Driver::Caller), Selection::new([0], [0]));
    let (from, mut to) = pair.caches([HOST; 2], &small());
    let reserved = pair.owner.lane.reserve_blocking(pair.owner.endpoint, Device::Cpu, POOL_BYTES, &patient()).unwrap();
    pair.offer(1, "key", &Offer::new(&from.handle, &[0]), &patient());
    pair.pull(2, "key", &to, &one, &patient().offer_timeout(Duration::ZERO));
    (0..20).for_each(|_| pair.waits(2));
    drop(reserved);
    pair.succeeds(2);
    to.expect(&from.image, &one);
}

fn a_key_that_is_used_once_fails_whoever_comes_late(driver: Driver) {
    let (mut pair, one) = (Pair::new(driver), Selection::new([0], [0]));
    let (from, mut to) = pair.caches([HOST; 2], &small());
    pair.offer(1, "key", &Offer::new(&from.handle, &[0]).once(true), &patient());
    pair.pull(2, "key", &to, &one, &patient());
    pair.release(3, "key");
    pair.pull(4, "key", &to, &Selection::new([0], [1]), &Options::new());
    (1..=3).for_each(|token| pair.succeeds(token));
    pair.fails(4, Stale);
    pair.offer(5, "key", &Offer::new(&from.handle, &[7]), &patient());
    pair.fails(5, KeyInUse);
    pair.pull(6, "key", &to, &Selection::new([0], [1]), &Options::new());
    pair.fails(6, Stale);
    to.expect(&from.image, &one);
}

/// Two ranks, each of which serves two samples of one prompt.
fn releases_say_how_many_there_are(driver: Driver) {
    let (mut pair, mut other) = (Pair::new(driver), Node::open(Driver::Worker));
    let ((from, mut to), others_peer) = (pair.caches([HOST; 2], &small()), other.connect(&pair.owner.address));
    pair.offer(1, "key", &Offer::new(&from.handle, &[5]).once(true), &patient());
    for sample in 0..2 {
        pair.pull(2, "key", &to, &Selection::new([0], [sample]), &patient());
        pair.reader.lane.release_lease(3, pair.peer, b"key", &patient().readers(4)).unwrap();
        [2, 3].into_iter().for_each(|token| pair.succeeds(token));
        to.expect(&from.image, &Selection::new([5], [sample]));
        pair.waits(1);
        other.lane.release_lease(4, others_peer, b"key", &patient().readers(4)).unwrap();
        pair.drive_until("the other rank's release is counted", |_| {
            other.lane.stats().succeeded == 2 + u64::from(sample)
        });
    }
    assert_eq!(pair.completion(1).status, Ok(()));
    assert!(pair.reader.lane.release_lease(5, pair.peer, b"key", &patient().readers(0)).is_err());
}

fn the_wait_for_an_offer_has_a_limit_of_its_own(driver: Driver) {
    let (mut pair, one) = (Pair::new(driver), Selection::new([0], [0]));
    let (from, mut to) = pair.caches([HOST; 2], &small());
    let (at_once, moment) = (Options::new().offer_timeout(Duration::ZERO), Duration::from_millis(10));
    // The owner has never made an offer, and then it has.
    for key in ["first", "second"] {
        for options in [at_once, Options::new().offer_timeout(moment)] {
            pair.pull(1, key, &to, &one, &options);
            pair.reader.lane.release_lease(2, pair.peer, key.as_bytes(), &options).unwrap();
            pair.fails_saying(1, TimedOut, &["no offer"]);
            pair.fails(2, TimedOut);
        }
        pair.offer(3, &format!("not the {key}"), &Offer::new(&from.handle, &[0]), &patient());
    }

    // An offer that has been found may take longer than that.
    let offer = pair.offer(4, "third", &Offer::new(&from.handle, &[0]).layers_ready(1), &patient());
    pair.owner.catch_up();
    pair.pull(5, "third", &to, &one, &at_once);
    (0..12).for_each(|_| pair.waits(5));
    pair.owner.lane.offer_layers(6, offer, 2, &patient()).unwrap();
    pair.succeeds(5);
    to.expect(&from.image, &one);

    // The other limit starts only once the offer is there.
    pair.pull(7, "fourth", &to, &one, &Options::new().offer_timeout(Duration::MAX).timeout(moment));
    pair.waits(7);
    pair.offer(8, "fourth", &Offer::new(&from.handle, &[0]).layers_ready(0), &patient());
    pair.fails_saying(7, TimedOut, &["layers were not made ready"]);
}

/// The owner forgets which keys a reader waits for, once those are many more than the reader has operations.
fn a_pull_that_waits_outlasts_many_that_gave_up(driver: Driver) {
    let reader = Node::with(&driver.config().max_operations(8).max_offers(1), &small_endpoint());
    let (mut pair, one) = (Pair::of(Node::open(driver), reader), Selection::new([0], [0]));
    let (from, mut to) = pair.caches([HOST; 2], &small());
    pair.offer(1, "another", &Offer::new(&from.handle, &[0]), &patient());
    pair.pull(2, "wanted", &to, &one, &patient());
    for attempt in 0..400 {
        pair.pull(3, &attempt.to_string(), &to, &one, &Options::new().offer_timeout(Duration::ZERO));
        pair.fails(3, TimedOut);
    }
    pair.offer(4, "wanted", &Offer::new(&from.handle, &[0]), &patient());
    pair.succeeds(2);
    to.expect(&from.image, &one);
}
