//! How the peers of an endpoint's dormant links say that they have news. It needs the feature `DORMANT_LINKS`, and
//! lies behind the claims, where every peer can write.
//!
//! ```text
//! 0          128                2176
//! | doorbell | a bit for each link |
//! ```
//!
//! The endpoint arms a dormant link's own doorbell once, with [`DORMANT`](super::link_segment::work::DORMANT), and
//! stops polling it. A peer that finds it so sets the link's bit, and wakes the lane only if the doorbell here is armed.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use spinlane_ring::doorbell::{self, ANY_WORK, Doorbell, Ringer};
use spinlane_ring::sync::Padded;

use crate::memory::AtomicLayout;
use crate::relay::limits::MAX_PEERS;

#[repr(C)]
pub(crate) struct ActivityBits {
    pub(crate) doorbell: Padded<Doorbell>,
    words: [AtomicU64; MAX_PEERS / 64],
}

// SAFETY: it is atomics alone.
#[expect(unsafe_code)]
unsafe impl AtomicLayout for ActivityBits {}

impl ActivityBits {
    /// Peer: sets its link's bit, and says whether the lane sleeps.
    pub(crate) fn report(&self, link: usize) -> bool {
        // Release: publishes the news to `take`.
        self.words.get(link / 64).inspect(|word| _ = word.fetch_or(1 << (link % 64), Release));
        doorbell::barrier();
        Ringer::default().should_ring(&self.doorbell, ANY_WORK)
    }

    /// Endpoint: clears the bits of the first `links` links, and gives `each` those that were set.
    #[inline]
    pub(crate) fn take(&self, links: usize, mut each: impl FnMut(u16)) {
        for (word, first) in self.words.iter().zip((0..links).step_by(64)).filter(|(word, _)| word.load(Relaxed) != 0) {
            // Acquire: pairs with `report`.
            let mut bits = word.swap(0, Acquire);
            while bits != 0 {
                each((first + bits.trailing_zeros() as usize) as u16);
                bits &= bits - 1;
            }
        }
    }
}
