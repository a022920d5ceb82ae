//! Readers pull what an owner offers, into their own ids and layouts.

use std::ops::Range;
use std::time::{Duration, Instant};

use spinlane::{Completion, Device, ErrorKind, Event, MemoryKind, Offer, Operation, Options, Path, Peer};
use spinlane_tests::{Child, Driver, Node, PATIENCE, POOL_BYTES, Rng, on_both_drivers, patient};

use crate::cache::{Cache, Cut, Geometry, Image, Selection};
use crate::cuda::GPU;
use crate::harness::{endpoint_config, lane_config};
use crate::scenario::{GROUPS, Scenario, shuffled};

on_both_drivers!(
    random_pulls_from_another_process_match_the_reference,
    a_pull_larger_than_the_pool_streams_through_it,
    an_early_pull_waits_and_holds_up_no_other,
    each_layer_moves_as_soon_as_it_is_ready,
    two_ranks_each_pull_their_heads,
    many_keys_keep_their_own_blocks,
);

const HOST: MemoryKind = MemoryKind::Host;
const KINDS: [MemoryKind; 3] = [HOST, MemoryKind::Pinned, MemoryKind::Gpu];

/// An owner and a reader in one process. Whatever waits here drives both.
pub struct Pair {
    pub owner: Node,
    pub reader: Node,
    /// The owner, as the reader knows it.
    pub peer: Peer,
}

impl Pair {
    pub fn new(driver: Driver) -> Self {
        Self::of(Node::open(driver), Node::open(driver))
    }

    pub fn of(mut owner: Node, mut reader: Node) -> Self {
        let peer = reader.connect(&owner.address);
        owner.accept();
        Self { owner, reader, peer }
    }

    pub fn caches(&mut self, kinds: [MemoryKind; 2], geometry: &Geometry) -> (Cache, Cache) {
        (
            Cache::new(&mut self.owner.lane, kinds[0], geometry, 1),
            Cache::new(&mut self.reader.lane, kinds[1], geometry, 2),
        )
    }

    #[track_caller]
    pub fn offer(&mut self, token: u64, key: &str, offer: &Offer<'_>, options: &Options) -> Operation {
        self.owner.lane.offer(token, self.owner.endpoint, key.as_bytes(), offer, options).unwrap()
    }

    /// The offer's list is the blocks from 0 on, so positions are ids.
    #[track_caller]
    pub fn pull(&mut self, token: u64, key: &str, to: &Cache, selection: &Selection, options: &Options) -> Operation {
        self.reader.lane.pull(token, self.peer, key.as_bytes(), &to.handle, &selection.blocks(), options).unwrap()
    }

    #[track_caller]
    pub fn release(&mut self, token: u64, key: &str) {
        self.reader.lane.release_lease(token, self.peer, key.as_bytes(), &patient()).unwrap();
    }

    #[track_caller]
    pub fn drive_until(&mut self, what: &str, mut is_done: impl FnMut(&Self) -> bool) {
        let start = Instant::now();
        while !is_done(self) {
            assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}: {:?}", (&self.owner, &self.reader));
            for node in [&mut self.owner, &mut self.reader] {
                node.unread.extend(node.lane.poll().unwrap());
            }
            std::thread::yield_now();
        }
    }

    /// The completion that has `token`, on either side.
    #[track_caller]
    pub fn completion(&mut self, token: u64) -> Completion {
        self.drive_until("the operation completes", |pair| has(&pair.owner, token) || has(&pair.reader, token));
        if has(&self.owner, token) { self.owner.completion(token) } else { self.reader.completion(token) }
    }

    #[track_caller]
    pub fn succeeds(&mut self, token: u64) {
        assert_eq!(self.completion(token).status, Ok(()), "token {token}");
    }

    #[track_caller]
    pub fn fails(&mut self, token: u64, reason: ErrorKind) {
        assert_eq!(self.completion(token).status, Err(reason), "token {token}");
    }

    #[track_caller]
    pub fn fails_saying(&mut self, token: u64, reason: ErrorKind, mentions: &[&str]) {
        let error = self.completion(token).error().expect("the operation must fail");
        assert!(error.kind() == reason && mentions.iter().all(|words| error.to_string().contains(words)), "{error:?}");
    }

    /// Checks that `token` does not complete for a while.
    #[track_caller]
    pub fn waits(&mut self, token: u64) {
        let start = Instant::now();
        self.drive_until("a moment has passed", |_| start.elapsed() > Duration::from_millis(30));
        assert!(!has(&self.owner, token) && !has(&self.reader, token), "too early: {:?}", self.completion(token));
    }
}

fn has(node: &Node, token: u64) -> bool {
    node.unread.iter().any(|event| matches!(event, Event::Completed(completion) if completion.token == token))
}

pub fn first_ids(count: u32) -> Vec<u32> {
    (0..count).collect()
}

/// What the owner of a scenario offers: all the blocks of each group that it has, in any order.
fn offered_ids(geometry: &Geometry, seed: u64) -> [Vec<u32>; GROUPS] {
    let mut rng = Rng::new(seed);
    std::array::from_fn(|group| {
        let is_used = geometry.regions.iter().any(|region| region.group as usize == group);
        shuffled(&mut rng, if is_used { geometry.block_count } else { 0 })
    })
}

/// A kind of memory as another process is told it.
pub fn number_of(kind: MemoryKind) -> usize {
    KINDS.iter().position(|&other| other == kind).unwrap()
}

pub fn kind_at(number: usize) -> MemoryKind {
    KINDS[number]
}

pub fn node_for(driver: Driver, kind: MemoryKind) -> Node {
    let device = if kind == HOST { Device::Cpu } else { GPU };
    Node::with(&lane_config(driver, device), &endpoint_config(device))
}

/// Has another process own each scenario's source, and pulls it on each of `paths`. The owner allows
/// direct pulls if one of those insists on it.
pub fn check_random_pulls(driver: Driver, kinds: [MemoryKind; 2], paths: &[Option<Path>], seeds: Range<u64>) {
    let owners_cache = (number_of(kinds[0]), paths.contains(&Some(Path::Direct)));
    let mut child = Child::spawn(
        (driver, owners_cache, seeds.start, seeds.end),
        |parent, (driver, (kind, is_direct), start, end)| {
            let mut node = node_for(driver, KINDS[kind]);
            parent.tell(node.address.clone());
            for seed in start..end {
                let geometry = Scenario::new(seed).from;
                let make = if is_direct { Cache::direct } else { Cache::new };
                let (cache, ids) = (make(&mut node.lane, KINDS[kind], &geometry, seed), offered_ids(&geometry, seed));
                let ids = ids.each_ref().map(Vec::as_slice);
                let offer = Offer::by_group(&cache.handle, &ids);
                node.lane.offer(seed, node.endpoint, &seed.to_le_bytes(), &offer, &patient()).unwrap();
                parent.tell(node.success(seed).len);
                cache.verify(("the offered cache of seed", seed));
            }
            node.hear::<()>(parent);
        },
    );
    let mut node = node_for(driver, kinds[1]);
    let owner = node.connect(&child.hear::<String>());
    for seed in seeds {
        let (Scenario { from, to, selection }, key) = (Scenario::new(seed), seed.to_le_bytes());
        let offered = &offered_ids(&from, seed)[selection.group as usize];
        let position_of = |id| offered.iter().position(|other| other == id).unwrap() as u32;
        let positions: Vec<_> = selection.from_ids.iter().map(position_of).collect();
        let (from, mut to, mut pulled) = (Image::new(&from, seed), Cache::new(&mut node.lane, kinds[1], &to, 0), 0);
        for &path in paths {
            to.refill(!seed);
            let options = path.map_or(patient(), |path| patient().path(path));
            let completion =
                node.lane.pull_blocking(owner, &key, &to.handle, &selection.blocks_at(&positions), &options);
            let completion = completion.unwrap_or_else(|error| panic!("seed {seed}, {path:?}: {error}"));
            assert_eq!((completion.len, completion.peer), (to.image.take(&from, &selection), Some(owner)));
            assert_eq!(completion.path.unwrap(), path.or(completion.path).unwrap());
            to.verify(("seed", seed, path));
            pulled += completion.len;
        }
        node.lane.release_lease_blocking(owner, &key, &patient()).unwrap();
        assert_eq!(node.hear::<usize>(&mut child), pulled, "what the owner counted for seed {seed}");
    }
    child.tell(());
    node.finish(child);
}

/// More bytes than the pool has, and more blocks than one question holds.
pub fn check_a_large_pull(mut pair: Pair, kinds: [MemoryKind; 2]) {
    let (geometry, ids) = (Geometry::plain(2, 5000, 4 * POOL_BYTES / 10_000), first_ids(5000));
    let (from, mut to) = pair.caches(kinds, &geometry);
    pair.offer(1, "large", &Offer::new(&from.handle, &ids), &patient());
    for selection in [Selection::reversed(0..5000), Selection::new(shuffled(&mut Rng::new(1), 5000), 0..5000)] {
        pair.pull(2, "large", &to, &selection, &patient());
        let completion = pair.completion(2);
        assert_eq!((completion.status, completion.len), (Ok(()), to.expect(&from.image, &selection)));
    }
    pair.release(3, "large");
    assert_eq!(pair.completion(1).len, 2 * geometry.len());
    pair.drive_until("the credit is back", |pair| pair.owner.info().credit_bytes == 0);
}

fn random_pulls_from_another_process_match_the_reference(driver: Driver) {
    check_random_pulls(driver, [HOST; 2], &[None, Some(Path::HostSlot)], 1000..1150);
}

fn a_pull_larger_than_the_pool_streams_through_it(driver: Driver) {
    check_a_large_pull(Pair::new(driver), [HOST; 2]);
}

fn an_early_pull_waits_and_holds_up_no_other(driver: Driver) {
    let (mut pair, ids) = (Pair::new(driver), first_ids(8));
    let (from, mut to) = pair.caches([HOST; 2], &Geometry::plain(3, 8, 500));
    let (early, other) = (Selection::reversed(0..4), Selection::reversed(4..8));
    pair.pull(1, "late", &to, &early, &patient());
    pair.release(2, "late");
    pair.waits(1);
    pair.offer(3, "prompt", &Offer::new(&from.handle, &ids), &patient());
    pair.pull(4, "prompt", &to, &other, &patient());
    pair.release(5, "prompt");
    [3, 4, 5].into_iter().for_each(|token| pair.succeeds(token));
    to.expect(&from.image, &other);
    pair.waits(2);
    pair.offer(6, "late", &Offer::new(&from.handle, &ids), &patient());
    [1, 2, 6].into_iter().for_each(|token| pair.succeeds(token));
    to.expect(&from.image, &early);
}

fn each_layer_moves_as_soon_as_it_is_ready(driver: Driver) {
    let (mut pair, ids, geometry) = (Pair::new(driver), first_ids(8), Geometry::plain(4, 8, 500));
    let (mut from, mut to) = pair.caches([HOST; 2], &geometry);
    let mut at_once = Cache::new(&mut pair.reader.lane, HOST, &geometry, 3);
    let (computed, all) = (Image::new(&geometry, 4), Selection::reversed(0..8));
    let layer = |layer: u32| Selection { layers: layer..layer + 1, ..all.clone() };
    let offer = pair.offer(10, "prefill", &Offer::new(&from.handle, &ids).layers_ready(0), &patient());
    pair.pull(11, "prefill", &at_once, &all, &patient());
    for index in 0..4 {
        pair.pull(index.into(), "prefill", &to, &layer(index), &patient());
    }
    for index in 0..4 {
        pair.waits(index.into());
        pair.waits(11);
        let bytes = geometry.len() / 4 * index as usize..geometry.len() / 4 * (index as usize + 1);
        from.buffer.write(bytes.start, &computed.bytes[bytes]).unwrap();
        pair.owner.lane.offer_layers(12, offer, index + 1, &patient()).unwrap();
        [12, index.into()].into_iter().for_each(|token| pair.succeeds(token));
        to.expect(&computed, &layer(index));
        // A pull of every layer does not wait for the last before it takes the first.
        at_once.image.take(&computed, &layer(index));
        pair.drive_until("the layer has moved", |_| at_once.buffer.as_slice() == Some(&at_once.image.bytes));
    }
    pair.release(13, "prefill");
    [10, 11, 13].into_iter().for_each(|token| pair.succeeds(token));
    pair.owner.lane.offer_layers(14, offer, 4, &patient()).unwrap();
    pair.fails(14, ErrorKind::Stale);
}

fn two_ranks_each_pull_their_heads(driver: Driver) {
    const TOKENS: usize = 16;
    const HEADS_BYTES: usize = 128;
    fn whole() -> Geometry {
        Geometry::plain(3, 8, TOKENS * 2 * HEADS_BYTES)
    }
    let mut node = Node::open(driver);
    let cache = Cache::new(&mut node.lane, HOST, &whole(), 1);
    let offer = Offer::new(&cache.handle, &[6, 2, 5]).readers(2);
    node.lane.offer(1, node.endpoint, b"request", &offer, &patient()).unwrap();
    for rank in 0..2 {
        assert!(!has(&node, 1), "the offer ended before rank {rank} had read it");
        let (_, child) = node.spawn_peer(driver, rank, |node, owner, _, rank: usize| {
            let mut half = Cache::new(&mut node.lane, HOST, &Geometry::plain(3, 4, TOKENS * HEADS_BYTES), 2);
            let (offsets, pitches) = ([rank * HEADS_BYTES, 0], [2 * HEADS_BYTES, HEADS_BYTES]);
            let cut = Some(Cut { rows: TOKENS, row_bytes: HEADS_BYTES, offsets, pitches });
            let selection = Selection { cut, ..Selection::new([5, 6], [0, 3]) };
            node.lane
                .pull_blocking(owner, b"request", &half.handle, &selection.blocks_at(&[2, 0]), &patient())
                .unwrap();
            half.expect(&Image::new(&whole(), 1), &selection);
            node.lane.release_lease_blocking(owner, b"request", &patient()).unwrap();
            // A second release is not the other rank's.
            let again = node.lane.release_lease_blocking(owner, b"request", &spinlane_tests::hasty());
            assert!(again.is_err());
        });
        node.finish(child);
    }
    assert_eq!(node.success(1).len, 2 * 2 * 3 * TOKENS * HEADS_BYTES);
}

fn many_keys_keep_their_own_blocks(driver: Driver) {
    const KEYS: u32 = 600;
    let mut pair = Pair::new(driver);
    let (from, mut to) = pair.caches([HOST; 2], &Geometry::plain(2, KEYS as usize, 40));
    for id in 0..KEYS {
        pair.pull(0, &format!("request {id}"), &to, &Selection::new([0], [KEYS - 1 - id]), &patient());
        pair.release(0, &format!("request {id}"));
    }
    for id in shuffled(&mut Rng::new(1), KEYS as usize) {
        pair.offer(0, &format!("request {id}"), &Offer::new(&from.handle, &[id]), &patient());
        pair.owner.unread.extend(pair.owner.lane.poll().unwrap());
        pair.reader.unread.extend(pair.reader.lane.poll().unwrap());
    }
    (0..3 * KEYS).for_each(|_| pair.succeeds(0));
    to.expect(&from.image, &Selection::reversed(0..KEYS));
}
