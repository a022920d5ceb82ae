//! What an endpoint keeps of its short operations and loans.

use arrayvec::ArrayVec;
use spinlane_ring::parcel::ParcelId;

use crate::error::Result;
use crate::memory::ValidSpan;
use crate::ops::{Flags, OpMap, Path, Peer, Timing, reserved};
use crate::relay::limits::MAX_SHORT_LINKS;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ShortKind {
    /// The slot has no short operation.
    #[default]
    None,
    Send,
    Recv,
    Borrow,
    Put,
}

/// All that is needed to complete an operation, or to promote it.
#[derive(Clone, Copy, Default)]
pub(crate) struct ShortOp {
    pub(crate) kind: ShortKind,
    pub(crate) flags: Flags,
    /// The path that a sender's message has taken.
    pub(crate) path: Option<Path>,
    /// None for a put, and for a receive from any peer.
    pub(crate) peer: Option<Peer>,
    pub(crate) generation: u64,
    pub(crate) tag: u64,
    pub(crate) buffer: ValidSpan,
    pub(crate) timing: Timing,
    pub(crate) deadline_ns: u64,
}

pub(crate) struct ShortOps {
    /// By slot, up to the highest that has had a short operation, and whether that slot is in `used`.
    records: Vec<(ShortOp, bool)>,
    /// Every slot that has a short operation is among these, so that finding them all takes no longer than making them.
    used: Vec<u16>,
    /// How many have no peer.
    pub(crate) unbound: u32,
    /// Every link that has a short operation is among these.
    pub(crate) links: ArrayVec<u16, MAX_SHORT_LINKS>,
    pub(crate) loans: ShortLoans,
}

impl ShortOps {
    pub(crate) fn new(slots: usize) -> Result<Self> {
        let (records, used, loans) = (reserved(slots)?, reserved(slots)?, ShortLoans::new(slots)?);
        Ok(Self { records, used, unbound: 0, links: ArrayVec::new(), loans })
    }

    /// None unless the slot has a short operation.
    #[inline]
    pub(crate) fn get_mut(&mut self, op: u16) -> Option<&mut ShortOp> {
        self.records
            .get_mut(usize::from(op))
            .map(|(record, _)| record)
            .filter(|record| !matches!(record.kind, ShortKind::None))
    }

    /// The place for the record of a new operation.
    #[inline]
    pub(crate) fn place_of(&mut self, op: u16) -> &mut ShortOp {
        if !self.records.get(usize::from(op)).is_some_and(|&(_, is_used)| is_used) {
            self.add_used(op);
        }
        &mut self.records[usize::from(op)].0
    }

    #[cold]
    fn add_used(&mut self, op: u16) {
        self.records.resize_with(self.records.len().max(usize::from(op) + 1), Default::default);
        self.records[usize::from(op)].1 = true;
        self.used.push(op);
    }

    /// The next slot that may have a short operation, which the caller must promote.
    pub(crate) fn pop_used(&mut self) -> Option<u16> {
        self.used.pop().inspect(|&op| self.records[usize::from(op)].1 = false)
    }
}

pub(crate) struct ShortLoans {
    /// Each one's link and parcel.
    by_slot: OpMap<(u16, ParcelId)>,
    count: usize,
}

impl ShortLoans {
    fn new(slots: usize) -> Result<Self> {
        Ok(Self { by_slot: OpMap::new(slots)?, count: 0 })
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.count == 0
    }

    #[inline]
    pub(super) fn add(&mut self, op: u16, link: u16, id: ParcelId) {
        self.by_slot.insert(op, (link, id));
        self.count += 1;
    }

    /// The link and the parcel of a slot's loan, if it has a short one.
    #[inline]
    pub(super) fn take(&mut self, op: u16) -> Option<(u16, ParcelId)> {
        self.by_slot.take(op).inspect(|_| self.count -= 1)
    }
}
