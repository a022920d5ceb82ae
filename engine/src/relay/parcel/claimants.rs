//! Which claimant numbers stand for a peer that may be reading.

use std::sync::atomic::{AtomicU64, Ordering};

/// A peer can claim a parcel before the lane has heard of it, so the control thread inserts it here
/// before it lets the handshake finish. The lane removes it when it takes its parcels back.
pub(crate) struct LiveClaimants(Box<[AtomicU64]>);

// Relaxed throughout: an entry reaches the lane behind the handshake's packet and the peer's claim.
impl LiveClaimants {
    pub(crate) fn new() -> Self {
        Self((0..=u16::MAX / 64).map(|_| AtomicU64::new(0)).collect())
    }

    fn place(&self, claimant: u16) -> (&AtomicU64, u64) {
        (&self.0[usize::from(claimant / 64)], 1 << (claimant % 64))
    }

    pub(crate) fn insert(&self, claimant: u16) {
        let (word, bit) = self.place(claimant);
        word.fetch_or(bit, Ordering::Relaxed);
    }

    pub(crate) fn remove(&self, claimant: u16) {
        let (word, bit) = self.place(claimant);
        word.fetch_and(!bit, Ordering::Relaxed);
    }

    pub(crate) fn contains(&self, claimant: u16) -> bool {
        let (word, bit) = self.place(claimant);
        word.load(Ordering::Relaxed) & bit != 0
    }
}
