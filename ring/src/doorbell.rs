//! Decides when a sleeping consumer must be woken. The wake-up itself is the caller's: a write to
//! a descriptor that the sleeper waits on.
//!
//! The sleeper calls [`Doorbell::arm`], then [`barrier`], looks for work once more, and sleeps if
//! there is none. A producer publishes work, calls [`barrier`], then [`Ringer::should_ring`].
//! The two barriers make at least one side see the other, so no wake-up is lost. One barrier
//! serves any number of doorbells.

use crate::sync::{AtomicU64, Ordering, fence};

/// Orders a side's own store before its look at the other side.
#[inline]
pub fn barrier() {
    fence(Ordering::SeqCst);
}

/// Every kind of work.
pub const ANY_WORK: u8 = u8::MAX;

/// Written only by the sleeper: a count of its naps, and in the low byte the kinds of work that
/// it wants to be woken for.
#[derive(Default)]
#[repr(transparent)]
pub struct Doorbell(AtomicU64);

impl Doorbell {
    /// Asks to be woken for any of the kinds of work in the bit set `wanted`.
    #[inline]
    pub fn arm(&self, wanted: u8) {
        // Relaxed: `barrier` orders it.
        let next_nap = (self.0.load(Ordering::Relaxed) | 0xff).wrapping_add(1);
        self.0.store(next_nap | u64::from(wanted), Ordering::Relaxed);
    }

    /// Whether it is armed for any of these kinds of work. It orders nothing.
    #[inline]
    pub fn wants(&self, kinds: u8) -> bool {
        self.0.load(Ordering::Relaxed) as u8 & kinds != 0
    }

    /// Spares producers the wake-up while the consumer is awake.
    #[inline]
    pub fn disarm(&self) {
        self.0.store(self.0.load(Ordering::Relaxed) & !0xff, Ordering::Relaxed);
    }
}

/// A condition that one side announces and the other looks at, each after a store of its own. At
/// least one of them sees the other: either the flag is seen raised, or the announcer's later
/// loads see what the looker had stored.
#[derive(Default)]
#[repr(transparent)]
pub struct Flag(AtomicU64);

impl Flag {
    /// Raises the flag, and then makes a [`barrier`].
    #[inline]
    pub fn raise(&self) {
        self.0.store(1, Ordering::Relaxed);
        barrier();
    }

    /// It orders nothing, so whoever still sees the flag raised must lose no more than time.
    #[inline]
    pub fn lower(&self) {
        self.0.store(0, Ordering::Relaxed);
    }

    /// Makes a [`barrier`], and then looks.
    #[inline]
    pub fn is_raised(&self) -> bool {
        barrier();
        self.0.load(Ordering::Relaxed) != 0
    }
}

/// Stands for any number of queues, so that their one reader finds them all empty with one load.
///
/// A producer publishes its work and then raises this, before any [`barrier`] or wake-up of its own.
#[derive(Default)]
pub struct Pending(AtomicU64);

impl Pending {
    /// Producer: says that there is work.
    #[inline]
    pub fn raise(&self) {
        // Release: publishes the work to `take`. A plain store would hide that of an earlier producer.
        self.0.swap(1, Ordering::Release);
    }

    /// Reader: whether `take` would say yes. It orders nothing.
    #[inline]
    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::Relaxed) != 0
    }

    /// Reader: lowers it, and says whether to look at the queues.
    #[inline]
    pub fn take(&self) -> bool {
        // Acquire: pairs with every `raise` so far.
        self.is_raised() && self.0.swap(0, Ordering::Acquire) != 0
    }
}

/// A producer's memory of the nap that it last ended, so that it rings once for each.
#[derive(Default)]
pub struct Ringer {
    last_rung: u64,
}

impl Ringer {
    /// Whether the sleeper must be woken for the kinds of work in `offered`.
    #[inline]
    pub fn should_ring(&mut self, doorbell: &Doorbell, offered: u8) -> bool {
        // Relaxed: `barrier` orders it.
        let state = doorbell.0.load(Ordering::Relaxed);
        if state as u8 & offered == 0 || state == self.last_rung {
            return false;
        }
        self.last_rung = state;
        true
    }
}
