//! The reader's side of a parcel: claiming it, copying or borrowing it, and returning it.

use spinlane_ring::parcel::{ParcelId, Placement, Sighting};
use spinlane_ring::returns::{Return, Verdict};

use super::far::Record;
use super::layout::space;
use super::limits::{MAX_REGIONS, PASS_BYTES, STRIDES, is_within_quota};
use super::link::RegionState;
use super::mail::Request;
use super::port::Port;
use super::transfer::{Cx, Queue, Role, Stake};
use crate::error::ErrorKind;
use crate::memory::Span;
use crate::ops::{Flags, NO_OP, Path, Sink, Steps};

/// It is renewed while only our own copy is left. It runs out if the owner takes back what it said.
const GRACE_NS: u64 = 1_000_000;
/// This is given once.
const FAR_GRACE_NS: u64 = 100_000_000;

/// What an operation finds when it looks at a parcel.
pub(super) enum Finding {
    Wait,
    /// The parcel has ended.
    Gone,
    /// The peer wrote nonsense.
    Malformed,
    /// A message of `len` bytes is there, but this operation cannot take it.
    Unsuitable {
        len: usize,
        reason: ErrorKind,
    },
    Ready(Found),
}

/// A parcel that has been checked, and may be claimed.
#[derive(Clone, Copy)]
pub(super) struct Found {
    id: ParcelId,
    pub(super) len: usize,
    /// None for an operation that discards it.
    place: Option<(Span, u64, Path)>,
}

impl Port {
    pub(super) fn start_get(&mut self, cx: &mut Cx<'_>, op: u16) {
        match self.route(cx, op) {
            Ok(Some(index)) => {
                self.bind(cx, op, index);
                if self.far.is_some() {
                    self.follow_ticket(cx, index, op);
                }
                let first_in_line = self.links[index].gets.is_empty() || cx.lane.ops.flags(op).has(Flags::ORDERED);
                self.requeue(cx, op, Queue::Gets);
                if first_in_line {
                    self.serve_get(cx, index, op);
                }
            }
            Ok(None) => self.requeue(cx, op, Queue::Unrouted),
            Err(reason) => self.end_inbound(cx, op, Err(reason)),
        }
    }

    pub(super) fn serve_gets(&mut self, cx: &mut Cx<'_>, index: u16) {
        let mut next = self.links[index].gets.front();
        while let Some(op) = next.filter(|_| cx.budget_bytes > 0) {
            next = cx.lane.ops.queues.after(op);
            self.serve_get(cx, index, op);
        }
    }

    fn serve_get(&mut self, cx: &mut Cx<'_>, index: u16, op: u16) {
        if cx.transfer(op).stake == Stake::None {
            if cx.lane.ops.is_gated(op) {
                return;
            }
            let id = cx.transfer(op).parcel;
            let reason = match self.inspect(cx, index, op, id) {
                Finding::Wait => return,
                Finding::Ready(found) if self.claim(cx, index, op, found) => {
                    let link = &mut self.links[index];
                    if !link.rings.is_severed_there() {
                        return self.drain(cx, index, op);
                    }
                    // The owner would never hear of this read, so the ticket stays for another.
                    link.remote.board.claim(id.slot).withdraw(id, link.remote.claimant);
                    self.condemn(index, ErrorKind::PeerGone);
                    ErrorKind::PeerGone
                }
                Finding::Ready(_) | Finding::Gone => ErrorKind::Stale,
                Finding::Unsuitable { reason, .. } => reason,
                Finding::Malformed => {
                    self.condemn(index, ErrorKind::Protocol);
                    ErrorKind::Protocol
                }
            };
            cx.spend(0);
            return self.end_inbound(cx, op, Err(reason));
        }
        self.drain(cx, index, op);
    }

    /// Checks everything that the owner says of a parcel, and whether `op` can take it now.
    #[inline]
    pub(super) fn inspect(&mut self, cx: &mut Cx<'_>, index: u16, op: u16, id: ParcelId) -> Finding {
        let is_ordered = cx.lane.ops.flags(op).has(Flags::ORDERED);
        let transfer = cx.transfer(op);
        let (by_ticket, sink) = (transfer.role == Role::Get, transfer.sink);
        let board = &self.links[index].remote.board;
        if usize::from(id.slot) >= board.slots {
            return if by_ticket { Finding::Gone } else { Finding::Malformed };
        }
        spinlane_ring::sync::prefetch(board.claim(id.slot));
        let (len, placement) = match board.descriptor(id.slot).inspect(id) {
            Sighting::Open { len, placement } => (len as usize, placement),
            Sighting::Early if by_ticket => return Finding::Wait,
            Sighting::Early => return Finding::Malformed,
            Sighting::Gone => return Finding::Gone,
        };
        let unsuitable = |reason| Finding::Unsuitable { len, reason };
        match sink {
            Sink::Discard => return Finding::Ready(Found { id, len, place: None }),
            Sink::Copy if len > transfer.buffer.len => return unsuitable(ErrorKind::TooSmall),
            _ => {}
        }
        let Some(placement) = placement else { return Finding::Wait };
        let is_whole = board.descriptor(id.slot).written() == Some(len as u64);
        let insisted = transfer.insisted;
        let located = match u32::try_from(placement.route).ok().and_then(Path::from_code) {
            None => Err(Finding::Malformed),
            Some(_) if self.links[index].far.is_some() => self.locate_far(cx, index, op, placement, len),
            Some(path) => self.locate(index, placement, len).map(|window| (window, path)),
        };
        let (window, path) = match located {
            Ok(located) => located,
            Err(finding) => return finding,
        };
        if window.len != len && !(window.len > 0 && window.len < len && window.len.is_multiple_of(STRIDES)) {
            return Finding::Malformed;
        }
        if insisted.is_some_and(|insisted| insisted != path) {
            return unsuitable(ErrorKind::PathUnavailable);
        }
        spinlane_ring::sync::prefetch(window.address as *const u8);
        let needs_whole = sink == Sink::Borrow || is_ordered;
        if needs_whole && window.len < len {
            return unsuitable(ErrorKind::TooLarge);
        }
        let link = &mut self.links[index];
        let is_over_quota = by_ticket
            && placement.space <= space::DEVICE_POOL
            && !is_within_quota(
                *link.claimed_bytes.of(window.on_gpu),
                window.len,
                *link.remote.quotas.of(window.on_gpu),
            );
        if is_over_quota || (needs_whole && !is_whole) {
            return Finding::Wait;
        }
        Finding::Ready(Found { id, len, place: Some((window, placement.space, path)) })
    }

    /// Where the window of a parcel of `len` bytes lies in this process.
    #[inline]
    fn locate(&mut self, index: u16, placement: Placement, len: usize) -> Result<Span, Finding> {
        let link = &mut self.links[index];
        let unreadable = Finding::Unsuitable { len, reason: ErrorKind::PathUnavailable };
        let memory = match placement.space {
            space::HOST_POOL => link.remote.pool.as_ref().ok_or(Finding::Malformed)?.span(),
            space::DEVICE_POOL => link.remote.device_pool.as_ref().ok_or(unreadable)?.span(),
            space => {
                let id = space.checked_sub(space::FIRST_REGION).ok_or(Finding::Malformed)?;
                match link.regions.get(&id) {
                    Some(RegionState::Mapped(region)) => region.span(),
                    Some(RegionState::Requested) => return Err(Finding::Wait),
                    Some(RegionState::Unreadable) => return Err(unreadable),
                    // Twice the owner's limit leaves room for regions that it has yet to report freed.
                    None if link.regions.len() >= 2 * MAX_REGIONS => return Err(Finding::Wait),
                    None => {
                        link.regions.insert(id, RegionState::Requested);
                        self.requests.post(Request::WantRegion { connection: link.connection, id });
                        return Err(Finding::Wait);
                    }
                }
            }
        };
        memory.part(placement.offset as usize, placement.window as usize).ok_or(Finding::Malformed)
    }

    /// Races the owner's expiry and other readers for a parcel, and says whether `op` won.
    #[inline]
    pub(super) fn claim(&mut self, cx: &mut Cx<'_>, index: u16, op: u16, found: Found) -> bool {
        let link = &mut self.links[index];
        let board = &link.remote.board;
        if !board.claim(found.id.slot).take(board.descriptor(found.id.slot), found.id, link.remote.claimant) {
            return false;
        }
        cx.lane.ops.outcome(op).len = found.len;
        self.begin_reading(cx, index, op, found);
        true
    }

    /// Takes on a parcel that is this operation's alone.
    #[inline]
    pub(super) fn begin_reading(&mut self, cx: &mut Cx<'_>, index: u16, op: u16, found: Found) {
        let link = &mut self.links[index];
        cx.spend(0);
        cx.lane.ops.outcome(op).path = found.place.map(|(.., path)| path);
        let transfer = cx.transfer(op);
        (transfer.stake, transfer.parcel, transfer.buffer.len) = (Stake::Claimed, found.id, found.len);
        if let Some((window, space, _)) = found.place {
            transfer.window = Some(window);
            match space.checked_sub(space::FIRST_REGION).and_then(|id| link.regions.get(&id)) {
                Some(RegionState::Mapped(region)) => transfer.region = Some(region.clone()),
                _ if transfer.role == Role::Get && space <= space::DEVICE_POOL => {
                    transfer.quota_bytes = window.len;
                    *link.claimed_bytes.of(window.on_gpu) += window.len;
                }
                _ => {}
            }
        }
    }

    /// Follows the owner's progress through a claimed parcel.
    pub(super) fn drain(&mut self, cx: &mut Cx<'_>, index: u16, op: u16) {
        let transfer = cx.transfer(op);
        let (id, len, buffer) = (transfer.parcel, transfer.buffer.len, transfer.buffer);
        let window = match (transfer.sink, transfer.window) {
            (Sink::Copy, Some(_)) if len > 0 && self.links[index].far.is_some() => {
                return self.start_reads(cx, index, op);
            }
            (Sink::Copy, Some(window)) => window,
            (Sink::Borrow, Some(window)) => return self.lend_to_caller(cx, op, window),
            _ => return self.end_inbound(cx, op, Ok(())),
        };
        // A copy to host memory lasts as long as its call, since that memory may be pageable.
        let max_piece = if buffer.on_gpu { usize::MAX } else { PASS_BYTES };
        while cx.transfer(op).queued < len && cx.budget_bytes > 0 {
            let descriptor = self.links[index].remote.board.descriptor(id.slot);
            let end = descriptor.written().map_or(0, |written| written.min(len as u64) as usize);
            let step = match descriptor.is_intact(id) {
                false => Err(ErrorKind::Aborted),
                true if end <= cx.transfer(op).queued => break,
                true => cx.copy_piece(op, window, end, max_piece),
            };
            if let Err(reason) = step {
                cx.worked = true;
                return self.end_inbound(cx, op, Err(reason));
            }
            self.report_strides(cx, index, op, window);
        }
        let transfer = cx.transfer(op);
        if transfer.copied == len {
            self.end_inbound(cx, op, Ok(()));
        } else if transfer.queued == len && transfer.queue == Queue::Gets {
            self.requeue(cx, op, Queue::None);
        }
    }

    pub(super) fn on_drained(&mut self, cx: &mut Cx<'_>, op: u16, progress: usize) {
        let transfer = cx.transfer(op);
        transfer.copied = progress;
        if transfer.status.is_some() || progress == transfer.buffer.len {
            self.end_inbound(cx, op, Ok(()));
        } else if let Some((index, window)) = transfer.link.zip(transfer.window) {
            self.report_strides(cx, index, op, window);
        }
    }

    /// Tells the owner of a streaming parcel which parts of the window it may fill again.
    #[inline]
    fn report_strides(&mut self, cx: &mut Cx<'_>, index: u16, op: u16, window: Span) {
        let transfer = cx.transfer(op);
        while transfer.writable_bytes(window) < transfer.buffer.len
            && (transfer.strides + 1) * (window.len / STRIDES) <= transfer.copied
            && self.give_back(index, transfer.parcel, Verdict::Drained)
        {
            transfer.strides += 1;
        }
    }

    #[inline]
    pub(super) fn give_back(&mut self, index: u16, id: ParcelId, verdict: Verdict) -> bool {
        let link = &mut self.links[index];
        if let Some(far) = &mut link.far {
            far.send(&Record::Return { id, verdict, op: NO_OP });
            return true;
        }
        let pushed = link.rings.returns_out.push(Return::new(id, verdict)).is_ok();
        if pushed {
            self.owe_ring(index)
        } else {
            self.condemn(index, ErrorKind::Protocol)
        }
        pushed
    }

    /// How much longer an operation at its deadline gets, since failing it would destroy a message
    /// that is nearly there.
    pub(super) fn grace_ns(&self, cx: &mut Cx<'_>, op: u16) -> Option<u64> {
        let waits_for_stream = cx.lane.ops.flags(op).has(Flags::ORDERED);
        let transfer = cx.transfer(op);
        let link = &self.links[transfer.link.filter(|_| !waits_for_stream)?];
        match (transfer.role, transfer.stake) {
            (Role::Recv, Stake::Frame(_)) => Some(GRACE_NS),
            (Role::Recv | Role::Get, Stake::Claimed | Stake::Unconfirmed) if link.far.is_some() => {
                (!std::mem::replace(&mut transfer.is_overdue, true)).then_some(FAR_GRACE_NS)
            }
            (Role::Recv | Role::Get, Stake::Claimed) => {
                let len = transfer.buffer.len;
                let is_whole = link.remote.board.descriptor(transfer.parcel.slot).written() == Some(len as u64);
                (is_whole && transfer.window.is_some_and(|window| window.len == len)).then_some(GRACE_NS)
            }
            _ => None,
        }
    }

    /// Completes a borrow. The operation stays until the loan ends.
    pub(super) fn lend_to_caller(&mut self, cx: &mut Cx<'_>, op: u16, message: Span) {
        self.stop_reading(cx, op);
        cx.transfer(op).role = Role::Borrowed;
        cx.lane.ops.count_bytes(op, message.len);
        let outcome = cx.lane.ops.outcome(op);
        outcome.delivery = crate::ops::Delivery::Memory { address: message.address, on_gpu: message.on_gpu };
        cx.lane.ops.advance(op, Steps::ALL.with(Steps::RETIRED, false));
    }

    /// Ends a loan, once its gate is open.
    pub(super) fn release(&mut self, cx: &mut Cx<'_>, op: u16) {
        cx.transfer(op).role = Role::Releasing;
        if !cx.lane.ops.is_gated(op) {
            self.end_inbound(cx, op, Ok(()));
        }
    }

    #[inline]
    fn stop_reading(&mut self, cx: &mut Cx<'_>, op: u16) {
        let was_asking = cx.transfer(op).queue == Queue::Asks;
        self.requeue(cx, op, Queue::None);
        if let Some(index) = cx.transfer(op).link {
            self.links[index].receiving.take_if(|receiving| *receiving == op);
            if was_asking {
                self.leave_asks(index, op);
            }
        }
    }

    /// Returns the parcel that a pull has read, and says whether the pull goes on.
    fn end_round(&mut self, cx: &mut Cx<'_>, op: u16) -> Result<bool, ErrorKind> {
        let transfer = cx.transfer(op);
        let (Stake::Claimed | Stake::Confirmed, None, Some(index)) = (transfer.stake, transfer.status, transfer.link)
        else {
            return Ok(false);
        };
        if transfer.stake == Stake::Claimed {
            if !self.links[index].remote.board.descriptor(transfer.parcel.slot).is_intact(transfer.parcel) {
                return Err(ErrorKind::Aborted);
            }
            self.give_back(index, transfer.parcel, Verdict::Read);
        }
        transfer.stake = Stake::None;
        Ok(self.start_next_round(cx, index, op))
    }

    /// Reports an operation's result, the first that it is given, and returns its parcel unless
    /// the GPU still reads it.
    pub(super) fn end_inbound(&mut self, cx: &mut Cx<'_>, op: u16, mut status: Result<(), ErrorKind>) {
        if let Some(index) = cx.transfer(op).link
            && self.links[index].far.is_some()
            && self.awaits_confirmation(cx, index, op, status)
        {
            return;
        }
        if cx.transfer(op).role == Role::Pull {
            match status.and_then(|()| self.end_round(cx, op)) {
                Ok(true) => return,
                Ok(false) => {}
                Err(ErrorKind::Aborted) => status = Err(ErrorKind::Stale),
                Err(reason) => status = Err(reason),
            }
        }
        self.stop_reading(cx, op);
        let is_releasing = cx.transfer(op).role == Role::Releasing;
        let is_touched = cx.lane.ops.is_copying(op) || (is_releasing && cx.lane.ops.is_gated(op));
        let transfer = cx.transfer(op);
        let claim = transfer.link.filter(|_| transfer.stake == Stake::Claimed);
        let is_intact =
            |index| self.links[index].remote.board.descriptor(transfer.parcel.slot).is_intact(transfer.parcel);
        if transfer.sink != Sink::Discard && !claim.is_none_or(is_intact) {
            status = status.and(Err(ErrorKind::Aborted));
        }
        let status = *transfer.status.get_or_insert(status);
        if !is_touched {
            match (transfer.stake, transfer.link) {
                (Stake::Claimed, Some(index)) => {
                    let verdict = match status {
                        Ok(()) if transfer.sink == Sink::Discard => Verdict::Declined,
                        Ok(()) => Verdict::Read,
                        Err(_) => Verdict::Abandoned,
                    };
                    self.give_back(index, transfer.parcel, verdict);
                    let on_gpu = transfer.window.is_some_and(|window| window.on_gpu);
                    *self.links[index].claimed_bytes.of(on_gpu) -= transfer.quota_bytes;
                }
                // If the receive failed, the message stays for the next one.
                (Stake::Frame(_), Some(index)) if status.is_ok() => {
                    self.links[index].rings.frames_in.advance();
                    self.acknowledge_frames(index);
                }
                _ => {}
            }
            if let Some(region) = transfer.region.take() {
                self.drop_region(region);
            }
            if status.is_ok() && transfer.sink == Sink::Copy {
                let len = cx.lane.ops.outcome(op).len;
                cx.lane.ops.count_bytes(op, len);
            }
            self.retire(cx, op);
        }
        cx.lane.ops.outcome(op).status = status;
        cx.lane.ops.advance(op, if is_touched { Steps::COMPLETED } else { Steps::ALL });
    }
}
