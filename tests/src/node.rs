//! A lane with one endpoint, and ways to wait for its events.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use spinlane::{
    Buffer, Completion, Endpoint, EndpointConfig, EndpointInfo, Engine, ErrorKind, Event, Lane, LaneConfig, Loan, Peer,
    Sender, Ticket,
};

use crate::child::{address_at, distance};
use crate::{Child, Line, Message, PATIENCE, arm_watchdog, assert_payload, patient, payload};

/// The pool of a [`small_endpoint`].
pub const POOL_BYTES: usize = 1 << 20;
/// How much of that pool one peer may hold.
pub const QUOTA_BYTES: usize = POOL_BYTES / 4;

/// An endpoint that is quick to open and to fill.
pub fn small_endpoint() -> EndpointConfig {
    EndpointConfig::new().pool_bytes(POOL_BYTES)
}

/// Who drives a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    /// The thread that calls it.
    Caller,
    /// A pinned worker.
    Worker,
}

impl Driver {
    /// Every driver.
    pub const BOTH: [Self; 2] = [Self::Caller, Self::Worker];

    /// A lane that is driven so, with the defaults otherwise.
    pub fn config(self) -> LaneConfig {
        match self {
            Self::Caller => LaneConfig::new(),
            Self::Worker => LaneConfig::new().worker(),
        }
    }
}

/// What a connected child runs, given its node, its peer, the line to its parent and its arguments.
pub type PeerBody<A> = fn(&mut Node, Peer, &mut Line, A);

/// One side of a test. Whatever waits here drives the lane, keeps the events that it was not
/// waiting for, and fails the test after [`PATIENCE`].
#[derive(Debug)]
pub struct Node {
    /// The lane, of an engine of its own.
    pub lane: Lane,
    /// The lane's endpoint.
    pub endpoint: Endpoint,
    /// Where the endpoint listens.
    pub address: String,
    /// Events that came while waiting for something else.
    pub unread: VecDeque<Event>,
}

impl Node {
    /// A node with a [`small_endpoint`].
    #[track_caller]
    pub fn open(driver: Driver) -> Self {
        Self::with(&driver.config(), &small_endpoint())
    }

    /// A node with these settings.
    #[track_caller]
    pub fn with(lane: &LaneConfig, endpoint: &EndpointConfig) -> Self {
        arm_watchdog();
        let mut lane = Engine::new().expect("start an engine").lane(lane).expect("make a lane");
        let endpoint = lane.open(endpoint).expect("open an endpoint");
        let address = lane.endpoint_info(endpoint).expect("describe the endpoint").address;
        Self { lane, endpoint, address, unread: VecDeque::new() }
    }

    /// The endpoint's settings and levels.
    #[track_caller]
    pub fn info(&self) -> EndpointInfo {
        self.lane.endpoint_info(self.endpoint).expect("describe the endpoint")
    }

    /// Connects to `address`.
    #[track_caller]
    pub fn connect(&mut self, address: &str) -> Peer {
        self.lane.connect_blocking(self.endpoint, address, &patient()).expect("connect")
    }

    /// Spawns a child that opens a node, connects to this one and runs `body`.
    #[track_caller]
    pub fn spawn_peer<A: Message>(&mut self, driver: Driver, arguments: A, body: PeerBody<A>) -> (Peer, Child) {
        let invitation = (driver, self.address.clone(), distance(body as *const ()), arguments);
        let child = Child::spawn(invitation, |parent, (driver, address, body, arguments)| {
            // SAFETY: the parent runs this same binary, and measured the distance to such a body.
            let body: PeerBody<A> = unsafe { std::mem::transmute(address_at(body)) };
            let mut node = Self::open(driver);
            let peer = node.connect(&address);
            body(&mut node, peer, parent, arguments);
        });
        (self.accept(), child)
    }

    /// Returns once the lane has started every operation submitted so far, which a worker does in
    /// its own time. It needs a free slot.
    #[track_caller]
    pub fn catch_up(&mut self) {
        let nobody = Peer::from_raw(u64::MAX).expect("a handle that is not zero");
        let error = self.lane.recv_blocking(nobody, &mut [], &patient()).expect_err("nobody can send");
        assert_eq!(error.kind(), ErrorKind::PeerGone);
    }

    /// Takes the first event that `is_wanted`.
    #[track_caller]
    pub fn event(&mut self, is_wanted: impl Fn(&Event) -> bool) -> Event {
        if let Some(position) = self.unread.iter().position(&is_wanted) {
            return self.unread.remove(position).expect("the event was just found");
        }
        loop {
            match self.lane.wait(Some(PATIENCE)).expect("wait for an event") {
                Some(event) if is_wanted(&event) => return event,
                Some(event) => self.unread.push_back(event),
                None => panic!("the event never came; these did: {:?}", self.unread),
            }
        }
    }

    /// The next peer to join.
    #[track_caller]
    pub fn accept(&mut self) -> Peer {
        match self.event(|event| matches!(event, Event::PeerJoined { .. })) {
            Event::PeerJoined { peer, .. } => peer,
            _ => unreachable!(),
        }
    }

    /// Why `peer` left.
    #[track_caller]
    pub fn departure(&mut self, peer: Peer) -> ErrorKind {
        match self.event(|event| matches!(event, Event::PeerLeft { peer: left, .. } if *left == peer)) {
            Event::PeerLeft { reason, .. } => reason,
            _ => unreachable!(),
        }
    }

    /// Why the next process to be turned away was.
    #[track_caller]
    pub fn refusal(&mut self) -> ErrorKind {
        match self.event(|event| matches!(event, Event::PeerRefused { .. })) {
            Event::PeerRefused { reason, .. } => reason,
            _ => unreachable!(),
        }
    }

    /// The next completion, whatever its token.
    #[track_caller]
    pub fn next_completion(&mut self) -> Completion {
        match self.event(|event| matches!(event, Event::Completed(_))) {
            Event::Completed(completion) => completion,
            _ => unreachable!(),
        }
    }

    /// The completion that has `token`.
    #[track_caller]
    pub fn completion(&mut self, token: u64) -> Completion {
        match self.event(|event| matches!(event, Event::Completed(completion) if completion.token == token)) {
            Event::Completed(completion) => completion,
            _ => unreachable!(),
        }
    }

    /// The completion that has `token`, which must have succeeded.
    #[track_caller]
    pub fn success(&mut self, token: u64) -> Completion {
        let completion = self.completion(token);
        assert_eq!(completion.status, Ok(()), "{completion:?}");
        completion
    }

    /// The buffer of the `held` operation that has `token`.
    #[track_caller]
    pub fn released(&mut self, token: u64) -> Option<Buffer> {
        match self.event(|event| matches!(event, Event::Released { token: released, .. } if *released == token)) {
            Event::Released { buffer, .. } => buffer,
            _ => unreachable!(),
        }
    }

    /// Drives the lane until `is_done`.
    #[track_caller]
    pub fn drive_until(&mut self, what: &str, mut is_done: impl FnMut(&Self) -> bool) {
        let start = Instant::now();
        while !is_done(self) {
            assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}: {:?}", self.lane);
            self.unread.extend(self.lane.wait(Some(Duration::from_micros(200))).expect("wait for an event"));
        }
    }

    /// Drives the lane until exactly this much of its pools is taken.
    #[track_caller]
    pub fn await_credit(&mut self, credit_bytes: usize) {
        self.drive_until(&format!("{credit_bytes} bytes of credit are out"), |node| {
            node.info().credit_bytes == credit_bytes
        });
    }

    /// [`Line::hear`], driving the lane meanwhile.
    #[track_caller]
    pub fn hear<M: Message>(&mut self, line: &mut Line) -> M {
        self.drive_until("the other process speaks", |_| line.has_news());
        line.hear()
    }

    /// [`Child::finish`], driving the lane meanwhile.
    #[track_caller]
    pub fn finish(&mut self, child: Child) {
        self.drive_until("the child ends", |_| child.has_news());
        child.finish();
    }

    /// Sends `payload(seed, len)` with the seed as its tag, and waits until it has arrived.
    #[track_caller]
    pub fn send_payload(&mut self, peer: Peer, seed: u64, len: usize) -> Completion {
        self.lane.send_blocking(peer, &payload(seed, len), seed, &patient()).expect("send")
    }

    /// Receives a message, which must be what `send_payload(_, seed, len)` sends.
    #[track_caller]
    pub fn expect_payload(&mut self, from: impl Into<Sender>, seed: u64, len: usize) -> Completion {
        let mut bytes = vec![0; len];
        let completion = self.lane.recv_blocking(from, &mut bytes, &patient()).expect("receive");
        assert_eq!((completion.tag, completion.len), (seed, len), "the tag and the length");
        assert_payload(&bytes, seed, len);
        completion
    }

    /// The message of a ticket.
    pub fn get(&mut self, ticket: &Ticket) -> Result<Vec<u8>, ErrorKind> {
        let mut bytes = vec![0; ticket.message_len()];
        self.lane.get_blocking(self.endpoint, ticket, &mut bytes, &patient()).map_err(|error| error.kind())?;
        Ok(bytes)
    }
}

/// The message in the host buffer of a receive or a get, which must have succeeded.
#[track_caller]
pub fn received(completion: &Completion) -> &[u8] {
    assert_eq!(completion.status, Ok(()), "{completion:?}");
    &completion.buffer.as_ref().and_then(Buffer::as_slice).expect("a buffer in host memory")[..completion.len]
}

/// A copy of a loan's bytes, wherever they lie.
#[track_caller]
pub fn lent(loan: &Loan) -> Vec<u8> {
    let mut bytes = vec![0; loan.len()];
    loan.read(0, &mut bytes).expect("read the loan");
    bytes
}

/// A node with a small pool that listens at `address`.
pub fn node_at(driver: Driver, address: &str) -> Node {
    Node::with(&driver.config(), &small_endpoint().address(address))
}
