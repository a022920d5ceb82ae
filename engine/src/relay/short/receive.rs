//! Receives and gets that take a whole, small message in one step.

use spinlane_ring::doorbell;
use spinlane_ring::parcel::{ParcelId, Sighting};
use spinlane_ring::returns::{Return, Verdict};
use spinlane_ring::sync::prefetch;

use super::records::{self, Start, arguments};
use super::table::ShortKind;
use crate::copy::copy_span;
use crate::error::ErrorKind;
use crate::memory::ValidSpan;
use crate::ops::{Command, Done, Ops, Path, Peer};
use crate::relay::context::LinkContext;
use crate::relay::endpoint::forms::Forms;
use crate::relay::limits::MAX_SHORT_READ_BYTES;
use crate::relay::link::Link;
use crate::relay::parcel::reader::ReadStep;
use crate::relay::wire::frame::{FrameContent, FrameHeader};
use crate::relay::wire::link_segment::work;
use crate::relay::wire::parcel_table::space;

/// Why a message was not taken.
enum Miss {
    /// Its sender is still copying it.
    Unfinished,
    /// It is for the full path, and nothing has changed.
    Unusual,
    /// Its owner ended it while it was being copied out.
    Aborted,
}

/// Queues a receive. One from any peer needs an endpoint whose links are few, and on this host.
#[inline(always)]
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
    if let Some(peer) = peer {
        let Some(link) = cx.links.on_this_host(peer) else { return false };
        if !records::visit(short, peer.link(), link) {
            return false;
        }
        link.short_ops += 1;
    } else {
        short.unbound += 1;
    }
    ops.queues.push_back(receiver.queue(peer.map(Peer::link)), command.op);
    let timing = ops.begin_short(destination.len);
    let start = Start { kind: ShortKind::Recv, path: None, peer, tag: 0, buffer: destination, timing };
    records::make(ops, short, command, start);
    true
}

/// Matches a link's messages with receives, in order, for as long as those are short.
#[inline(always)]
pub(super) fn serve(forms: &mut Forms, cx: &mut LinkContext<'_>, index: u16) {
    let mut has_taken = false;
    cx.renew_budget();
    while let Some(op) = forms.channel_receiver.next_receive(index) {
        let (ops, short, link) = (&mut cx.lane.ops, &mut cx.active.short, &mut cx.links[index]);
        let Some(frame) = link.rings.frames_in.peek().filter(|_| cx.budget_bytes > 0) else { break };
        let Some(record) = short.get_mut(op) else { break };
        let destination = record.buffer;
        let taken = match frame.header() {
            Some(FrameHeader { content: FrameContent::Inline { len }, tag, has_tensor: false })
                if len <= destination.len =>
            {
                frame.read_inline(destination.part(0, len).expect("the message fits"));
                Ok((Path::Inline, len, tag, false))
            }
            _ => take_any(ops, link, op, destination),
        };
        let (path, len, tag, has_tensor) = match taken {
            Ok(taken) => taken,
            Err(Miss::Unfinished) => break,
            Err(miss) => {
                hand_over(forms, cx, index, op, miss);
                break;
            }
        };
        let frames = &mut link.rings.frames_in;
        frames.advance();
        // With no receive behind this one there is no batch to wait for, so the sender hears first.
        if ops.queues.after(op).is_none() {
            frames.release();
        } else {
            link.prefetch_frames();
        }
        let (peer, timing) = (record.peer, record.timing);
        record.kind = ShortKind::None;
        *(if peer.is_some() { &mut link.short_ops } else { &mut short.unbound }) -= 1;
        forms.channel_receiver.dequeue(&mut ops.queues, index, op, peer.is_none(), false);
        ops.finish_short(Done { op, path: Some(path), len, peer: link.peer, tag }, timing);
        if has_tensor {
            ops.add_tensor_to_last_notice();
        }
        cx.spend(len);
        has_taken = true;
    }
    if has_taken {
        let link = &mut cx.links[index];
        link.rings.frames_in.release();
        doorbell::barrier();
        link.wake_if_asleep(work::LINK);
    }
}

/// Takes the message of a link's next frame, and gives its path, its length, its tag and whether it has a tensor.
#[inline(never)]
fn take_any(ops: &mut Ops, link: &mut Link, op: u16, destination: ValidSpan) -> Result<(Path, usize, u64, bool), Miss> {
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
            Ok((Path::Inline, len, tag, has_tensor))
        }
        FrameContent::Parcel(id) => {
            let parcel = find_whole(link, id, destination)?;
            // The tensor is checked first, since a claim cannot be undone.
            read_tensor(link, parcel.from.len)?;
            claim(link, id)?;
            copy_and_return(link, id, &parcel).map(|()| (parcel.path, parcel.from.len, tag, has_tensor))
        }
        FrameContent::Withdrawn => Err(Miss::Unusual),
    }
}

/// Leaves a receive, and the frame that it has met, to the full path.
#[cold]
fn hand_over(forms: &mut Forms, cx: &mut LinkContext<'_>, link: u16, op: u16, miss: Miss) {
    records::promote(cx, op);
    if let Miss::Aborted = miss {
        cx.links.owe_wake(link);
        cx.lane.ops.outcome(op).peer = cx.links[link].peer;
        forms.channel_receiver.on_step(cx, op, ReadStep::failed(ErrorKind::Aborted));
    }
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
    let Ok(parcel) = find_whole(link, id, destination).and_then(|parcel| claim(link, id).map(|()| parcel)) else {
        return false;
    };
    if link.rings.has_peer_detached() {
        // The owner would never hear of this read, so the ticket stays for another.
        link.remote.parcels.claim(id.slot).withdraw(id, link.remote.our_claimant);
        return false;
    }
    if copy_and_return(link, id, &parcel).is_err() {
        // The full path finds the parcel ended, and fails the get.
        cx.links.owe_wake(index);
        return false;
    }
    let (len, timing) = (parcel.from.len, ops.begin_short(destination.len));
    ops.finish_short(Done { op, path: Some(parcel.path), len, peer: link.peer, tag: 0 }, timing);
    doorbell::barrier();
    link.wake_if_asleep(work::LINK);
    true
}

/// A parcel that lies whole in its owner's host pool, and its room in the destination.
struct WholeParcel {
    from: ValidSpan,
    to: ValidSpan,
    path: Path,
}

/// Checks what the owner says of a parcel, and that there is room for its return.
#[inline(always)]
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

#[inline(always)]
fn claim(link: &Link, id: ParcelId) -> Result<(), Miss> {
    link.remote.claim(id).then_some(()).ok_or(Miss::Unusual)
}

/// For a parcel that has been claimed.
#[inline(always)]
fn copy_and_return(link: &mut Link, id: ParcelId, parcel: &WholeParcel) -> Result<(), Miss> {
    copy_span(parcel.to, parcel.from);
    let is_intact = link.remote.parcels.descriptor(id.slot).is_intact(id);
    let verdict = if is_intact { Verdict::Read } else { Verdict::Abandoned };
    link.rings.returns_out.push(Return::new(id, verdict)).expect("the room for the return has been seen");
    if is_intact { Ok(()) } else { Err(Miss::Aborted) }
}
