//! Sends. Each one waits in its link's queue, and is then inline in a frame or has a parcel.

use spinlane_ring::sync::prefetch_for_write;

use crate::error::ErrorKind;
use crate::memory::TensorInfo;
use crate::ops::limits::MAX_INLINE_BYTES;
use crate::ops::{Flags, NO_OP, OpQueue, Path};
use crate::relay::context::LinkContext;
use crate::relay::limits::{FRAMES, PREFETCH_FRAMES};
use crate::relay::links::PerLink;
use crate::relay::parcel::owner::ParcelOwner;
use crate::relay::parcel::transfer::CallerMemory;
use crate::relay::wire::features::Features;
use crate::relay::wire::frame::Frame;
use crate::relay::wire::link_segment::work;

struct Outgoing {
    /// The sends that have not queued all their bytes yet, in order. Only the first may have begun.
    queue: OpQueue,
    /// How many frames are known to be consumed.
    acknowledged: u64,
    /// How many of `inline_owners` are set.
    inline_sends: usize,
    /// Whether the link's burst flag is raised.
    is_in_burst: bool,
    /// For each frame, the inline send that completes when it is consumed.
    inline_owners: [u16; FRAMES],
}

impl Default for Outgoing {
    fn default() -> Self {
        Self {
            queue: OpQueue::default(),
            acknowledged: 0,
            inline_sends: 0,
            is_in_burst: false,
            inline_owners: [NO_OP; FRAMES],
        }
    }
}

impl Outgoing {
    /// Once no inline message is left unread, the reader may sleep for as long as it likes.
    #[inline(always)]
    fn end_burst_if_over(&mut self, cx: &LinkContext<'_>, link: u16) {
        if self.is_in_burst && self.inline_sends == 0 {
            self.is_in_burst = false;
            cx.links[link].rings.our_burst_flag().lower();
        }
    }
}

#[derive(Default)]
pub(crate) struct ChannelSender {
    links: PerLink<Outgoing>,
}

impl ChannelSender {
    pub(crate) fn add_link(&mut self, link: u16) {
        self.links.reset(link);
    }

    #[inline(always)]
    fn has_queued(&self, link: u16) -> bool {
        !self.links[link].queue.is_empty()
    }

    /// Whether inline sends await their acknowledgement, and whether any send is queued.
    #[inline(always)]
    pub(crate) fn work_of(&self, link: u16) -> (bool, bool) {
        let outgoing = &self.links[link];
        (outgoing.inline_sends > 0, !outgoing.queue.is_empty())
    }

    #[inline(always)]
    pub(crate) fn start(&mut self, cx: &mut LinkContext<'_>, owner: &mut ParcelOwner, link: u16, op: u16) {
        cx.bind(op, link);
        let is_first = !self.has_queued(link);
        if is_first && fits_in_frame(cx, op) && self.send_inline(cx, link, op) {
            if self.is_in_burst(cx, link) {
                return cx.links[link].wake_if_asleep(work::LINK);
            }
        } else {
            cx.lane.ops.queues.push_back(&mut self.links[link].queue, op);
            if is_first {
                self.serve(cx, owner, link);
            }
        }
        cx.links.wake_sleepers();
    }

    /// Whether the inline send that has just been written may go without a barrier, which would make
    /// each message of a burst wait for its cache misses. The flag tells the reader so.
    #[inline(always)]
    fn is_in_burst(&mut self, cx: &LinkContext<'_>, link: u16) -> bool {
        let (outgoing, link) = (&mut self.links[link], &cx.links[link]);
        if !outgoing.is_in_burst && outgoing.inline_sends > 1 && link.remote.features.has(Features::BURST_FLAG) {
            outgoing.is_in_burst = true;
            link.rings.our_burst_flag().raise();
        }
        outgoing.is_in_burst
    }

    /// Works through a link's sends in order. Each queues all its bytes before the next begins.
    pub(crate) fn serve(&mut self, cx: &mut LinkContext<'_>, owner: &mut ParcelOwner, link: u16) {
        while let Some(op) = self.links[link].queue.front().filter(|_| cx.budget_bytes > 0) {
            let is_queued = if fits_in_frame(cx, op) {
                Ok(self.send_inline(cx, link, op))
            } else if owner.is_placed(op) {
                owner.fill(cx, op)
            } else {
                self.announce_parcel(cx, owner, link, op)
            };
            match is_queued {
                Ok(false) => break,
                Ok(true) => cx.lane.ops.queues.remove(&mut self.links[link].queue, op),
                Err(reason) => {
                    cx.spend_step();
                    self.abort(cx, owner, op, reason);
                }
            }
        }
    }

    /// Whether the first send in line may write its frame.
    #[inline(always)]
    fn may_write_frame(&mut self, cx: &mut LinkContext<'_>, link: u16, op: u16) -> bool {
        let full_at = cx.links[link].rings.frames_out.position().wrapping_sub(FRAMES as u64);
        if self.links[link].acknowledged == full_at {
            self.collect_acknowledgements(cx, link);
        }
        self.links[link].acknowledged != full_at && !cx.lane.ops.is_gated(op)
    }

    /// Has `write` fill the link's next frame, publishes it, and returns its position.
    #[inline(always)]
    fn write_frame(
        cx: &mut LinkContext<'_>,
        link: u16,
        op: u16,
        write: impl FnOnce(&Frame, u64, Option<&TensorInfo>),
    ) -> u64 {
        let (ops, frames) = (&mut cx.lane.ops, &mut cx.links[link].rings.frames_out);
        let (tag, position) = (ops.outcome(op).tag, frames.position());
        let tensor = if ops.flags(op).has(Flags::HAS_TENSOR) { ops.arguments(op).tensor.as_ref() } else { None };
        write(frames.slot_at(position), tag, tensor);
        frames.commit();
        position
    }

    #[inline(always)]
    fn send_inline(&mut self, cx: &mut LinkContext<'_>, link: u16, op: u16) -> bool {
        if !self.may_write_frame(cx, link, op) {
            return false;
        }
        let payload = cx.op(op).buffer;
        let position = Self::write_frame(
            cx,
            link,
            op,
            #[inline(always)]
            |frame, tag, tensor| frame.write_inline(payload, tag, tensor),
        );
        let outgoing = &mut self.links[link];
        if position + PREFETCH_FRAMES - outgoing.acknowledged < FRAMES as u64 {
            let ahead = cx.links[link].rings.frames_out.slot_at(position + PREFETCH_FRAMES);
            let ahead = std::ptr::from_ref(ahead).cast::<u8>();
            prefetch_for_write(ahead);
            prefetch_for_write(ahead.wrapping_add(64));
        }
        outgoing.inline_owners[position as usize % FRAMES] = op;
        outgoing.inline_sends += 1;
        cx.lane.ops.outcome(op).path = Some(Path::Inline);
        cx.spend_step();
        cx.links.owe_wake(link);
        true
    }

    /// Places a parcel, writes its frame and starts to fill it. Says whether that was all.
    fn announce_parcel(
        &mut self,
        cx: &mut LinkContext<'_>,
        owner: &mut ParcelOwner,
        link: u16,
        op: u16,
    ) -> Result<bool, ErrorKind> {
        if !self.may_write_frame(cx, link, op) {
            return Ok(false);
        }
        if !owner.has(op) {
            let source = cx.op(op).buffer;
            owner.create(cx, op, CallerMemory::Buffer(source), source.len);
        }
        if !owner.place(cx, op)? {
            return Ok(false);
        }
        cx.spend_step();
        let (id, is_whole) = (owner.open(cx, op), owner.is_queued(op));
        if is_whole {
            owner.publish_progress(cx, op);
        }
        // Before the copy, so that the reader's misses on the frame and the claim overlap with it.
        Self::write_frame(cx, link, op, |frame, tag, tensor| frame.write_parcel(id, tag, tensor));
        cx.links.owe_wake(link);
        if is_whole { Ok(true) } else { owner.fill(cx, op) }
    }

    /// Completes the inline sends whose frames the reader has consumed.
    #[inline(always)]
    pub(crate) fn collect_acknowledgements(&mut self, cx: &mut LinkContext<'_>, link: u16) {
        let (consumed, outgoing) = (cx.links[link].rings.frames_out.refresh(), &mut self.links[link]);
        if consumed == outgoing.acknowledged {
            return;
        }
        for position in std::mem::replace(&mut outgoing.acknowledged, consumed)..consumed {
            cx.worked = true;
            let op = std::mem::replace(&mut outgoing.inline_owners[position as usize % FRAMES], NO_OP);
            if op != NO_OP {
                outgoing.inline_sends -= 1;
                let len = cx.lane.ops.outcome(op).len;
                cx.lane.ops.count_bytes(op, len);
                cx.finish(op, Ok(()));
            }
        }
        outgoing.end_burst_if_over(cx, link);
    }

    /// Fails a send, and takes its message back unless the reader has begun on it.
    pub(crate) fn abort(&mut self, cx: &mut LinkContext<'_>, owner: &mut ParcelOwner, op: u16, reason: ErrorKind) {
        if owner.has(op) {
            owner.abort(cx, op, reason);
            return self.settle(cx, owner, op);
        }
        if let Some(link) = cx.op(op).link {
            let outgoing = &mut self.links[link];
            cx.lane.ops.queues.remove(&mut outgoing.queue, op);
            if let Some(frame) = outgoing.inline_owners.iter().position(|&other| other == op) {
                outgoing.inline_owners[frame] = NO_OP;
                outgoing.inline_sends -= 1;
                outgoing.end_burst_if_over(cx, link);
                let link = &mut cx.links[link];
                link.transport.withdraw_frame(&link.rings, frame as u8);
            }
        }
        cx.finish(op, Err(reason));
    }

    /// A send's parcel has a result.
    #[inline(always)]
    pub(crate) fn settle(&mut self, cx: &mut LinkContext<'_>, owner: &mut ParcelOwner, op: u16) {
        if let Some(link) = cx.op(op).link {
            cx.lane.ops.queues.remove(&mut self.links[link].queue, op);
        }
        owner.complete(cx, op);
    }
}

#[inline(always)]
fn fits_in_frame(cx: &mut LinkContext<'_>, op: u16) -> bool {
    let send = cx.op(op);
    send.buffer.len <= MAX_INLINE_BYTES && !send.buffer.on_gpu && matches!(send.path, None | Some(Path::Inline))
}
