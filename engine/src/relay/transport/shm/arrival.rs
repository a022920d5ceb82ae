//! A link that the control thread has accepted, on its way to a lane that may not be polled for a long time.

use std::sync::{Mutex, MutexGuard, PoisonError};

use spinlane_ring::returns::Return;

use crate::error::ErrorKind;
use crate::relay::link::Link;

/// The lane's mail owns it. If the peer leaves first, the control thread takes the link back, since
/// the link keeps the peer's pools mapped.
pub(crate) struct PendingArrival(Mutex<Option<AcceptedPeer>>);

pub(crate) enum AcceptedPeer {
    Connected(Box<Link>),
    Departed(DepartedPeer),
}

/// What still counts of a peer that came and went unseen. The lane has sent it nothing, but it may have read tickets.
pub(crate) struct DepartedPeer {
    pub(crate) claimant: u16,
    pub(crate) returns: Vec<Return>,
    pub(crate) reason: ErrorKind,
}

impl PendingArrival {
    pub(super) fn new(link: Box<Link>) -> Self {
        Self(Mutex::new(Some(AcceptedPeer::Connected(link))))
    }

    fn lock(&self) -> MutexGuard<'_, Option<AcceptedPeer>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For the lane, which gets it once.
    pub(crate) fn take(&self) -> Option<AcceptedPeer> {
        self.lock().take()
    }

    /// Returns the link, unless the lane has it. `slots` is the size of our table of parcels.
    pub(super) fn take_back(&self, reason: ErrorKind, slots: usize) -> Option<Box<Link>> {
        let mut arrival = self.lock();
        let Some(AcceptedPeer::Connected(mut link)) = arrival.take() else { return None };
        link.rings.announce_detached();
        // A put is returned once, and a peer that only closed its socket could write for ever.
        let returns = std::iter::from_fn(|| link.rings.returns_in.pop()).take(slots).collect();
        *arrival = Some(AcceptedPeer::Departed(DepartedPeer { claimant: link.claimant, returns, reason }));
        Some(link)
    }
}
