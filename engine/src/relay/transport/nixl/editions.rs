//! How an endpoint and a peer agree that no read uses memory which one of them has unregistered.
//!
//! Over TCP a read of unmapped memory would crash its owner, and over RDMA it would break the connection. So
//! the owner starts a new *edition* of its ranges, and announces it until each peer has confirmed it. A peer
//! that hears of it posts no read, confirms once those in flight are over, and reads on over each link once that
//! has the new ranges. Whichever thread polls the agent does this, so the peer's lane need not be polled.

use crate::relay::wire::features::Features;
use crate::relay::wire::metadata::{Metadata, Secret};
use crate::relay::wire::record::{Record, unnumbered};

/// What we know of one peer's editions, and it of ours.
#[derive(Default)]
pub(super) struct RemoteEditions {
    secret: Secret,
    /// The first release ignores announcements.
    pub(super) can_confirm: bool,
    /// The last of our editions that it has confirmed, or that it had no connection to hear of.
    pub(super) confirmed: u32,
    /// The last of its editions that it has announced.
    announced: u32,
    owes_confirmation: bool,
    /// Ours, over all links to it.
    pub(super) reads_in_flight: usize,
}

impl RemoteEditions {
    pub(super) fn introduce(&mut self, metadata: &Metadata) {
        (self.secret, self.can_confirm) = (metadata.secret, metadata.features.has(Features::EDITIONS));
    }

    /// The notification that tells it of our edition.
    pub(super) fn announcement(&self, own: &Metadata) -> Vec<u8> {
        let record = Record::NewEdition { secret: self.secret, edition: own.ranges.edition() };
        unnumbered(own.profile.incarnation, Some(record))
    }

    pub(super) fn on_announced(&mut self, edition: u32) {
        (self.announced, self.owes_confirmation) = (self.announced.max(edition), true);
    }

    /// Whether a link that has this edition of its ranges may post a read.
    #[inline]
    pub(super) fn allows_read(&self, edition: u32) -> bool {
        !self.owes_confirmation && edition >= self.announced
    }

    pub(super) fn owes_confirmation(&self) -> bool {
        self.owes_confirmation
    }

    /// The notification that confirms its edition, if that is owed and no read is in flight.
    pub(super) fn take_confirmation(&mut self, own: &Metadata) -> Option<Vec<u8>> {
        let record = Record::EditionInUse { secret: self.secret, edition: self.announced };
        let is_due = self.reads_in_flight == 0 && std::mem::take(&mut self.owes_confirmation);
        is_due.then(|| unnumbered(own.profile.incarnation, Some(record)))
    }
}
