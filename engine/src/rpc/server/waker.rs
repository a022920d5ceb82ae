//! How other threads tell a worker that one of its connections needs a turn.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use spinlane_ring::doorbell::{self, ANY_WORK, Doorbell, Ringer};
use spinlane_ring::sync::Padded;

use crate::error::Result;
use crate::sys::poll::Waker;

pub(super) struct WorkerWaker {
    /// It is armed while the worker sleeps.
    pub(super) doorbell: Padded<Doorbell>,
    /// The worker sleeps on this descriptor, among others.
    pub(super) descriptor: Arc<Waker>,
    /// A bit for each connection that needs a turn. Beyond 64 connections, several share a bit.
    flagged: Padded<AtomicU64>,
}

impl WorkerWaker {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { doorbell: Padded::default(), descriptor: Arc::new(Waker::new()?), flagged: Padded::default() })
    }

    /// Flags the worker's connection of this index, and wakes the worker if it sleeps.
    pub(super) fn flag(&self, index: usize) {
        // Release: the worker that takes the bit sees what it was set for.
        self.flagged.fetch_or(1 << (index % 64), Ordering::Release);
        doorbell::barrier();
        if Ringer::default().should_ring(&self.doorbell, ANY_WORK) {
            self.descriptor.wake();
        }
    }

    /// For the worker: clears the flags, and returns them. Bit N stands for every index that is N modulo 64.
    #[inline]
    pub(super) fn take_flags(&self) -> u64 {
        // Acquire: pairs with `flag`. The first load spares a locked instruction.
        if self.flagged.load(Ordering::Relaxed) == 0 { 0 } else { self.flagged.swap(0, Ordering::Acquire) }
    }
}
