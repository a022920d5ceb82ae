//! Receives and gets that take a whole, small message in one step.

use spinlane_ring::parcel::{ParcelId, Sighting};
use spinlane_ring::returns::{Return, Verdict};
use spinlane_ring::stores::Stores;
use spinlane_ring::sync::prefetch;

use super::records::{self, Start, arguments};
use super::table::{ShortKind, ShortOps};
use crate::copy::copy_between_cores;
use crate::error::ErrorKind;
use crate::memory::ValidSpan;
use crate::ops::{Command, Done, Ops, Outcome, Path, Peer, Sink};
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
    /// The receive is a borrow, which [`loans::lend`](super::loans::lend) serves.
    Borrow,
}

/// Queues a receive that copies or borrows. One from any peer needs an endpoint whose links are few, and on this host.
#[inline]
pub(crate) fn recv(
    forms: &mut Forms,
    cx: &mut LinkContext<'_>,
    command: &Command,
    (peer, sink): (Option<Peer>, Sink),
    destination: ValidSpan,
) -> bool {
    let receiver = &mut forms.channel_receiver;
    let kind = match sink {
        _ if command.path.is_some() => return false,
        Sink::Copy if receiver.has_announced_needs() => ShortKind::Recv,
        // With a GPU, the loan's release might have to wait for a stream.
        Sink::Borrow if receiver.has_announced_borrows() && !cx.lane.has_gpu() => ShortKind::Borrow,
        _ => return false,
    };
    let (ops, short) = (&mut cx.lane.ops, &mut cx.active.short);
    let link = peer.and_then(|peer| records::visited_link(short, cx.links, peer));
    if link.is_some() != peer.is_some() {
        return false;
    }
    ops.queues.push_back(receiver.queue(peer.map(Peer::link)), command.op);
    let timing = ops.begin_short(destination.len);
    let start = Start { kind, path: None, tag: 0, buffer: destination, timing };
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
        if record.kind == ShortKind::Borrow {
            missed = Some((op, Miss::Borrow));
            break;
        }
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
    match content {
        FrameContent::Inline { len } => {
            read_tensor(ops, link, op, has_tensor, len)?;
            frame.read_inline(destination.part(0, len).ok_or(Miss::Unusual)?);
            Ok((Done { op, path: Some(Path::Inline), len, peer: link.peer, tag }, has_tensor))
        }
        FrameContent::Parcel(id) => {
            let parcel = find_whole(link, id, destination.len.min(MAX_SHORT_READ_BYTES))?;
            read_tensor(ops, link, op, has_tensor, parcel.window.len)?;
            claim(link, id)?;
            copy_and_return(link, id, &parcel, destination, (op, tag)).map(|done| (done, has_tensor))
        }
        FrameContent::Withdrawn => Err(Miss::Unusual),
    }
}

/// Gives a receive the dtype and shape in a link's next frame, if it has any. It comes before a claim, since that
/// cannot be undone.
#[inline]
pub(super) fn read_tensor(ops: &mut Ops, link: &Link, op: u16, has_tensor: bool, len: usize) -> Result<(), Miss> {
    if has_tensor {
        let frame = link.rings.frames_in.peek().ok_or(Miss::Unusual)?;
        arguments(ops, op).tensor = Some(frame.tensor(len).ok_or(Miss::Unusual)?);
    }
    Ok(())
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
    let max_bytes = destination.len.min(MAX_SHORT_READ_BYTES);
    let Ok(parcel) = find_whole(link, id, max_bytes).and_then(|parcel| claim(link, id).map(|()| parcel)) else {
        return false;
    };
    if link.rings.has_peer_detached() {
        // The owner would never hear of this read, so the ticket stays for another. The full path says so.
        link.remote.parcels.claim(id.slot).withdraw(id, link.remote.our_claimant);
        return false;
    }
    let timing = ops.begin_short(destination.len);
    match copy_and_return(link, id, &parcel, destination, (op, 0)) {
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

/// A parcel that lies whole in its owner's host pool.
pub(super) struct WholeParcel {
    pub(super) window: ValidSpan,
    pub(super) path: Path,
}

/// Checks what the owner says of a parcel, and that there is room for its return.
#[inline]
pub(super) fn find_whole(link: &mut Link, id: ParcelId, max_bytes: usize) -> Result<WholeParcel, Miss> {
    let (table, shm) = (&link.remote.parcels, link.transport.shm_mut().ok_or(Miss::Unusual)?);
    if !table.has_slot(id.slot) || link.rings.returns_out.reserve().is_none() {
        return Err(Miss::Unusual);
    }
    prefetch(table.claim(id.slot));
    let descriptor = table.descriptor(id.slot);
    let Sighting::Open { len, placement } = descriptor.inspect(id) else { return Err(Miss::Unusual) };
    if len > max_bytes as u64 {
        return Err(Miss::Unusual);
    }
    let placement = placement.ok_or(Miss::Unfinished)?;
    let path = u32::try_from(placement.route).ok().and_then(Path::from_code).ok_or(Miss::Unusual)?;
    if (placement.space, placement.window, descriptor.written()) != (space::HOST_POOL, len, Some(len)) {
        return Err(Miss::Unusual);
    }
    Ok(WholeParcel { window: shm.locate(placement).map_err(|_| Miss::Unusual)?, path })
}

#[inline]
pub(super) fn claim(link: &Link, id: ParcelId) -> Result<(), Miss> {
    link.remote.claim(id).then_some(()).ok_or(Miss::Unusual)
}

/// For a parcel that has been claimed.
#[inline]
fn copy_and_return(
    link: &mut Link,
    id: ParcelId,
    parcel: &WholeParcel,
    destination: ValidSpan,
    (op, tag): (u16, u64),
) -> Result<Done, Miss> {
    let to = destination.part(0, parcel.window.len).expect("the parcel has been seen to fit");
    copy_between_cores(to, parcel.window, Stores::Cached);
    let is_intact = link.remote.parcels.descriptor(id.slot).is_intact(id);
    let verdict = if is_intact { Verdict::Read } else { Verdict::Abandoned };
    link.rings.returns_out.push(Return::new(id, verdict)).expect("the room for the return has been seen");
    let done = Done { op, path: Some(parcel.path), len: to.len, peer: link.peer, tag };
    if is_intact { Ok(done) } else { Err(Miss::Aborted(done)) }
}
