//! The core's half of a client: each call's way from its start to its completion.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use zerocopy::FromZeros;

use super::ShortSender;
use super::active::ActiveCalls;
use super::link::{AwaitedCall, ClientLink};
use super::shared::ClientShared;
use crate::error::{Error, ErrorKind, Result};
use crate::ops::{Delivery, Flags, Steps};
use crate::resources::Resources;
use crate::rpc::pipe::{FrameProgress, peer_gone};
use crate::rpc::wire::Header;
use crate::sys::now_ns;

/// A spinning lane asks the kernel whether the server lives only after it has waited this long.
const PROBE_AFTER_NS: u64 = 10_000_000;
const TURNS_PER_CLOCK_READ: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum CallPhase {
    Free,
    /// It waits for the caller's CUDA stream to reach the point after which it may start: its gate.
    Gated,
    /// The GPU is copying its parts.
    Gathering,
    /// It waits for its turn on the link.
    Ready,
    /// Its request has begun to leave.
    Sent,
    /// Its request has begun to leave, and its caller has given up.
    Abandoned,
    /// The GPU is copying its reply, or parts that are no longer needed.
    Ending,
}

struct CallProgress {
    op: u16,
    phase: CallPhase,
    /// The header that was sent, with its id.
    request: Header,
}

pub(super) struct ClientCore {
    link: Option<Box<ClientLink>>,
    pub(super) shared: Arc<ClientShared>,
    granted_inflight: usize,
    next_id: u64,
    /// Each slot's call.
    calls: Box<[CallProgress]>,
    active: ActiveCalls,
    /// The slots whose requests have not begun to leave, in the order of their submission.
    queued: VecDeque<u8>,
    /// The slots that await their responses, in that same order.
    sent: VecDeque<u8>,
    /// What calls fail with while there is no link.
    pub(super) refusal: Error,
    /// A descriptor has been ready, so the link needs a turn even with no call in flight.
    must_look: bool,
    server_is_gone: bool,
    idle_turns: u32,
    /// When to ask the kernel whether the server lives.
    probe_at_ns: Option<u64>,
}

impl ClientCore {
    pub(super) fn new(shared: Arc<ClientShared>) -> Self {
        let slots = shared.limits.inflight as usize;
        let free = |_| CallProgress { op: 0, phase: CallPhase::Free, request: Header::new_zeroed() };
        Self {
            active: ActiveCalls::new(shared.clone()),
            shared,
            link: None,
            granted_inflight: 0,
            next_id: 1,
            calls: (0..slots).map(free).collect(),
            queued: VecDeque::with_capacity(slots),
            sent: VecDeque::with_capacity(slots),
            refusal: Error::fixed(ErrorKind::Closed, "the client has not been connected"),
            must_look: false,
            server_is_gone: false,
            idle_turns: 0,
            probe_at_ns: None,
        }
    }

    /// Whether a pass has anything to do for it.
    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.link.is_some() && (self.must_look || !self.sent.is_empty() || !self.queued.is_empty())
    }

    #[inline]
    pub(super) fn is_connected(&self) -> bool {
        self.link.is_some()
    }

    pub(super) fn has_calls(&self) -> bool {
        !self.active.is_empty()
    }

    /// The slot of this operation, if it is one of our calls.
    pub(super) fn slot_of(&self, op: u16) -> Option<u8> {
        self.calls.iter().position(|call| call.op == op && call.phase != CallPhase::Free).map(|slot| slot as u8)
    }

    #[inline]
    fn call(&mut self, slot: u8) -> &mut CallProgress {
        &mut self.calls[usize::from(slot)]
    }

    pub(super) fn attach(
        &mut self,
        lane: &mut Resources,
        link: Box<ClientLink>,
        granted_inflight: u32,
        key: u64,
    ) -> Result<()> {
        link.descriptors().try_for_each(|(fd, interest)| lane.poller.add(fd, key, interest))?;
        (self.link, self.granted_inflight, self.server_is_gone) = (Some(link), granted_inflight as usize, false);
        self.shared.set_last_error(None);
        self.shared.granted_inflight.store(granted_inflight, Ordering::Relaxed);
        Ok(())
    }

    /// Ends the connection, and only then tells each call.
    #[cold]
    pub(super) fn disconnect(&mut self, lane: &mut Resources, cause: Error) {
        if let Some(link) = self.link.take() {
            link.descriptors().for_each(|(fd, _)| lane.poller.remove(fd));
        }
        self.refusal = match cause.kind() {
            ErrorKind::PeerGone | ErrorKind::Closed => cause.clone(),
            _ => Error::new(ErrorKind::Closed, format!("the client is not connected: {cause}")),
        };
        self.shared.set_last_error(Some(cause.clone()));
        self.shared.granted_inflight.store(0, Ordering::Relaxed);
        self.shared.has_unsent_requests.store(false, Ordering::Relaxed);
        // Callers count ids as they submit, so a queued call uses up its id though it never left.
        self.next_id += self.queued.len() as u64;
        // One operation's timeout or cancellation is not that of the others.
        let is_one_operations = matches!(cause.kind(), ErrorKind::TimedOut | ErrorKind::Cancelled);
        let cause = if is_one_operations { self.refusal.clone() } else { cause };
        while let Some(slot) = self.sent.pop_front().or_else(|| self.queued.pop_front()) {
            let op = self.call(slot).op;
            if lane.ops.outcome(op).status.is_ok() {
                lane.ops.explain(op, cause.clone());
            }
            self.end(lane, slot, Err(cause.kind()));
        }
    }

    /// # Safety
    /// The slot has this operation's plan, whose memory stays valid until it is reported free.
    #[inline]
    pub(super) unsafe fn start(&mut self, lane: &mut Resources, op: u16, slot: u8) {
        // SAFETY: the caller vouches for the memory. Only `end` and `abort` report it free, and they tell `active` first.
        unsafe { self.active.begin(slot) };
        (self.call(slot).op, self.call(slot).phase) = (op, CallPhase::Gated);
        let (plan, outcome) = (self.active.get(slot).plan, lane.ops.outcome(op));
        (outcome.path, outcome.tag) = (Some(plan.path), plan.header.generation.get());
        if plan.has_left {
            return self.mark_sent(slot);
        }
        if lane.ops.flags(op).has_any(Flags::USES_GPU) || !self.queued.is_empty() {
            return self.enqueue(lane, op, slot);
        }
        self.finish_gathering(slot);
        match self.try_begin(slot) {
            Ok(true) => {}
            Ok(false) => self.queued.push_back(slot),
            Err(error) => return self.fail(lane, error),
        }
        self.note_unsent();
    }

    /// Starts a call that has to wait for the GPU, or for earlier calls.
    #[inline(never)]
    fn enqueue(&mut self, lane: &mut Resources, op: u16, slot: u8) {
        self.queued.push_back(slot);
        if !lane.ops.is_gated(op) {
            self.gather(lane, slot);
        }
        // The response cannot have come yet, so looking for it would only cost a system call.
        if let Err(error) = self.send() {
            self.fail(lane, error);
        }
    }

    /// The way out for a short call, if one could leave at once.
    #[inline]
    pub(super) fn short_sender(&mut self) -> Option<ShortSender<'_>> {
        let pipe = self.link.as_mut()?.between_frames()?;
        (self.queued.is_empty() && self.sent.len() < self.granted_inflight)
            .then(|| ShortSender::new(pipe, self.next_id))
    }

    /// Copies a call's parts into its slot, once the call may start.
    #[inline]
    fn gather(&mut self, lane: &mut Resources, slot: u8) {
        let op = self.call(slot).op;
        let mut status = self.active.get(slot).copy_gpu_parts(lane, op);
        if lane.ops.flags(op).has(Flags::ORDERED) {
            status = status.and_then(|()| lane.order_callers_stream(op));
        }
        match status {
            Ok(()) if lane.ops.is_copying(op) => self.call(slot).phase = CallPhase::Gathering,
            Ok(()) => self.finish_gathering(slot),
            Err(reason) => self.withdraw(lane, slot, reason),
        }
    }

    /// Host parts come last: only the end of an ordered call's GPU copies shows that its gate has opened.
    #[inline]
    fn finish_gathering(&mut self, slot: u8) {
        self.active.get(slot).copy_host_parts();
        self.call(slot).phase = CallPhase::Ready;
    }

    /// The caller's stream has reached a call's gate, or one of its copies has finished.
    pub(super) fn on_signal(&mut self, lane: &mut Resources, slot: u8, status: Result<(), ErrorKind>) {
        let CallProgress { op, phase, .. } = *self.call(slot);
        match (phase, status) {
            (CallPhase::Gated | CallPhase::Gathering, Err(reason)) => self.withdraw(lane, slot, reason),
            (CallPhase::Gated, _) => self.gather(lane, slot),
            (CallPhase::Gathering, _) if !lane.ops.is_copying(op) => self.finish_gathering(slot),
            (CallPhase::Ending, _) if status.is_err() || !lane.ops.is_copying(op) => self.end(lane, slot, status),
            _ => {}
        }
    }

    /// Gives a call up. One whose reply is already being copied to the GPU is left to finish.
    pub(super) fn abort(&mut self, lane: &mut Resources, slot: u8, reason: ErrorKind) {
        let CallProgress { op, phase, .. } = *self.call(slot);
        match phase {
            CallPhase::Free | CallPhase::Abandoned | CallPhase::Ending => {}
            _ if reason == ErrorKind::TimedOut && !self.active.get(slot).plan.abandons && self.is_connected() => {
                let cause = Error::fixed(reason, "a call's time-out passed, which broke the connection");
                lane.ops.outcome(op).status = Err(lane.ops.explain(op, cause.clone()));
                self.disconnect(lane, cause);
            }
            CallPhase::Sent => {
                self.call(slot).phase = CallPhase::Abandoned;
                self.active.abandon(slot);
                lane.ops.outcome(op).status = Err(reason);
                let is_detached = self.active.get(slot).plan.is_detached;
                lane.ops.advance(op, Steps::COMPLETED.with(Steps::BUFFER_FREE, is_detached));
            }
            CallPhase::Gated | CallPhase::Gathering | CallPhase::Ready => self.withdraw(lane, slot, reason),
        }
    }

    /// Ends a call of which the server has seen nothing.
    fn withdraw(&mut self, lane: &mut Resources, slot: u8, reason: ErrorKind) {
        self.queued.retain(|&queued| queued != slot);
        self.note_unsent();
        self.end(lane, slot, Err(reason));
    }

    /// Retires a call that is in neither queue, as soon as the GPU is done with it. Its first failure stands.
    #[inline]
    fn end(&mut self, lane: &mut Resources, slot: u8, status: Result<(), ErrorKind>) {
        let op = self.call(slot).op;
        let status = lane.ops.outcome(op).status.and(status);
        if !lane.ops.is_copying(op) {
            self.call(slot).phase = CallPhase::Free;
            self.active.end(slot);
            return lane.ops.finish(op, status);
        }
        self.call(slot).phase = CallPhase::Ending;
        lane.ops.outcome(op).status = status;
        if status.is_err() {
            lane.ops.advance(op, Steps::COMPLETED);
        }
    }

    /// Takes one bounded turn, and says whether anything happened.
    #[inline]
    pub(super) fn drive(&mut self, lane: &mut Resources) -> bool {
        let is_quiet = !self.has_unsent() && self.link.as_ref().is_some_and(|link| link.is_empty());
        if !is_quiet && self.take_short_reply(lane).is_some() {
            self.probe_at_ns = None;
            return true;
        }
        let moved = if is_quiet { Ok(false) } else { self.receive_and_send(lane) };
        match moved {
            Ok(true) => self.probe_at_ns = None,
            Ok(false) if self.server_is_gone => self.fail(lane, peer_gone()),
            Ok(false) => return self.count_idle_turn(),
            Err(error) => self.fail(lane, error),
        }
        true
    }

    #[cold]
    fn fail(&mut self, lane: &mut Resources, error: Error) {
        // A failed send must not cost the replies that have arrived.
        while error.kind() == ErrorKind::PeerGone && self.receive(lane) == Ok(true) {}
        let cause = self.link.as_ref().map_or(error.clone(), |link| link.root_cause(error));
        self.disconnect(lane, cause);
    }

    /// Probes the server now and then, and says whether it has.
    #[inline]
    fn count_idle_turn(&mut self) -> bool {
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

    /// Completes the oldest call if its reply is next, in a short slot, and nothing about either is unusual. Otherwise
    /// it changes nothing, and leaves the frame to `receive`.
    #[inline]
    fn take_short_reply(&mut self, lane: &mut Resources) -> Option<()> {
        let (slot, pipe) = (*self.sent.front()?, self.link.as_mut()?.between_frames()?);
        let (progress, response) = (&mut self.calls[usize::from(slot)], pipe.peek_short()?);
        let is_usual = progress.phase == CallPhase::Sent
            && self.queued.is_empty()
            && response.is_success_of(&progress.request)
            && !lane.ops.flags(progress.op).has_any(Flags::USES_GPU);
        let len = is_usual.then_some(response.len.get() as usize)?;
        pipe.take_short(self.active.get(slot).whole_reply_room(len)?);
        let reply = (response.status.get(), response.server_ns.get());
        lane.ops.finish_replied(progress.op, progress.request.len.get() as usize, len, reply);
        progress.phase = CallPhase::Free;
        self.active.end(slot);
        self.sent.pop_front();
        Some(())
    }

    /// Replies come first: those that came before the server left count, though sending would fail.
    #[inline(never)]
    fn receive_and_send(&mut self, lane: &mut Resources) -> Result<bool> {
        Ok(self.receive(lane)? | (self.has_unsent() && self.send()?))
    }

    fn send(&mut self) -> Result<bool> {
        let mut moved = false;
        if let (Some(link), Some(&slot)) = (self.link.as_mut().filter(|link| link.is_sending()), self.sent.back()) {
            moved = link.send_more(self.active.get(slot))?;
        }
        while let Some(slot) = self.queued.pop_front() {
            if self.call(slot).phase != CallPhase::Ready || !self.try_begin(slot)? {
                self.queued.push_front(slot);
                break;
            }
            moved = true;
        }
        self.note_unsent();
        Ok(moved)
    }

    /// Begins to send a ready call that is in neither queue, if there is room for it. After an error it is in one.
    fn try_begin(&mut self, slot: u8) -> Result<bool> {
        let Some(link) = self.link.as_mut().filter(|_| self.sent.len() < self.granted_inflight) else {
            return Ok(false);
        };
        if !link.can_begin().inspect_err(|_| self.queued.push_front(slot))? {
            return Ok(false);
        }
        let call = self.active.get(slot);
        let header = call.plan.header.with_id(self.next_id);
        let begun = link.begin(call, &header);
        self.mark_sent(slot);
        begun.map(|()| true)
    }

    /// A call's request has begun to leave, with the next id.
    #[inline]
    fn mark_sent(&mut self, slot: u8) {
        let request = self.active.get(slot).plan.header.with_id(self.next_id);
        (self.call(slot).phase, self.call(slot).request) = (CallPhase::Sent, request);
        (self.next_id, self.idle_turns) = (self.next_id + 1, 0);
        self.sent.push_back(slot);
    }

    #[inline]
    fn has_unsent(&self) -> bool {
        !self.queued.is_empty() || self.link.as_ref().is_some_and(|link| link.is_sending())
    }

    #[inline]
    fn note_unsent(&self) {
        let has_unsent = self.has_unsent();
        // Storing the same value would take the cache line from a worker's caller.
        if self.shared.has_unsent_requests.load(Ordering::Relaxed) != has_unsent {
            self.shared.has_unsent_requests.store(has_unsent, Ordering::Relaxed);
        }
    }

    #[inline]
    fn receive(&mut self, lane: &mut Resources) -> Result<bool> {
        let (oldest, Some(link)) = (self.sent.front().copied(), &mut self.link) else { return Ok(false) };
        // A reply may overwrite its own request's parts, so none is read until that request has wholly left.
        if (oldest.is_none() && !self.must_look) || (self.sent.len() == 1 && link.is_sending()) {
            return Ok(false);
        }
        let awaited = oldest.map(|slot| (self.active.get(slot), &self.calls[usize::from(slot)].request));
        let progress = link.receive(AwaitedCall(awaited))?;
        if let (FrameProgress::Whole, Some(slot)) = (progress, oldest) {
            let response = *link.response();
            self.sent.pop_front();
            self.deliver(lane, slot, &response);
        }
        Ok(progress != FrameProgress::Idle)
    }

    #[inline]
    fn deliver(&mut self, lane: &mut Resources, slot: u8, response: &Header) {
        let CallProgress { op, phase, .. } = *self.call(slot);
        if phase == CallPhase::Abandoned {
            return self.end(lane, slot, Ok(()));
        }
        let (mut call, len) = (self.active.get(slot), response.len.get() as usize);
        let outcome = lane.ops.outcome(op);
        outcome.delivery = Delivery::Reply { status: response.status.get(), server_ns: response.server_ns.get() };
        outcome.len = len;
        lane.ops.count_bytes(op, call.plan.header.len.get() as usize + len);
        let status = if response.status < 0 { Err(ErrorKind::Remote) } else { call.copy_staged_reply(lane, op, len) };
        self.end(lane, slot, status);
    }

    /// One of the link's descriptors is ready.
    pub(super) fn on_ready(&mut self) {
        self.must_look = true;
        self.server_is_gone |= self.link.as_ref().is_some_and(|link| !link.clear_wake_ups());
    }

    pub(super) fn arm(&self) {
        self.link.iter().for_each(|link| link.arm());
    }

    pub(super) fn disarm(&self) {
        self.link.iter().for_each(|link| link.disarm());
    }
}
