//! The shortest way, for a lane whose every operation is an inline send or a receive on one link.
//!
//! That link is then *lent* to this type, out of its endpoint, and the operations wait in two rings here. Nothing has to
//! be looked up, and since the lane has nothing else in progress, a poll has nothing else to look at. The endpoint gets
//! the link back, with the operations as short ones, before anything else touches it.

use spinlane_ring::doorbell;

use super::records;
use super::table::{ShortKind, ShortOp};
use crate::memory::ValidSpan;
use crate::ops::{Command, Done, Flags, Notice, Ops, Path, Peer, Timing};
use crate::relay::context::LinkContext;
use crate::relay::endpoint::forms::Forms;
use crate::relay::limits::{FRAMES, MAX_SHORT_RECEIVES_PER_PASS};
use crate::relay::link::Link;
use crate::relay::wire::frame::Frame;
use crate::relay::wire::link_segment::work;
use crate::sys::{NEVER, deadline_after, has_come};

/// What one look at the sole link has brought.
pub(crate) enum SolePoll {
    Done(Done),
    Nothing,
    /// Only a pass can tell.
    Unknown,
}

#[derive(Clone, Copy, Default)]
struct WaitingOp {
    op: u16,
    buffer: ValidSpan,
    /// Of a send.
    tag: u64,
    timing: Timing,
    deadline_ns: u64,
}

impl WaitingOp {
    /// Its flags and its generation would matter only to a parcel of its own, or over NIXL.
    fn to_short(self, kind: ShortKind, peer: Option<Peer>) -> ShortOp {
        let (Self { buffer, tag, timing, deadline_ns, .. }, path) =
            (self, (kind == ShortKind::Send).then_some(Path::Inline));
        ShortOp { kind, path, peer, tag, buffer, timing, deadline_ns, flags: Flags::NONE, generation: 0 }
    }

    /// Counts its success, with a message of this length and tag.
    #[inline(always)]
    fn finish(&self, ops: &mut Ops, link: &Link, (len, tag): (usize, u64)) -> Done {
        let done = Done { op: self.op, path: Some(Path::Inline), len, peer: link.peer, tag };
        ops.count_success(&done, &self.timing);
        done
    }
}

/// Operations in their order. They are numbered from any start, and lie at their numbers.
struct OpRing {
    first: u64,
    end: u64,
    entries: [WaitingOp; FRAMES],
}

impl OpRing {
    #[inline]
    fn len(&self) -> u64 {
        self.end - self.first
    }

    #[inline]
    fn at(&mut self, number: u64) -> &mut WaitingOp {
        &mut self.entries[number as usize % FRAMES]
    }

    /// Adds and counts an operation. The caller gives it its deadline.
    #[inline(always)]
    fn push(&mut self, ops: &mut Ops, op: u16, buffer: ValidSpan) -> &mut WaitingOp {
        self.end += 1;
        let entry = self.at(self.end - 1);
        (entry.op, entry.buffer) = (op, buffer);
        ops.count_start(buffer.len, &mut entry.timing);
        entry
    }

    #[inline]
    fn pop(&mut self) -> &WaitingOp {
        self.first += 1;
        self.at(self.first - 1)
    }

    /// Takes a frame's message for the first receive, if it is plain and fits.
    #[inline(always)]
    fn receive(&mut self, frame: &Frame) -> Option<(&WaitingOp, (usize, u64))> {
        let receive = &self.entries[self.first as usize % FRAMES];
        let message = frame.read_plain(receive.buffer)?;
        self.first += 1;
        Some((receive, message))
    }
}

pub(crate) struct SoleLink {
    link: Option<Box<Link>>,
    /// False if a receive would have something to tell the endpoint or its peers, or is unlikely to end here.
    may_receive: bool,
    /// Whether the link's burst flag is raised.
    is_in_burst: bool,
    /// No operation has an earlier deadline.
    deadline_ns: u64,
    /// A send's number is its frame's position.
    sends: OpRing,
    receives: OpRing,
}

impl SoleLink {
    pub(crate) fn new() -> Self {
        let [sends, receives] = [(); 2].map(|()| OpRing { first: 0, end: 0, entries: [WaitingOp::default(); FRAMES] });
        Self { link: None, may_receive: false, is_in_burst: false, deadline_ns: NEVER, sends, receives }
    }

    /// The peer of the link that has been lent, if one has.
    #[inline]
    pub(crate) fn peer(&self) -> Option<Peer> {
        self.link.as_ref()?.peer
    }

    /// Takes a peer's link from its endpoint, if it is on this host. The lane has no operation but reservations and short loans.
    pub(crate) fn take_link(&mut self, forms: &Forms, cx: &mut LinkContext<'_>, peer: Peer, is_for_receive: bool) {
        // A message that is not plain sends the link back, and the next is likely to be of the same kind.
        self.may_receive = cx.links.get_mut(peer.link()).is_some_and(|link| link.was_last_message_plain)
            && forms.channel_receiver.has_announced_needs()
            && !forms.channel_receiver.keeps_a_message();
        if is_for_receive && !self.may_receive {
            return;
        }
        // There is nothing to promote, but the short pass must have room for the link when it comes back.
        records::promote_all(cx);
        self.link = cx.links.lend(peer);
        let position = self.link.as_ref().map_or(0, |link| link.rings.frames_out.position());
        (self.sends.first, self.sends.end, self.deadline_ns) = (position, position, NEVER);
    }

    /// Gives the link back to its endpoint, and makes short operations of those that wait here.
    pub(crate) fn give_back(&mut self, forms: &mut Forms, cx: &mut LinkContext<'_>) {
        let Some(mut link) = self.link.take() else { return };
        let (peer, index) = (link.peer, link.peer.map_or(0, Peer::link));
        let (ops, short) = (&mut cx.lane.ops, &mut cx.active.short);
        let (first_unread, is_in_burst) = (self.sends.first, std::mem::take(&mut self.is_in_burst));
        let outgoing = forms.channel_sender.outgoing(index);
        outgoing.resume(first_unread, is_in_burst);
        for position in first_unread..self.sends.end {
            let send = *self.sends.at(position);
            records::adopt(ops, short, &mut link, send.op, send.to_short(ShortKind::Send, peer));
            outgoing.add_inline(position, send.op);
        }
        for number in std::mem::replace(&mut self.receives.first, self.receives.end)..self.receives.end {
            let receive = *self.receives.at(number);
            records::adopt(ops, short, &mut link, receive.op, receive.to_short(ShortKind::Recv, peer));
            ops.queues.push_back(forms.channel_receiver.queue(Some(index)), receive.op);
        }
        cx.links.take_back(link);
    }

    /// Starts an inline send that has no tensor, or changes nothing and says no.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        ops: &mut Ops,
        command: &Command,
        (peer, tag): (Peer, u64),
        source: ValidSpan,
    ) -> bool {
        let Some(link) = self.link.as_deref_mut().filter(|link| link.peer == Some(peer)) else { return false };
        // All frames were free when the link was lent, so only these sends have any.
        let unread = self.sends.len();
        if unread == FRAMES as u64 {
            return false;
        }
        let send = self.sends.push(ops, command.op, source);
        send.tag = tag;
        link.publish_inline(source, tag, None);
        if unread == 0 {
            link.demote_last_message(source.len);
        }
        // The clock is read while the message is on its way.
        send.deadline_ns = deadline_after(command.timeout_ns);
        self.deadline_ns = self.deadline_ns.min(send.deadline_ns);
        if unread == 0 || !stay_in_burst(link, &mut self.is_in_burst) {
            doorbell::barrier();
        }
        link.wake_if_asleep(work::LINK);
        true
    }

    /// The same for a receive that copies.
    #[inline(always)]
    pub(crate) fn recv(&mut self, ops: &mut Ops, command: &Command, peer: Peer, destination: ValidSpan) -> bool {
        if self.peer() != Some(peer) || !self.may_receive || self.receives.len() == FRAMES as u64 {
            return false;
        }
        let receive = self.receives.push(ops, command.op, destination);
        receive.deadline_ns = deadline_after(command.timeout_ns);
        self.deadline_ns = self.deadline_ns.min(receive.deadline_ns);
        true
    }

    /// Completes one operation, unless there is more to do than that.
    #[inline(always)]
    pub(crate) fn poll(&mut self, ops: &mut Ops) -> SolePoll {
        let Some(link) = self.link.as_deref_mut() else { return SolePoll::Unknown };
        let (sends, receives) = (self.sends.len(), self.receives.len());
        let is_alone = sends + receives == 1;
        let done = if let Some(frame) = link.rings.frames_in.peek().filter(|_| receives > 0) {
            link.rings.frames_in.prepare_to_release();
            let Some((receive, message)) = is_alone.then(|| self.receives.receive(frame)).flatten() else {
                return SolePoll::Unknown;
            };
            link.rings.frames_in.advance();
            link.rings.frames_in.release();
            let done = receive.finish(ops, link, message);
            self.deadline_ns = NEVER;
            link.wake_after_barrier();
            done
        } else if sends > 0 && link.rings.frames_out.has_consumed(self.sends.first) {
            if is_alone {
                self.deadline_ns = NEVER;
            } else if has_come(self.deadline_ns) {
                return SolePoll::Unknown;
            }
            finish_send(&mut self.sends, ops, link, &mut self.is_in_burst)
        } else {
            return if has_come(self.deadline_ns) { SolePoll::Unknown } else { SolePoll::Nothing };
        };
        SolePoll::Done(done)
    }

    /// Completes all that can be, and says whether anything was. None means that the link must be given back.
    pub(crate) fn pass(&mut self, ops: &mut Ops) -> Option<bool> {
        let (link, notices_before) = (self.link.as_deref_mut()?, ops.notices.len());
        while self.sends.len() > 0 && link.rings.frames_out.has_consumed(self.sends.first) {
            let done = finish_send(&mut self.sends, ops, link, &mut self.is_in_burst);
            ops.notices.push_back(Notice::Done(done));
        }
        let mut is_usual = true;
        for _ in 0..self.receives.len().min(MAX_SHORT_RECEIVES_PER_PASS as u64) {
            let Some(frame) = link.rings.frames_in.peek() else { break };
            let Some((receive, message)) = self.receives.receive(frame) else {
                is_usual = false;
                break;
            };
            link.rings.frames_in.advance();
            let done = receive.finish(ops, link, message);
            ops.notices.push_back(Notice::Done(done));
            if self.receives.len() > 0 {
                link.prefetch_frames();
            }
        }
        if link.rings.frames_in.release() {
            link.wake_after_barrier();
        }
        if self.sends.len() + self.receives.len() == 0 {
            self.deadline_ns = NEVER;
        }
        (is_usual && !has_come(self.deadline_ns)).then_some(ops.notices.len() > notices_before)
    }
}

#[inline(always)]
fn finish_send(sends: &mut OpRing, ops: &mut Ops, link: &Link, is_in_burst: &mut bool) -> Done {
    if *is_in_burst && sends.len() == 1 {
        *is_in_burst = false;
        link.rings.our_burst_flag().lower();
    }
    let send = sends.pop();
    send.finish(ops, link, (send.buffer.len, send.tag))
}

/// Whether a send that follows an unread one may go without a barrier.
#[inline]
fn stay_in_burst(link: &Link, is_in_burst: &mut bool) -> bool {
    *is_in_burst = *is_in_burst || link.begin_burst();
    *is_in_burst
}
