//! The calls that open endpoints and connect them.

use std::time::Duration;

use crate::api::lane::LaneState;
use crate::api::submit::Draft;
use crate::api::{Event, Lane, Operation, Options};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Span;
use crate::ops::{Action, Endpoint, Path, Peer, Subject};
use crate::relay::limits::MAX_ENDPOINTS;
use crate::relay::{Address, EndpointConfig, EndpointFront, EndpointInfo, ToEndpoint};
use crate::sys::duration_ns;

pub(in crate::api) enum EndpointEntry {
    Vacant,
    Open(Box<EndpointFront>),
    /// The core still has the endpoint, for a loan or a GPU copy.
    Closing,
}

/// Endpoints and peers.
impl Lane {
    /// Allocates an endpoint's pools and starts to listen. This is set-up, and takes milliseconds.
    pub fn open(&mut self, config: &EndpointConfig) -> Result<Endpoint> {
        let state = &mut *self.0;
        state.check_alive()?;
        let vacancy =
            |state: &LaneState| state.endpoints.iter().position(|entry| matches!(entry, EndpointEntry::Vacant));
        if vacancy(state).is_none() && state.endpoints.len() < MAX_ENDPOINTS {
            state.endpoints.push(EndpointEntry::Vacant);
        }
        // The place of a closed endpoint comes back with a notice, which nobody may have read.
        if state.endpoints.iter().any(|entry| matches!(entry, EndpointEntry::Closing)) {
            state.wait_until(100_000_000, |state| vacancy(state).is_some())?;
        }
        let Some(endpoint_index) = vacancy(state) else {
            return Err(Error::limit(ErrorKind::Full, "a lane's limit of endpoints", MAX_ENDPOINTS + 1, MAX_ENDPOINTS));
        };
        let has_nixl =
            state.endpoints.iter().any(|entry| matches!(entry, EndpointEntry::Open(front) if front.has_nixl()));
        let front = EndpointFront::open(endpoint_index as u8, config, &state.core.context, has_nixl)?;
        let endpoint = front.handle;
        state.endpoints[endpoint_index] = EndpointEntry::Open(Box::new(front));
        state.driver.deliver_mail();
        Ok(endpoint)
    }

    /// Fails the endpoint's operations with `Closed` and drops its peers. Its address is free when
    /// this returns, and its memory once its reservations and loans have ended.
    pub fn close(&mut self, endpoint: Endpoint) -> Result<()> {
        let state = &mut *self.0;
        state.check_alive()?;
        state.front(endpoint)?;
        state.slots.addresses.forget_all(endpoint);
        if let EndpointEntry::Open(front) =
            std::mem::replace(&mut state.endpoints[usize::from(endpoint.endpoint_index())], EndpointEntry::Closing)
        {
            front.close(&state.core.context, || state.driver.deliver_mail());
        }
        Ok(())
    }

    /// An endpoint's address, settings and levels. A worker's levels may be a moment old.
    pub fn endpoint_info(&self, endpoint: Endpoint) -> Result<EndpointInfo> {
        self.0.check_alive()?;
        match self.0.endpoints.get(usize::from(endpoint.endpoint_index())) {
            Some(EndpointEntry::Open(front)) if front.handle == endpoint => Ok(front.info()),
            _ => Err(not_open()),
        }
    }

    /// Connects to the endpoint at `address`, waiting until something listens there or the
    /// timeout passes, unless [`wait_for_listener`](Options::wait_for_listener) is off. The completion has the `peer`.
    ///
    /// An endpoint without NIXL does not wait at `auto://`: it fails with `Unavailable` unless an owner on this
    /// host answers.
    pub fn connect(&mut self, token: u64, endpoint: Endpoint, address: &str, options: &Options) -> Result<Operation> {
        let draft = self.0.draft_connect(endpoint, address, options)?;
        Ok(self.0.submit(token, draft))
    }

    /// [`connect`](Self::connect), returning the peer.
    pub fn connect_blocking(&mut self, endpoint: Endpoint, address: &str, options: &Options) -> Result<Peer> {
        let connected = self.0.run(options, |state, options| state.draft_connect(endpoint, address, options));
        connected?.peer.ok_or(ErrorKind::PeerGone.into())
    }

    /// A handle for whoever listens at `address`, to [`pull`](Self::pull) from, [`renew`](Self::renew) with and
    /// [`release_lease`](Self::release_lease) to. It returns at once, and the same address gives the same handle.
    ///
    /// The first operation connects, later ones share that connection, and the next one after its end connects
    /// again. If nothing listens, they fail at once with `Unreachable`. An [`offer_timeout`](Options::offer_timeout)
    /// counts from when there is a connection. Events and completions name the connection, by a handle of its own.
    /// A send or a receive with the address's handle fails with `InvalidArgument`.
    ///
    /// An endpoint keeps 4,096 addresses. For one more it forgets the one that has been unused for longest,
    /// among those with no connection and no operation, or fails with `Full` if there is none. Operations with
    /// a forgotten handle fail with `PeerGone`, so call this for each request: it is one look-up in a hash table.
    pub fn peer_at(&mut self, endpoint: Endpoint, address: &str) -> Result<Peer> {
        let state = &mut *self.0;
        state.check_alive()?;
        let (front, address) = (state.front(endpoint)?, address.parse::<Address>()?);
        if !address.allows_shm() {
            front.nixl()?;
        }
        let (peer, is_new) = state.slots.addresses.find_or_add(endpoint, &address)?;
        if is_new {
            state.core.context.inbox.mailbox_of(endpoint).post(ToEndpoint::AddAddress(peer, Box::new(address)));
            state.driver.deliver_mail();
        }
        Ok(peer)
    }

    /// Takes the endpoint's next [`Event::PeerJoined`] out of the queue, and returns its peer.
    pub fn accept_blocking(&mut self, endpoint: Endpoint, timeout: Option<Duration>) -> Result<Peer> {
        let state = &mut *self.0;
        state.check_alive()?;
        state.front(endpoint)?;
        let joined = |event: &Event| match *event {
            Event::PeerJoined { endpoint: at, peer } if at == endpoint => Some(peer),
            _ => None,
        };
        let find = |state: &LaneState| state.backlog.iter().position(|event| joined(event).is_some());
        if find(state).is_none() {
            state.wait_until(duration_ns(timeout), |state| state.backlog.back().and_then(joined).is_some())?;
        }
        let event = find(state).and_then(|position| state.backlog.remove(position));
        event.as_ref().and_then(joined).ok_or_else(|| Error::fixed(ErrorKind::TimedOut, "no peer connected in time"))
    }

    /// Ends a connection and takes back all that the peer holds, which frees the credit of a peer
    /// that is stuck. Its reads in progress fail. A peer that has left already is ignored.
    ///
    /// With a handle from [`peer_at`](Self::peer_at), it ends that address's connection or dial, and fails its
    /// operations with `Closed`. The next operation connects again.
    pub fn disconnect(&mut self, peer: Peer) -> Result<()> {
        let state = &mut *self.0;
        state.check_alive()?;
        if let Some(EndpointEntry::Open(front)) = state.endpoints.get(usize::from(peer.endpoint_index())) {
            if peer.address_index().is_some() {
                let message = ToEndpoint::DisconnectAddress { peer, next_generation: state.slots.next_generation() };
                state.core.context.inbox.mailbox_of(front.handle).post(message);
            } else {
                front.disconnect(peer);
            }
        }
        state.driver.deliver_mail();
        Ok(())
    }
}

impl LaneState {
    #[inline]
    pub(super) fn front(&mut self, endpoint: Endpoint) -> Result<&mut EndpointFront> {
        self.front_at(endpoint.endpoint_index()).filter(|front| front.handle == endpoint).ok_or_else(not_open)
    }

    #[inline]
    pub(in crate::api) fn front_at(&mut self, endpoint_index: u8) -> Option<&mut EndpointFront> {
        match self.endpoints.get_mut(usize::from(endpoint_index))? {
            EndpointEntry::Open(front) => Some(front),
            _ => None,
        }
    }

    pub(super) fn draft_connect(&mut self, endpoint: Endpoint, address: &str, options: &Options) -> Result<Draft> {
        let draft = self.draft(Action::Connect(endpoint), Span::default(), options)?;
        let (front, address) = (self.front(endpoint)?, address.parse::<Address>()?);
        if !address.allows_shm() {
            front.nixl()?;
        } else if !address.is_on_network() && options.path == Some(Path::Nixl) {
            return Err(Error::new(ErrorKind::PathUnavailable, format!("NIXL cannot reach {address}")));
        }
        let subject = if options.waits_for_listener { Subject::Address } else { Subject::Listener };
        self.arguments(&draft).subject = subject(address.as_str().bytes().collect());
        Ok(draft)
    }
}

pub(super) fn not_open() -> Error {
    Error::fixed(ErrorKind::Closed, "the endpoint has been closed, or belongs to another lane")
}
