//! Credits at the two ends of a pool that are kept back for the next message of the same size.
//!
//! They count as free, and go back to the allocator before any other size is taken. Anywhere but at an end, a message
//! that used one would split an empty pool.

use std::ops::Range;

use spinlane_ring::credits::Credit;
use spinlane_ring::sync::prefetch_range_for_write;

/// What one idle pass prefetches. That takes about 100 ns, and nothing is noticed meanwhile.
const PREFETCH_STEP_BYTES: usize = 1 << 10;

#[derive(Default)]
pub(super) struct Spares {
    /// The last one that was given back, and whether it is of the device pool. Taking it again spares the allocator a
    /// merge and a split.
    returned: Option<(bool, Credit)>,
    /// The host window of the next message, while that of the last is being read. Its lines are taken from their last
    /// reader beforehand, which saves the copy a miss for each.
    next: Option<Credit>,
    /// The addresses of that window which have yet to be prefetched.
    unfetched: Range<usize>,
}

impl Spares {
    /// One that has exactly these bytes.
    #[inline]
    pub(super) fn take(&mut self, on_gpu: bool, bytes: u64) -> Option<Credit> {
        self.unfetched = 0..0;
        self.next.take_if(|next| !on_gpu && next.bytes() == bytes).or_else(|| {
            self.returned
                .take_if(|(was_on_gpu, credit)| (*was_on_gpu, credit.bytes()) == (on_gpu, bytes))
                .map(|it| it.1)
        })
    }

    /// Any one, for the allocator, and whether it is of the device pool.
    pub(super) fn take_any(&mut self) -> Option<(bool, Credit)> {
        self.returned.take().or_else(|| Some((false, self.next.take()?)))
    }

    /// Keeps a credit that has been given back if it suits. Gives whichever must go to the allocator.
    #[inline]
    pub(super) fn keep(&mut self, on_gpu: bool, credit: Credit) -> Option<(bool, Credit)> {
        // While there is a next one, the host pool's only other credit is at its other end.
        let takes_turns = !on_gpu && self.next.is_some();
        if credit.offset() == 0 || takes_turns {
            self.returned.replace((on_gpu, credit))
        } else {
            Some((on_gpu, credit))
        }
    }

    /// Makes a credit that has just been taken the next one. Its window has these addresses.
    #[inline]
    pub(super) fn set_next(&mut self, credit: Credit, window: Range<usize>) {
        debug_assert!(self.next.is_none());
        (self.next, self.unfetched) = (Some(credit), window);
    }

    /// Prefetches some more of the next window.
    #[inline]
    pub(super) fn prefetch(&mut self) {
        if !self.unfetched.is_empty() {
            let end = self.unfetched.end.min(self.unfetched.start + PREFETCH_STEP_BYTES);
            let start = std::mem::replace(&mut self.unfetched.start, end);
            prefetch_range_for_write(start as *const u8, end - start);
        }
    }

    /// How much of a pool they have.
    #[inline]
    pub(super) fn bytes(&self, on_gpu: bool) -> u64 {
        let returned = self.returned.as_ref().filter(|returned| returned.0 == on_gpu).map_or(0, |it| it.1.bytes());
        returned + self.next.as_ref().filter(|_| !on_gpu).map_or(0, Credit::bytes)
    }
}
