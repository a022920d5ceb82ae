//! Slow-path messages to an endpoint's core, from the lane's caller and from the control threads.

use std::sync::Arc;

use super::link::Link;
use super::transport::shm::arrival::PendingArrival;
use super::transport::shm::link::RegionState;
use super::wire::address::Address;
use super::wire::ranges::RegisteredRanges;
use crate::error::{Error, ErrorKind};
use crate::memory::Span;
use crate::ops::{Endpoint, Peer};
use crate::threads::Mailbox;

/// Why a connection is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DialPurpose {
    /// For this operation.
    Connect { op: u16, generation: u64, waits_for_listener: bool },
    /// For tickets of this incarnation, which listens already or never will.
    Get { owner: u64 },
    /// For the operations that wait at an address's handle. The endpoint's dials are numbered.
    Address { index: u16, number: u64 },
}

impl DialPurpose {
    /// Whether another try follows one that has failed for this reason.
    pub(crate) fn redials_after(self, reason: ErrorKind) -> bool {
        matches!(self, Self::Connect { waits_for_listener: true, .. })
            && matches!(reason, ErrorKind::PeerGone | ErrorKind::Unreachable)
    }
}

pub(crate) enum ToEndpoint {
    /// The endpoint's core waits in the relay's inbox.
    Open,
    /// A handshake has ended well. There is no purpose if the peer connected to us.
    Linked(Box<Link>, Option<DialPurpose>),
    /// The same for a peer on this host that connected to us.
    Accepted(Arc<PendingArrival>),
    DialFailed(DialPurpose, Error),
    /// One try failed, and another follows.
    StillDialing(DialPurpose, Error),
    /// The other side has not answered within `SILENCE_NS`. The dial goes on.
    Silent(DialPurpose),
    /// It has answered after all, and the handshake goes on.
    Answered(DialPurpose),
    /// The endpoint that a waiting connect had found on this host is gone. Another may listen at its address.
    DialAgain(DialPurpose, Error),
    /// All that the endpoint has registered with NIXL.
    Registered(Arc<RegisteredRanges>),
    /// This memory is to be unregistered. The answer is false if an operation still uses it.
    StopUsing(Span, crossbeam::channel::Sender<bool>),
    /// A process tried to connect and was turned away.
    Refused(ErrorKind),
    /// A handshake failed after the peer was able to claim parcels.
    NeverLinked {
        claimant: u16,
    },
    /// The socket of a link on this host has closed.
    Lost {
        connection: u64,
        reason: ErrorKind,
    },
    /// A peer's region has been mapped, or with no state, freed by its owner.
    Region {
        connection: u64,
        id: u64,
        state: Option<RegionState>,
    },
    Disconnect(Peer),
    /// This handle stands for an address from now on, in place of any that had its index.
    AddAddress(Peer, Box<Address>),
    /// Mail overtakes a worker's commands, so this says which operations were submitted before it.
    DisconnectAddress {
        peer: Peer,
        next_generation: u64,
    },
    Close,
}

/// Posts to one endpoint's core.
#[derive(Clone)]
pub(crate) struct EndpointMailbox {
    pub(crate) endpoint: Endpoint,
    pub(crate) lane: Arc<Mailbox<(Endpoint, ToEndpoint)>>,
}

impl EndpointMailbox {
    pub(crate) fn post(&self, message: ToEndpoint) {
        self.lane.post((self.endpoint, message));
    }
}
