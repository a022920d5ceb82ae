//! The caller's side of the operation table: tokens, owned buffers, and which slots are free.

use super::addresses::AddressHandles;
use super::{Completion, Event, Operation};
use crate::error::{Cause, Error, ErrorKind};
use crate::kv::Plans;
use crate::memory::{Buffer, Device, Hold, Loan, Owner, Span};
use crate::ops::limits::INTERNAL_OPERATIONS;
use crate::ops::{Delivery, Done, Endpoint, Outcome, Peer, Sink, Steps, filled};
use crate::rpc::Reply;
use crate::runtime::CoreHandles;

/// What a successful completion brings besides its status.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Grant {
    #[default]
    Nothing,
    Reservation(Endpoint),
    Loan,
}

impl Grant {
    #[inline]
    pub(super) fn of_read(sink: Sink) -> Self {
        if sink == Sink::Borrow { Self::Loan } else { Self::Nothing }
    }
}

/// Who hears of an operation's end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Waiter {
    /// The lane's queue.
    #[default]
    Queue,
    /// A call that has not returned yet, which looks at the slot itself.
    Call,
    /// `flush`.
    Flush,
    Nobody,
}

#[derive(Default)]
pub(super) struct CallerSlot {
    pub(super) token: u64,
    pub(super) generation: u64,
    pub(super) buffer: Option<Buffer>,
    pub(super) grant: Grant,
    pub(super) waiter: Waiter,
    /// The steps that have been dealt with.
    pub(super) steps: Steps,
    pub(super) is_cancelled: bool,
    pub(super) is_recalled: bool,
    pub(super) has_plan: bool,
    is_offer: bool,
    /// The queue hears of its free buffer even before its completion.
    pub(super) releases_early: bool,
    /// Of an operation that has a duration.
    pub(super) submitted_ns: u64,
    /// The handle of the address that is kept for this operation.
    address: Option<Peer>,
}

/// How a lane's slots are divided. Those for any operation come first, then the core's own, and then those for offers.
#[derive(Clone, Copy)]
pub(super) struct SlotCounts {
    pub(super) operations: usize,
    pub(super) offers: usize,
    /// If this is more than `offers`, the rest take operations' slots.
    pub(super) max_offers: usize,
}

impl SlotCounts {
    pub(super) fn total(self) -> usize {
        self.operations + INTERNAL_OPERATIONS + self.offers
    }
}

pub(super) struct Slots {
    slots: Box<[CallerSlot]>,
    counts: SlotCounts,
    /// The last one freed is the next one taken, while its memory is in the cache.
    free: Vec<u16>,
    free_for_offers: Vec<u16>,
    /// The offers that have not been seen to retire.
    open_offers: usize,
    last_generation: u64,
    pub(super) plans: Plans,
    pub(super) addresses: AddressHandles,
    /// The lane's GPU.
    pub(super) device: Device,
    /// What is known so far of the operation whose waiter is a call.
    pub(super) awaited: Outcome,
    /// The puts whose waiter is `flush`, and the first of them that has failed.
    pub(super) unflushed: usize,
    pub(super) flush_status: Result<(), ErrorKind>,
}

impl Slots {
    pub(super) fn new(counts: SlotCounts, device: Device) -> Result<Self, Error> {
        Ok(Self {
            slots: filled(counts.total(), |_| CallerSlot { steps: Steps::ALL, ..CallerSlot::default() })?,
            counts,
            free: filled(counts.operations, |index| (counts.operations - 1 - index) as u16)?.into(),
            free_for_offers: filled(counts.offers, |index| (counts.total() - 1 - index) as u16)?.into(),
            open_offers: 0,
            last_generation: 0,
            plans: Plans::default(),
            addresses: AddressHandles::default(),
            device,
            awaited: Outcome::new(0),
            unflushed: 0,
            flush_status: Ok(()),
        })
    }

    #[inline]
    pub(super) fn slot(&mut self, op: u16) -> &mut CallerSlot {
        &mut self.slots[usize::from(op)]
    }

    pub(super) fn count(&self) -> usize {
        self.slots.len()
    }

    /// The slot that the next operation gets.
    #[inline]
    pub(super) fn next_free(&self) -> Result<u16, Error> {
        self.free.last().copied().ok_or_else(|| self.no_free_slot())
    }

    #[inline]
    pub(super) fn peek_free(&self) -> Option<u16> {
        self.free.len().checked_sub(1).map(|last| self.free[last])
    }

    #[cold]
    fn no_free_slot(&self) -> Error {
        let (name, limit) = ("the lane's max_operations", self.counts.operations);
        let in_own_slots = self.counts.offers - self.free_for_offers.len();
        match self.open_offers {
            0 => Error::limit(ErrorKind::Full, name, limit + 1, limit),
            open => Error::full_with_offers(name, limit, open, open - in_own_slots),
        }
    }

    /// The slot that the next offer gets.
    pub(super) fn next_free_for_offer(&self) -> Result<u16, Error> {
        let open = self.open_offers;
        if open == self.counts.max_offers {
            return Err(Error::full_with_offers("the lane's max_offers", open, open, open));
        }
        self.free_for_offers.last().map_or_else(|| self.next_free(), |&op| Ok(op))
    }

    /// Counts an offer that is about to be launched in that slot.
    pub(super) fn count_offer(&mut self, op: u16) {
        self.free_for_offers.pop_if(|free| *free == op);
        self.open_offers += 1;
        self.slot(op).is_offer = true;
    }

    #[inline]
    pub(super) fn has_free(&self) -> bool {
        !self.free.is_empty()
    }

    /// The generation that the next operation gets.
    #[inline]
    pub(super) fn next_generation(&self) -> u64 {
        self.last_generation + 1
    }

    /// Starts an operation in the next free slot, or in one that a loan has kept.
    #[inline]
    pub(super) fn occupy(&mut self, op: u16, token: u64, grant: Grant, waiter: Waiter) -> u64 {
        self.free.pop_if(|free| *free == op);
        self.last_generation += 1;
        let slot = &mut self.slots[usize::from(op)];
        (slot.token, slot.generation, slot.grant, slot.waiter) = (token, self.last_generation, grant, waiter);
        (slot.steps, slot.is_cancelled, slot.is_recalled) = (Steps::default(), false, false);
        if waiter == Waiter::Call {
            self.awaited = Outcome::new(op);
        }
        self.last_generation
    }

    /// [`occupy`](Self::occupy) for the next free slot, and an operation that brings the queue only its buffer.
    #[inline]
    pub(super) fn occupy_next(&mut self, op: u16, token: u64) -> u64 {
        let popped = self.free.pop();
        debug_assert_eq!(popped, Some(op));
        self.last_generation += 1;
        let (slot, generation) = (&mut self.slots[usize::from(op)], self.last_generation);
        (slot.token, slot.generation, slot.grant, slot.waiter) = (token, generation, Grant::Nothing, Waiter::Queue);
        (slot.steps, slot.is_cancelled, slot.is_recalled, slot.releases_early) =
            (Steps::default(), false, false, false);
        generation
    }

    /// Keeps an operation's address, if its peer is one, until it retires.
    pub(super) fn keep_address(&mut self, op: u16, peer: Peer) {
        self.slot(op).address = self.addresses.add_operation(peer).then_some(peer);
    }

    /// The slot of an operation that has not been seen to complete.
    pub(super) fn in_flight(&mut self, operation: Operation) -> Option<&mut CallerSlot> {
        self.slots.get_mut(usize::from(operation.op())).filter(|slot| {
            Operation::new(operation.op(), slot.generation) == operation && !slot.steps.has(Steps::COMPLETED)
        })
    }

    /// Frees the slot of an operation that is [`Done`].
    #[inline]
    pub(super) fn retire(&mut self, op: u16) -> &mut CallerSlot {
        // It shows the compiler that the list need not grow.
        assert!(self.free.len() < self.free.capacity());
        self.free.push(op);
        let slot = &mut self.slots[usize::from(op)];
        slot.steps = Steps::ALL;
        slot
    }

    /// The same, with its completion. With no branches that is built where the caller wants it. Moving it there stalls
    /// until earlier stores to shared memory have finished.
    #[inline(always)]
    pub(super) fn end_plainly(&mut self, Done { op, path, len, peer, tag }: Done, reply: Option<Reply>) -> Completion {
        let slot = self.retire(op);
        let (token, buffer) = (slot.token, slot.buffer.take());
        Completion {
            token,
            status: Ok(()),
            len,
            path,
            held: false,
            peer,
            tag,
            tensor: None,
            buffer,
            loan: None,
            reply,
            cause: Cause::UNKNOWN,
            duration_ns: 0.0,
        }
    }

    /// Whether the operation of this slot and generation has not been seen to retire.
    #[inline]
    pub(super) fn is_live(&self, (op, generation): (u16, u64)) -> bool {
        let slot = &self.slots[usize::from(op)];
        slot.generation == generation && !slot.steps.has(Steps::RETIRED)
    }

    /// Deals with an operation's new steps, and returns what the queue should hear of them.
    #[inline]
    pub(super) fn on_outcome(&mut self, outcome: &Outcome, core: &CoreHandles) -> Option<Event> {
        let slot = &mut self.slots[usize::from(outcome.op)];
        if slot.waiter == Waiter::Call {
            self.awaited = *outcome;
            return None;
        }
        let before = std::mem::replace(&mut slot.steps, outcome.steps);
        let completes = outcome.steps.has(Steps::COMPLETED) && !before.has(Steps::COMPLETED);
        let releases = outcome.steps.has(Steps::BUFFER_FREE) && !before.has(Steps::BUFFER_FREE);
        if outcome.steps.has(Steps::RETIRED) {
            let is_for_offers = usize::from(outcome.op) >= self.counts.operations;
            if is_for_offers { &mut self.free_for_offers } else { &mut self.free }.push(outcome.op);
            if let Some(peer) = slot.address.take() {
                self.addresses.remove_operation(peer);
            }
            if std::mem::take(&mut slot.has_plan) {
                self.open_offers -= usize::from(std::mem::take(&mut slot.is_offer));
                // SAFETY: the operation has retired, so its plan is ours.
                self.plans.give_back(unsafe { core.argument_table.plan(outcome.op) }.take());
            }
        }
        match slot.waiter {
            Waiter::Queue if completes => Some(Event::Completed(self.completion(outcome, core))),
            Waiter::Queue if releases && (slot.releases_early || before.has(Steps::COMPLETED)) => {
                Some(Event::Released { token: slot.token, buffer: slot.buffer.take() })
            }
            Waiter::Flush if completes => {
                self.unflushed -= 1;
                self.flush_status = self.flush_status.and(outcome.status);
                None
            }
            _ => None,
        }
    }

    /// Hands the awaited operation, with what is known of it, to another waiter.
    pub(super) fn pass_on(&mut self, waiter: Waiter, core: &CoreHandles) -> Option<Event> {
        let outcome = self.awaited;
        self.slot(outcome.op).waiter = waiter;
        self.unflushed += usize::from(waiter == Waiter::Flush);
        self.on_outcome(&outcome, core)
    }

    #[inline]
    pub(super) fn completion(&mut self, outcome: &Outcome, core: &CoreHandles) -> Completion {
        let slot = &mut self.slots[usize::from(outcome.op)];
        let held = !outcome.steps.has(Steps::BUFFER_FREE);
        let mut completion = Completion {
            token: slot.token,
            status: outcome.status,
            len: outcome.len,
            path: outcome.path,
            held,
            peer: outcome.peer,
            tag: outcome.tag,
            // SAFETY: the operation has completed, so its arguments are ours.
            tensor: if outcome.has_tensor { unsafe { core.argument_table.get(outcome.op) }.tensor } else { None },
            buffer: if held { None } else { slot.buffer.take() },
            loan: None,
            reply: None,
            cause: Cause::UNKNOWN,
            duration_ns: 0.0,
        };
        match outcome.delivery {
            Delivery::Reply { status, server_ns } => completion.reply = Some(Reply { status, server_ns }),
            Delivery::Time { completed_ns } => {
                completion.duration_ns = completed_ns.saturating_sub(slot.submitted_ns).max(1) as f32;
            }
            _ => {}
        }
        if let Err(reason) = outcome.status {
            // SAFETY: as above.
            let recorded =
                outcome.has_cause.then(|| unsafe { core.argument_table.get(outcome.op) }.cause.take()).flatten();
            completion.cause = recorded.filter(|cause| cause.kind() == reason).map_or(Cause::UNKNOWN, Cause::of);
        } else if let Delivery::Memory { address, on_gpu } = outcome.delivery {
            let hold = Hold::new(&core.shared, outcome.op);
            let device = if on_gpu { self.device } else { Device::Cpu };
            let span = Span { address, len: outcome.len, on_gpu };
            match slot.grant {
                Grant::Loan => completion.loan = Some(Loan { span, device, hold }),
                _ => completion.buffer = Some(Buffer::new(span.address, span.len, device, Owner::Pool(hold))),
            }
        }
        completion
    }
}
