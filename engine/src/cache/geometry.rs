//! Where slots lie in an arena.
//!
//! An arena is a row of equal extents, and an extent holds slots of one stride at a time. Slot `n` of a stride starts
//! at `n * stride`, and exists only if it lies wholly inside one extent. So one `KvLayout` over the arena serves all
//! chunks of a size, with slots as its block ids.

use std::ops::Range;

use spinlane_ring::segment::HUGE_PAGE_BYTES;

use super::limits::{MAX_CAPACITY_BYTES, MAX_CHUNK_BYTES, MIN_CAPACITY_BYTES};
use crate::error::{Error, ErrorKind, Result, check_range};

/// Strides are multiples of this, as direct I/O needs.
pub(super) const ALIGNMENT_BYTES: usize = 4096;
const MAX_EXTENT_BYTES: usize = 2 * MAX_CHUNK_BYTES;
/// The most blocks of a `KvRegion`.
const MAX_SLOTS: usize = 1 << 28;

/// A chunk's place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct SlotId {
    pub(super) stride: u32,
    pub(super) number: u32,
}

impl SlotId {
    pub(super) fn offset(self) -> usize {
        self.stride as usize * self.number as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ArenaGeometry {
    extent_bytes: usize,
    extent_count: usize,
}

impl ArenaGeometry {
    /// A large extent wastes less at its ends, and many extents divide the capacity more finely among sizes. So both
    /// grow with the square root of the capacity.
    pub(super) fn for_capacity(capacity_bytes: usize) -> Result<Self> {
        check_range("the cache's capacity in bytes", capacity_bytes, MIN_CAPACITY_BYTES..=MAX_CAPACITY_BYTES)?;
        let balanced_bytes = 1 << (capacity_bytes.ilog2() + (4usize << 20).ilog2()).div_ceil(2);
        let extent_count = capacity_bytes.div_ceil(MAX_EXTENT_BYTES.min(balanced_bytes)).max(4);
        let share_bytes = capacity_bytes / extent_count;
        let unit_bytes = if share_bytes >= 16 * HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { ALIGNMENT_BYTES };
        Ok(Self { extent_bytes: share_bytes / unit_bytes * unit_bytes, extent_count })
    }

    /// For numbers that another process wrote.
    pub(super) fn checked(extent_bytes: usize, extent_count: usize) -> Option<Self> {
        let is_valid = (2 * ALIGNMENT_BYTES..=MAX_EXTENT_BYTES).contains(&extent_bytes)
            && extent_bytes.is_multiple_of(ALIGNMENT_BYTES)
            && (1..=MAX_CAPACITY_BYTES / MAX_EXTENT_BYTES).contains(&extent_count);
        is_valid.then_some(Self { extent_bytes, extent_count })
    }

    pub(super) fn extent_bytes(self) -> usize {
        self.extent_bytes
    }

    pub(super) fn extent_count(self) -> usize {
        self.extent_count
    }

    pub(super) fn capacity_bytes(self) -> usize {
        self.extent_bytes * self.extent_count
    }

    /// The distance between chunks of this size. Every extent has room for at least one.
    pub(super) fn stride(self, chunk_bytes: usize) -> Result<u32> {
        let unit_bytes = self.capacity_bytes().div_ceil(MAX_SLOTS).next_multiple_of(ALIGNMENT_BYTES);
        let max_bytes = self.extent_bytes / 2 / unit_bytes * unit_bytes;
        if (1..=max_bytes).contains(&chunk_bytes) {
            return Ok(chunk_bytes.next_multiple_of(unit_bytes) as u32);
        }
        let capacity_bytes = self.capacity_bytes();
        let text = format!(
            "a block has {chunk_bytes} bytes in all its layers, and a cache of {capacity_bytes} bytes takes 1 to \
             {max_bytes}; give the daemon a larger capacity"
        );
        Err(Error::new(ErrorKind::TooLarge, text))
    }

    /// The numbers of the slots of an extent, if it has this stride.
    pub(super) fn slots_in(self, extent: usize, stride: u32) -> Range<u32> {
        let (start, stride) = (extent * self.extent_bytes, stride as usize);
        start.div_ceil(stride) as u32..((start + self.extent_bytes) / stride) as u32
    }

    /// The slot's extent, and its place among that extent's slots. None if there is no such slot.
    pub(super) fn locate(self, slot: SlotId) -> Option<(usize, usize)> {
        let (extent, within) = (slot.offset() / self.extent_bytes, slot.offset() % self.extent_bytes);
        let stride = slot.stride as usize;
        let exists = stride >= ALIGNMENT_BYTES && extent < self.extent_count && within + stride <= self.extent_bytes;
        exists.then(|| (extent, within / stride))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::random::mix;

    #[test]
    fn every_extent_has_slots_of_every_stride_and_little_capacity_is_lost() {
        for random in (1..2000).map(mix) {
            let capacity_bytes = MIN_CAPACITY_BYTES + random as usize % ((MAX_CAPACITY_BYTES / 2) >> (random >> 59));
            let geometry = ArenaGeometry::for_capacity(capacity_bytes).unwrap();
            assert_eq!(ArenaGeometry::checked(geometry.extent_bytes, geometry.extent_count), Some(geometry));
            let lost_bytes = capacity_bytes - geometry.capacity_bytes();
            assert!(lost_bytes <= (capacity_bytes / 16).max(4 * ALIGNMENT_BYTES), "{capacity_bytes}");

            let stride = geometry.stride(1 + mix(random) as usize % (geometry.extent_bytes / 4)).unwrap();
            let extent = random as usize % geometry.extent_count;
            let slots = geometry.slots_in(extent, stride);
            let locate = |number| geometry.locate(SlotId { stride, number });
            assert_eq!(locate(slots.start), Some((extent, 0)));
            assert_eq!(locate(slots.end - 1), Some((extent, slots.len() - 1)));
            assert!(locate(slots.end).is_none_or(|(other, _)| other == extent + 1));
            assert!(slots.end as usize <= MAX_SLOTS);
        }
    }

    #[test]
    fn the_largest_chunk_grows_with_the_capacity() {
        for (capacity_bytes, chunk_bytes) in [(64 << 20, 8 << 20), (1 << 30, 32 << 20), (200 << 30, MAX_CHUNK_BYTES)] {
            let geometry = ArenaGeometry::for_capacity(capacity_bytes).unwrap();
            assert_eq!(
                (geometry.capacity_bytes(), geometry.stride(chunk_bytes)),
                (capacity_bytes, Ok(chunk_bytes as _))
            );
            assert_eq!(geometry.stride(chunk_bytes + 1).unwrap_err().kind(), ErrorKind::TooLarge);
        }
    }
}
