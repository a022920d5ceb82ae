//! The work of a server's accepting thread: it accepts, shakes hands, and watches for deaths that a
//! spinning worker would not see.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};

use super::admission::{ReserveWorker, admit};
use super::connection::ServerConnection;
use super::counters::ServerCounters;
use super::listener::{Listener, ServerSettings};
use super::slots::ConnectionShared;
use crate::error::{Error, ErrorKind, Result};
use crate::net::Acceptor;
use crate::rpc::Backend;
use crate::rpc::socket::{HandshakeSocket, PartialGreeting};
use crate::rpc::wire::MessageKind;
use crate::sys::poll::{Interest, Poller, Waker};
use crate::sys::{NEVER, now_ns};

const HANDSHAKE_TIMEOUT_NS: u64 = 10_000_000_000;
/// At the connection limit, how long a client waits for a permit. One that reconnects may well
/// arrive before its old connection has been cleared away.
const PERMIT_TIMEOUT_NS: u64 = 100_000_000;
/// How often unfinished handshakes are checked against those times.
const TICK_NS: u64 = 10_000_000;
/// Past this many unfinished handshakes, the oldest is dropped.
const MAX_HANDSHAKES: usize = 256;
const ACCEPTS_PER_TURN: usize = 64;
/// The poller's key for the waker, the listeners and the handshakes, all of which every turn visits.
/// A connection's key is its number, which is never 0.
const TURN_KEY: u64 = 0;

/// An accepted socket that has had no answer yet.
struct PendingHandshake {
    socket: HandshakeSocket,
    listener_index: usize,
    hello: PartialGreeting,
    deadline_ns: u64,
    waits_for_permit_since_ns: Option<u64>,
}

pub(super) struct ServerControl {
    settings: ServerSettings,
    listeners: Vec<Acceptor<Listener>>,
    poller: Poller,
    handshakes: VecDeque<PendingHandshake>,
    /// The connections whose sockets are in the poller, by their numbers.
    watched: HashMap<u64, Weak<ConnectionShared>>,
    pub(super) counters: Arc<ServerCounters>,
    /// It ends a `wait`.
    pub(super) waker: Arc<Waker>,
}

impl ServerControl {
    /// Starts to listen, and returns each URL as a client would give it.
    pub(super) fn new(settings: &ServerSettings) -> Result<(Self, Vec<String>)> {
        let ((listeners, urls), poller, waker) = (settings.listen()?, Poller::new()?, Arc::new(Waker::new()?));
        poller.add(&*waker, TURN_KEY, Interest::IN)?;
        let listeners = listeners.into_iter().map(|listener| Acceptor::new(listener, TURN_KEY)).collect();
        let (handshakes, watched, counters) = Default::default();
        Ok((Self { settings: settings.clone(), listeners, poller, handshakes, watched, counters, waker }, urls))
    }

    /// Sleeps until something has happened.
    pub(super) fn wait(&mut self) {
        let tick_ns = if self.handshakes.is_empty() { NEVER } else { now_ns() + TICK_NS };
        let deadline_ns =
            self.listeners.iter_mut().map(|listener| listener.watch(&self.poller)).fold(tick_ns, u64::min);
        for key in self.poller.ready(deadline_ns) {
            if let Some(connection) = self.watched.remove(&key).as_ref().and_then(Weak::upgrade) {
                connection.mark_gone();
            }
        }
        self.waker.clear();
    }

    /// Moves each handshake on, and gives the connections that are ready to their workers.
    pub(super) fn turn(&mut self, reserve_worker: ReserveWorker<'_>) {
        self.accept();
        for _ in 0..self.handshakes.len() {
            let Some(handshake) = self.handshakes.pop_front() else { break };
            match self.advance(handshake, reserve_worker) {
                Ok(()) => {}
                // Health checks connect and close.
                Err(error) if error.kind() == ErrorKind::PeerGone => {}
                Err(error) => {
                    self.counters.count_refusal();
                    tracing::warn!(%error, "an rpc client was turned away");
                }
            }
        }
    }

    fn accept(&mut self) {
        for (listener_index, listener) in self.listeners.iter_mut().enumerate() {
            let (before, deadline_ns) = (self.handshakes.len(), now_ns() + HANDSHAKE_TIMEOUT_NS);
            for socket in std::iter::from_fn(|| listener.accept(&self.poller)).take(ACCEPTS_PER_TURN) {
                if self.poller.add(&socket, TURN_KEY, Interest::IN | Interest::ET).is_ok() {
                    self.handshakes.push_back(PendingHandshake {
                        socket,
                        listener_index,
                        hello: PartialGreeting::default(),
                        deadline_ns,
                        waits_for_permit_since_ns: None,
                    });
                }
            }
            // The rest of a burst waits in the kernel, rather than pushing out those just accepted.
            if self.handshakes.len() == before + ACCEPTS_PER_TURN && self.handshakes.len() > MAX_HANDSHAKES / 2 {
                listener.pause(&self.poller);
            }
            self.handshakes.drain(..self.handshakes.len().saturating_sub(MAX_HANDSHAKES));
        }
    }

    /// Puts the handshake back in line unless it has ended.
    fn advance(&mut self, mut handshake: PendingHandshake, reserve_worker: ReserveWorker<'_>) -> Result<()> {
        let hello = handshake.socket.receive_greeting(&mut handshake.hello, MessageKind::Hello)?;
        // A hello has no use for descriptors, and a client must not be able to fill our table with them.
        handshake.hello.fds.clear();
        let (limit, now_ns) = (self.settings.max_connections, now_ns());
        if self.counters.open_connections() >= limit {
            if now_ns - *handshake.waits_for_permit_since_ns.get_or_insert(now_ns) > PERMIT_TIMEOUT_NS {
                return Err(Error::limit(ErrorKind::Full, "the server's max_connections", limit + 1, limit));
            }
        } else if let Some(hello) = hello {
            self.poller.remove(&handshake.socket);
            let listener = self.listeners[handshake.listener_index].listener();
            let (connection, worker) =
                admit(&self.settings, listener, &self.counters, handshake.socket, &hello, reserve_worker)?;
            return self.watch_for_death(&connection).map(|()| worker.give(Box::new(connection)));
        } else if now_ns > handshake.deadline_ns {
            return Err(Error::fixed(ErrorKind::TimedOut, "it sent no whole hello in 10 s"));
        }
        self.handshakes.push_back(handshake);
        Ok(())
    }

    /// A worker that spins on shared memory or a queue pair never reads the socket, which alone shows a death.
    fn watch_for_death(&mut self, connection: &ServerConnection) -> Result<()> {
        let shared = connection.shared();
        let signs_of_death = match shared.backend {
            Backend::Tcp => return Ok(()),
            Backend::Rdma => Interest::IN | Interest::RDHUP,
            Backend::SharedMemory => Interest::RDHUP,
        };
        self.watched.retain(|_, watched| watched.strong_count() > 0);
        self.watched.insert(shared.permit.number, Arc::downgrade(shared));
        self.poller.add(connection.socket(), shared.permit.number, signs_of_death | Interest::ONESHOT)
    }
}
