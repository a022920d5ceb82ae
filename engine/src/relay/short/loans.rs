//! Loans of parcels that lie whole in a peer's host pool, on a lane with no GPU.
//!
//! Nothing can happen to a loan but its end, and with no GPU that never waits. So a short loan needs no pass, and only
//! keeps its link mapped. Its slot is not free until it has ended.

use spinlane_ring::parcel::ParcelId;
use spinlane_ring::returns::Verdict;
use spinlane_ring::sync::prefetch;

use super::receive::{self, Miss, WholeParcel};
use super::records;
use crate::error::ErrorKind;
use crate::ops::{Command, Done, Notice, Ops, Outcome, Steps};
use crate::relay::context::LinkContext;
use crate::relay::endpoint::forms::Forms;
use crate::relay::link::Link;
use crate::relay::wire::frame::{FrameContent, FrameHeader};
use crate::sys::NEVER;

/// Gives a short borrow the message of its link's next frame, or leaves both to the full path.
pub(super) fn lend(forms: &mut Forms, cx: &mut LinkContext<'_>, index: u16, op: u16) {
    let endpoint_index = cx.links.endpoint.endpoint_index();
    let (ops, short, link) = (&mut cx.lane.ops, &mut cx.active.short, &mut cx.links[index]);
    let (id, parcel, header) = match claim_next(ops, link, op) {
        Ok(claimed) => claimed,
        Err(Miss::Unfinished) => return,
        Err(miss) => return receive::hand_over(forms, cx, index, op, miss),
    };
    link.rings.frames_in.advance();
    link.rings.frames_in.release();
    let is_from_any = short.get_mut(op).is_some_and(|record| record.peer.is_none());
    forms.channel_receiver.dequeue(&mut ops.queues, index, op, is_from_any, false);
    let done = Done { op, path: Some(parcel.path), len: parcel.window.len, peer: link.peer, tag: header.tag };
    let timing = records::remove(short, link, op);
    ops.lend_short(done, timing, endpoint_index, (parcel.window.address, header.has_tensor));
    short.loans.add(op, index, id);
    link.wake_after_barrier();
    cx.links.add_user(index);
    cx.worked = true;
}

#[inline]
fn claim_next(ops: &mut Ops, link: &mut Link, op: u16) -> Result<(ParcelId, WholeParcel, FrameHeader), Miss> {
    let header = link.rings.frames_in.peek().and_then(|frame| frame.header()).ok_or(Miss::Unusual)?;
    let FrameContent::Parcel(id) = header.content else { return Err(Miss::Unusual) };
    let parcel = receive::find_whole(link, id, usize::MAX)?;
    prefetch(parcel.window.address as *const u8);
    receive::read_tensor(ops, link, op, header.has_tensor, parcel.window.len)?;
    receive::claim(link, id).map(|()| (id, parcel, header))
}

/// Completes a release at once, if its loan is a short one.
#[inline]
pub(crate) fn release(cx: &mut LinkContext<'_>, command: &Command) -> bool {
    let op = command.op;
    let Some(is_intact) = give_back(cx, op) else { return false };
    let timing = cx.lane.ops.begin_short(0);
    if is_intact {
        cx.lane.ops.finish_short(Done { op, path: None, len: 0, peer: None, tag: 0 }, timing);
    } else {
        cx.lane.promote(op, command.flags, timing, NEVER);
        cx.lane.ops.finish(op, Err(ErrorKind::Aborted));
    }
    true
}

/// Ends a loan that its caller has dropped, if it is a short one.
pub(crate) fn end_dropped(cx: &mut LinkContext<'_>, op: u16) -> bool {
    // It only frees the slot. `Notice::Done` would be another completion.
    let retired = Notice::Op(Outcome { steps: Steps::ALL, ..Outcome::new(op) });
    give_back(cx, op).inspect(|_| cx.lane.ops.notices.push_back(retired)).is_some()
}

/// Returns the parcel of a slot's short loan, if it has one, and says whether that was the sender's all along.
#[inline]
fn give_back(cx: &mut LinkContext<'_>, op: u16) -> Option<bool> {
    let (link, id) = cx.active.short.loans.take(op)?;
    let is_intact = cx.links[link].remote.parcels.descriptor(id.slot).is_intact(id);
    cx.links.give_back(link, id, if is_intact { Verdict::Read } else { Verdict::Abandoned });
    cx.links.wake_sleepers();
    cx.links.remove_user(link);
    // Only a full pass frees a link that has been detached meanwhile.
    cx.links.needs_full_pass |= cx.links.needs_sweep();
    Some(is_intact)
}
