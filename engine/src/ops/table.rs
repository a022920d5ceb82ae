//! The core's table of operations: what every operation has, whichever service runs it.

use std::collections::VecDeque;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::counters::Sampler;
use super::deadlines::Deadlines;
use super::limits::{INTERNAL_OPERATIONS, MAX_INLINE_BYTES};
use super::op_map::{filled, reserved};
use super::queue::QueueLinks;
use super::{
    ArgumentTable, Command, Counters, Delivery, Done, Flags, Notice, OpArguments, Outcome, Path, Replied, Service,
    Steps, Subject,
};
use crate::error::{Error, ErrorKind, Result};
use crate::kv::Plan;
use crate::memory::{Span, ValidSpan};
use crate::sys::{NEVER, deadline_after, now_ns};

/// What the counters need in order to time an operation.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timing {
    /// How many operations its time stands for, or 0 if it is not timed.
    weight: u8,
    started_ns: u64,
}

struct OpEntry {
    outcome: Outcome,
    service: Service,
    /// Of a relay operation: its endpoint's place in the lane's table.
    endpoint_index: u8,
    flags: Flags,
    /// Copies in flight, by the GPU or a NIC.
    copies: u32,
    /// The service is done with it, but the event of its gate is still being watched.
    retires_at_gate: bool,
    has_duration: bool,
    timing: Timing,
}

impl OpEntry {
    #[inline]
    fn new(op: u16, service: Service, flags: Flags, timing: Timing) -> Self {
        let outcome = Outcome::new(op);
        Self {
            outcome,
            service,
            endpoint_index: 0,
            flags,
            copies: 0,
            retires_at_gate: false,
            has_duration: false,
            timing,
        }
    }
}

pub(crate) struct Ops {
    entries: Box<[OpEntry]>,
    free_internal: ArrayVec<u16, INTERNAL_OPERATIONS>,
    /// How often none of those was free.
    pub(crate) internal_shortages: u64,
    deadlines: Deadlines,
    /// How many timed operations are in progress.
    timed: usize,
    sampler: Sampler,
    /// How many operations are short, and so have no entry here. None of them has an earlier deadline than this.
    short: usize,
    short_deadline_ns: u64,
    pub(crate) queues: QueueLinks,
    pub(crate) notices: VecDeque<Notice>,
    pub(crate) argument_table: Arc<ArgumentTable>,
    pub(crate) counters: Arc<Counters>,
}

impl Ops {
    /// The slots for any operation come first, then the internal ones, and then those for offers alone.
    pub(crate) fn new(max_operations: usize, offer_slots: usize, counters: Counters) -> Result<Self> {
        let internal = max_operations..max_operations + INTERNAL_OPERATIONS;
        let slots = internal.end + offer_slots;
        let retired = |op| OpEntry {
            outcome: Outcome { steps: Steps::ALL, ..Outcome::new(op as u16) },
            ..OpEntry::new(op as u16, Service::default(), Flags::default(), Timing::default())
        };
        Ok(Self {
            timed: 0,
            sampler: Sampler::NEW,
            short: 0,
            short_deadline_ns: NEVER,
            entries: filled(slots, retired)?,
            free_internal: internal.rev().map(|op| op as u16).collect(),
            internal_shortages: 0,
            deadlines: Deadlines::new(slots)?,
            queues: QueueLinks::new(slots)?,
            // An operation makes at most three notices.
            notices: reserved(3 * slots)?.into(),
            argument_table: Arc::new(ArgumentTable::new(slots)?),
            counters: Arc::new(counters),
        })
    }

    pub(crate) fn slots(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    fn entry(&self, op: u16) -> &OpEntry {
        &self.entries[usize::from(op)]
    }

    #[inline]
    pub(crate) fn begin(&mut self, command: &Command) {
        let (op, mut timing) = (command.op, Timing::default());
        self.count_start(command.len, &mut timing);
        let entry = &mut self.entries[usize::from(op)];
        // The release of a loan takes over its slot, and must find its endpoint.
        let (endpoint_index, has_duration) = (entry.endpoint_index, command.action.has_duration());
        *entry = OpEntry {
            endpoint_index,
            has_duration,
            ..OpEntry::new(op, command.action.service(), command.flags, timing)
        };
    }

    /// Counts a new operation, whose buffer has this length.
    #[inline(always)]
    pub(crate) fn count_start(&mut self, len: usize, timing: &mut Timing) {
        timing.weight = 0;
        if self.counters.count_submission(len, &mut self.sampler) {
            *timing = self.start_timing(len);
        }
    }

    /// Counts the success of an operation that has no entry here.
    #[inline(always)]
    pub(crate) fn count_success(&mut self, done: &Done, timing: &Timing) {
        let counters = self.counters.of(done.path);
        counters.operations.add(1);
        counters.bytes.add(done.len as u64);
        if timing.weight > 0 {
            self.end_timing(*timing, done.path, true);
        }
    }

    #[cold]
    fn start_timing(&mut self, len: usize) -> Timing {
        self.timed += 1;
        Timing { weight: self.sampler.take_weight(len), started_ns: now_ns() }
    }

    #[cold]
    fn end_timing(&mut self, timing: Timing, path: Option<Path>, has_succeeded: bool) {
        self.timed -= 1;
        if has_succeeded {
            self.counters.add_latency(path, now_ns() - timing.started_ns, timing.weight);
        }
    }

    /// Takes a slot past the caller's for work of the core's own, which has a plan and of which the
    /// caller never hears.
    pub(crate) fn begin_internal(&mut self) -> Option<u16> {
        self.internal_shortages += u64::from(self.free_internal.is_empty());
        let op = self.free_internal.pop()?;
        self.entries[usize::from(op)].outcome = Outcome::new(op);
        self.plan_slot(op).get_or_insert_default();
        Some(op)
    }

    pub(crate) fn end_internal(&mut self, op: u16) {
        self.free_internal.push(op);
    }

    #[inline]
    pub(crate) fn endpoint_index(&self, op: u16) -> u8 {
        self.entry(op).endpoint_index
    }

    #[inline]
    pub(crate) fn set_endpoint_index(&mut self, op: u16, endpoint_index: u8) {
        self.entries[usize::from(op)].endpoint_index = endpoint_index;
    }

    /// Room for an inline message of `len` bytes, which stays as it is until the operation retires.
    pub(crate) fn inline_buffer(&mut self, op: u16, len: usize) -> ValidSpan {
        let subject = &mut self.arguments(op).subject;
        *subject = Subject::InlineMessage([0; MAX_INLINE_BYTES]);
        let Subject::InlineMessage(bytes) = subject else { unreachable!("it has just been set") };
        // SAFETY: only a new operation replaces a slot's subject, and the table outlives every loan.
        unsafe { ValidSpan::new(Span { address: bytes[..len].as_mut_ptr() as usize, len, on_gpu: false }) }
    }

    /// Starts the clock. It comes after the operation's first steps, to keep them quick.
    #[inline]
    pub(crate) fn set_timeout(&mut self, op: u16, timeout_ns: u64) {
        let deadline_ns = if self.is_completed(op) { NEVER } else { deadline_after(timeout_ns) };
        if deadline_ns != NEVER {
            self.deadlines.insert(op, deadline_ns);
        }
    }

    /// Starts the clock again, for an operation that may have a deadline already.
    pub(crate) fn restart_timeout(&mut self, op: u16, timeout_ns: u64) {
        self.deadlines.remove(op);
        self.set_timeout(op, timeout_ns);
    }

    /// Gives an operation that has a deadline at least this much more time.
    pub(crate) fn postpone_deadline(&mut self, op: u16, timeout_ns: u64) {
        let deadline_ns = now_ns().saturating_add(timeout_ns);
        if self.deadlines.of(op) < deadline_ns {
            self.deadlines.remove(op);
            self.deadlines.insert(op, deadline_ns);
        }
    }

    /// No operation has an earlier deadline. One has exactly this, unless there are short operations.
    #[inline]
    pub(crate) fn next_deadline_ns(&self) -> u64 {
        self.deadlines.earliest_ns().min(self.short_deadline_ns)
    }

    pub(crate) fn pop_overdue(&mut self, now_ns: u64) -> Option<u16> {
        self.deadlines.pop_due(now_ns)
    }

    #[inline]
    pub(crate) fn outcome(&mut self, op: u16) -> &mut Outcome {
        &mut self.entries[usize::from(op)].outcome
    }

    /// # Panics
    /// If the operation has completed, since the arguments are then the caller's again.
    #[inline]
    pub(crate) fn arguments(&mut self, op: u16) -> &mut OpArguments {
        assert!(!self.is_completed(op));
        // SAFETY: the operation is in progress, and `&mut self` rules out a second reference.
        unsafe { self.argument_table.get(op) }
    }

    /// The plan's place, for an operation that has not retired.
    #[inline]
    pub(crate) fn plan_slot(&mut self, op: u16) -> &mut Option<Box<Plan>> {
        assert!(!self.entry(op).outcome.steps.has(Steps::RETIRED));
        // SAFETY: the plan is the core's until then, and `&mut self` rules out a second reference.
        unsafe { self.argument_table.plan(op) }
    }

    /// The plan of an operation that has one and has not retired.
    #[inline]
    pub(crate) fn plan(&mut self, op: u16) -> &mut Plan {
        self.plan_slot(op).as_mut().expect("the operation has a plan")
    }

    /// Records why an operation fails, or would if it ended with that kind of error now. An
    /// operation that has completed keeps the cause that it had.
    #[cold]
    pub(crate) fn explain(&mut self, op: u16, cause: Error) -> ErrorKind {
        let kind = cause.kind();
        if !self.is_completed(op) {
            self.arguments(op).cause = Some(cause);
            self.outcome(op).has_cause = true;
        }
        kind
    }

    /// The caller's stream has reached the point where the operation may start.
    pub(crate) fn open_gate(&mut self, op: u16) {
        let entry = &mut self.entries[usize::from(op)];
        entry.flags = entry.flags.with(Flags::GATED, false);
        if entry.retires_at_gate {
            self.advance(op, Steps::RETIRED);
        }
    }

    #[inline]
    pub(crate) fn service(&self, op: u16) -> Service {
        self.entry(op).service
    }

    #[inline]
    pub(crate) fn flags(&self, op: u16) -> Flags {
        self.entry(op).flags
    }

    #[inline]
    pub(crate) fn is_completed(&self, op: u16) -> bool {
        self.entry(op).outcome.steps.has(Steps::COMPLETED)
    }

    /// Whether it must not start yet. An ordered operation waits on the GPU instead.
    #[inline]
    pub(crate) fn is_gated(&self, op: u16) -> bool {
        self.flags(op).has(Flags::GATED) && !self.flags(op).has(Flags::ORDERED)
    }

    #[inline]
    pub(crate) fn is_copying(&self, op: u16) -> bool {
        self.entry(op).copies > 0
    }

    /// Takes the steps that are new, and tells the caller. `finish_replied` and short operations must count as this does.
    #[inline]
    pub(crate) fn advance(&mut self, op: u16, mut steps: Steps) {
        if steps.has(Steps::RETIRED) && self.is_gated(op) {
            self.entries[usize::from(op)].retires_at_gate = true;
            steps = steps.with(Steps::RETIRED, false);
        }
        let entry = &mut self.entries[usize::from(op)];
        let before = entry.outcome.steps;
        if before.has(steps) {
            return;
        }
        entry.outcome.steps = before.with(steps, true);
        if !before.has(Steps::COMPLETED) {
            if steps.has(Steps::COMPLETED) {
                self.deadlines.remove(op);
                match entry.outcome.status {
                    Ok(()) => self.counters.of(entry.outcome.path).operations.add(1),
                    Err(reason) => self.counters.errors[reason as usize].add(1),
                }
                if entry.has_duration {
                    entry.outcome.delivery = Delivery::Time { completed_ns: now_ns() };
                }
                if entry.timing.weight > 0 {
                    let (timing, Outcome { path, status, .. }) = (entry.timing, entry.outcome);
                    self.end_timing(timing, path, status.is_ok());
                }
            } else if steps == Steps::BUFFER_FREE && !entry.flags.has(Flags::REPORTS_COPY) {
                return;
            }
        }
        self.notices.push_back(self.entry(op).outcome.into());
    }

    #[inline]
    pub(crate) fn count_bytes(&self, op: u16, len: usize) {
        self.counters.of(self.entry(op).outcome.path).bytes.add(len as u64);
    }

    #[inline]
    pub(crate) fn has_timed_operations(&self) -> bool {
        self.timed > 0
    }

    /// Ends an operation that holds nothing.
    #[inline]
    pub(crate) fn finish(&mut self, op: u16, status: Result<(), ErrorKind>) {
        self.outcome(op).status = status;
        self.advance(op, Steps::ALL);
    }

    /// Ends an rpc call that has succeeded, has taken no step yet, and has nothing to do with the GPU.
    #[inline]
    pub(crate) fn finish_replied(&mut self, op: u16, request_len: usize, len: usize, (status, server_ns): (i32, u64)) {
        let entry = &mut self.entries[usize::from(op)];
        let (Outcome { path, tag, .. }, timing) = (entry.outcome, entry.timing);
        entry.outcome.steps = Steps::ALL;
        let done = Done { op, path, len, peer: None, tag };
        self.notices.push_back(Notice::Replied(Replied { done, status, server_ns }));
        self.deadlines.remove(op);
        let counters = self.counters.of(path);
        counters.operations.add(1);
        counters.bytes.add((request_len + len) as u64);
        if timing.weight > 0 {
            self.end_timing(timing, path, true);
        }
    }

    /// Counts a copy that the GPU or a NIC makes, until `end_copy`.
    pub(crate) fn begin_copy(&mut self, op: u16) {
        self.entries[usize::from(op)].copies += 1;
    }

    pub(crate) fn end_copy(&mut self, op: u16) {
        self.entries[usize::from(op)].copies -= 1;
    }
}

/// Short operations. Their service keeps their records, and promotes them all before any operation times out.
impl Ops {
    #[inline]
    pub(crate) fn has_short(&self) -> bool {
        self.short > 0
    }

    /// Counts a new one, whose buffer has this length.
    #[inline]
    pub(crate) fn begin_short(&mut self, len: usize) -> Timing {
        let mut timing = Timing::default();
        self.count_start(len, &mut timing);
        self.adopt_short();
        timing
    }

    /// The same for one whose start has been counted.
    #[inline]
    pub(crate) fn adopt_short(&mut self) {
        self.short += 1;
    }

    #[inline]
    pub(crate) fn note_short_deadline(&mut self, deadline_ns: u64) {
        self.short_deadline_ns = self.short_deadline_ns.min(deadline_ns);
    }

    #[inline]
    pub(crate) fn finish_short(&mut self, done: Done, timing: Timing) {
        self.notices.push_back(Notice::Done(done));
        self.count_success(&done, &timing);
        self.end_short();
    }

    /// Completes a borrow of the host memory at `address`. Its slot is kept, and says where the loan's end must go.
    #[inline]
    pub(crate) fn lend_short(
        &mut self,
        done: Done,
        timing: Timing,
        endpoint_index: u8,
        (address, has_tensor): (usize, bool),
    ) {
        let (steps, delivery) = (Steps::ALL.with(Steps::RETIRED, false), Delivery::Memory { address, on_gpu: false });
        self.notices.push_back(Notice::Op(Outcome { steps, has_tensor, delivery, ..done.into() }));
        let entry = &mut self.entries[usize::from(done.op)];
        (entry.service, entry.endpoint_index) = (Service::Relay, endpoint_index);
        self.count_success(&done, &timing);
        self.end_short();
    }

    /// The receive that has just finished has a dtype and shape in its arguments.
    pub(crate) fn add_tensor_to_last_notice(&mut self) {
        if let Some(notice) = self.notices.back_mut()
            && let Notice::Done(done) = *notice
        {
            *notice = Notice::Op(Outcome { has_tensor: true, ..done.into() });
        }
    }

    /// For `Resources::promote` alone.
    pub(crate) fn promote(&mut self, op: u16, flags: Flags, timing: Timing, deadline_ns: u64) {
        self.end_short();
        if deadline_ns != NEVER {
            self.deadlines.insert(op, deadline_ns);
        }
        self.entries[usize::from(op)] = OpEntry::new(op, Service::Relay, flags, timing);
    }

    #[inline]
    fn end_short(&mut self) {
        self.short -= 1;
        if self.short == 0 {
            self.short_deadline_ns = NEVER;
        }
    }
}
