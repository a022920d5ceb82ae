//! How a caller keeps a piece of a lane's memory (a reservation or a loan) and lets go of it. The
//! thread of a cache's client tells a lane of its answer in the same way.

use std::sync::{Arc, Mutex};

use crossbeam::queue::ArrayQueue;
use spinlane_ring::doorbell::{self, ANY_WORK, Doorbell, Ringer};
use spinlane_ring::fork::Lineage;
use spinlane_ring::sync::Padded;

use crate::error::{Result, no_memory_for_tables};
use crate::sys::poll::Waker;

/// The part of a lane that other threads reach, and that outlives the lane while a hold does.
pub(crate) struct LaneShared {
    /// Armed while the lane's core sleeps.
    pub(crate) doorbell: Padded<Doorbell>,
    pub(crate) waker: Arc<Waker>,
    pub(crate) lineage: Lineage,
    /// Operations whose holds were dropped. Each is here at most once, so there is always room.
    dropped: ArrayQueue<u16>,
    /// The memory of a lane that has gone.
    remains: Mutex<Option<Box<dyn Send>>>,
}

impl LaneShared {
    pub(crate) fn new(max_operations: usize) -> Result<Self> {
        // The queue aborts if it finds no memory, so that is tried first. An entry has a stamp and a value.
        let mut trial = Vec::<(usize, u16)>::new();
        trial.try_reserve_exact(max_operations).map_err(no_memory_for_tables)?;
        drop(std::hint::black_box(trial));
        Ok(Self {
            doorbell: Padded::default(),
            waker: Arc::new(Waker::new()?),
            lineage: Lineage::current(),
            dropped: ArrayQueue::new(max_operations),
            remains: Mutex::new(None),
        })
    }

    /// A dropped hold raises the waker's pending word.
    pub(crate) fn next_dropped(&self) -> Option<u16> {
        self.dropped.pop()
    }

    /// Keeps `memory` until the last hold has gone.
    pub(crate) fn keep(&self, memory: Box<dyn Send>) {
        *self.remains.lock().unwrap_or_else(std::sync::PoisonError::into_inner) = Some(memory);
    }
}

/// Keeps the memory of one operation mapped and unused by others.
pub(crate) struct Hold {
    /// None once the lane has taken the hold back by other means.
    op: Option<u16>,
    lane: Arc<LaneShared>,
}

impl Hold {
    #[inline]
    pub(crate) fn new(lane: &Arc<LaneShared>, op: u16) -> Self {
        Self { op: Some(op), lane: lane.clone() }
    }

    /// The operation, if the hold is on the lane that has `lane`.
    #[inline]
    pub(crate) fn op_on(&self, lane: &Arc<LaneShared>) -> Option<u16> {
        self.op.filter(|_| Arc::ptr_eq(&self.lane, lane))
    }

    /// Ends the hold without telling the lane.
    #[inline]
    pub(crate) fn dismiss(mut self) {
        self.op = None;
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.lane.lineage.is_inherited()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.is_inherited() {
            // The lane's remains are the parent's to free.
            std::mem::forget(self.lane.clone());
        } else if let Some(op) = self.op {
            let pushed = self.lane.dropped.push(op);
            debug_assert!(pushed.is_ok());
            self.lane.waker.pending.raise();
            doorbell::barrier();
            if Ringer::default().should_ring(&self.lane.doorbell, ANY_WORK) {
                self.lane.waker.wake();
            }
        }
    }
}
