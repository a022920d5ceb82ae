//! The ordered channel of a link. A small message rides in its frame, and is acknowledged by the
//! ring's cursor. A larger one is a parcel, and its frame is the ticket.

use spinlane_ring::sync::{prefetch, prefetch_for_write};

use super::inbound::Finding;
use super::layout::{Content, Heading, work};
use super::limits::{FRAMES, MAX_INLINE_BYTES};
use super::port::Port;
use super::transfer::{Cx, Queue, Stake};
use crate::error::ErrorKind;
use crate::memory::Span;
use crate::ops::{Flags, NO_OP, Path, Sink};

/// How many frames ahead a sender fetches, and a reader that has fallen behind.
const PREFETCH_DISTANCE: u64 = 6;

fn explain(cx: &mut Cx<'_>, op: u16, reason: ErrorKind, len: usize) {
    use crate::error::Error;
    let cause = match reason {
        ErrorKind::TooSmall => Error::limit(reason, "the destination's length", len, cx.transfer(op).buffer.len),
        ErrorKind::TooLarge => {
            Error::fixed(reason, "the message is over the sender's peer quota, so it can only be copied")
        }
        _ => return,
    };
    cx.lane.ops.explain(op, cause);
}

impl Port {
    #[inline(always)]
    pub(super) fn start_send(&mut self, cx: &mut Cx<'_>, index: u16, op: u16) {
        self.bind(cx, op, index);
        let link = &self.links[index];
        let (is_first, is_streaming) = (link.sends.is_empty(), link.inline_sends > 0);
        if is_first && Self::fits_in_frame(cx, op) && self.send_inline(cx, index, op) {
            if is_streaming {
                // A barrier for each message would wait for each cache miss. The caller has
                // completions to poll for, and that poll makes sure of the wake-up.
                return self.links[index].ring_if_asleep(work::LINK);
            }
        } else {
            self.requeue(cx, op, Queue::Sends);
            if is_first {
                self.serve_sends(cx, index);
            }
        }
        self.ring_sleepers();
    }

    #[inline(always)]
    fn fits_in_frame(cx: &mut Cx<'_>, op: u16) -> bool {
        let transfer = cx.transfer(op);
        transfer.buffer.len <= MAX_INLINE_BYTES
            && !transfer.buffer.on_gpu
            && matches!(transfer.insisted, None | Some(Path::Inline))
    }

    /// Whether the first send in line may write its frame.
    #[inline(always)]
    fn may_announce(&mut self, cx: &mut Cx<'_>, index: u16, op: u16) -> bool {
        let is_full = |port: &Self| {
            let link = &port.links[index];
            link.rings.frames_out.position() - link.frames_acknowledged == FRAMES as u64
        };
        if is_full(self) {
            self.collect_acknowledgements(cx, index);
        }
        !is_full(self) && !cx.lane.ops.is_gated(op)
    }

    #[inline(always)]
    fn send_inline(&mut self, cx: &mut Cx<'_>, index: u16, op: u16) -> bool {
        if !self.may_announce(cx, index, op) {
            return false;
        }
        let (buffer, tag) = (cx.transfer(op).buffer, cx.lane.ops.outcome(op).tag);
        let payload = match buffer.len {
            0 => &[][..],
            // SAFETY: the operation has the buffer, which is host memory.
            len => unsafe { std::slice::from_raw_parts(buffer.address as *const u8, len) },
        };
        let tensor =
            if cx.lane.ops.flags(op).has(Flags::HAS_TENSOR) { cx.lane.ops.annex(op).tensor.as_ref() } else { None };
        let link = &mut self.links[index];
        let position = link.rings.frames_out.position();
        link.rings.frames_out.slot_at(position).write_inline(payload, tag, tensor);
        link.rings.frames_out.commit();
        if position + PREFETCH_DISTANCE - link.frames_acknowledged < FRAMES as u64 {
            let ahead = std::ptr::from_ref(link.rings.frames_out.slot_at(position + PREFETCH_DISTANCE)).cast::<u8>();
            prefetch_for_write(ahead);
            prefetch_for_write(ahead.wrapping_add(64));
        }
        link.frame_owners[position as usize % FRAMES] = op;
        link.inline_sends += 1;
        cx.transfer(op).stake = Stake::Frame((position as usize % FRAMES) as u8);
        cx.lane.ops.outcome(op).path = Some(Path::Inline);
        cx.spend(0);
        self.owe_ring(index);
        true
    }

    /// Works through the sends in order. Each queues all its bytes before the next begins.
    pub(super) fn serve_sends(&mut self, cx: &mut Cx<'_>, index: u16) {
        while let Some(op) = self.links[index].sends.front().filter(|_| cx.budget_bytes > 0) {
            let is_done = if Self::fits_in_frame(cx, op) {
                self.send_inline(cx, index, op)
            } else if cx.transfer(op).stake == Stake::Open {
                self.fill(cx, op)
            } else {
                self.announce_parcel(cx, index, op)
            };
            if !is_done {
                break;
            }
            self.requeue(cx, op, Queue::None);
        }
    }

    /// Places a parcel, writes its frame and starts to fill it. Says whether that was all.
    fn announce_parcel(&mut self, cx: &mut Cx<'_>, index: u16, op: u16) -> bool {
        if !self.may_announce(cx, index, op) {
            return false;
        }
        match self.place(cx, op) {
            Ok(Some(_)) => cx.spend(0),
            Ok(None) => return false,
            Err(reason) => {
                cx.spend(0);
                self.abort_outbound(cx, op, reason);
                return true;
            }
        }
        self.open_parcel(cx, op);
        let transfer = cx.transfer(op);
        let (parcel, is_whole) = (transfer.parcel, transfer.copied == transfer.buffer.len);
        if is_whole {
            self.publish_progress(cx, op);
        }
        // Before the copy, so that the reader's misses on the frame and the claim overlap with it.
        let tag = cx.lane.ops.outcome(op).tag;
        let tensor =
            if cx.lane.ops.flags(op).has(Flags::HAS_TENSOR) { cx.lane.ops.annex(op).tensor.as_ref() } else { None };
        let link = &mut self.links[index];
        let position = link.rings.frames_out.position();
        link.rings.frames_out.slot_at(position).write_parcel(parcel, tag, tensor);
        link.rings.frames_out.commit();
        link.frame_owners[position as usize % FRAMES] = NO_OP;
        self.owe_ring(index);
        is_whole || self.fill(cx, op)
    }

    /// Completes the inline sends whose frames the reader has consumed.
    #[inline(always)]
    pub(super) fn collect_acknowledgements(&mut self, cx: &mut Cx<'_>, index: u16) {
        let consumed = self.links[index].rings.frames_out.refresh();
        for position in std::mem::replace(&mut self.links[index].frames_acknowledged, consumed)..consumed {
            cx.worked = true;
            let link = &mut self.links[index];
            let op = link.frame_owners[position as usize % FRAMES];
            if op != NO_OP {
                link.inline_sends -= 1;
                cx.lane.ops.count_bytes(op, cx.transfers[usize::from(op)].buffer.len);
                self.retire(cx, op);
                cx.lane.ops.finish(op, Ok(()));
            }
        }
    }

    /// Matches messages with receives, in order.
    pub(super) fn serve_recvs(&mut self, cx: &mut Cx<'_>, index: u16) {
        let mut is_behind = false;
        while cx.budget_bytes > 0 {
            if let Some(op) = self.links[index].receiving {
                if cx.transfer(op).stake == Stake::Claimed {
                    self.drain(cx, index, op);
                }
                if self.links[index].receiving.is_some() {
                    break;
                }
            }
            let link = &self.links[index];
            let Some(op) = link.recvs.front().or(self.state.any_recvs.front()).filter(|&op| !cx.lane.ops.is_gated(op))
            else {
                break;
            };
            let Some(frame) = link.rings.frames_in.peek() else { break };
            if is_behind {
                let ahead = link.rings.frames_in.ahead(PREFETCH_DISTANCE).cast::<u8>();
                prefetch(ahead);
                prefetch(ahead.wrapping_add(64));
            }
            is_behind = true;
            let is_moving = match frame.heading() {
                Some(heading) => self.offer_frame(cx, index, op, heading),
                None => None,
            };
            match is_moving {
                Some(true) => cx.spend(0),
                Some(false) => break,
                None => {
                    self.condemn(index, ErrorKind::Protocol);
                    break;
                }
            }
        }
        self.acknowledge_frames(index);
    }

    #[inline(always)]
    pub(super) fn acknowledge_frames(&mut self, index: u16) {
        if self.links[index].rings.frames_in.release() {
            self.owe_ring(index);
        }
    }

    /// Offers the next frame to a receive. Says whether either moved on, or None if the frame is
    /// malformed.
    #[inline(always)]
    fn offer_frame(&mut self, cx: &mut Cx<'_>, index: u16, op: u16, heading: Heading) -> Option<bool> {
        let finding = match heading.content {
            Content::Inline { len } => return self.recv_inline(cx, index, op, heading, len).map(|()| true),
            Content::Parcel(id) => self.inspect(cx, index, op, id),
            Content::Withdrawn => Finding::Gone,
        };
        match finding {
            Finding::Wait => return Some(false),
            Finding::Malformed => return None,
            Finding::Gone => self.links[index].rings.frames_in.advance(),
            Finding::Unsuitable { len, reason } => {
                self.introduce(cx, index, op, heading, len)?;
                explain(cx, op, reason, len);
                self.end_inbound(cx, op, Err(reason));
            }
            Finding::Ready(found) => {
                if heading.has_tensor {
                    // Checked first, since a claim cannot be undone.
                    self.read_tensor(cx, index, op, found.len)?;
                }
                if !self.claim(cx, index, op, found) {
                    // Any peer can write a claim, so only the descriptor's end may skip a message.
                    return Some(false);
                }
                self.pair(cx, index, op, heading, found.len);
                self.links[index].receiving = Some(op);
                self.links[index].rings.frames_in.advance();
            }
        }
        Some(true)
    }

    /// Gives a receive the description of the next message.
    #[inline(always)]
    fn introduce(&mut self, cx: &mut Cx<'_>, index: u16, op: u16, heading: Heading, len: usize) -> Option<()> {
        if heading.has_tensor {
            self.read_tensor(cx, index, op, len)?;
        }
        self.pair(cx, index, op, heading, len);
        Some(())
    }

    fn read_tensor(&mut self, cx: &mut Cx<'_>, index: u16, op: u16, len: usize) -> Option<()> {
        cx.lane.ops.annex(op).tensor = Some(self.links[index].rings.frames_in.peek()?.tensor(len)?);
        Some(())
    }

    #[inline(always)]
    fn pair(&mut self, cx: &mut Cx<'_>, index: u16, op: u16, heading: Heading, len: usize) {
        self.requeue(cx, op, Queue::None);
        self.bind(cx, op, index);
        let outcome = cx.lane.ops.outcome(op);
        (outcome.len, outcome.tag, outcome.has_tensor) = (len, heading.tag, heading.has_tensor);
    }

    #[inline(always)]
    fn recv_inline(&mut self, cx: &mut Cx<'_>, index: u16, op: u16, heading: Heading, len: usize) -> Option<()> {
        self.introduce(cx, index, op, heading, len)?;
        cx.lane.ops.outcome(op).path = Some(Path::Inline);
        let transfer = cx.transfer(op);
        let (buffer, sink) = (transfer.buffer, transfer.sink);
        if !matches!(transfer.insisted, None | Some(Path::Inline)) {
            self.end_inbound(cx, op, Err(ErrorKind::PathUnavailable));
        } else if sink == Sink::Copy && len > buffer.len {
            explain(cx, op, ErrorKind::TooSmall, len);
            self.end_inbound(cx, op, Err(ErrorKind::TooSmall));
        } else if sink == Sink::Borrow || (sink == Sink::Copy && buffer.on_gpu && len > 0) {
            self.recv_inline_through_annex(cx, index, op, len)?;
        } else {
            let frames = &mut self.links[index].rings.frames_in;
            if sink == Sink::Copy {
                // SAFETY: the operation has the buffer, which is long enough and not on a GPU.
                unsafe { frames.peek()?.read_inline(buffer.address as *mut u8, len) };
                cx.lane.ops.count_bytes(op, len);
            }
            frames.advance();
            self.retire(cx, op);
            cx.lane.ops.finish(op, Ok(()));
        }
        Some(())
    }

    /// A loan outlives the frame, and a GPU copy must not depend on what the peer can rewrite.
    fn recv_inline_through_annex(&mut self, cx: &mut Cx<'_>, index: u16, op: u16, len: usize) -> Option<()> {
        let bytes = cx.lane.ops.annex(op).bytes.as_mut_ptr();
        let link = &mut self.links[index];
        // SAFETY: the annex has room for any inline message.
        unsafe { link.rings.frames_in.peek()?.read_inline(bytes, len) };
        let message = Span { address: bytes as usize, len, on_gpu: false };
        let transfer = cx.transfer(op);
        if transfer.sink == Sink::Borrow {
            link.rings.frames_in.advance();
            self.lend_to_caller(cx, op, message);
            return Some(());
        }
        // The frame is consumed when the bytes are in place, which is what the sender is told.
        (transfer.stake, transfer.buffer.len) = (Stake::Frame(0), len);
        link.receiving = Some(op);
        if let Err(reason) = cx.copy_piece(op, message, len, len) {
            self.end_inbound(cx, op, Err(reason));
        }
        Some(())
    }
}
