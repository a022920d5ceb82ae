//! Credits counted in bytes: a two-level segregated fit (TLSF) allocator over a range of offsets.
//!
//! Taking and giving back cost O(1), in any order, and never touch the heap. The bookkeeping is
//! private, apart from the memory that it describes, so no peer can damage it.
//!
//! ```
//! let mut credits = spinlane_ring::credits::Credits::new(1 << 20, 8);
//! let small = credits.take(128).unwrap();
//! assert!(credits.take(1 << 20).is_none());
//! credits.give_back(small);
//! assert!(credits.take(1 << 20).is_some());
//! ```

use std::collections::TryReserveError;

/// Every credit starts at, and is rounded up to, a multiple of this: CUDA's own alignment.
pub const GRANULE_BYTES: u64 = 256;

/// The largest range that one allocator manages.
pub const MAX_CAPACITY_BYTES: u64 = 1 << 39;

const STEP_BITS: u32 = 4;
const STEPS: usize = 1 << STEP_BITS;
const LEVELS: usize = 32;
const NONE: u32 = u32::MAX;

/// A range that has been taken. It is not `Copy`, so it comes back at most once.
#[derive(Debug)]
#[must_use = "a dropped credit is never available again"]
pub struct Credit {
    block: u32,
    start: u32,
    granules: u32,
}

impl Credit {
    /// Where the range starts.
    #[inline]
    pub fn offset(&self) -> u64 {
        u64::from(self.start) * GRANULE_BYTES
    }

    /// Its length after rounding.
    #[inline]
    pub fn bytes(&self) -> u64 {
        u64::from(self.granules) * GRANULE_BYTES
    }
}

#[derive(Clone, Copy)]
struct Block {
    start: u32,
    granules: u32,
    /// Neighbours by offset.
    below: u32,
    above: u32,
    /// Neighbours in a bin, while free.
    previous: u32,
    next: u32,
    free: bool,
}

/// The allocator.
pub struct Credits {
    blocks: Vec<Block>,
    spare_blocks: Vec<u32>,
    bins: [u32; LEVELS * STEPS],
    occupied_levels: u32,
    occupied_steps: [u16; LEVELS],
    credits_left: usize,
    capacity_bytes: u64,
    taken_bytes: u64,
}

/// The bin that holds free blocks of this size: 16 equal steps for each power of two.
#[inline]
fn bin_of(granules: u32) -> usize {
    let shift = granules.ilog2().saturating_sub(STEP_BITS);
    ((shift << STEP_BITS) + (granules >> shift)) as usize
}

impl Credits {
    /// Manages `capacity_bytes`, rounded down to the granule, in at most `max_credits` ranges.
    ///
    /// # Panics
    /// If the capacity is over [`MAX_CAPACITY_BYTES`], or there is no memory for the tables.
    pub fn new(capacity_bytes: u64, max_credits: usize) -> Self {
        Self::try_new(capacity_bytes, max_credits).expect("there is no memory for the tables of credits")
    }

    /// [`new`](Self::new), with an error if there is no memory for the tables.
    ///
    /// # Panics
    /// If the capacity is over [`MAX_CAPACITY_BYTES`].
    pub fn try_new(capacity_bytes: u64, max_credits: usize) -> Result<Self, TryReserveError> {
        assert!(capacity_bytes <= MAX_CAPACITY_BYTES);
        let granules = (capacity_bytes / GRANULE_BYTES) as u32;
        // Free blocks never touch, so at worst they alternate with the taken ones.
        let max_blocks = 2 * max_credits + 1;
        let mut credits = Self {
            blocks: Vec::new(),
            spare_blocks: Vec::new(),
            bins: [NONE; LEVELS * STEPS],
            occupied_levels: 0,
            occupied_steps: [0; LEVELS],
            credits_left: max_credits,
            capacity_bytes: u64::from(granules) * GRANULE_BYTES,
            taken_bytes: 0,
        };
        credits.blocks.try_reserve_exact(max_blocks)?;
        credits.spare_blocks.try_reserve_exact(max_blocks)?;
        if granules > 0 {
            credits.add_free_block(0, granules, NONE, NONE);
        }
        Ok(credits)
    }

    /// The size of the whole range.
    #[inline]
    pub fn capacity_bytes(&self) -> u64 {
        self.capacity_bytes
    }

    /// The bytes that are out.
    #[inline]
    pub fn taken_bytes(&self) -> u64 {
        self.taken_bytes
    }

    /// Takes a contiguous range of at least `bytes`, and at least one granule.
    pub fn take(&mut self, bytes: u64) -> Option<Credit> {
        if bytes > self.capacity_bytes || self.credits_left == 0 {
            return None;
        }
        let granules = bytes.div_ceil(GRANULE_BYTES).max(1) as u32;
        let index = self.find(granules)?;
        self.unbin(index);
        let found = self.blocks[index as usize];
        if found.granules > granules {
            let rest = self.add_free_block(found.start + granules, found.granules - granules, index, found.above);
            if found.above != NONE {
                self.blocks[found.above as usize].below = rest;
            }
            self.blocks[index as usize].above = rest;
            self.blocks[index as usize].granules = granules;
        }
        let credit = Credit { block: index, start: found.start, granules };
        self.credits_left -= 1;
        self.taken_bytes += credit.bytes();
        Some(credit)
    }

    /// Returns a credit that this allocator gave out.
    pub fn give_back(&mut self, credit: Credit) {
        self.credits_left += 1;
        self.taken_bytes -= credit.bytes();
        let mut index = credit.block;
        let Block { below, above, .. } = self.blocks[index as usize];
        if self.is_free(above) {
            self.unbin(above);
            self.merge(index, above);
        }
        if self.is_free(below) {
            self.unbin(below);
            self.merge(below, index);
            index = below;
        }
        self.bin(index);
    }

    fn is_free(&self, index: u32) -> bool {
        index != NONE && self.blocks[index as usize].free
    }

    fn find(&self, granules: u32) -> Option<u32> {
        // A bin mixes sizes, so only its head is tried. That is what lets one credit take the
        // whole range. Every block of a later bin fits.
        let bin = bin_of(granules);
        let head = self.bins[bin];
        if head != NONE && self.blocks[head as usize].granules >= granules {
            return Some(head);
        }
        let mut level = bin / STEPS;
        let mut steps = u32::from(self.occupied_steps[level]) & (u32::MAX << (bin % STEPS + 1));
        if steps == 0 {
            let levels = self.occupied_levels & (u32::MAX << (level + 1));
            if levels == 0 {
                return None;
            }
            level = levels.trailing_zeros() as usize;
            steps = u32::from(self.occupied_steps[level]);
        }
        Some(self.bins[level * STEPS + steps.trailing_zeros() as usize])
    }

    fn add_free_block(&mut self, start: u32, granules: u32, below: u32, above: u32) -> u32 {
        let block = Block { start, granules, below, above, previous: NONE, next: NONE, free: true };
        let index = match self.spare_blocks.pop() {
            Some(index) => {
                self.blocks[index as usize] = block;
                index
            }
            None => {
                self.blocks.push(block);
                self.blocks.len() as u32 - 1
            }
        };
        self.bin(index);
        index
    }

    fn merge(&mut self, lower: u32, upper: u32) {
        let Block { granules, above, .. } = self.blocks[upper as usize];
        self.blocks[lower as usize].granules += granules;
        self.blocks[lower as usize].above = above;
        if above != NONE {
            self.blocks[above as usize].below = lower;
        }
        self.spare_blocks.push(upper);
    }

    fn bin(&mut self, index: u32) {
        let block = &mut self.blocks[index as usize];
        let bin = bin_of(block.granules);
        let head = std::mem::replace(&mut self.bins[bin], index);
        (block.previous, block.next, block.free) = (NONE, head, true);
        if head != NONE {
            self.blocks[head as usize].previous = index;
        }
        self.occupied_steps[bin / STEPS] |= 1 << (bin % STEPS);
        self.occupied_levels |= 1 << (bin / STEPS);
    }

    fn unbin(&mut self, index: u32) {
        self.blocks[index as usize].free = false;
        let Block { granules, previous, next, .. } = self.blocks[index as usize];
        if next != NONE {
            self.blocks[next as usize].previous = previous;
        }
        if previous != NONE {
            self.blocks[previous as usize].next = next;
            return;
        }
        let bin = bin_of(granules);
        self.bins[bin] = next;
        if next == NONE {
            self.occupied_steps[bin / STEPS] &= !(1 << (bin % STEPS));
            if self.occupied_steps[bin / STEPS] == 0 {
                self.occupied_levels &= !(1 << (bin / STEPS));
            }
        }
    }
}
