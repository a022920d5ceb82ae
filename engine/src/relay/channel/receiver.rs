//! Receives. Each one waits in a queue, its link's or the endpoint's, until it is matched with a frame.

use crate::error::ErrorKind;
use crate::memory::ValidSpan;
use crate::ops::{OpQueue, Path, QueueLinks, Sink};
use crate::relay::context::{LinkContext, Role};
use crate::relay::links::PerLink;
use crate::relay::parcel::reader::{Inspection, ParcelReader, ReadStep, other_path, too_small};
use crate::relay::parcel::transfer::{CallerMemory, Flow, Transfer};
use crate::relay::wire::frame::{FrameContent, FrameHeader};
use crate::relay::wire::link_segment::ReceiverNeeds;

/// What a link's receives are doing. The next one waits for the current one, to complete in order.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Receiving {
    #[default]
    Nothing,
    /// This receive has claimed a parcel, whose frame has been consumed.
    Parcel(u16),
    /// The GPU copies an inline message for this receive. Its frame is consumed when the bytes are in
    /// place, since that is what the sender is told. If the receive fails, it stays for the next.
    InlineToGpu(u16),
}

#[derive(Default)]
struct Incoming {
    queue: OpQueue,
    receiving: Receiving,
}

/// What came of offering a frame to a receive.
enum FrameStep {
    /// The frame or the receive has moved on.
    Moved,
    Wait,
    Malformed,
}

#[derive(Default)]
pub(crate) struct ChannelReceiver {
    links: PerLink<Incoming>,
    /// The receives from any peer.
    from_any: OpQueue,
    /// The link whose message the last of those was matched with.
    last_turn: Option<LastTurn>,
    /// What the peers have been told.
    needs: ReceiverNeeds,
}

#[derive(Clone, Copy)]
struct LastTurn {
    link: u16,
    /// The message was too long, and is kept first in line for the caller's next try. Only one such
    /// try waits for it, so that a caller who gives up on it still hears the other peers.
    is_kept: bool,
}

impl ChannelReceiver {
    pub(crate) fn add_link(&mut self, cx: &LinkContext<'_>, link: u16) {
        self.links.reset(link);
        cx.links[link].rings.announce_needs(self.needs);
    }

    #[cold]
    fn announce_needs(&mut self, cx: &mut LinkContext<'_>, needs: ReceiverNeeds) {
        self.needs = needs;
        for position in 0..cx.links.live_count() {
            let link = cx.links.live_at(position);
            cx.links[link].rings.announce_needs(needs);
            cx.links.owe_wake(link);
        }
    }

    #[inline]
    pub(crate) fn awaits_any_peer(&self) -> bool {
        !self.from_any.is_empty()
    }

    /// Where among the live links a pass starts, so that peers take turns at receives from any.
    #[inline]
    pub(crate) fn first_turn(&self, cx: &LinkContext<'_>) -> usize {
        let last = self.last_turn.filter(|_| cx.links.live_count() > 1 && !self.from_any.is_empty());
        last.map_or(0, |last| cx.links.live_position(last.link) + usize::from(!last.is_kept))
    }

    /// The same among some of the links.
    pub(crate) fn first_turn_among(&self, links: &[u16]) -> usize {
        let turn =
            |last: LastTurn| Some(links.iter().position(|&link| link == last.link)? + usize::from(!last.is_kept));
        self.last_turn.and_then(turn).unwrap_or(0)
    }

    /// Queues a receive from a link, or from any.
    #[inline]
    pub(crate) fn start(&mut self, cx: &mut LinkContext<'_>, link: Option<u16>, op: u16, needs_whole: bool) {
        if needs_whole && self.needs != ReceiverNeeds::WholeMessages {
            self.announce_needs(cx, ReceiverNeeds::WholeMessages);
        } else if self.needs == ReceiverNeeds::Unknown {
            self.announce_needs(cx, ReceiverNeeds::Nothing);
        }
        if let Some(link) = link {
            cx.bind(op, link);
        }
        cx.lane.ops.queues.push_back(self.queue(link), op);
    }

    /// Whether a receive that copies has nothing to tell the peers.
    #[inline]
    pub(crate) fn has_announced_needs(&self) -> bool {
        !matches!(self.needs, ReceiverNeeds::Unknown)
    }

    /// The same for one that borrows.
    #[inline]
    pub(crate) fn has_announced_borrows(&self) -> bool {
        matches!(self.needs, ReceiverNeeds::WholeMessages)
    }

    /// Whether a message that was too long waits for the caller's next try.
    pub(crate) fn keeps_a_message(&self) -> bool {
        self.last_turn.is_some_and(|last| last.is_kept)
    }

    /// The receive that a link's next frame is for, unless an earlier one is in progress.
    #[inline]
    pub(crate) fn next_receive(&self, link: u16) -> Option<u16> {
        let incoming = &self.links[link];
        let Receiving::Nothing = incoming.receiving else { return None };
        incoming.queue.front().or_else(|| self.from_any.front())
    }

    /// Takes a receive that has been matched with a link's next message out of its queue.
    #[inline]
    pub(crate) fn dequeue(
        &mut self,
        queues: &mut QueueLinks,
        link: u16,
        op: u16,
        is_from_any: bool,
        is_too_short: bool,
    ) {
        let was_kept = self.last_turn.is_some_and(|last| last.is_kept && last.link == link);
        if is_from_any || was_kept {
            self.last_turn = Some(LastTurn { link, is_kept: !was_kept && is_too_short });
        }
        queues.remove(self.queue((!is_from_any).then_some(link)), op);
    }

    #[inline]
    pub(crate) fn queue(&mut self, link: Option<u16>) -> &mut OpQueue {
        link.map_or(&mut self.from_any, |link| &mut self.links[link].queue)
    }

    /// Whether a receive waits that a link's next frame could be for.
    #[inline]
    pub(crate) fn awaits_frame(&self, link: u16) -> bool {
        !self.links[link].queue.is_empty() || self.awaits_any_peer()
    }

    #[inline]
    pub(crate) fn has_work(&self, cx: &LinkContext<'_>, link: u16) -> bool {
        self.links[link].receiving != Receiving::Nothing
            || (self.awaits_frame(link) && cx.links[link].rings.frames_in.peek().is_some())
    }

    /// Whether the GPU is copying an inline message for this receive.
    pub(crate) fn is_copying_inline(&self, cx: &mut LinkContext<'_>, op: u16) -> bool {
        cx.op(op).link.is_some_and(|link| self.links[link].receiving == Receiving::InlineToGpu(op))
    }

    /// Matches a link's messages with receives, in order.
    pub(crate) fn serve(&mut self, cx: &mut LinkContext<'_>, reader: &mut ParcelReader, link: u16) {
        let mut is_behind = false;
        while cx.budget_bytes > 0 {
            if let Receiving::Parcel(op) = self.links[link].receiving
                && reader.is_reading(op)
            {
                let step = reader.advance(cx, op);
                self.on_step(cx, op, step);
            }
            // A receive that has no role is short, and the short pass serves it.
            let is_ready = |&op: &u16| cx.role(op).is_some() && !cx.lane.ops.is_gated(op);
            let Some(op) = self.next_receive(link).filter(is_ready) else { break };
            let Some(frame) = cx.links[link].rings.frames_in.peek() else { break };
            if std::mem::replace(&mut is_behind, true) {
                cx.links[link].prefetch_frames();
            }
            match frame.header().map_or(FrameStep::Malformed, |header| self.offer_frame(cx, reader, link, op, header)) {
                FrameStep::Moved => cx.spend_step(),
                FrameStep::Wait => break,
                FrameStep::Malformed => {
                    cx.links.mark_faulty(link, ErrorKind::Protocol);
                    break;
                }
            }
        }
        acknowledge_frames(cx, link);
    }

    #[inline]
    fn offer_frame(
        &mut self,
        cx: &mut LinkContext<'_>,
        reader: &mut ParcelReader,
        link: u16,
        op: u16,
        header: FrameHeader,
    ) -> FrameStep {
        let inspection = match header.content {
            // The sender could not be told now, and the caller need not poll again after its last receive.
            FrameContent::Inline { .. } if cx.links.lacks_agent && cx.links[link].transport.nixl().is_some() => {
                Inspection::Wait
            }
            FrameContent::Inline { len } => return self.receive_inline(cx, link, op, header, len),
            FrameContent::Parcel(id) => reader.inspect(cx, link, op, id),
            FrameContent::Withdrawn => Inspection::Gone,
        };
        match inspection {
            Inspection::Wait => return FrameStep::Wait,
            Inspection::Gone => cx.links[link].rings.frames_in.advance(),
            Inspection::Unsuitable { len, reason } if read_tensor(cx, link, op, header, len).is_some() => {
                self.match_with(cx, link, op, header, len);
                cx.finish(op, Err(reason));
            }
            // The tensor is checked first, since a claim cannot be undone.
            Inspection::Ready(parcel) if read_tensor(cx, link, op, header, parcel.len).is_some() => {
                if !ParcelReader::claim(cx, link, &parcel) {
                    // Any peer can write a claim, so only the descriptor's end may skip a message.
                    return FrameStep::Wait;
                }
                self.match_with(cx, link, op, header, parcel.len);
                reader.begin(cx, link, op, &parcel);
                self.links[link].receiving = Receiving::Parcel(op);
                cx.links[link].rings.frames_in.advance();
            }
            _ => return FrameStep::Malformed,
        }
        FrameStep::Moved
    }

    /// Takes a receive out of its queue, and gives it the description of a link's next message.
    #[inline]
    fn match_with(&mut self, cx: &mut LinkContext<'_>, link: u16, op: u16, header: FrameHeader, len: usize) {
        let receive = cx.op(op);
        let is_too_short = receive.role == Role::Recv(Sink::Copy) && len > receive.buffer.len;
        let is_from_any = receive.link.is_none();
        self.dequeue(&mut cx.lane.ops.queues, link, op, is_from_any, is_too_short);
        cx.bind(op, link);
        let outcome = cx.lane.ops.outcome(op);
        (outcome.len, outcome.tag, outcome.has_tensor) = (len, header.tag, header.has_tensor);
    }

    #[inline]
    fn receive_inline(
        &mut self,
        cx: &mut LinkContext<'_>,
        link: u16,
        op: u16,
        header: FrameHeader,
        len: usize,
    ) -> FrameStep {
        if read_tensor(cx, link, op, header, len).is_none() {
            return FrameStep::Malformed;
        }
        self.match_with(cx, link, op, header, len);
        cx.lane.ops.outcome(op).path = Some(Path::Inline);
        let (role, path, buffer) = (cx.op(op).role, cx.op(op).path, cx.op(op).buffer);
        let frames = &mut cx.links[link].rings.frames_in;
        // Only a faulty peer makes a frame vanish. The receive has been matched, so it must end.
        let status = match (role, buffer.part(0, len), frames.peek()) {
            (.., None) => Err(ErrorKind::Protocol),
            _ if !matches!(path, None | Some(Path::Inline)) => Err(cx.lane.ops.explain(op, other_path())),
            (Role::Recv(Sink::Copy), None, _) => Err(cx.lane.ops.explain(op, too_small(len, *buffer))),
            (Role::Recv(Sink::Copy), Some(destination), Some(frame)) if !destination.on_gpu || len == 0 => {
                frame.read_inline(destination);
                frames.advance();
                // With no receive behind this one there is no batch to wait for, so the sender hears first.
                if !self.awaits_frame(link) {
                    acknowledge_frames(cx, link);
                }
                cx.lane.ops.count_bytes(op, len);
                Ok(())
            }
            (Role::Recv(Sink::Discard), ..) => {
                frames.advance();
                Ok(())
            }
            (.., Some(frame)) => {
                // A loan outlives the frame, and a GPU copy must not depend on what the peer can rewrite.
                let message = cx.lane.ops.inline_buffer(op, len);
                frame.read_inline(message);
                self.deliver_copy(cx, link, op, message);
                return FrameStep::Moved;
            }
        };
        cx.finish(op, status);
        if status == Err(ErrorKind::Protocol) { FrameStep::Malformed } else { FrameStep::Moved }
    }

    /// Lends an inline message that has been taken out of its frame, or has the GPU copy it.
    fn deliver_copy(&mut self, cx: &mut LinkContext<'_>, link: u16, op: u16, message: ValidSpan) {
        if cx.op(op).role == Role::Recv(Sink::Borrow) {
            cx.links[link].rings.frames_in.advance();
            return cx.hand_over(op, Role::Loan, *message);
        }
        let mut transfer = Transfer::new(CallerMemory::Buffer(cx.op(op).buffer), message.len);
        match transfer.copy(cx, op, message, Flow::OutOfWindow) {
            Ok(()) => self.links[link].receiving = Receiving::InlineToGpu(op),
            Err(reason) => cx.finish(op, Err(reason)),
        }
    }

    /// Acts on how a receive stands.
    #[inline]
    pub(crate) fn on_step(&mut self, cx: &mut LinkContext<'_>, op: u16, step: ReadStep) {
        if let ReadStep::Copying | ReadStep::Waiting = step {
            return;
        }
        let link = cx.op(op).link;
        cx.lane.ops.queues.remove(self.queue(link), op);
        if let Some(link) = link {
            let receiving = &mut self.links[link].receiving;
            if *receiving == Receiving::InlineToGpu(op) && matches!(step, ReadStep::Ended { status: Ok(()), .. }) {
                cx.links[link].rings.frames_in.advance();
                acknowledge_frames(cx, link);
            }
            if [Receiving::Parcel(op), Receiving::InlineToGpu(op)].contains(receiving) {
                *receiving = Receiving::Nothing;
            }
        }
        step.report(cx, op);
    }
}

#[inline]
fn acknowledge_frames(cx: &mut LinkContext<'_>, link: u16) {
    if cx.links[link].rings.frames_in.release() {
        cx.links.owe_wake(link);
    }
}

/// Gives a receive the dtype and shape in a link's next frame, if it has any. None if they are malformed.
#[inline]
fn read_tensor(cx: &mut LinkContext<'_>, link: u16, op: u16, header: FrameHeader, len: usize) -> Option<()> {
    if header.has_tensor {
        cx.lane.ops.arguments(op).tensor = Some(cx.links[link].rings.frames_in.peek()?.tensor(len)?);
    }
    Some(())
}
