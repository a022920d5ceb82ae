//! A single-producer, single-consumer ring of fixed slots.
//!
//! Each slot carries a stamp, so the consumer polls the very cache line that brings the message
//! and a hand-over costs one miss. The consumer gives slots back through a rising cursor, which
//! the producer caches. Each side writes only its own memory, so the other may map it read-only.
//! A producer that dies between `reserve` and `commit` has published nothing.

use std::ptr::NonNull;

use crate::sync::{AtomicU32, AtomicU64, Ordering, prefetch_for_write};

/// A ring entry. Its stamp is zero when the ring is new.
pub trait Slot {
    /// The word that says which lap wrote this slot.
    fn stamp(&self) -> &AtomicU32;
}

/// The memory of one ring.
struct Storage<S> {
    slots: NonNull<S>,
    mask: u64,
    consumed: NonNull<AtomicU64>,
}

// SAFETY: the pointers are shared references in all but lifetime.
unsafe impl<S: Sync> Send for Storage<S> {}

impl<S> Storage<S> {
    fn new(slots: &[S], consumed: &AtomicU64) -> Self {
        assert!(slots.len().is_power_of_two() && slots.len() <= 1 << 30);
        Self { slots: NonNull::from(slots).cast(), mask: slots.len() as u64 - 1, consumed: consumed.into() }
    }

    #[inline]
    fn slot(&self, position: u64) -> &S {
        // SAFETY: the mask keeps the index in range, and the memory outlives the ring's ends.
        unsafe { self.slots.add((position & self.mask) as usize).as_ref() }
    }

    #[inline]
    fn consumed(&self) -> &AtomicU64 {
        // SAFETY: the memory outlives the ring's ends.
        unsafe { self.consumed.as_ref() }
    }
}

/// Differs between two laps of one slot, and from the zero of a new ring on the first lap.
#[inline]
fn stamp_for(position: u64) -> u32 {
    (position as u32).wrapping_add(1)
}

/// The writing end.
pub struct Producer<S> {
    storage: Storage<S>,
    position: u64,
    consumed: u64,
}

impl<S: Slot> Producer<S> {
    /// Joins a new ring, whose slot count is a power of two.
    ///
    /// # Safety
    /// `slots` and `consumed` outlive the producer.
    pub unsafe fn new(slots: &[S], consumed: &AtomicU64) -> Self {
        Self { storage: Storage::new(slots, consumed), position: 0, consumed: 0 }
    }

    /// The next slot to fill, unless the ring is full.
    #[inline]
    pub fn reserve(&mut self) -> Option<&S> {
        if self.position - self.consumed > self.storage.mask && self.position - self.refresh() > self.storage.mask {
            return None;
        }
        Some(self.storage.slot(self.position))
    }

    /// Publishes the slot that `reserve` returned.
    #[inline]
    pub fn commit(&mut self) {
        debug_assert!(self.position - self.consumed <= self.storage.mask);
        // Release: the slot's contents are visible to whoever sees the stamp.
        self.storage.slot(self.position).stamp().store(stamp_for(self.position), Ordering::Release);
        self.position += 1;
    }

    /// Reads how many slots the consumer has given back. A cursor that runs backwards or ahead
    /// of the producer is clamped.
    #[inline]
    pub fn refresh(&mut self) -> u64 {
        // Acquire: the consumer's reads of those slots precede our overwriting them.
        let claimed = self.storage.consumed().load(Ordering::Acquire);
        self.consumed = claimed.max(self.consumed).min(self.position);
        self.consumed
    }

    /// Whether the consumer has given back the slot at `position`. It reads the cursor only if it must.
    #[inline]
    pub fn has_consumed(&mut self, position: u64) -> bool {
        position < self.consumed || position < self.refresh()
    }

    /// Whether the consumer has given back every slot.
    #[inline]
    pub fn is_drained(&mut self) -> bool {
        self.consumed == self.position || self.refresh() == self.position
    }

    /// The slot `distance` past the next one, if it is known to be free.
    #[inline]
    pub fn free_slot_ahead(&self, distance: u64) -> Option<&S> {
        let position = self.position + distance;
        (position - self.consumed <= self.storage.mask).then(|| self.storage.slot(position))
    }

    /// How many slots have been committed.
    #[inline]
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The slot that `position` maps to, whichever lap it holds.
    #[inline]
    pub fn slot_at(&self, position: u64) -> &S {
        self.storage.slot(position)
    }
}

/// The reading end.
pub struct Consumer<S> {
    storage: Storage<S>,
    position: u64,
    released: u64,
}

impl<S: Slot> Consumer<S> {
    /// Joins a new ring, whose slot count is a power of two.
    ///
    /// # Safety
    /// `slots` and `consumed` outlive the consumer.
    pub unsafe fn new(slots: &[S], consumed: &AtomicU64) -> Self {
        Self { storage: Storage::new(slots, consumed), position: 0, released: 0 }
    }

    /// The oldest unread slot, if one has been committed.
    #[inline]
    pub fn peek(&self) -> Option<&S> {
        let slot = self.storage.slot(self.position);
        // Acquire: pairs with `commit`.
        (slot.stamp().load(Ordering::Acquire) == stamp_for(self.position)).then_some(slot)
    }

    /// The address of the slot `distance` past the next one, for prefetching.
    #[inline]
    pub fn ahead(&self, distance: u64) -> *const S {
        self.storage.slot(self.position + distance)
    }

    /// Starts taking the cursor's line from a producer that polls it. It pays only just before a `release`.
    #[inline]
    pub fn prepare_to_release(&self) {
        prefetch_for_write(self.storage.consumed.as_ptr());
    }

    /// Moves past the slot that `peek` returned. The producer learns of it at `release`.
    #[inline]
    pub fn advance(&mut self) {
        self.position += 1;
    }

    /// Gives back every slot moved past, and says whether there was one.
    #[inline]
    pub fn release(&mut self) -> bool {
        if self.released == self.position {
            return false;
        }
        self.released = self.position;
        // Release: pairs with `refresh`.
        self.storage.consumed().store(self.position, Ordering::Release);
        true
    }
}
