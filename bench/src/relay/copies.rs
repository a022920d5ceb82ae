//! The ways in which a floor or a rival may copy through shared memory. They include spinlane's own loops, since any
//! program could use those.

use spinlane_ring::stores::Stores;

/// How messages are copied into and out of shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copies {
    /// By the C library.
    Memcpy,
    /// As spinlane does on this machine, which on a Xeon fetches ahead.
    Lookahead,
    /// The same, and after each message the sender takes the next one's cache lines from the receiver.
    Prefetched,
    /// As `Lookahead`, but the receiver's stores bypass the caches.
    StreamedOut,
    /// Both sides' stores do.
    Streamed,
}

impl Copies {
    /// Copies into shared memory.
    ///
    /// # Safety
    /// The ranges may be read and written, and do not overlap.
    #[inline(always)]
    pub unsafe fn copy_in(self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller vouches for the ranges.
        unsafe { if self == Self::StreamedOut { Self::Lookahead } else { self }.copy_out(from, to, len) }
    }

    /// Copies out of shared memory.
    ///
    /// # Safety
    /// As for [`copy_in`](Self::copy_in).
    #[inline(always)]
    pub unsafe fn copy_out(self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            match self {
                Self::Memcpy => to.copy_from_nonoverlapping(from, len),
                Self::Lookahead | Self::Prefetched => Stores::Cached.copy_between_cores(from, to, len),
                Self::StreamedOut | Self::Streamed => Stores::Streaming.copy_between_cores(from, to, len),
            }
        }
    }
}
