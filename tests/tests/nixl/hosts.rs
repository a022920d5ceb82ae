//! Nodes that talk over TCP as separate hosts would, and a host in another process that does as it is told.

use std::time::Duration;

use spinlane::{Buffer, Device, EndpointConfig, NixlConfig, Peer, Ticket};
use spinlane_tests::network::{DEVICE, Network};
use spinlane_tests::*;

pub const ANY_PORT: &str = "nixl://127.0.0.1:0";
/// Too long to cross in a few passes of a lane.
pub const LONG_BYTES: usize = 64 << 20;
/// Far over anything that a loaded machine delays a heartbeat by.
const LENIENT_MS: u64 = 20_000;

/// Where a node is, and how it behaves there.
#[derive(Clone)]
pub struct Host {
    address: String,
    /// Empty on the loopback device.
    namespace: String,
    peer_timeout_ms: u64,
    threads: usize,
}

impl Host {
    pub fn at(address: &str) -> Self {
        Self { address: address.into(), namespace: String::new(), peer_timeout_ms: LENIENT_MS, threads: 0 }
    }

    pub fn any() -> Self {
        Self::at(ANY_PORT)
    }

    pub fn in_namespace(self, namespace: String) -> Self {
        Self { namespace, ..self }
    }

    /// For a test that waits for silence to be noticed.
    pub fn impatient(self) -> Self {
        Self { peer_timeout_ms: 2000, ..self }
    }

    /// With so many threads for its large reads.
    pub fn reading_with(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// On one host UCX would otherwise copy between the processes, and need nothing of the owner.
    pub fn nixl(&self) -> NixlConfig {
        let device = if self.namespace.is_empty() { "lo" } else { DEVICE };
        let nixl = NixlConfig::new().parameter("UCX_TLS", "tcp").parameter("UCX_NET_DEVICES", device);
        nixl.peer_timeout(Duration::from_millis(self.peer_timeout_ms)).threads(self.threads)
    }

    pub fn endpoint(&self) -> EndpointConfig {
        small_endpoint().address(&self.address).nixl(self.nixl())
    }

    #[track_caller]
    pub fn open(&self, driver: Driver) -> Node {
        Node::with(&driver.config(), &self.endpoint())
    }

    /// Opens the node, in a child that has one thread.
    pub fn settle(&self) -> Node {
        if !self.namespace.is_empty() {
            Network::go_far(&self.namespace);
        }
        self.open(Driver::Caller)
    }
}

impl Message for Host {
    fn encode(&self, out: &mut Vec<u8>) {
        (self.address.clone(), self.namespace.clone(), self.peer_timeout_ms, self.threads).encode(out);
    }

    fn decode(bytes: &mut &[u8]) -> Self {
        let (address, namespace, peer_timeout_ms, threads) = Message::decode(bytes);
        Self { address, namespace, peer_timeout_ms, threads }
    }
}

/// `len` zero bytes that NIXL reads and writes where they lie.
#[track_caller]
pub fn registered(node: &mut Node, len: usize) -> Buffer {
    let buffer = Buffer::shareable(Device::Cpu, len).unwrap();
    node.lane.register_buffer(node.endpoint, &buffer).unwrap();
    buffer
}

/// A long message that is quick to make. It has no zero byte, and no two pages in a row agree.
pub fn long_message() -> Vec<u8> {
    let period: Vec<u8> = payload(1, 100_003).iter().map(|byte| byte | 1).collect();
    let mut bytes = period.repeat(LONG_BYTES.div_ceil(period.len()));
    bytes.truncate(LONG_BYTES);
    bytes
}

/// Drives the lane until the first byte of a long message has landed at `destination`.
#[track_caller]
pub fn await_first_byte(node: &mut Node, destination: *const u8) {
    let start = std::time::Instant::now();
    // SAFETY: the caller's operation has the memory, and this only looks whether NIXL has written it.
    while unsafe { destination.read_volatile() } == 0 {
        assert!(start.elapsed() < PATIENCE, "nothing arrived: {:?}", node.unread);
        node.unread.extend(node.lane.poll().unwrap());
    }
}

/// A process that puts payloads on request, and serves them until it is dropped.
pub struct Owner {
    pub child: Child,
    pub address: String,
}

impl Owner {
    pub fn start(host: Host) -> Self {
        let mut child = Child::spawn(host, |parent, host| {
            let mut node = host.settle();
            parent.tell(node.address.clone());
            loop {
                let (seed, len): (u64, usize) = node.hear(parent);
                let ticket = if len == LONG_BYTES {
                    let mut source = registered(&mut node, len);
                    source.write(0, &long_message()).unwrap();
                    node.lane.publish_ticket(seed, node.endpoint, source, &patient()).unwrap().1
                } else {
                    node.lane.put_blocking(node.endpoint, &payload(seed, len), &patient()).unwrap()
                };
                parent.tell(ticket);
            }
        });
        Self { address: child.hear(), child }
    }

    pub fn put(&mut self, seed: u64, len: usize) -> Ticket {
        self.child.tell((seed, len));
        self.child.hear()
    }

    /// Publishes [`long_message`].
    pub fn put_long(&mut self) -> Ticket {
        self.put(0, LONG_BYTES)
    }

    /// Shows that `reader` gets a new message from it.
    #[track_caller]
    pub fn assert_reachable(&mut self, reader: &mut Node, seed: u64) {
        assert_payload(&reader.get(&self.put(seed, 5000)).unwrap(), seed, 5000);
    }
}

/// A node on a worker that has connected to `node`, with each one's handle of the other.
#[track_caller]
pub fn visitor(node: &mut Node) -> (Node, Peer, Peer) {
    let mut visitor = Host::any().open(Driver::Worker);
    let host = visitor.connect(&node.address);
    (visitor, host, node.accept())
}
