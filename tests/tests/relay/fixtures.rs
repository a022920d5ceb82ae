//! Peers and checks that several topics use.

use std::path::PathBuf;

use spinlane::{Buffer, Device, ErrorKind, Event, Loan, Operation, Options, Peer, Ticket};
use spinlane_tests::*;

/// The largest message that travels inline.
pub const INLINE_BYTES: usize = 192;
/// A message that has to stream, for longer than any one pass copies.
pub const STREAM_BYTES: usize = 3 * POOL_BYTES + 5;
/// One length for each way through the channel: inline, whole in the pool, and streaming.
pub const WAYS: [usize; 3] = [64, 20_000, QUOTA_BYTES + 1000];
/// No time-out.
pub const FOREVER: Options = Options::new();

/// Lengths on both sides of every boundary, up to `limit`.
pub fn boundary_lengths(limit: usize) -> Vec<usize> {
    let boundaries = [1, 8, INLINE_BYTES, 256, 4 << 10, 8 << 10, 64 << 10, QUOTA_BYTES, 2 * QUOTA_BYTES, POOL_BYTES];
    let around = boundaries.into_iter().flat_map(|len| [len - 1, len, len + 1]);
    around.chain([STREAM_BYTES]).filter(|&len| len <= limit).collect()
}

/// A node, and a connected child with the same driver that runs `body`.
#[track_caller]
pub fn pair<A: Message>(driver: Driver, arguments: A, body: PeerBody<A>) -> (Node, Peer, Child) {
    let mut node = Node::open(driver);
    let (peer, child) = node.spawn_peer(driver, arguments, body);
    (node, peer, child)
}

/// A node whose child has connected and does nothing more.
#[track_caller]
pub fn pair_with_idler(driver: Driver) -> (Node, Peer, Child) {
    pair(driver, (), idle)
}

pub fn idle(_: &mut Node, _: Peer, parent: &mut Line, (): ()) {
    parent.hear()
}

/// Sends every message back, until the peer leaves.
pub fn echo(node: &mut Node, peer: Peer, _: &mut Line, (): ()) {
    let mut bytes = vec![0; STREAM_BYTES];
    let error = loop {
        let message = node.lane.recv_blocking(peer, &mut bytes, &FOREVER);
        let reply = message.and_then(|got| node.lane.send_blocking(peer, &bytes[..got.len], got.tag, &FOREVER));
        if let Err(error) = reply {
            break error;
        }
    };
    assert!(matches!(error.kind(), ErrorKind::PeerGone | ErrorKind::Aborted), "{error}");
}

/// Checks each way through the channel, in both directions, with a peer that runs [`echo`].
#[track_caller]
pub fn assert_echoes(node: &mut Node, peer: Peer, seed: u64) {
    for len in WAYS {
        node.send_payload(peer, seed, len);
        node.expect_payload(peer, seed, len);
    }
}

/// Connects a new [`echo`] and checks it, which shows that the node is in working order.
#[track_caller]
pub fn assert_serves_newcomer(node: &mut Node) {
    node.unread.clear();
    let (peer, _child) = node.spawn_peer(Driver::Caller, (), echo);
    assert_echoes(node, peer, 99);
}

/// A child that gets the tickets which it is handed.
pub struct Reader(pub Child);

impl Reader {
    pub fn spawn(driver: Driver) -> Self {
        Self(Child::spawn(driver, |parent, driver| {
            let mut node = Node::open(driver);
            loop {
                let (ticket, seed): (Ticket, u64) = parent.hear();
                parent.tell(node.get(&ticket).map(|bytes| assert_payload(&bytes, seed, ticket.message_len())));
            }
        }))
    }

    /// How the get ends. If it succeeds, its bytes are the payload of `seed`.
    #[track_caller]
    pub fn get(&mut self, owner: &mut Node, ticket: Ticket, seed: u64) -> Result<(), ErrorKind> {
        self.0.tell((ticket, seed));
        owner.hear(&mut self.0)
    }
}

/// Puts a payload, with its seed as the token.
#[track_caller]
pub fn put(node: &mut Node, seed: u64, len: usize, options: &Options) -> (Operation, Ticket) {
    node.lane.put(seed, node.endpoint, payload(seed, len).into(), options).unwrap()
}

/// Sends a payload, with its seed as the token and the tag.
#[track_caller]
pub fn send(node: &mut Node, peer: Peer, seed: u64, len: usize, options: &Options) -> Operation {
    node.lane.send(seed, peer, payload(seed, len).into(), seed, options).unwrap()
}

pub fn blank(len: usize) -> Buffer {
    vec![0; len].into()
}

/// A payload in the node's pool.
#[track_caller]
pub fn reserved(node: &mut Node, seed: u64, len: usize) -> Buffer {
    let mut buffer = node.lane.reserve_blocking(node.endpoint, Device::Cpu, len, &patient()).unwrap();
    buffer.as_mut_slice().unwrap().copy_from_slice(&payload(seed, len));
    buffer
}

/// A payload in a region of its own.
#[track_caller]
pub fn shareable(seed: u64, len: usize) -> Buffer {
    let mut buffer = Buffer::shareable(Device::Cpu, len).unwrap();
    buffer.write(0, &payload(seed, len)).unwrap();
    buffer
}

#[track_caller]
pub fn borrow(node: &mut Node, peer: Peer) -> Loan {
    node.lane.borrow_blocking(peer, &patient()).unwrap().loan.unwrap()
}

#[track_caller]
pub fn borrow_ticket(node: &mut Node, ticket: &Ticket) -> Loan {
    node.lane.borrow_ticket_blocking(node.endpoint, ticket, &patient()).unwrap().loan.unwrap()
}

/// Checks that all credit has come back, and in one piece.
#[track_caller]
pub fn assert_pool_is_free(node: &mut Node) {
    node.await_credit(0);
    let info = node.info();
    assert_eq!(info.quarantined_bytes, 0);
    drop(node.lane.reserve_blocking(node.endpoint, Device::Cpu, info.pool_bytes, &patient()).unwrap());
    node.await_credit(0);
}

/// Checks that no operation has an event waiting.
#[track_caller]
pub fn assert_no_completion(node: &mut Node) {
    node.catch_up();
    while let Some(event) = node.lane.poll().unwrap() {
        node.unread.push_back(event);
    }
    let unexpected = node.unread.iter().find(|event| matches!(event, Event::Completed(_) | Event::Released { .. }));
    assert!(unexpected.is_none(), "{unexpected:?}");
}

/// A directory with a space in its name, which is removed when dropped.
pub struct Scratch(pub tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        // Not `TMPDIR`, which may be too long for a socket's address.
        Self(tempfile::Builder::new().prefix("spinlane test ").tempdir_in("/tmp").unwrap())
    }

    /// The path of a socket file in it, and that file's address.
    pub fn socket(&self) -> (PathBuf, String) {
        let path = self.0.path().join("a socket");
        let address = format!("shm://{}", path.display());
        (path, address)
    }
}

/// Lets a child have more than the customary 1,024 descriptors.
pub fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

/// A user who owns nothing.
pub const NOBODY: u32 = 65534;
