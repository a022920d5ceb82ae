//! The credit return ring: a reader tells the owner of a parcel what became of it, in any order.
//!
//! ```text
//! 0       4                     8                              16
//! | stamp | proof:28  verdict:4 | generation:48        slot:16 |
//! ```
//!
//! The owner checks each [`Return`] against its private ledger before it frees anything.

use crate::parcel::ParcelId;
use crate::spsc::{Consumer, Producer, Slot};
use crate::sync::{AtomicU32, AtomicU64, Ordering};

/// One entry of the ring.
#[derive(Default)]
#[repr(C, align(16))]
pub struct ReturnSlot {
    stamp: AtomicU32,
    verdict_and_proof: AtomicU32,
    parcel: AtomicU64,
}

impl Slot for ReturnSlot {
    #[inline]
    fn stamp(&self) -> &AtomicU32 {
        &self.stamp
    }
}

/// What a reader did with a parcel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It read every byte.
    Read = 1,
    /// It chose not to read it.
    Declined = 2,
    /// It began and gave up.
    Abandoned = 3,
    /// It emptied one more stride of a parcel that streams, and carries on.
    Drained = 4,
}

/// A reader's message, not yet checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Return {
    verdict_and_proof: u32,
    parcel: u64,
}

impl Return {
    /// Reports `verdict` on a parcel.
    #[inline]
    pub fn new(id: ParcelId, verdict: Verdict) -> Self {
        Self {
            verdict_and_proof: (id.nonce as u32) << 4 | verdict as u32,
            parcel: id.generation << 16 | u64::from(id.slot),
        }
    }

    /// The slot that it claims to be about.
    #[inline]
    pub fn slot(self) -> u16 {
        self.parcel as u16
    }

    /// The verdict, if this is a well-formed return of the very parcel `id`.
    #[inline]
    pub fn verdict_on(self, id: ParcelId) -> Option<Verdict> {
        let verdict = match self.verdict_and_proof & 0xf {
            1 => Verdict::Read,
            2 => Verdict::Declined,
            3 => Verdict::Abandoned,
            4 => Verdict::Drained,
            _ => return None,
        };
        (self == Self::new(id, verdict)).then_some(verdict)
    }
}

impl Producer<ReturnSlot> {
    /// Appends `message`, or hands it back if the ring is full.
    #[inline]
    pub fn push(&mut self, message: Return) -> Result<(), Return> {
        let slot = self.reserve().ok_or(message)?;
        // Relaxed: `commit` publishes both words.
        slot.verdict_and_proof.store(message.verdict_and_proof, Ordering::Relaxed);
        slot.parcel.store(message.parcel, Ordering::Relaxed);
        self.commit();
        Ok(())
    }
}

impl Consumer<ReturnSlot> {
    /// Removes the oldest message.
    #[inline]
    pub fn pop(&mut self) -> Option<Return> {
        let slot = self.peek()?;
        // Relaxed: `peek` acquired both words.
        let message = Return {
            verdict_and_proof: slot.verdict_and_proof.load(Ordering::Relaxed),
            parcel: slot.parcel.load(Ordering::Relaxed),
        };
        self.advance();
        self.release();
        Some(message)
    }
}
