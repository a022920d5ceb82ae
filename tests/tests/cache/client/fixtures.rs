//! A lane with a client, and keys that go with its blocks.

use std::ops::Range;

use spinlane::cache::{Client, ClientConfig, Entries, Key};
use spinlane::{Completion, Device, ErrorKind, LaneConfig, MemoryKind, Operation};
use spinlane_tests::{Driver, Node, PATIENCE, eventually, patient, payload, small_endpoint};

use crate::blocks::{Cache, Geometry, Selection};
pub use crate::fixtures::Daemon;

pub const NAMESPACE: &str = "model";
/// A copy of a few such blocks takes a lane many polls.
pub const CHUNK_BYTES: usize = 256 << 10;
pub const SLOTS: u32 = 32;
pub const CAPACITY_BYTES: usize = SLOTS as usize * CHUNK_BYTES;

pub fn client(socket: &str, device: Device) -> Client {
    Client::new(socket, &ClientConfig::new().device(device)).unwrap()
}

impl Daemon {
    pub fn clear(&self) {
        spinlane::cache::clear(&self.socket, None, PATIENCE).unwrap();
    }

    /// Checks that every slot can be filled, which a leaked hold or reservation prevents.
    #[track_caller]
    pub fn assert_nothing_leaked(&self) {
        self.await_pending_bytes(0);
        let (mut user, mut first) = (User::new(self, Driver::Caller, 99), 1 << 20);
        eventually("every slot can be filled", || {
            first += SLOTS;
            let quarters = (first..first + SLOTS).step_by(SLOTS as usize / 4);
            self.clear();
            quarters.into_iter().all(|start| user.store(start..start + SLOTS / 4).is_ok())
                && user.lookup(first..first + SLOTS) == SLOTS as usize
        });
    }
}

pub fn keys(numbers: Range<u32>) -> Vec<Key> {
    numbers.map(|number| payload(number.into(), 32).try_into().unwrap()).collect()
}

/// A lane with a cache and a client. The key numbered `n` goes with the block `n % SLOTS`.
pub struct User {
    pub node: Node,
    pub client: Client,
    pub cache: Cache,
}

impl User {
    pub fn new(daemon: &Daemon, driver: Driver, seed: u64) -> Self {
        Self::at(&daemon.socket, driver, seed)
    }

    pub fn at(socket: &str, driver: Driver, seed: u64) -> Self {
        let geometry = Geometry::plain(4, SLOTS as usize, CHUNK_BYTES / 4);
        Self::with(client(socket, Device::Cpu), &driver.config(), MemoryKind::Host, &geometry, seed)
    }

    pub fn with(client: Client, lane: &LaneConfig, kind: MemoryKind, geometry: &Geometry, seed: u64) -> Self {
        let mut node = Node::with(lane, &small_endpoint());
        Self { cache: Cache::new(&mut node.lane, kind, geometry, seed), node, client }
    }

    pub fn lookup(&self, numbers: Range<u32>) -> usize {
        self.client.lookup(NAMESPACE, &keys(numbers)).unwrap()
    }

    pub fn start_store(&mut self, token: u64, numbers: Range<u32>, options: &spinlane::Options) -> Operation {
        let (keys, ids) = (keys(numbers.clone()), ids(numbers));
        let entries = Entries::new(NAMESPACE, &keys, &ids);
        self.node.lane.store_blocks(token, &self.client, &self.cache.handle, &entries, options).unwrap()
    }

    pub fn start_load(&mut self, token: u64, numbers: Range<u32>, options: &spinlane::Options) -> Operation {
        let (keys, ids) = (keys(numbers.clone()), ids(numbers));
        let entries = Entries::new(NAMESPACE, &keys, &ids);
        self.node.lane.load_blocks(token, &self.client, &self.cache.handle, &entries, options).unwrap()
    }

    pub fn store(&mut self, numbers: Range<u32>) -> Result<Completion, ErrorKind> {
        self.start_store(u64::MAX, numbers, &patient());
        self.outcome(u64::MAX)
    }

    pub fn load(&mut self, numbers: Range<u32>) -> Result<Completion, ErrorKind> {
        self.start_load(u64::MAX, numbers, &patient());
        self.outcome(u64::MAX)
    }

    pub fn outcome(&mut self, token: u64) -> Result<Completion, ErrorKind> {
        let completion = self.node.completion(token);
        completion.status.map(|()| completion)
    }

    /// Checks that exactly these entries, which `writer` stored, have been loaded since the last check.
    #[track_caller]
    pub fn expect(&mut self, writer: &Self, numbers: Range<u32>) {
        self.cache.expect(&writer.cache.image, &Selection::new(ids(numbers.clone()), ids(numbers)));
    }

    /// Returns once the daemon has answered all that the client has asked, without driving the lane.
    pub fn await_answers(&self) {
        let mut node = Node::open(Driver::Caller);
        let cache = Cache::new(&mut node.lane, MemoryKind::Host, &Geometry::plain(1, 1, 1), 0);
        let keys = keys(0..1);
        let entries = Entries::new("nothing", &keys, &[0]);
        let missed = node.lane.load_blocks_blocking(&self.client, &cache.handle, &entries, &patient());
        assert_eq!(missed.unwrap_err().kind(), ErrorKind::Stale);
    }

    /// Leaves the one operation of a lane without a worker partway through its copy.
    pub fn begin_copy(&mut self) {
        self.await_answers();
        assert!(self.node.lane.poll().unwrap().is_none());
    }

    pub fn await_ready(&self) {
        eventually("the client is ready", || self.client.wait_ready(Some(PATIENCE)).is_ok());
    }
}

fn ids(numbers: Range<u32>) -> Vec<u32> {
    numbers.map(|number| number % SLOTS).collect()
}
