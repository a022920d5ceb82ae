//! Receives and gets that take a whole, small message in one step.

use spinlane_ring::parcel::{ParcelId, Sighting};
use spinlane_ring::returns::{Return, Verdict};
use spinlane_ring::sync::prefetch;

use super::records::{self, Start, arguments};
use super::table::{ShortKind, ShortOps};
use crate::copy::copy_span;
use crate::error::ErrorKind;
use crate::memory::ValidSpan;
use crate::ops::{Command, Done, Ops, Outcome, Path, Peer};
use crate::relay::channel::receiver::ChannelReceiver;
use crate::relay::context::LinkContext;
use crate::relay::endpoint::forms::Forms;
use crate::relay::limits::{MAX_SHORT_READ_BYTES, MAX_SHORT_RECEIVES_PER_PASS};
use crate::relay::link::Link;
use crate::relay::parcel::reader::ReadStep;
use crate::relay::wire::frame::{FrameContent, FrameHeader};
use crate::relay::wire::parcel_table::space;
use crate::sys::NEVER;

/// Why a message was not taken.
pub(super) enum Miss {
    /// Its sender is still copying it.
    Unfinished,
    /// It is for the full path, and nothing has changed.
    Unusual,
    /// Its owner ended it while it was being copied out. The read would have been this.
    Aborted(Done),
}

/// Queues a receive. One from any peer needs an endpoint whose links are few, and on this host.
#[inline]
pub(crate) fn recv(
    forms: &mut Forms,
    cx: &mut LinkContext<'_>,
    command: &Command,
    peer: Option<Peer>,
    destination: ValidSpan,
) -> bool {
    let (ops, short, receiver) = (&mut cx.lane.ops, &mut cx.active.short, &mut forms.channel_receiver);
    if command.path.is_some() || !receiver.has_announced_needs() {
        return false;
    }
    let link = peer.and_then(|peer| records::visited_link(short, cx.links, peer));
    if link.is_some() != peer.is_some() {
        return false;
    }
    ops.queues.push_back(receiver.queue(peer.map(Peer::link)), command.op);
    let timing = ops.begin_short(destination.len);
    let start = Start { kind: ShortKind::Recv, path: None, tag: 0, buffer: destination, timing };
    records::make(ops, short, link, command, start);
    true
}

/// Matches a link's messages with receives, in order, for as long as those are short. Says whether it has taken any,
/// and gives the receive that must be [handed over](hand_over), if there is one.
#[inline]
pub(super) fn serve(
    receiver: &mut ChannelReceiver,
    ops: &mut Ops,
    short: &mut ShortOps,
    link: &mut Link,
    index: u16,
) -> (bool, Option<(u16, Miss)>) {
    let (mut count, mut missed) = (0, None);
    while let Some(op) = receiver.next_receive(index) {
        let (Some(frame), Some(record)) = (link.rings.frames_in.peek(), short.get_mut(op)) else { break };
        let plain = frame.read_plain(record.buffer);
        link.was_last_message_plain = plain.is_some();
        let (done, has_tensor) = match plain {
            Some((len, tag)) => (Done { op, path: Some(Path::Inline), len, peer: link.peer, tag }, false),
            None => match take_any(ops, link, op, &record.buffer) {
                Ok(taken) => taken,
                Err(Miss::Unfinished) => break,
                Err(miss) => {
                    missed = Some((op, miss));
                    break;
                }
            },
        };
        link.rings.frames_in.advance();
        // With no receive behind this one there is no batch to wait for, so the sender hears first.
        let is_last = ops.queues.after(op).is_none();
        if is_last {
            link.rings.frames_in.release();
        }
        receiver.dequeue(&mut ops.queues, index, op, record.peer.is_none(), false);
        records::finish(ops, short, link, done);
        if has_tensor {
            ops.add_tensor_to_last_notice();
        }
        count += 1;
        if (is_last && short.unbound == 0) || count == MAX_SHORT_RECEIVES_PER_PASS {
            break;
        }
        link.prefetch_frames();
    }
    if count > 0 {
        link.rings.frames_in.release();
        link.wake_after_barrier();
    }
    (count > 0, missed)
}

/// Takes the message of a link's next frame, and also says whether it has a tensor.
#[inline(never)]
fn take_any(ops: &mut Ops, link: &mut Link, op: u16, &destination: &ValidSpan) -> Result<(Done, bool), Miss> {
    let frame = link.rings.frames_in.peek().ok_or(Miss::Unusual)?;
    let FrameHeader { content, tag, has_tensor } = frame.header().ok_or(Miss::Unusual)?;
    let mut read_tensor = |link: &Link, len| {
        if has_tensor {
            let frame = link.rings.frames_in.peek().ok_or(Miss::Unusual)?;
            arguments(ops, op).tensor = Some(frame.tensor(len).ok_or(Miss::Unusual)?);
        }
        Ok(())
    };
    match content {
        FrameContent::Inline { len } => {
            read_tensor(link, len)?;
            frame.read_inline(destination.part(0, len).ok_or(Miss::Unusual)?);
            Ok((Done { op, path: Some(Path::Inline), len, peer: link.peer, tag }, has_tensor))
        }
        FrameContent::Parcel(id) => {
            let parcel = find_whole(link, id, destination)?;
            // The tensor is checked first, since a claim cannot be undone.
            read_tensor(link, parcel.from.len)?;
            claim(link, id)?;
            copy_and_return(link, id, &parcel, (op, tag)).map(|done| (done, has_tensor))
        }
        FrameContent::Withdrawn => Err(Miss::Unusual),
    }
}

/// Leaves a receive, and the frame that it has met, to the full path.
#[cold]
pub(super) fn hand_over(forms: &mut Forms, cx: &mut LinkContext<'_>, link: u16, op: u16, miss: Miss) {
    records::promote(cx, op);
    if let Miss::Aborted(done) = miss {
        cx.links.owe_wake(link);
        describe(cx.lane.ops.outcome(op), done);
        forms.channel_receiver.on_step(cx, op, ReadStep::failed(ErrorKind::Aborted));
    }
}

fn describe(outcome: &mut Outcome, Done { path, len, peer, tag, .. }: Done) {
    (outcome.path, outcome.len, outcome.peer, outcome.tag) = (path, len, peer, tag);
}

/// Completes a get at once. It leaves no record, since the full path is for any get that must wait.
#[inline]
pub(crate) fn get(forms: &mut Forms, cx: &mut LinkContext<'_>, command: &Command, destination: ValidSpan) -> bool {
    let (ops, op) = (&mut cx.lane.ops, command.op);
    let (owner, id) = (arguments(ops, op).ticket().owner, arguments(ops, op).ticket().parcel);
    // Gets that are in progress may have our quota of the owner's pool.
    let is_first = |&link: &u16| command.path.is_none() && !forms.reader.has_claims_at(link);
    let Some(index) = cx.links.to_incarnation(owner).filter(is_first) else { return false };
    let link = &mut cx.links[index];
    // Puts that come one at a time lie at the start of the pool, so this miss overlaps with that on the descriptor.
    link.transport.shm().inspect(|shm| prefetch(shm.pool.span().address as *const u8));
    let Ok(parcel) = find_whole(link, id, destination).and_then(|parcel| claim(link, id).map(|()| parcel)) else {
        return false;
    };
    if link.rings.has_peer_detached() {
        // The owner would never hear of this read, so the ticket stays for another. The full path says so.
        link.remote.parcels.claim(id.slot).withdraw(id, link.remote.our_claimant);
        return false;
    }
    let timing = ops.begin_short(destination.len);
    match copy_and_return(link, id, &parcel, (op, 0)) {
        Ok(done) => ops.finish_short(done, timing),
        Err(miss) => {
            let outcome = cx.lane.promote(op, command.flags, timing, NEVER);
            if let Miss::Aborted(done) = miss {
                describe(outcome, done);
            }
            cx.lane.ops.finish(op, Err(ErrorKind::Aborted));
        }
    }
    link.wake_after_barrier();
    true
}

/// A parcel that lies whole in its owner's host pool, and its room in the destination.
struct WholeParcel {
    from: ValidSpan,
    to: ValidSpan,
    path: Path,
}

/// Checks what the owner says of a parcel, and that there is room for its return.
#[inline]
fn find_whole(link: &mut Link, id: ParcelId, destination: ValidSpan) -> Result<WholeParcel, Miss> {
    let (table, shm) = (&link.remote.parcels, link.transport.shm_mut().ok_or(Miss::Unusual)?);
    if !table.has_slot(id.slot) || link.rings.returns_out.reserve().is_none() {
        return Err(Miss::Unusual);
    }
    prefetch(table.claim(id.slot));
    let descriptor = table.descriptor(id.slot);
    let Sighting::Open { len, placement } = descriptor.inspect(id) else { return Err(Miss::Unusual) };
    let to = destination.part(0, len as usize).filter(|to| to.len <= MAX_SHORT_READ_BYTES).ok_or(Miss::Unusual)?;
    let placement = placement.ok_or(Miss::Unfinished)?;
    let path = u32::try_from(placement.route).ok().and_then(Path::from_code).ok_or(Miss::Unusual)?;
    if (placement.space, placement.window, descriptor.written()) != (space::HOST_POOL, len, Some(len)) {
        return Err(Miss::Unusual);
    }
    Ok(WholeParcel { from: shm.locate(placement).map_err(|_| Miss::Unusual)?, to, path })
}

#[inline]
fn claim(link: &Link, id: ParcelId) -> Result<(), Miss> {
    link.remote.claim(id).then_some(()).ok_or(Miss::Unusual)
}

/// For a parcel that has been claimed.
#[inline]
fn copy_and_return(link: &mut Link, id: ParcelId, parcel: &WholeParcel, (op, tag): (u16, u64)) -> Result<Done, Miss> {
    copy_span(parcel.to, parcel.from);
    let is_intact = link.remote.parcels.descriptor(id.slot).is_intact(id);
    let verdict = if is_intact { Verdict::Read } else { Verdict::Abandoned };
    link.rings.returns_out.push(Return::new(id, verdict)).expect("the room for the return has been seen");
    let done = Done { op, path: Some(parcel.path), len: parcel.from.len, peer: link.peer, tag };
    if is_intact { Ok(done) } else { Err(Miss::Aborted(done)) }
}
