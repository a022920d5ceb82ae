//! The core's half of a client: each call's way from its gate to its completion.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use zerocopy::FromZeros;

use super::link::{Due, Link};
use super::stage::{Part, Passage, Plan, Stage};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Span;
use crate::ops::{Delivery, Flags, Steps};
use crate::resources::Resources;
use crate::rpc::pipe::{Reading, peer_gone};
use crate::rpc::wire::Header;
use crate::sys::now_ns;

/// A spinning lane asks the kernel whether the server lives only after it has waited this long.
const PROBE_AFTER_NS: u64 = 10_000_000;
const TURNS_PER_CLOCK_READ: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Free,
    /// It waits for the caller's stream.
    Gated,
    /// The GPU is copying its parts.
    Gathering,
    Ready,
    /// Its request has begun to leave.
    Sent,
    /// The same, and its caller has given up.
    Abandoned,
    /// The GPU is copying its reply, or parts that are no longer needed.
    Ending,
}

struct Progress {
    op: u16,
    phase: Phase,
    request: Header,
}

pub(super) struct Connection {
    /// It drops before the memory that it can reach.
    link: Option<Box<Link>>,
    pub(super) stage: Arc<Stage>,
    granted_inflight: usize,
    next_id: u64,
    /// By slot.
    calls: Box<[Progress]>,
    /// Slots, in the order of their submission.
    queued: VecDeque<u8>,
    sent: VecDeque<u8>,
    /// What calls fail with while there is no link.
    pub(super) refusal: ErrorKind,
    /// The descriptors have shown something.
    must_look: bool,
    server_is_gone: bool,
    idle_turns: u32,
    probe_at_ns: Option<u64>,
}

impl Connection {
    pub(super) fn new(stage: Arc<Stage>) -> Self {
        let slots = stage.limits.inflight as usize;
        let free = |_| Progress { op: 0, phase: Phase::Free, request: Header::new_zeroed() };
        Self {
            stage,
            link: None,
            granted_inflight: 0,
            next_id: 1,
            calls: (0..slots).map(free).collect(),
            queued: VecDeque::with_capacity(slots),
            sent: VecDeque::with_capacity(slots),
            refusal: ErrorKind::Closed,
            must_look: false,
            server_is_gone: false,
            idle_turns: 0,
            probe_at_ns: None,
        }
    }

    /// Whether a pass has anything to do for it.
    #[inline(always)]
    pub(super) fn is_busy(&self) -> bool {
        self.link.is_some() && (self.must_look || !self.sent.is_empty() || !self.queued.is_empty())
    }

    #[inline(always)]
    pub(super) fn is_connected(&self) -> bool {
        self.link.is_some()
    }

    pub(super) fn has_calls(&self) -> bool {
        self.calls.iter().any(|call| call.phase != Phase::Free)
    }

    /// The slot of this operation, if it is one of our calls.
    pub(super) fn slot_of(&self, op: u16) -> Option<u8> {
        self.calls.iter().position(|call| call.op == op && call.phase != Phase::Free).map(|slot| slot as u8)
    }

    #[inline(always)]
    fn call(&mut self, slot: u8) -> &mut Progress {
        &mut self.calls[usize::from(slot)]
    }

    /// The plan of a slot that is not free. It must not be used once the call has been retired.
    #[inline(always)]
    fn plan<'a>(&self, slot: u8) -> &'a Plan {
        debug_assert!(self.calls[usize::from(slot)].phase != Phase::Free);
        // SAFETY: the call is in flight, and the stage outlives it.
        unsafe { &*std::ptr::from_ref(self.stage.plan(slot)) }
    }

    pub(super) fn attach(
        &mut self,
        lane: &mut Resources,
        link: Box<Link>,
        granted_inflight: u32,
        key: u64,
    ) -> Result<()> {
        link.descriptors().try_for_each(|(fd, interest)| lane.poller.add(fd, key, interest))?;
        (self.link, self.granted_inflight, self.server_is_gone) = (Some(link), granted_inflight as usize, false);
        self.stage.set_last_error(None);
        self.stage.granted_inflight.store(granted_inflight, Ordering::Relaxed);
        Ok(())
    }

    /// Ends the connection, and only then tells each call.
    #[cold]
    pub(super) fn break_off(&mut self, lane: &mut Resources, cause: Error) {
        if let Some(link) = self.link.take() {
            link.descriptors().for_each(|(fd, _)| lane.poller.remove(fd));
        }
        let reason = cause.kind();
        self.refusal = if reason == ErrorKind::PeerGone { reason } else { ErrorKind::Closed };
        self.stage.set_last_error(Some(cause));
        self.stage.granted_inflight.store(0, Ordering::Relaxed);
        self.stage.has_unsent_requests.store(false, Ordering::Relaxed);
        // Ids are never used twice, even those that were only foreseen.
        self.next_id += self.queued.len() as u64;
        let reason = if matches!(reason, ErrorKind::TimedOut | ErrorKind::Cancelled) { self.refusal } else { reason };
        while let Some(slot) = self.sent.pop_front().or_else(|| self.queued.pop_front()) {
            self.end(lane, slot, Err(reason));
        }
    }

    /// # Safety
    /// The slot has this operation's plan, whose memory stays valid until it is reported free.
    #[inline(always)]
    pub(super) unsafe fn start(&mut self, lane: &mut Resources, op: u16, slot: u8) {
        (self.call(slot).op, self.call(slot).phase) = (op, Phase::Gated);
        self.queued.push_back(slot);
        let (plan, outcome) = (self.plan(slot), lane.ops.outcome(op));
        (outcome.path, outcome.tag) = (Some(plan.path), plan.header.generation.get());
        if !lane.ops.is_gated(op) {
            self.gather(lane, slot);
        }
        // The response cannot have come yet, so looking for it would only cost a system call.
        if let Err(error) = self.send() {
            self.fail(lane, error);
        }
    }

    /// The parts that are copied once the call may start.
    #[inline(always)]
    fn copied_parts<'a>(&self, slot: u8, on_gpu: bool) -> impl Iterator<Item = &'a Part> + use<'a> {
        self.plan(slot).parts.iter().filter(move |part| part.passage == Passage::Copied && part.source.on_gpu == on_gpu)
    }

    #[inline(always)]
    fn gather(&mut self, lane: &mut Resources, slot: u8) {
        let op = self.call(slot).op;
        // SAFETY: `start` vouched for the source, and the slot stays ours while the GPU copies.
        let copy = |part: &Part| unsafe { lane.copy(op, self.stage.place_of(slot, part), part.source, 0) };
        let mut status = self.copied_parts(slot, true).try_for_each(copy);
        if lane.ops.flags(op).has(Flags::ORDERED) {
            status = status.and_then(|()| lane.order_callers_stream(op));
        }
        match status {
            Ok(()) if lane.ops.is_copying(op) => self.call(slot).phase = Phase::Gathering,
            Ok(()) => self.finish_gathering(slot),
            Err(reason) => self.withdraw(lane, slot, reason),
        }
    }

    /// Host parts come last: only the end of an ordered call's GPU copies shows that its gate has opened.
    #[inline(always)]
    fn finish_gathering(&mut self, slot: u8) {
        // SAFETY: `start` vouched for the sources, and the slot has not begun to leave.
        self.copied_parts(slot, false).for_each(|part| unsafe { self.stage.copy_part(slot, part) });
        self.call(slot).phase = Phase::Ready;
    }

    /// The caller's stream has reached a call's gate, or one of its copies has finished.
    pub(super) fn on_signal(&mut self, lane: &mut Resources, slot: u8, status: Result<(), ErrorKind>) {
        let Progress { op, phase, .. } = *self.call(slot);
        match (phase, status) {
            (Phase::Gated | Phase::Gathering, Err(reason)) => self.withdraw(lane, slot, reason),
            (Phase::Gated, _) => self.gather(lane, slot),
            (Phase::Gathering, _) if !lane.ops.is_copying(op) => self.finish_gathering(slot),
            (Phase::Ending, _) if status.is_err() || !lane.ops.is_copying(op) => self.end(lane, slot, status),
            _ => {}
        }
    }

    /// Gives a call up. One whose reply is already being copied to the GPU is left to finish.
    pub(super) fn abort(&mut self, lane: &mut Resources, slot: u8, reason: ErrorKind) {
        let Progress { op, phase, .. } = *self.call(slot);
        match phase {
            Phase::Free | Phase::Abandoned | Phase::Ending => {}
            _ if reason == ErrorKind::TimedOut && !self.plan(slot).abandons && self.is_connected() => {
                lane.ops.outcome(op).status = Err(reason);
                self.break_off(lane, Error::fixed(reason, "a call's time-out passed, which broke the connection"));
            }
            Phase::Sent => {
                self.call(slot).phase = Phase::Abandoned;
                lane.ops.outcome(op).status = Err(reason);
                lane.ops.advance(op, Steps::COMPLETED.with(Steps::BUFFER_FREE, self.plan(slot).is_detached));
            }
            Phase::Gated | Phase::Gathering | Phase::Ready => self.withdraw(lane, slot, reason),
        }
    }

    /// Ends a call of which the server has seen nothing.
    fn withdraw(&mut self, lane: &mut Resources, slot: u8, reason: ErrorKind) {
        self.queued.retain(|&queued| queued != slot);
        self.note_unsent();
        self.end(lane, slot, Err(reason));
    }

    /// Retires a call that is in neither queue, as soon as the GPU is done with it. Its first failure stands.
    #[inline(always)]
    fn end(&mut self, lane: &mut Resources, slot: u8, status: Result<(), ErrorKind>) {
        let op = self.call(slot).op;
        let status = lane.ops.outcome(op).status.and(status);
        if !lane.ops.is_copying(op) {
            self.call(slot).phase = Phase::Free;
            return lane.ops.finish(op, status);
        }
        self.call(slot).phase = Phase::Ending;
        lane.ops.outcome(op).status = status;
        if status.is_err() {
            lane.ops.advance(op, Steps::COMPLETED);
        }
    }

    /// Takes one bounded turn, and says whether anything happened.
    #[inline(always)]
    pub(super) fn drive(&mut self, lane: &mut Resources) -> bool {
        // Replies first: those that came before the server left count, though sending would fail.
        let moved = self.receive(lane).and_then(|received| Ok(self.send()? | received));
        match moved {
            Ok(true) => self.probe_at_ns = None,
            Ok(false) if self.server_is_gone => self.fail(lane, peer_gone()),
            Ok(false) => return self.wait(),
            Err(error) => self.fail(lane, error),
        }
        true
    }

    #[cold]
    fn fail(&mut self, lane: &mut Resources, error: Error) {
        // A failed send must not cost the replies that have arrived.
        while error.kind() == ErrorKind::PeerGone && self.receive(lane) == Ok(true) {}
        let cause = self.link.as_ref().map_or(error.clone(), |link| link.blame(error));
        self.break_off(lane, cause);
    }

    #[inline(always)]
    fn wait(&mut self) -> bool {
        self.must_look = false;
        self.idle_turns = self.idle_turns.wrapping_add(1);
        if self.idle_turns.is_multiple_of(TURNS_PER_CLOCK_READ)
            && self.link.as_ref().is_some_and(|link| !link.notices_death())
        {
            let now_ns = now_ns();
            if now_ns >= *self.probe_at_ns.get_or_insert(now_ns + PROBE_AFTER_NS) {
                self.probe_at_ns = None;
                self.on_ready();
                // That may have swallowed a wake-up, so the lane must look again before it sleeps.
                return true;
            }
        }
        false
    }

    #[inline(always)]
    fn send(&mut self) -> Result<bool> {
        let mut moved = self.link.as_mut().map_or(Ok(false), |link| link.flush())?;
        while let Some(&slot) = self.queued.front() {
            let plan = self.plan(slot);
            let (call, Some(link)) = (&mut self.calls[usize::from(slot)], &mut self.link) else { break };
            if call.phase != Phase::Ready || self.sent.len() == self.granted_inflight || !link.can_begin()? {
                break;
            }
            (call.phase, call.request) = (Phase::Sent, plan.header);
            call.request.id = self.next_id.into();
            self.next_id += 1;
            self.queued.pop_front();
            self.sent.push_back(slot);
            // SAFETY: the call is gathered, and is retired only after its response or the link's end.
            unsafe { link.begin(&self.stage, slot, plan, &call.request) }?;
            link.flush()?;
            (moved, self.idle_turns) = (true, 0);
        }
        self.note_unsent();
        Ok(moved)
    }

    #[inline(always)]
    fn note_unsent(&self) {
        let has_unsent = !self.queued.is_empty() || self.link.as_ref().is_some_and(|link| link.is_sending());
        // Storing the same value would take the cache line from a worker's caller.
        if self.stage.has_unsent_requests.load(Ordering::Relaxed) != has_unsent {
            self.stage.has_unsent_requests.store(has_unsent, Ordering::Relaxed);
        }
    }

    #[inline(always)]
    fn receive(&mut self, lane: &mut Resources) -> Result<bool> {
        let oldest = self.sent.front().map(|&slot| (slot, self.plan(slot)));
        let Some(link) = &mut self.link else { return Ok(false) };
        if (oldest.is_none() && !self.must_look) || (self.sent.len() == 1 && link.is_sending()) {
            return Ok(false);
        }
        let due = oldest.map(|(slot, plan)| {
            let call = &self.calls[usize::from(slot)];
            Due { slot, request: &call.request, plan: (call.phase == Phase::Sent).then_some(plan) }
        });
        let reading = link.receive(&self.stage, due)?;
        if let (Reading::Whole, Some((slot, _))) = (reading, oldest) {
            let response = *link.response();
            self.sent.pop_front();
            self.deliver(lane, slot, &response);
        }
        Ok(reading != Reading::Idle)
    }

    #[inline(always)]
    fn deliver(&mut self, lane: &mut Resources, slot: u8, response: &Header) {
        let Progress { op, phase, .. } = *self.call(slot);
        if phase == Phase::Abandoned {
            return self.end(lane, slot, Ok(()));
        }
        let (plan, mut left) = (self.plan(slot), response.len.get() as usize);
        let outcome = lane.ops.outcome(op);
        outcome.delivery = Delivery::Reply { status: response.status.get(), server_ns: response.server_ns.get() };
        outcome.len = left;
        lane.ops.count_bytes(op, plan.header.len.get() as usize + left);
        let mut status = if response.status < 0 { Err(ErrorKind::Remote) } else { Ok(()) };
        for range in &plan.ranges {
            let from = Span { address: range.landing, len: left.min(range.target.len), on_gpu: false };
            left -= from.len;
            // SAFETY: `start` vouched for the target, and the slot stays ours while the GPU copies.
            unsafe {
                match range.is_staged() && from.len > 0 {
                    false => {}
                    true if range.target.on_gpu => status = status.and_then(|()| lane.copy(op, range.target, from, 0)),
                    true => (range.target.address as *mut u8).copy_from_nonoverlapping(from.address as _, from.len),
                }
            }
        }
        self.end(lane, slot, status);
    }

    /// One of the link's descriptors is ready.
    pub(super) fn on_ready(&mut self) {
        self.must_look = true;
        self.server_is_gone |= self.link.as_ref().is_some_and(|link| !link.clear());
    }

    pub(super) fn arm(&self) {
        self.link.iter().for_each(|link| link.arm());
    }

    pub(super) fn disarm(&self) {
        self.link.iter().for_each(|link| link.disarm());
    }
}
