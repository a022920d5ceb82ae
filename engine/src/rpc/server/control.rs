//! A server's slow work: it accepts, shakes hands, and watches for deaths that a spinning worker
//! would not see.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};

use super::admission::admit;
use super::census::Census;
use super::door::{Door, Offer};
use super::session::Session;
use super::table::Table;
use crate::error::{Error, ErrorKind, Result};
use crate::net;
use crate::rpc::Backend;
use crate::rpc::socket::{Incoming, Socket};
use crate::rpc::wire::Kind;
use crate::sys::poll::{Interest, Poller, Waker};
use crate::sys::{NEVER, now_ns};

const HANDSHAKE_TIMEOUT_NS: u64 = 10_000_000_000;
/// At the connection limit, how long a caller waits for a seat. A client that reconnects may well
/// arrive before its old connection has been cleared away.
const SEAT_TIMEOUT_NS: u64 = 100_000_000;
const TICK_NS: u64 = 10_000_000;
/// Past this many unfinished handshakes, the oldest is dropped.
const MAX_CALLERS: usize = 256;
const ACCEPTS_PER_TURN: usize = 64;
/// The poller's key for all but connections, whose keys are their numbers.
const ANYTHING: u64 = 0;

/// A socket in its handshake.
struct Caller {
    socket: Socket,
    door: usize,
    incoming: Incoming,
    deadline_ns: u64,
    seatless_since_ns: Option<u64>,
}

pub(crate) struct Acceptor {
    offer: Offer,
    doors: Vec<net::Acceptor<Door>>,
    poller: Poller,
    callers: VecDeque<Caller>,
    watched: HashMap<u64, Weak<Table>>,
    pub(crate) census: Arc<Census>,
    /// Ends a `wait`.
    pub(crate) waker: Arc<Waker>,
}

impl Acceptor {
    /// Starts to listen, and returns each URL as a client would give it.
    pub(crate) fn new(offer: &Offer) -> Result<(Self, Vec<String>)> {
        let ((doors, urls), poller, waker) = (offer.open_doors()?, Poller::new()?, Arc::new(Waker::new()?));
        poller.add(&*waker, ANYTHING, Interest::IN)?;
        let doors = doors.into_iter().map(|door| net::Acceptor::new(door, ANYTHING)).collect();
        let (callers, watched, census) = Default::default();
        Ok((Self { offer: offer.clone(), doors, poller, callers, watched, census, waker }, urls))
    }

    /// Sleeps until something has happened.
    pub(crate) fn wait(&mut self) {
        let tick_ns = if self.callers.is_empty() { NEVER } else { now_ns() + TICK_NS };
        let deadline_ns = self.doors.iter_mut().map(|door| door.watch(&self.poller)).fold(tick_ns, u64::min);
        for key in self.poller.ready(deadline_ns) {
            self.watched.remove(&key).as_ref().and_then(Weak::upgrade).inspect(|table| table.mark_gone());
        }
        self.waker.clear();
    }

    /// Moves each handshake on, and hands over the connections that are ready.
    pub(crate) fn turn(&mut self, mut assign: impl FnMut(Box<Session>)) {
        self.accept();
        for _ in 0..self.callers.len() {
            let Some(caller) = self.callers.pop_front() else { break };
            match self.advance(caller) {
                Ok(None) => {}
                Ok(Some(session)) => assign(Box::new(session)),
                // Health checks connect and close.
                Err(error) if error.kind() == ErrorKind::PeerGone => {}
                Err(error) => tracing::warn!(%error, "an rpc client was turned away"),
            }
        }
    }

    fn accept(&mut self) {
        for (index, door) in self.doors.iter_mut().enumerate() {
            let (before, deadline_ns) = (self.callers.len(), now_ns() + HANDSHAKE_TIMEOUT_NS);
            for socket in std::iter::from_fn(|| door.accept(&self.poller)).take(ACCEPTS_PER_TURN) {
                if self.poller.add(&socket, ANYTHING, Interest::IN | Interest::ET).is_ok() {
                    let incoming = Incoming::default();
                    self.callers.push_back(Caller {
                        socket,
                        door: index,
                        incoming,
                        deadline_ns,
                        seatless_since_ns: None,
                    });
                }
            }
            // The rest of a crowd waits in the kernel, rather than pushing out those just accepted.
            if self.callers.len() == before + ACCEPTS_PER_TURN && self.callers.len() > MAX_CALLERS / 2 {
                door.pause(&self.poller);
            }
            self.callers.drain(..self.callers.len().saturating_sub(MAX_CALLERS));
        }
    }

    /// Puts the caller back in line unless its handshake has ended.
    fn advance(&mut self, mut caller: Caller) -> Result<Option<Session>> {
        let counted = |error: Error| {
            if error.kind() != ErrorKind::PeerGone {
                self.census.count_refusal();
            }
            error
        };
        let (hello, now_ns) = (caller.socket.hear(&mut caller.incoming, Kind::Hello).map_err(counted)?, now_ns());
        caller.incoming.fds.clear();
        let limit = self.offer.max_connections;
        if self.census.open_connections() >= limit {
            if now_ns - *caller.seatless_since_ns.get_or_insert(now_ns) > SEAT_TIMEOUT_NS {
                return Err(counted(Error::limit(ErrorKind::Full, "the server's max_connections", limit + 1, limit)));
            }
        } else if let Some(hello) = hello {
            self.poller.remove(&caller.socket);
            let session = admit(&self.offer, self.doors[caller.door].listener(), &self.census, caller.socket, &hello)
                .map_err(counted)?;
            return self.watch(&session).map(|()| Some(session));
        } else if now_ns > caller.deadline_ns {
            return Err(counted(Error::fixed(ErrorKind::TimedOut, "it sent no whole hello in 10 s")));
        }
        self.callers.push_back(caller);
        Ok(None)
    }

    fn watch(&mut self, session: &Session) -> Result<()> {
        let signs_of_death = match session.table.backend {
            Backend::Tcp => return Ok(()),
            Backend::Rdma => Interest::IN | Interest::RDHUP,
            Backend::SharedMemory => Interest::RDHUP,
        };
        self.watched.retain(|_, table| table.strong_count() > 0);
        self.watched.insert(session.table.seat.connection, Arc::downgrade(&session.table));
        self.poller.add(session.socket(), session.table.seat.connection, signs_of_death | Interest::ONESHOT)
    }
}
