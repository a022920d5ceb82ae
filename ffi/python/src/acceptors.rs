//! Matching peers that have joined with calls of `accept`, which the engine has no operation for.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use spinlane::{Endpoint, Peer};

#[derive(Default)]
pub(crate) struct Acceptors {
    /// Every connected peer, whichever side has connected.
    connected: BTreeMap<Peer, Endpoint>,
    /// Those of them that have joined, and that nobody has accepted yet.
    joined: VecDeque<(Endpoint, Peer)>,
    waiting: VecDeque<(Endpoint, usize, Option<Instant>)>,
}

impl Acceptors {
    pub(crate) fn endpoint_of(&self, peer: Peer) -> Option<Endpoint> {
        self.connected.get(&peer).copied()
    }

    /// Takes a peer, or else queues the token.
    pub(crate) fn accept(&mut self, endpoint: Endpoint, token: usize, deadline: Option<Instant>) -> Option<Peer> {
        let position = self.joined.iter().position(|&(at, _)| at == endpoint);
        if position.is_none() {
            self.waiting.push_back((endpoint, token, deadline));
        }
        Some(self.joined.remove(position?)?.1)
    }

    pub(crate) fn on_connected(&mut self, endpoint: Endpoint, peer: Peer) {
        self.connected.insert(peer, endpoint);
    }

    /// Takes a token, or else queues the peer.
    pub(crate) fn on_joined(&mut self, endpoint: Endpoint, peer: Peer) -> Option<usize> {
        self.on_connected(endpoint, peer);
        let token = self.take(|at, _, _| at == endpoint);
        if token.is_none() {
            self.joined.push_back((endpoint, peer));
        }
        token
    }

    /// The same for a peer whose `accept` was abandoned. It is first in line, unless it has left.
    pub(crate) fn give_back(&mut self, endpoint: Endpoint, peer: Peer) -> Option<usize> {
        self.endpoint_of(peer)?;
        let token = self.take(|at, _, _| at == endpoint);
        if token.is_none() {
            self.joined.push_front((endpoint, peer));
        }
        token
    }

    /// Undoes `give_back`, and says whether no other call had the peer meanwhile.
    pub(crate) fn reclaim(&mut self, peer: Peer) -> bool {
        let position = self.joined.iter().position(|&(_, other)| other == peer);
        position.and_then(|position| self.joined.remove(position)).is_some()
    }

    pub(crate) fn on_left(&mut self, peer: Peer) {
        self.connected.remove(&peer);
        self.reclaim(peer);
    }

    pub(crate) fn forget_endpoint(&mut self, endpoint: Endpoint) {
        self.connected.retain(|_, at| *at != endpoint);
        self.joined.retain(|&(at, _)| at != endpoint);
    }

    /// Removes the first waiting call that is wanted, and returns its token.
    pub(crate) fn take(&mut self, is_wanted: impl Fn(Endpoint, usize, Option<Instant>) -> bool) -> Option<usize> {
        let position =
            self.waiting.iter().position(|&(endpoint, token, deadline)| is_wanted(endpoint, token, deadline))?;
        Some(self.waiting.remove(position)?.1)
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        // Every call on the lane asks, and nearly always nobody waits.
        self.waiting.front()?;
        self.waiting.iter().filter_map(|&(.., deadline)| deadline).min()
    }
}
