//! Memory that both processes share, for what does without the relay.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use spinlane_ring::segment::Segment;
use spinlane_ring::sync::Padded;

use super::pair::Pair;
use crate::harness::{poll_until, spin_until};

const DATA_OFFSET: usize = 4096;

/// Shared bytes, and a rising count for each side to write.
pub(crate) struct Slot {
    pub(crate) segment: Segment,
    len: usize,
}

impl Slot {
    pub(crate) fn new(pair: &Pair<'_>, len: usize) -> Result<Self> {
        Ok(Self { segment: pair.share(DATA_OFFSET + len)?, len })
    }

    #[inline(always)]
    fn flag(&self, index: usize) -> Flag<'_> {
        // SAFETY: the segment starts with a page that holds only these atomics.
        Flag(unsafe { &*self.segment.as_ptr().cast::<Padded<AtomicU64>>().add(index) })
    }

    #[inline(always)]
    pub(crate) fn written(&self) -> Flag<'_> {
        self.flag(0)
    }

    #[inline(always)]
    pub(crate) fn read(&self) -> Flag<'_> {
        self.flag(1)
    }

    /// The start of `len` bytes, which the flags hand from side to side.
    #[inline(always)]
    pub(crate) fn data(&self, len: usize) -> *mut u8 {
        assert!(len <= self.len);
        self.segment.as_ptr().wrapping_add(DATA_OFFSET)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Flag<'a>(pub(crate) &'a AtomicU64);

impl Flag<'_> {
    #[inline(always)]
    pub(crate) fn set(self, count: u64) {
        self.0.store(count, Ordering::Release);
    }

    /// Spins until the count is at least `count`, and returns it.
    #[inline(always)]
    pub(crate) fn reach(self, count: u64) -> Result<u64> {
        spin_until(|| Some(self.0.load(Ordering::Acquire)).filter(|&seen| seen >= count))
    }

    /// The same with no pause between the loads. That is quicker if the other side writes the line only once.
    #[inline(always)]
    pub(crate) fn reach_eagerly(self, count: u64) -> Result<u64> {
        poll_until(|| Some(self.0.load(Ordering::Acquire)).filter(|&seen| seen >= count))
    }
}
