//! What every part of an endpoint borrows while it runs: the lane's resources, the links, and the
//! operations that are in progress.

use super::limits::{PASS_BYTES, STEP_COST_BYTES};
use super::links::Links;
use super::short::table::ShortOps;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Span, ValidSpan};
use crate::ops::{Delivery, Flags, OpMap, Path, Sink, Steps};
use crate::resources::Resources;

/// What an operation is for, which decides the part that hears of its events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Connect,
    Send,
    Recv(Sink),
    Put,
    Get(Sink),
    /// It waits for room in a pool.
    Reserve,
    /// The caller holds that room.
    Reservation,
    /// The caller holds a message that it has borrowed.
    Loan,
    /// A loan ends once the caller's stream is done with it.
    EndLoan,
    Offer,
    OfferLayers,
    /// Gathers one round of an offer for one reader. The core starts it, and no caller hears of it.
    Serve,
    Pull,
    Renew,
    EndLease,
}

/// What the caller asked for.
pub(crate) struct ActiveOp {
    pub(crate) role: Role,
    /// The link that it is bound to, once it is.
    pub(crate) link: Option<u16>,
    /// The path that the caller insists on.
    pub(crate) path: Option<Path>,
    pub(crate) generation: u64,
    /// The source or destination of a message. It is empty for any other role.
    pub(crate) buffer: ValidSpan,
}

/// An endpoint's operations, from their start until they have given back all that they held.
pub(crate) struct ActiveOps {
    pub(crate) by_slot: OpMap<ActiveOp>,
    count: usize,
    /// They are not active, and have no role.
    pub(crate) short: ShortOps,
}

impl ActiveOps {
    pub(crate) fn new(slots: usize) -> Result<Self> {
        Ok(Self { by_slot: OpMap::new(slots)?, count: 0, short: ShortOps::new(slots)? })
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }
}

pub(crate) struct LinkContext<'a> {
    pub(crate) lane: &'a mut Resources,
    pub(crate) links: &'a mut Links,
    pub(crate) active: &'a mut ActiveOps,
    /// How much more the current source may copy in this pass.
    pub(crate) budget_bytes: usize,
    /// Whether anything has happened.
    pub(crate) worked: bool,
}

impl LinkContext<'_> {
    #[inline]
    pub(crate) fn op(&mut self, op: u16) -> &mut ActiveOp {
        &mut self.active.by_slot[op]
    }

    /// None unless the operation is in progress on this endpoint.
    #[inline]
    pub(crate) fn role(&self, op: u16) -> Option<Role> {
        self.active.by_slot.get(op).map(|active| active.role)
    }

    /// Whether a stream waits for the operation, so that it must queue its whole copy at once.
    #[inline]
    pub(crate) fn is_ordered(&self, op: u16) -> bool {
        self.lane.ops.flags(op).has(Flags::ORDERED)
    }

    /// Runs a pass that leaves nothing out.
    pub(crate) fn thoroughly(&mut self, pass: impl FnOnce(&mut Self)) {
        let was_thorough = std::mem::replace(&mut self.links.scans.is_thorough, true);
        pass(self);
        self.links.scans.is_thorough = was_thorough;
    }

    /// Gives the next source its own share of the pass.
    #[inline]
    pub(crate) fn renew_budget(&mut self) {
        self.budget_bytes = PASS_BYTES;
    }

    /// Counts a step that copies little or nothing against the budget.
    #[inline]
    pub(crate) fn spend_step(&mut self) {
        self.spend(0);
    }

    #[inline]
    pub(crate) fn spend(&mut self, bytes: usize) {
        self.budget_bytes = self.budget_bytes.saturating_sub(bytes.max(STEP_COST_BYTES));
        self.worked = true;
    }

    #[inline]
    pub(crate) fn begin(&mut self, op: u16, active: ActiveOp) {
        self.lane.ops.set_endpoint_index(op, self.links.endpoint.endpoint_index());
        self.active.by_slot.insert(op, active);
        self.active.count += 1;
    }

    /// Ties an operation to a link until it retires.
    #[inline]
    pub(crate) fn bind(&mut self, op: u16, link: u16) {
        if self.op(op).link.replace(link).is_none() {
            self.links.add_user(link);
            self.lane.ops.outcome(op).peer = self.links[link].peer;
        }
    }

    /// Forgets an operation that has given back everything else.
    #[inline]
    pub(crate) fn retire(&mut self, op: u16) {
        if let Some(link) = self.op(op).link {
            self.links.remove_user(link);
        }
        self.active.by_slot.remove(op);
        self.active.count -= 1;
    }

    /// Ends an operation that holds nothing, and has had no result before.
    #[inline]
    pub(crate) fn finish(&mut self, op: u16, status: Result<(), ErrorKind>) {
        self.retire(op);
        self.lane.ops.finish(op, status);
    }

    /// The same for a failure that has a cause to tell.
    #[cold]
    pub(crate) fn fail(&mut self, op: u16, cause: Error) {
        let reason = self.lane.ops.explain(op, cause);
        self.finish(op, Err(reason));
    }

    /// Completes an operation that reads, with the first result that it is given. If its memory is
    /// still touched, it is `held`, and must be ended again once that is over.
    #[inline]
    pub(crate) fn end_read(&mut self, op: u16, mut status: Result<(), ErrorKind>, is_touched: bool) {
        if self.lane.ops.is_completed(op) {
            status = self.lane.ops.outcome(op).status;
        }
        if is_touched {
            self.lane.ops.outcome(op).status = status;
            return self.lane.ops.advance(op, Steps::COMPLETED);
        }
        if status.is_ok() && matches!(self.op(op).role, Role::Recv(Sink::Copy) | Role::Get(Sink::Copy) | Role::Pull) {
            let len = self.lane.ops.outcome(op).len;
            self.lane.ops.count_bytes(op, len);
        }
        self.finish(op, status);
    }

    /// Completes an operation by handing the caller some memory. It stays active, as a reservation
    /// or a loan, until the caller lets go.
    #[inline]
    pub(crate) fn hand_over(&mut self, op: u16, role: Role, memory: Span) {
        self.op(op).role = role;
        if role == Role::Loan {
            self.lane.ops.count_bytes(op, memory.len);
        }
        self.lane.ops.outcome(op).delivery = Delivery::Memory { address: memory.address, on_gpu: memory.on_gpu };
        self.lane.ops.advance(op, Steps::ALL.with(Steps::RETIRED, false));
    }
}
