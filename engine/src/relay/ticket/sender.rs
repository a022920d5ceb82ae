//! Puts and reservations. A put waits for credit, is filled, and then waits for its reader.

use crate::error::{ErrorKind, Result};
use crate::ops::{OpMap, OpQueue, Path, Steps};
use crate::relay::context::{LinkContext, Role};
use crate::relay::limits::MAX_EAGER_PUT_BYTES;
use crate::relay::parcel::owner::ParcelOwner;
use crate::relay::parcel::pools::PoolSlot;
use crate::relay::parcel::transfer::CallerMemory;

pub(crate) struct TicketSender {
    /// The puts and reservations that have no place yet, in the order of their arrival.
    awaiting_credit: OpQueue,
    /// The puts that have a place, and bytes left to copy there.
    filling: OpQueue,
    reservations: OpMap<PoolSlot>,
    reservation_count: usize,
}

impl TicketSender {
    pub(crate) fn new(slots: usize) -> Result<Self> {
        Ok(Self {
            awaiting_credit: OpQueue::default(),
            filling: OpQueue::default(),
            reservations: OpMap::new(slots)?,
            reservation_count: 0,
        })
    }

    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        !self.awaiting_credit.is_empty() || !self.filling.is_empty()
    }

    pub(crate) fn reservation_count(&self) -> usize {
        self.reservation_count
    }

    /// Opens a put's parcel at once, since its ticket may be on its way to a reader already.
    #[inline]
    pub(crate) fn start_put(&mut self, cx: &mut LinkContext<'_>, owner: &mut ParcelOwner, op: u16) {
        let source = cx.op(op).buffer;
        owner.create(cx, op, CallerMemory::Buffer(source), source.len);
        owner.open(cx, op);
        self.admit(cx, owner, op);
    }

    /// Lets a put or a reservation ask for credit, unless its gate is closed.
    #[inline]
    pub(crate) fn admit(&mut self, cx: &mut LinkContext<'_>, owner: &mut ParcelOwner, op: u16) {
        if cx.lane.ops.is_gated(op) {
            return;
        }
        let (source, is_in_place) = (cx.op(op).buffer, cx.op(op).path == Some(Path::InPlace));
        if !cx.is_ordered(op) && !source.on_gpu && source.len > MAX_EAGER_PUT_BYTES {
            cx.budget_bytes = 0;
        }
        // One that needs no credit takes nobody's turn.
        if !((is_in_place || self.awaiting_credit.is_empty()) && self.grant(cx, owner, op)) {
            cx.lane.ops.queues.push_back(&mut self.awaiting_credit, op);
        } else if owner.is_placed(op) && !owner.is_queued(op) {
            self.fill(cx, owner, op);
        }
    }

    /// Gives credit in the order of arrival, and carries on copying.
    pub(crate) fn serve(&mut self, cx: &mut LinkContext<'_>, owner: &mut ParcelOwner) {
        while self.awaiting_credit.front().is_some_and(|op| self.grant(cx, owner, op)) {
            cx.worked = true;
        }
        while self.filling.front().is_some_and(|op| self.fill(cx, owner, op)) {}
    }

    /// Tries to place a put or a reservation, and says whether it is done with waiting.
    #[inline]
    fn grant(&mut self, cx: &mut LinkContext<'_>, owner: &mut ParcelOwner, op: u16) -> bool {
        if cx.op(op).role == Role::Reserve {
            return self.grant_reservation(cx, owner, op);
        }
        let placed = owner.place(cx, op);
        if placed == Ok(false) {
            return false;
        }
        cx.lane.ops.queues.remove(&mut self.awaiting_credit, op);
        match placed {
            Err(reason) => self.abort(cx, owner, op, reason),
            Ok(_) if owner.is_queued(op) => owner.publish_progress(cx, op),
            Ok(_) => cx.lane.ops.queues.push_back(&mut self.filling, op),
        }
        true
    }

    fn grant_reservation(&mut self, cx: &mut LinkContext<'_>, owner: &mut ParcelOwner, op: u16) -> bool {
        let (path, len) = (cx.op(op).path, cx.lane.ops.outcome(op).len);
        match owner.pools.take(path == Some(Path::DeviceSlot), len) {
            Ok(None) => return false,
            Ok(Some(slot)) => {
                cx.lane.ops.queues.remove(&mut self.awaiting_credit, op);
                cx.lane.ops.outcome(op).path = path;
                self.reservation_count += 1;
                cx.hand_over(op, Role::Reservation, *self.reservations.insert(op, slot).window);
            }
            Err(reason) => self.abort(cx, owner, op, reason),
        }
        true
    }

    /// Copies more of a put that is being filled, and says whether it is done with that.
    #[inline]
    fn fill(&mut self, cx: &mut LinkContext<'_>, owner: &mut ParcelOwner, op: u16) -> bool {
        match owner.fill(cx, op) {
            Ok(false) => return false,
            Ok(true) => cx.lane.ops.queues.remove(&mut self.filling, op),
            Err(reason) => self.abort(cx, owner, op, reason),
        }
        true
    }

    /// Fails a put, or a reservation that is still waiting.
    pub(crate) fn abort(&mut self, cx: &mut LinkContext<'_>, owner: &mut ParcelOwner, op: u16, reason: ErrorKind) {
        if owner.has(op) {
            owner.abort(cx, op, reason);
            self.settle(cx, owner, op);
        } else {
            cx.lane.ops.queues.remove(&mut self.awaiting_credit, op);
            cx.finish(op, Err(reason));
        }
    }

    /// A put's parcel has a result.
    #[inline]
    pub(crate) fn settle(&mut self, cx: &mut LinkContext<'_>, owner: &mut ParcelOwner, op: u16) {
        let queue = if owner.is_placed(op) { &mut self.filling } else { &mut self.awaiting_credit };
        cx.lane.ops.queues.remove(queue, op);
        owner.complete(cx, op);
    }

    /// The caller has dropped a reservation.
    pub(crate) fn end_reservation(&mut self, cx: &mut LinkContext<'_>, owner: &mut ParcelOwner, op: u16) {
        self.reservations.take(op).into_iter().for_each(|slot| owner.pools.give_back(slot));
        self.reservation_count -= 1;
        cx.retire(op);
        cx.lane.ops.advance(op, Steps::ALL);
    }
}
