//! Pulls by address, whatever the transport. Each test binary says in `addresses::node_at` how a node is opened.

use std::time::Duration;

use spinlane::ErrorKind::{self, Cancelled, Closed, PeerGone, Stale, TimedOut, Unreachable};
use spinlane::{Blocks, Buffer, Completion, Device, KvCache, KvLayout, KvShape, Offer, Operation, Options, Peer};
use spinlane_tests::*;

use crate::addresses::{any_address, node_at};

const BLOCKS: [u32; 4] = [0, 1, 2, 3];
const PIECE_BYTES: usize = 1000;
const CACHE_BYTES: usize = BLOCKS.len() * 2 * PIECE_BYTES;

/// A node with a cache of one layer.
pub struct Side {
    pub node: Node,
    cache: KvCache,
    memory: Buffer,
}

impl Side {
    pub fn new(mut node: Node, seed: u64) -> Self {
        let mut memory = Buffer::zeroed(Device::Cpu, CACHE_BYTES).unwrap();
        memory.write(0, &payload(seed, CACHE_BYTES)).unwrap();
        let shape = KvShape { block_count: BLOCKS.len(), piece_bytes: PIECE_BYTES };
        let layout = KvLayout::contiguous(Device::Cpu, memory.as_ptr(), 1, shape).unwrap();
        // SAFETY: the lane is dropped before the memory.
        Self { cache: unsafe { node.lane.register(&layout) }.unwrap(), node, memory }
    }

    pub fn reader(driver: Driver) -> Self {
        Self::new(node_at(driver, &any_address()), 0)
    }

    #[track_caller]
    pub fn peer_at(&mut self, address: &str) -> Peer {
        self.node.lane.peer_at(self.node.endpoint, address).unwrap()
    }

    #[track_caller]
    pub fn pull(&mut self, token: u64, peer: Peer, options: &Options) -> Operation {
        self.node.lane.pull(token, peer, b"key", &self.cache, &Blocks::new(&BLOCKS, &BLOCKS), options).unwrap()
    }

    #[track_caller]
    pub fn renew(&mut self, token: u64, peer: Peer) -> Operation {
        self.node.lane.renew(token, peer, b"key", PATIENCE, &patient()).unwrap()
    }

    /// Waits for a pull, which must have brought the cache of the owner with this seed.
    #[track_caller]
    pub fn expect_blocks(&mut self, token: u64, seed: u64) -> Completion {
        let completion = self.node.success(token);
        assert_payload(self.memory.as_slice().unwrap(), seed, CACHE_BYTES);
        completion
    }

    #[track_caller]
    pub fn expect_failure(&mut self, token: u64, kind: ErrorKind, mention: &str) {
        let error = self.node.completion(token).error().expect("a failure");
        assert!(error.kind() == kind && error.to_string().contains(mention), "{error:?} lacks {kind:?} or {mention}");
    }
}

/// A process that offers its cache under one key, first with its seed's payload and after each release with the next.
pub struct Prefiller {
    pub child: Child,
    pub address: String,
}

impl Prefiller {
    pub fn start(address: &str, seed: u64) -> Self {
        let mut child = Child::spawn((address.to_owned(), seed), |parent, (address, first_seed)| {
            let Side { node, cache, memory } = &mut Side::new(node_at(Driver::Caller, &address), 0);
            for seed in first_seed.. {
                memory.write(0, &payload(seed, CACHE_BYTES)).unwrap();
                node.lane.offer(1, node.endpoint, b"key", &Offer::new(cache, &BLOCKS), &Options::new()).unwrap();
                if seed == first_seed {
                    parent.tell(node.address.clone());
                }
                node.completion(1);
            }
        });
        Self { address: child.hear(), child }
    }
}

pub fn waiting_operations_share_one_connection_and_keep_their_order(driver: Driver) {
    let (mut reader, owner) = (Side::reader(driver), Prefiller::start(&any_address(), 1));
    let peer = reader.peer_at(&owner.address);
    owner.child.stop();
    reader.renew(1, peer);
    reader.pull(2, peer, &patient());
    reader.node.lane.release_lease(3, peer, b"key", &patient()).unwrap();
    // Only if it stays behind the release does it read the next offer.
    reader.pull(4, peer, &patient());
    reader.node.catch_up();
    assert_eq!(reader.node.info().peers, 0);
    owner.child.resume();

    let connection = reader.node.accept();
    assert_ne!(connection, peer);
    for token in 1..=3 {
        assert_eq!(reader.node.success(token).peer, Some(connection));
    }
    assert_eq!(reader.expect_blocks(4, 2).len, CACHE_BYTES);
    assert_eq!(reader.peer_at(&owner.address), peer);
    reader.node.lane.renew_blocking(peer, b"key", PATIENCE, &patient()).unwrap();
    assert_eq!(reader.node.info().peers, 1);
}

pub fn a_dead_owner_fails_at_once_and_a_restarted_one_is_reached(driver: Driver) {
    let (mut reader, mut owner) = (Side::reader(driver), Prefiller::start(&any_address(), 1));
    let peer = reader.peer_at(&owner.address);
    for seed in 1..4 {
        reader.pull(1, peer, &patient());
        let connection = reader.expect_blocks(1, seed).peer.unwrap();
        reader.node.lane.renew(2, peer, b"never offered", PATIENCE, &patient()).unwrap();
        reader.node.catch_up();
        owner.child.kill();
        reader.expect_failure(2, PeerGone, "");
        assert_eq!(reader.node.departure(connection), PeerGone);

        // Without a time-out, a dial that waited for a listener would never end.
        for token in 3..6 {
            reader.pull(token, peer, &Options::new());
        }
        (3..6).for_each(|token| reader.expect_failure(token, Unreachable, &owner.address));
        owner = Prefiller::start(&owner.address, seed + 1);
    }
}

/// `notice` is how long the reader's other threads may need to learn of a death.
pub fn a_death_that_the_lane_has_not_seen_fails_nothing(notice: Duration) {
    let (mut reader, mut owner) = (Side::reader(Driver::Caller), Prefiller::start(&any_address(), 1));
    let peer = reader.peer_at(&owner.address);
    reader.pull(1, peer, &patient());
    let first = reader.expect_blocks(1, 1).peer.unwrap();
    owner.child.kill();
    let _restarted = Prefiller::start(&owner.address, 2);
    std::thread::sleep(notice);
    reader.pull(2, peer, &patient());
    assert_ne!(reader.expect_blocks(2, 2).peer, Some(first));
    assert_eq!(reader.node.departure(first), PeerGone);
}

pub fn a_waiting_operation_ends_alone(driver: Driver) {
    let (mut reader, owner) = (Side::reader(driver), Prefiller::start(&any_address(), 1));
    let peer = reader.peer_at(&owner.address);
    owner.child.stop();
    let dialer = reader.pull(1, peer, &patient());
    reader.pull(2, peer, &patient());
    let release = reader.node.lane.release_lease(3, peer, b"key", &patient()).unwrap();
    reader.pull(4, peer, &hasty());
    reader.pull(5, peer, &hasty().offer_timeout(Duration::ZERO));
    for (token, operation) in [(1, dialer), (3, release)] {
        reader.node.lane.cancel(operation).unwrap();
        reader.expect_failure(token, Cancelled, "");
    }
    (4..=5).for_each(|token| reader.expect_failure(token, TimedOut, &owner.address));
    owner.child.resume();
    reader.expect_blocks(2, 1);
}

pub fn the_time_to_find_an_offer_starts_once_there_is_somebody_to_ask(driver: Driver) {
    let (mut reader, owner) = (Side::reader(driver), Prefiller::start(&any_address(), 1));
    let peer = reader.peer_at(&owner.address);
    reader.pull(1, peer, &patient().offer_timeout(Duration::ZERO));
    reader.expect_blocks(1, 1);
}

pub fn a_silent_owner_fails_the_requests_that_limit_the_wait_for_an_offer(driver: Driver) {
    check_silent_owner(Side::reader(driver), &any_address());
}

/// A dial that is given up would fail every request, and with `Unreachable`.
pub fn check_silent_owner(mut reader: Side, address: &str) {
    let owner = Prefiller::start(address, 1);
    let peer = reader.peer_at(&owner.address);
    owner.child.stop();
    reader.pull(1, peer, &patient());
    // The first is past its time when the silence is noticed, and the second begins after that.
    for token in [2, 3] {
        reader.pull(token, peer, &Options::new().offer_timeout(Duration::ZERO));
        reader.expect_failure(token, TimedOut, &owner.address);
    }
    owner.child.resume();
    reader.expect_blocks(1, 1);
}

pub fn a_dial_outlasts_the_operation_that_began_it(driver: Driver) {
    let (mut reader, owner) = (Side::reader(driver), Prefiller::start(&any_address(), 1));
    let peer = reader.peer_at(&owner.address);
    owner.child.stop();
    reader.pull(1, peer, &hasty());
    reader.expect_failure(1, TimedOut, &owner.address);
    owner.child.resume();
    let connection = reader.node.accept();
    reader.pull(2, peer, &patient());
    assert_eq!(reader.expect_blocks(2, 1).peer, Some(connection));
}

pub fn disconnecting_and_closing_end_what_waits(driver: Driver) {
    let (mut reader, owner) = (Side::reader(driver), Prefiller::start(&any_address(), 1));
    let peer = reader.peer_at(&owner.address);
    owner.child.stop();
    for has_started in [true, false] {
        reader.pull(1, peer, &patient());
        reader.renew(2, peer);
        if has_started {
            reader.node.catch_up();
        }
        reader.node.lane.disconnect(peer).unwrap();
        (1..=2).for_each(|token| reader.expect_failure(token, Closed, ""));
    }
    owner.child.resume();

    // Either handle ends the connection, and the address's goes on working.
    for is_by_address in [true, false] {
        reader.renew(3, peer);
        // The first disconnect ends the offer, and the second renewal may come before the next one.
        let renewal = reader.node.completion(3);
        assert!(renewal.status.is_ok() || (!is_by_address && renewal.status == Err(Stale)), "{renewal:?}");
        let connection = renewal.peer.unwrap();
        assert_eq!(reader.node.info().peers, 1);
        reader.node.lane.disconnect(if is_by_address { peer } else { connection }).unwrap();
        assert_eq!(reader.node.departure(connection), Closed);
    }

    owner.child.stop();
    reader.pull(4, peer, &patient());
    reader.node.catch_up();
    reader.node.lane.close(reader.node.endpoint).unwrap();
    reader.expect_failure(4, Closed, "");
    assert_eq!(reader.node.lane.peer_at(reader.node.endpoint, &owner.address).unwrap_err().kind(), Closed);
    reader.pull(5, peer, &patient());
    reader.expect_failure(5, PeerGone, "its endpoint has closed");
}

pub fn dead_addresses_hold_up_no_live_one(driver: Driver, dead: &[String]) {
    let (mut reader, owner) = (Side::reader(driver), Prefiller::start(&any_address(), 1));
    for (token, address) in (1..).zip(dead.iter().chain([&owner.address])) {
        let peer = reader.peer_at(address);
        reader.pull(token, peer, &patient());
    }
    reader.expect_blocks(dead.len() as u64 + 1, 1);
    (1..).zip(dead).for_each(|(token, address)| reader.expect_failure(token, Unreachable, address));
}

pub fn a_connect_need_not_wait_for_a_listener(driver: Driver, dead: &str) {
    let (Side { node, .. }, owner) = (&mut Side::reader(driver), Prefiller::start(&any_address(), 1));
    let mut connect = |address, options: Options| node.lane.connect_blocking(node.endpoint, address, &options);
    let refused = connect(dead, patient().wait_for_listener(false)).unwrap_err();
    assert_eq!((refused.kind(), refused.to_string()), (Unreachable, format!("nothing listens at {dead}")));
    assert_eq!(connect(dead, hasty().wait_for_listener(true)).unwrap_err().kind(), TimedOut);

    owner.child.stop();
    let silent = connect(&owner.address, hasty().wait_for_listener(false)).unwrap_err();
    assert!(silent.kind() == TimedOut && silent.to_string().contains(&owner.address), "{silent:?}");
    owner.child.resume();
    let peer = connect(&owner.address, patient().wait_for_listener(false)).unwrap();
    node.lane.renew_blocking(peer, b"key", PATIENCE, &patient()).unwrap();
}

/// Each list spells one address in several ways.
pub fn assert_one_handle_for_each(reader: &mut Side, spellings: &[&[&str]]) {
    let mut seen = Vec::new();
    for ways in spellings {
        let peer = reader.peer_at(ways[0]);
        assert!(!seen.contains(&peer), "{} has another address's handle", ways[0]);
        ways.iter().for_each(|way| assert_eq!(reader.peer_at(way), peer, "{way}"));
        seen.push(peer);
    }
}
