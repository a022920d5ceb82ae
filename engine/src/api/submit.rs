//! Turning a call into a command: the checks and the stream ordering that every service shares.

use std::sync::Arc;

use super::lane::LaneState;
use super::slots::{Grant, Waiter};
use super::{Operation, Options, Refused};
use crate::error::{Error, ErrorKind, Result};
use crate::kv::{BlockSet, Plan};
use crate::memory::{Buffer, Span};
use crate::ops::{Action, Command, Flags, OpArguments, Steps};
use crate::runtime::Driver;
use crate::sys::cuda::CudaEvent;
use crate::sys::{NEVER, now_ns};

/// An operation that has passed its checks and has a slot, but has changed nothing yet.
#[derive(Clone, Copy)]
pub(super) struct Draft {
    pub(super) command: Command,
    pub(super) grant: Grant,
}

impl Draft {
    #[inline]
    pub(super) fn flag(&mut self, flag: Flags) {
        self.command.flags = self.command.flags.with(flag, true);
    }
}

impl LaneState {
    /// Checks what every call has, for the next free slot.
    #[inline]
    pub(super) fn draft(&mut self, action: Action, span: Span, options: &Options) -> Result<Draft> {
        self.check_alive()?;
        self.draft_in(self.slots.next_free()?, action, span, options)
    }

    /// The same for a slot that is free, or that a loan has kept.
    #[inline]
    pub(super) fn draft_in(&mut self, op: u16, action: Action, span: Span, options: &Options) -> Result<Draft> {
        let command = Command {
            action,
            op,
            flags: Flags::default().with(Flags::ON_GPU, span.on_gpu),
            path: options.path,
            generation: 0,
            timeout_ns: options.timeout_ns,
            address: span.address,
            len: span.len,
        };
        let mut draft = Draft { command, grant: Grant::Nothing };
        if span.on_gpu || options.after.is_some() || options.then.is_some() {
            draft.command.flags = self.order_on_streams(draft, options)?;
        }
        Ok(draft)
    }

    #[inline]
    pub(super) fn arguments(&mut self, draft: &Draft) -> &mut OpArguments {
        // SAFETY: the core has no operation in progress in a draft's slot.
        unsafe { self.core.argument_table.get(draft.command.op) }
    }

    /// Drafts an operation from a plan, which `fill` makes. The draft must be launched.
    #[inline]
    pub(super) fn draft_planned(
        &mut self,
        options: &Options,
        fill: impl FnOnce(&mut Plan, &mut BlockSet) -> Result<(Action, Span)>,
    ) -> Result<Draft> {
        self.check_alive()?;
        let mut plan = self.slots.plans.take();
        let drafted = fill(&mut plan, &mut self.slots.plans.seen).and_then(|(action, span)| {
            let is_offer = matches!(action, Action::Offer { .. });
            let op = if is_offer { self.slots.next_free_for_offer() } else { self.slots.next_free() }?;
            let draft = self.draft_in(op, action, span, options)?;
            if is_offer {
                self.slots.count_offer(op);
            }
            Ok(draft)
        });
        match &drafted {
            Ok(Draft { command, .. }) => {
                self.slots.slot(command.op).has_plan = true;
                // SAFETY: the slot is free.
                *unsafe { self.core.argument_table.plan(command.op) } = Some(plan);
            }
            Err(_) => self.slots.plans.give_back(Some(plan)),
        }
        drafted
    }

    /// Returns the draft's new flags. It takes a copy, so that the usual draft can stay in registers.
    fn order_on_streams(&mut self, mut draft: Draft, options: &Options) -> Result<Flags> {
        let draft = &mut draft;
        let Some(context) = self.core.context.locality.gpu else {
            let text = "GPU memory and streams need a lane with a GPU; set the lane's device";
            return Err(Error::fixed(ErrorKind::InvalidArgument, text));
        };
        if let Some(stream) = options.then {
            let refusal = if !draft.command.flags.has(Flags::ON_GPU) {
                Some("a stream can wait only for an operation that copies to or from a GPU buffer")
            } else if stream.is_per_thread() && matches!(self.driver, Driver::Worker(_)) {
                Some("a worker cannot reach the caller's per-thread stream; use a stream with a handle")
            } else {
                None
            };
            refusal.map_or(Ok(()), |text| Err(Error::fixed(ErrorKind::InvalidArgument, text)))?;
            context.check_not_capturing(stream)?;
            self.arguments(draft).then = stream;
            draft.flag(Flags::ORDERED);
        }
        if let Some(stream) = options.after {
            context.check_not_capturing(stream)?;
            let arguments = self.arguments(draft);
            let event = match &arguments.after_event {
                Some(event) => event,
                None => arguments.after_event.insert(Arc::new(CudaEvent::new(context)?)),
            };
            event.record(stream)?;
            arguments.after = stream;
            draft.flag(Flags::GATED);
        }
        Ok(draft.command.flags)
    }

    /// Hands a draft to the core.
    ///
    /// # Safety
    /// The draft's span stays valid, and is left alone, until its buffer is reported free.
    #[inline]
    pub(super) unsafe fn launch(&mut self, draft: &mut Draft, token: u64, waiter: Waiter) -> Operation {
        let command = &mut draft.command;
        command.generation = self.slots.occupy(command.op, token, draft.grant, waiter);
        self.slots.slot(command.op).releases_early = command.flags.has(Flags::REPORTS_COPY);
        if command.action.has_duration() {
            self.slots.slot(command.op).submitted_ns = now_ns();
        }
        if let Some(peer) = command.action.lease_owner() {
            self.slots.keep_address(command.op, peer);
        }
        // SAFETY: the slot was free, and the caller vouches for the span.
        unsafe { self.driver.submit(command) };
        Operation::new(command.op, command.generation)
    }

    /// Starts an operation that touches none of the caller's memory.
    #[inline]
    pub(super) fn submit(&mut self, token: u64, mut draft: Draft) -> Operation {
        // SAFETY: such a draft has a length at most.
        unsafe { self.launch(&mut draft, token, Waiter::Queue) }
    }

    /// Starts an operation on `buffer`, which `prepare` drafts.
    #[inline]
    pub(super) fn submit_with(
        &mut self,
        token: u64,
        buffer: Buffer,
        prepare: impl FnOnce(&mut Self, &Buffer, Span) -> Result<Draft>,
    ) -> Result<Operation, Refused> {
        let mut draft = match buffer.span().map_err(Error::from).and_then(|span| prepare(self, &buffer, span)) {
            Ok(draft) => draft,
            Err(error) => return Err(Refused { error, returned: buffer }),
        };
        let is_ordered = draft.command.flags.has(Flags::ORDERED);
        self.slots.slot(draft.command.op).buffer = Some(buffer);
        // SAFETY: the slot keeps the buffer until the core reports it free.
        let operation =
            unsafe { self.launch(&mut draft, token, if is_ordered { Waiter::Call } else { Waiter::Queue }) };
        if !is_ordered {
            return Ok(operation);
        }
        let failure = self.await_order();
        let Some((reason, returned)) =
            failure.and_then(|reason| Some((reason, self.slots.slot(operation.op()).buffer.take()?)))
        else {
            return Ok(self.accept_order(operation));
        };
        self.slots.pass_on(Waiter::Nobody, &self.core);
        let error = match reason {
            ErrorKind::TooSmall => {
                Error::limit(reason, "the destination's length", self.slots.awaited.len, returned.len())
            }
            ErrorKind::TooLarge => Error::fixed(
                reason,
                "no stream can wait for a message that is larger than the sender's pool or streams through it",
            ),
            _ => reason.into(),
        };
        Err(Refused { error, returned })
    }

    /// Starts an operation on memory that stays the caller's.
    ///
    /// # Safety
    /// As for `launch`.
    #[inline]
    pub(super) unsafe fn submit_unowned(&mut self, token: u64, mut draft: Draft) -> Result<Operation, ErrorKind> {
        let is_ordered = draft.command.flags.has(Flags::ORDERED);
        // SAFETY: the caller vouches for the memory.
        let operation =
            unsafe { self.launch(&mut draft, token, if is_ordered { Waiter::Call } else { Waiter::Queue }) };
        if !is_ordered {
            return Ok(operation);
        }
        let Some(reason) = self.await_order() else { return Ok(self.accept_order(operation)) };
        self.slots.pass_on(Waiter::Nobody, &self.core);
        Err(reason)
    }

    /// Waits for the core's answer to an ordered command, which it gives as it takes the command.
    /// One that failed must be refused, since the caller is about to rely on its stream.
    fn await_order(&mut self) -> Option<ErrorKind> {
        let has_answer = |state: &Self| {
            let steps = state.slots.awaited.steps;
            steps.has(Steps::QUEUED) || (steps.has(Steps::COMPLETED) && steps.has(Steps::BUFFER_FREE))
        };
        // If the worker has died, the caller's next call says so.
        let _ = self.wait_until(NEVER, has_answer);
        let outcome = self.slots.awaited;
        outcome.status.err().filter(|_| !outcome.steps.has(Steps::QUEUED) && has_answer(self))
    }

    fn accept_order(&mut self, operation: Operation) -> Operation {
        let event = self.slots.pass_on(Waiter::Queue, &self.core);
        self.backlog.extend(event);
        operation
    }
}
