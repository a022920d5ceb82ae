//! Leases that expire, are refused, or lose a side. None gives wrong bytes or keeps a credit.

use std::time::Duration;

use spinlane::ErrorKind::{self, Cancelled, InvalidArgument, Mismatch, PeerGone, Stale, TimedOut};
use spinlane::{Blocks, MemoryKind, Offer, Options, Path, Slice, Stream};
use spinlane_tests::{Driver, Node, POOL_BYTES, assert_refused, hasty, on_both_drivers, patient};

use crate::cache::{Cache, Geometry, Selection};
use crate::leases::{Pair, first_ids};

on_both_drivers!(
    a_pull_that_does_not_fit_fails_and_the_offer_stays,
    an_expired_offer_is_never_read,
    a_renewal_outlasts_the_first_lease,
    a_key_has_one_offer_at_a_time,
    a_release_without_a_read_frees_the_blocks,
    pulls_that_are_given_up_keep_no_credit,
    a_dead_reader_counts_as_a_release,
    a_dead_owner_fails_its_pulls,
    a_stopped_reader_holds_up_no_other,
    closing_ends_offers_and_pulls,
    a_pull_after_a_release_reads_the_keys_next_offer,
    a_failed_pull_names_its_cause,
);

const HOSTS: [MemoryKind; 2] = [MemoryKind::Host; 2];

fn small() -> Geometry {
    Geometry::plain(2, 8, 100)
}

/// It streams through the pool, so it cannot finish while either side stands still.
fn large() -> Geometry {
    Geometry::plain(2, 8, POOL_BYTES / 4)
}

fn assert_credit_returns(pair: &mut Pair) {
    pair.drive_until("the credit is back", |pair| pair.owner.info().credit_bytes == 0);
}

#[test]
fn bad_calls_are_refused() {
    let mut pair = Pair::new(Driver::Caller);
    let (from, to) = pair.caches(HOSTS, &small());
    let (good, long_key) = (Offer::new(&from.handle, &[1]), [b'k'; 193]);
    let too_many_groups = vec![&[][..]; 257];
    for (key, offer, options, cause) in [
        (&long_key[..], good, patient(), "the limit of a key's length is 192"),
        (&b"key"[..], Offer::new(&from.handle, &[8]), patient(), "block 8 is out of range"),
        (&b"key"[..], Offer::by_group(&from.handle, &[&[0], &[0]]), patient(), "group 1 of the cache has 0 blocks"),
        (&b"key"[..], Offer::by_group(&from.handle, &too_many_groups), patient(), "the limit of groups is 256"),
        (&b"key"[..], good.readers(0), patient(), "one reader at least"),
        (&b"key"[..], good, patient().then(Stream::NULL), "no stream can wait"),
    ] {
        assert_refused(pair.owner.lane.offer(0, pair.owner.endpoint, key, &offer, &options), InvalidArgument, cause);
    }
    for (key, blocks, cause) in [
        (&long_key[..], Blocks::new(&[0], &[0]), "the limit of a key's length"),
        (&b"key"[..], Blocks::new(&[0], &[8]), "block 8 is out of range"),
        (&b"key"[..], Blocks::new(&[0, 0], &[3, 3]), "given twice"),
    ] {
        assert_refused(
            pair.reader.lane.pull(0, pair.peer, key, &to.handle, &blocks, &patient()),
            InvalidArgument,
            cause,
        );
    }
    for key in ["", &"k".repeat(192)] {
        pair.offer(1, key, &good, &patient());
        pair.release(2, key);
        [1, 2].into_iter().for_each(|token| pair.succeeds(token));
    }
}

fn a_pull_that_does_not_fit_fails_and_the_offer_stays(driver: Driver) {
    let mut pair = Pair::new(driver);
    let (from, mut to) = pair.caches(HOSTS, &small());
    pair.offer(1, "key", &Offer::new(&from.handle, &first_ids(4)), &patient());
    let one = || Blocks::new(&[0], &[0]);
    for (geometry, blocks, options, reason) in [
        (Geometry { fingerprint: 8, ..small() }, one(), patient(), Mismatch),
        (Geometry::plain(3, 8, 100), one(), patient(), Mismatch),
        (Geometry::plain(1, 8, 200), one(), patient(), Mismatch),
        (Geometry::plain(2, 8, 99), one(), patient(), Mismatch),
        (small(), one().slice(Slice::new(2, 50).source(1, 50)), patient(), Mismatch),
        (small(), Blocks::new(&[0, 4], &[0, 1]), patient(), InvalidArgument),
        (small(), Blocks::new(&[u32::MAX], &[0]), patient(), InvalidArgument),
        (small(), one(), patient().path(Path::DeviceSlot), ErrorKind::PathUnavailable),
    ] {
        let other = Cache::new(&mut pair.reader.lane, HOSTS[1], &geometry, 3);
        pair.reader.lane.pull(2, pair.peer, b"key", &other.handle, &blocks, &options).unwrap();
        pair.fails(2, reason);
        other.verify(blocks);
    }
    for selection in [Selection::new([], []), Selection::reversed(0..4)] {
        pair.pull(3, "key", &to, &selection, &patient());
        pair.succeeds(3);
        to.expect(&from.image, &selection);
    }
    pair.release(4, "key");
    pair.succeeds(1);
}

fn an_expired_offer_is_never_read(driver: Driver) {
    let (mut pair, ids, all) = (Pair::new(driver), first_ids(8), Selection::reversed(0..8));
    let (mut from, mut to) = pair.caches(HOSTS, &small());
    pair.pull(1, "key", &to, &all, &patient());
    pair.offer(2, "key", &Offer::new(&from.handle, &ids).layers_ready(0), &hasty());
    pair.fails(2, TimedOut);
    from.refill(3);
    pair.fails(1, Stale);
    pair.pull(3, "key", &to, &all, &patient());
    pair.reader.lane.renew(4, pair.peer, b"key", Duration::MAX, &patient()).unwrap();
    pair.release(5, "key");
    [3, 4, 5].into_iter().for_each(|token| pair.fails(token, Stale));
    to.verify("after the expiry");

    // The key can be used again.
    pair.offer(6, "key", &Offer::new(&from.handle, &ids), &patient());
    pair.owner.catch_up();
    pair.pull(7, "key", &to, &all, &patient());
    pair.release(8, "key");
    [6, 7, 8].into_iter().for_each(|token| pair.succeeds(token));
    to.expect(&from.image, &all);
}

/// The reader stands still partway, and the owner reuses the blocks and the key.
#[test]
fn a_pull_never_mixes_two_offers() {
    for geometry in [small(), large()] {
        let (mut pair, ids) = (Pair::new(Driver::Caller), first_ids(8));
        let (mut from, to) = pair.caches(HOSTS, &geometry);
        let offer = pair.offer(1, "key", &Offer::new(&from.handle, &ids).layers_ready(1), &patient());
        pair.pull(2, "key", &to, &Selection::reversed(0..8), &patient());
        pair.drive_until("the pull has begun", |_| to.buffer.as_slice() != Some(&to.image.bytes));
        pair.owner.lane.cancel(offer).unwrap();
        assert_eq!(pair.owner.completion(1).status, Err(Cancelled));
        from.refill(3);
        pair.offer(3, "key", &Offer::new(&from.handle, &ids), &patient());
        pair.fails(2, Stale);
        pair.release(4, "key");
        pair.succeeds(3);
        assert_credit_returns(&mut pair);
    }
}

fn a_renewal_outlasts_the_first_lease(driver: Driver) {
    let mut pair = Pair::new(driver);
    let (from, mut to) = pair.caches(HOSTS, &small());
    // On a loaded machine a lease may be over before its renewal comes; then a longer one is tried.
    for (attempt, lease) in
        (0..10).map(|attempt| (attempt, Options::new().timeout(Duration::from_millis(50 << attempt))))
    {
        let (key, witness) = (format!("renewed {attempt}"), format!("witness {attempt}"));
        pair.offer(1, &key, &Offer::new(&from.handle, &[0]), &lease);
        pair.offer(2, &witness, &Offer::new(&from.handle, &[0]), &lease);
        pair.reader.lane.renew(3, pair.peer, key.as_bytes(), Duration::from_secs(3600), &patient()).unwrap();
        pair.fails(2, TimedOut);
        if pair.completion(3).status.is_err() {
            pair.fails(1, TimedOut);
            continue;
        }
        pair.pull(4, &key, &to, &Selection::new([0], [5]), &patient());
        pair.release(5, &key);
        [1, 4, 5].into_iter().for_each(|token| pair.succeeds(token));
        to.expect(&from.image, &Selection::new([0], [5]));
        return;
    }
    panic!("no renewal succeeded");
}

fn a_key_has_one_offer_at_a_time(driver: Driver) {
    let mut pair = Pair::new(driver);
    let (from, mut to) = pair.caches(HOSTS, &small());
    pair.offer(1, "key", &Offer::new(&from.handle, &[3]), &patient());
    pair.offer(2, "key", &Offer::new(&from.handle, &[4]), &patient());
    pair.fails(2, ErrorKind::KeyInUse);
    pair.pull(3, "key", &to, &Selection::new([0], [0]), &patient());
    pair.release(4, "key");
    [1, 3, 4].into_iter().for_each(|token| pair.succeeds(token));
    to.expect(&from.image, &Selection::new([3], [0]));
    // A pull after the release gets nothing.
    pair.pull(5, "key", &to, &Selection::new([0], [1]), &hasty());
    assert!(pair.completion(5).status.is_err());
    to.verify("after the release");
}

fn a_release_without_a_read_frees_the_blocks(driver: Driver) {
    let mut pair = Pair::new(driver);
    let (from, _) = pair.caches(HOSTS, &small());
    pair.offer(1, "rejected", &Offer::new(&from.handle, &[3]).layers_ready(0), &Options::new());
    pair.release(2, "rejected");
    let completion = pair.completion(1);
    assert_eq!((completion.status, completion.len), (Ok(()), 0));
}

fn pulls_that_are_given_up_keep_no_credit(driver: Driver) {
    let (mut pair, all) = (Pair::new(driver), Selection::reversed(0..8));
    let (from, mut to) = pair.caches(HOSTS, &large());
    pair.offer(1, "key", &Offer::new(&from.handle, &first_ids(8)), &patient());
    let mut failures = 0;
    for attempt in 0..40 {
        let options =
            if attempt % 2 == 0 { Options::new().timeout(Duration::from_micros(10 * attempt)) } else { patient() };
        let (pull, mut passes) = (pair.pull(2, "key", &to, &all, &options), 0..attempt / 4);
        pair.drive_until("some passes are made", |_| passes.next().is_none());
        pair.reader.lane.cancel(pull).unwrap();
        let status = pair.completion(2).status;
        assert!(matches!(status, Ok(()) | Err(TimedOut | Cancelled)), "{status:?}");
        failures += usize::from(status.is_err());
    }
    assert!(failures > 0);
    assert_credit_returns(&mut pair);
    // No late part of those lands in the cache.
    to.refill(3);
    pair.pull(3, "key", &to, &Selection::new([1], [2]), &patient());
    pair.release(4, "key");
    [1, 3, 4].into_iter().for_each(|token| pair.succeeds(token));
    to.expect(&from.image, &Selection::new([1], [2]));
}

/// Connects a reader that asks for all of `large()` and then stands still.
fn spawn_stuck_reader(owner: &mut Node) -> spinlane_tests::Child {
    let (_, child) = owner.spawn_peer(Driver::Caller, (), |node, owner, parent, ()| {
        let cache = Cache::new(&mut node.lane, HOSTS[1], &large(), 2);
        node.lane.pull(0, owner, b"key", &cache.handle, &Selection::reversed(0..8).blocks(), &patient()).unwrap();
        parent.hear::<()>();
    });
    owner.drive_until("the reader is being served", |owner| owner.info().credit_bytes > 0);
    child
}

fn a_dead_reader_counts_as_a_release(driver: Driver) {
    let mut owner = Node::open(driver);
    let cache = Cache::new(&mut owner.lane, HOSTS[0], &large(), 1);
    owner.lane.offer(1, owner.endpoint, b"key", &Offer::new(&cache.handle, &first_ids(8)), &Options::new()).unwrap();
    spawn_stuck_reader(&mut owner).kill();
    assert_eq!(owner.completion(1).status, Err(PeerGone));
    owner.await_credit(0);
}

fn a_dead_owner_fails_its_pulls(driver: Driver) {
    let mut reader = Node::open(driver);
    let (owner, mut child) = reader.spawn_peer(driver, (), |node, _, parent, ()| {
        let (cache, ids) = (Cache::new(&mut node.lane, HOSTS[0], &small(), 1), first_ids(8));
        node.lane
            .offer(0, node.endpoint, b"key", &Offer::new(&cache.handle, &ids).layers_ready(1), &patient())
            .unwrap();
        node.hear::<()>(parent);
    });
    let cache = Cache::new(&mut reader.lane, HOSTS[1], &small(), 2);
    for (token, key, id) in [(1, "key", 0), (2, "never offered", 1)] {
        reader
            .lane
            .pull(token, owner, key.as_bytes(), &cache.handle, &Blocks::new(&[0], &[id]), &Options::new())
            .unwrap();
    }
    reader.lane.release_lease(3, owner, b"key", &Options::new()).unwrap();
    reader.drive_until("the first layer has come", |_| cache.buffer.as_slice() != Some(&cache.image.bytes));
    child.kill();
    assert_eq!([1, 2, 3].map(|token| reader.completion(token).status), [Err(PeerGone); 3]);
}

fn a_stopped_reader_holds_up_no_other(driver: Driver) {
    let (mut pair, all) = (Pair::new(driver), Selection::reversed(0..8));
    let (from, mut to) = pair.caches(HOSTS, &large());
    let offer = pair.offer(1, "key", &Offer::new(&from.handle, &first_ids(8)).readers(2), &patient());
    let _stuck = spawn_stuck_reader(&mut pair.owner);
    pair.pull(2, "key", &to, &all, &patient());
    pair.release(3, "key");
    [2, 3].into_iter().for_each(|token| pair.succeeds(token));
    to.expect(&from.image, &all);
    // Nor does it keep the owner from its blocks.
    pair.waits(1);
    pair.owner.lane.cancel(offer).unwrap();
    let completion = pair.completion(1);
    assert_eq!((completion.status, completion.held), (Err(Cancelled), false));
}

fn closing_ends_offers_and_pulls(driver: Driver) {
    let mut pair = Pair::new(driver);
    let (from, to) = pair.caches(HOSTS, &small());
    pair.offer(1, "key", &Offer::new(&from.handle, &[0]).layers_ready(0), &Options::new());
    pair.pull(2, "key", &to, &Selection::new([0], [0]), &Options::new());
    pair.waits(2);
    pair.owner.lane.close(pair.owner.endpoint).unwrap();
    pair.fails(1, ErrorKind::Closed);
    assert!(matches!(pair.completion(2).status, Err(PeerGone | Stale)));
    to.verify("after the close");
}

fn a_pull_after_a_release_reads_the_keys_next_offer(driver: Driver) {
    let mut pair = Pair::new(driver);
    let (from, mut to) = pair.caches(HOSTS, &small());
    let first = pair.offer(1, "key", &Offer::new(&from.handle, &[0]).layers_ready(1), &patient());
    pair.pull(2, "key", &to, &Selection::new([0], [0]), &patient());
    pair.release(3, "key");
    // It wants only the layer that is ready, so it could go first.
    pair.reader.lane.pull(4, pair.peer, b"key", &to.handle, &Blocks::new(&[0], &[1]).layers(0..1), &patient()).unwrap();
    pair.waits(4);
    pair.owner.lane.offer_layers(5, first, 2, &patient()).unwrap();
    [5, 2, 3, 1].into_iter().for_each(|token| pair.succeeds(token));
    pair.offer(6, "key", &Offer::new(&from.handle, &[7]), &patient());
    pair.succeeds(4);
    to.image.take(&from.image, &Selection::new([0], [0]));
    to.expect(&from.image, &Selection { layers: 0..1, ..Selection::new([7], [1]) });
}

fn a_failed_pull_names_its_cause(driver: Driver) {
    let mut pair = Pair::new(driver);
    let (from, to) = pair.caches(HOSTS, &small());
    let unlike = Cache::new(&mut pair.reader.lane, HOSTS[1], &Geometry::plain(2, 8, 99), 3);
    pair.offer(1, "key", &Offer::new(&from.handle, &[0]).layers_ready(1), &patient());
    let brief = Options::new().timeout(Duration::from_millis(500));
    for (key, cache, position, cause) in [
        ("other key", &to, 0, "no offer under this key"),
        ("key", &to, 0, "layers were not made ready"),
        ("key", &to, 1, "past the last block"),
        ("key", &unlike, 0, "pieces of 100 bytes in the source and 99"),
    ] {
        pair.pull(2, key, cache, &Selection::new([position], [0]), &brief);
        let error = pair.completion(2).error().unwrap();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

/// They are more than the pool has quotas for, and than the owner has slots to serve them with.
#[test]
fn any_number_of_stopped_readers_hold_up_no_other() {
    let (mut pair, all) = (Pair::new(Driver::Caller), Selection::reversed(0..8));
    let (from, mut to) = pair.caches(HOSTS, &large());
    pair.offer(1, "key", &Offer::new(&from.handle, &first_ids(8)), &Options::new());
    let _stopped = Vec::from_iter((0..66).map(|_| {
        let mut reader = Node::open(Driver::Caller);
        let peer = reader.connect(&pair.owner.address);
        let cache = Cache::new(&mut reader.lane, HOSTS[1], &large(), 2);
        reader.lane.pull(0, peer, b"key", &cache.handle, &all.blocks(), &Options::new()).unwrap();
        pair.owner.accept();
        (reader, cache)
    }));
    pair.pull(2, "key", &to, &all, &patient());
    pair.succeeds(2);
    to.expect(&from.image, &all);
}
