//! Counters that one thread writes and any other may read, with no locked instruction.

use crate::sync::{AtomicU64, Ordering};

/// A count or a level. Two writers would lose updates.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Counter(AtomicU64);

// Relaxed throughout: a counter publishes nothing but itself.
impl Counter {
    /// Raises the value.
    #[inline]
    pub fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }

    /// Lowers the value.
    #[inline]
    pub fn sub(&self, amount: u64) {
        self.set(self.get().wrapping_sub(amount));
    }

    /// Replaces the value.
    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, Ordering::Relaxed);
    }

    /// A recent value.
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}
