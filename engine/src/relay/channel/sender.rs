//! Sends. Each one waits in its link's queue, and is then inline in a frame or has a parcel.

use crate::error::ErrorKind;
use crate::memory::{TensorInfo, ValidSpan};
use crate::ops::limits::MAX_INLINE_BYTES;
use crate::ops::{Flags, NO_OP, OpQueue, Ops, Path};
use crate::relay::context::LinkContext;
use crate::relay::limits::FRAMES;
use crate::relay::link::Link;
use crate::relay::links::PerLink;
use crate::relay::parcel::owner::ParcelOwner;
use crate::relay::parcel::transfer::CallerMemory;
use crate::relay::short::records::finish_sent;
use crate::relay::wire::link_segment::work;

/// One link's sends.
pub(crate) struct Outgoing {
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
    /// Whether no send is ahead of a new one, and a frame is known to be free.
    #[inline]
    pub(crate) fn may_send_at_once(&self, link: &Link) -> bool {
        self.queue.is_empty() && self.has_free_frame(link)
    }

    #[inline]
    fn has_free_frame(&self, link: &Link) -> bool {
        link.rings.frames_out.position() - self.acknowledged < FRAMES as u64
    }

    /// Publishes a message in a frame that is free. The send completes when that is consumed.
    #[inline]
    pub(crate) fn write_inline(
        &mut self,
        link: &mut Link,
        op: u16,
        payload: ValidSpan,
        tag: u64,
        tensor: Option<&TensorInfo>,
    ) {
        let position = link.rings.frames_out.position();
        link.publish_inline(payload, tag, tensor);
        self.add_inline(position, op);
    }

    #[inline]
    pub(crate) fn add_inline(&mut self, position: u64, op: u16) {
        self.inline_owners[position as usize % FRAMES] = op;
        self.inline_sends += 1;
    }

    /// Catches up with a link that had been lent, and had no send then.
    pub(crate) fn resume(&mut self, acknowledged: u64, is_in_burst: bool) {
        (self.acknowledged, self.is_in_burst) = (acknowledged, is_in_burst);
    }

    /// Whether the inline send that has just been written may go without a barrier.
    #[inline]
    pub(crate) fn is_in_burst(&mut self, link: &Link) -> bool {
        self.is_in_burst = self.is_in_burst || (self.inline_sends > 1 && link.begin_burst());
        self.is_in_burst
    }

    #[inline]
    pub(crate) fn awaits_acknowledgements(&self) -> bool {
        self.inline_sends > 0
    }

    /// Hands `finish` each inline send whose frame the reader has consumed, in order, until it refuses one. Says
    /// whether it has come any further.
    #[inline]
    pub(crate) fn acknowledge(&mut self, link: &mut Link, mut finish: impl FnMut(&mut Link, u16) -> bool) -> bool {
        let (consumed, before) = (link.rings.frames_out.refresh(), self.acknowledged);
        while self.acknowledged != consumed {
            let owner = &mut self.inline_owners[self.acknowledged as usize % FRAMES];
            if *owner != NO_OP {
                if !finish(link, *owner) {
                    break;
                }
                *owner = NO_OP;
                self.inline_sends -= 1;
            }
            self.acknowledged += 1;
        }
        self.end_burst_if_over(link);
        self.acknowledged != before
    }

    /// Once no inline message is left unread, the reader may sleep for as long as it likes.
    #[inline]
    fn end_burst_if_over(&mut self, link: &Link) {
        if self.is_in_burst && self.inline_sends == 0 {
            self.is_in_burst = false;
            link.rings.our_burst_flag().lower();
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

    #[inline]
    pub(crate) fn outgoing(&mut self, link: u16) -> &mut Outgoing {
        &mut self.links[link]
    }

    #[inline]
    fn has_queued(&self, link: u16) -> bool {
        !self.links[link].queue.is_empty()
    }

    /// Whether inline sends await their acknowledgement, and whether any send is queued.
    #[inline]
    pub(crate) fn work_of(&self, link: u16) -> (bool, bool) {
        let outgoing = &self.links[link];
        (outgoing.inline_sends > 0, !outgoing.queue.is_empty())
    }

    #[inline]
    pub(crate) fn start(&mut self, cx: &mut LinkContext<'_>, owner: &mut ParcelOwner, link: u16, op: u16) {
        cx.bind(op, link);
        let is_first = !self.has_queued(link);
        if is_first && fits_in_frame(cx, op) && self.send_inline(cx, link, op) {
            if self.links[link].is_in_burst(&cx.links[link]) {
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
    #[inline]
    fn may_write_frame(&mut self, cx: &mut LinkContext<'_>, link: u16, op: u16) -> bool {
        if !self.links[link].has_free_frame(&cx.links[link]) {
            self.collect_acknowledgements(cx, link);
        }
        self.links[link].has_free_frame(&cx.links[link]) && !cx.lane.ops.is_gated(op)
    }

    fn send_inline(&mut self, cx: &mut LinkContext<'_>, link: u16, op: u16) -> bool {
        if !self.may_write_frame(cx, link, op) {
            return false;
        }
        let (payload, (tag, tensor)) = (cx.op(op).buffer, label_of(&mut cx.lane.ops, op));
        self.links[link].write_inline(&mut cx.links[link], op, payload, tag, tensor);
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
        let ((tag, tensor), frames) = (label_of(&mut cx.lane.ops, op), &mut cx.links[link].rings.frames_out);
        frames.slot_at(frames.position()).write_parcel(id, tag, tensor);
        frames.commit();
        cx.links.owe_wake(link);
        if is_whole { Ok(true) } else { owner.fill(cx, op) }
    }

    /// Completes the inline sends whose frames the reader has consumed.
    #[inline]
    pub(crate) fn collect_acknowledgements(&mut self, cx: &mut LinkContext<'_>, link: u16) {
        loop {
            let (ops, short, mut full) = (&mut cx.lane.ops, &mut cx.active.short, None);
            cx.worked |= self.links[link].acknowledge(&mut cx.links[link], |link, op| {
                // A full operation needs the whole context, so the walk stops after one.
                full.is_none() && (finish_sent(ops, short, link, op) || full.replace(op).is_none())
            });
            let Some(op) = full else { break };
            let len = cx.lane.ops.outcome(op).len;
            cx.lane.ops.count_bytes(op, len);
            cx.finish(op, Ok(()));
        }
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
                outgoing.end_burst_if_over(&cx.links[link]);
                let link = &mut cx.links[link];
                link.transport.withdraw_frame(&link.rings, frame as u8);
            }
        }
        cx.finish(op, Err(reason));
    }

    /// A send's parcel has a result.
    #[inline]
    pub(crate) fn settle(&mut self, cx: &mut LinkContext<'_>, owner: &mut ParcelOwner, op: u16) {
        if let Some(link) = cx.op(op).link {
            cx.lane.ops.queues.remove(&mut self.links[link].queue, op);
        }
        owner.complete(cx, op);
    }
}

fn label_of(ops: &mut Ops, op: u16) -> (u64, Option<&TensorInfo>) {
    let (tag, has_tensor) = (ops.outcome(op).tag, ops.flags(op).has(Flags::HAS_TENSOR));
    (tag, if has_tensor { ops.arguments(op).tensor.as_ref() } else { None })
}

#[inline]
fn fits_in_frame(cx: &mut LinkContext<'_>, op: u16) -> bool {
    let send = cx.op(op);
    send.buffer.len <= MAX_INLINE_BYTES && !send.buffer.on_gpu && matches!(send.path, None | Some(Path::Inline))
}
