//! What a peer over NIXL has been told of our side of its link. Whatever differs from this is sent next.

use spinlane_ring::parcel::ParcelId;

use crate::ops::limits::MAX_OPERATIONS;
use crate::relay::limits::FRAMES;

/// An honest peer watches a parcel for each of its gets and each frame.
const MAX_WATCHES: usize = 2 * MAX_OPERATIONS + FRAMES;

pub(super) struct SentState {
    /// How often our registrations had changed.
    pub(super) ranges_edition: u64,
    pub(super) frames: u64,
    pub(super) frames_consumed: u64,
    pub(super) question_stamp: u64,
    pub(super) answer_stamp: u64,
    pub(super) lease_changes: u64,
    pub(super) lease_counts: Box<[u32; 256]>,
    pub(super) watches: Vec<Watch>,
}

/// A parcel of ours whose descriptor the peer has a copy of.
#[derive(Clone, Copy)]
pub(super) struct Watch {
    pub(super) id: ParcelId,
    pub(super) kind: WatchKind,
    pub(super) is_opened: bool,
    pub(super) written: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WatchKind {
    UntilWhole,
    UntilEnded,
    /// The same, and the peer is reading it, which over TCP needs this lane to be polled.
    Reading,
}

impl SentState {
    pub(super) fn new() -> Self {
        Self {
            ranges_edition: 0,
            frames: 0,
            frames_consumed: 0,
            question_stamp: 0,
            answer_stamp: 0,
            lease_changes: 0,
            lease_counts: Box::new([0; 256]),
            watches: Vec::with_capacity(FRAMES),
        }
    }

    /// Keeps the peer informed of a parcel. None if it has asked for more than an honest peer would.
    pub(super) fn watch(&mut self, id: ParcelId, kind: WatchKind) -> Option<()> {
        // Only a claim is likely to find one there, and a second watch does no harm.
        let known =
            if kind == WatchKind::Reading { self.watches.iter().position(|watch| watch.id == id) } else { None };
        match known {
            Some(known) => self.watches[known].kind = kind,
            None if self.watches.len() == MAX_WATCHES => return None,
            None => self.watches.push(Watch { id, kind, is_opened: false, written: None }),
        }
        Some(())
    }

    /// The peer knows that this parcel has ended.
    pub(super) fn unwatch(&mut self, id: ParcelId) {
        self.watches.retain(|watch| watch.id != id);
    }

    pub(super) fn is_being_read(&self) -> bool {
        self.watches.iter().any(|watch| watch.kind == WatchKind::Reading)
    }
}
