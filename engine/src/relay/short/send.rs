//! Sends and puts whose whole message can be published as they are submitted.

use spinlane_ring::doorbell;
use spinlane_ring::parcel::ParcelId;
use spinlane_ring::stores::Stores;

use super::records::{self, Start, arguments};
use super::table::ShortKind;
use crate::copy::copy_between_cores;
use crate::memory::{TensorInfo, ValidSpan};
use crate::ops::limits::MAX_INLINE_BYTES;
use crate::ops::{Command, Done, Flags, Notice, Ops, Origin, Outcome, Path, Peer, Steps, Subject};
use crate::relay::context::LinkContext;
use crate::relay::endpoint::forms::Forms;
use crate::relay::limits::{MAX_EAGER_PUT_BYTES, PASS_BYTES, host_chunk_bytes};
use crate::relay::parcel::owner::ParcelOwner;
use crate::relay::parcel::placement::Place;
use crate::relay::parcel::pools::{Account, Pools};
use crate::relay::wire::link_segment::work;

#[inline]
pub(crate) fn send(
    forms: &mut Forms,
    cx: &mut LinkContext<'_>,
    command: &Command,
    (peer, tag): (Peer, u64),
    source: ValidSpan,
) -> bool {
    let (ops, short) = (&mut cx.lane.ops, &mut cx.active.short);
    let Some(link) = records::visited_link(short, cx.links, peer) else { return false };
    let outgoing = forms.channel_sender.outgoing(peer.link());
    if !outgoing.may_send_at_once(link) {
        return false;
    }
    if command.len > MAX_INLINE_BYTES || !matches!(command.path, None | Some(Path::Inline)) {
        return send_parcel(forms, cx, command, (peer, tag), source);
    }
    outgoing.write_inline(link, command.op, source, tag, tensor_of(ops, command));
    let (path, timing) = (Some(Path::Inline), ops.begin_short(source.len));
    let start = Start { kind: ShortKind::Send, path, tag, buffer: source, timing };
    records::make(ops, short, Some(link), command, start);
    if !outgoing.is_in_burst(link) {
        link.demote_last_message(source.len);
        doorbell::barrier();
    }
    link.wake_if_asleep(work::LINK);
    true
}

fn send_parcel(
    forms: &mut Forms,
    cx: &mut LinkContext<'_>,
    command: &Command,
    (peer, tag): (Peer, u64),
    source: ValidSpan,
) -> bool {
    let (ops, owner, index) = (&mut cx.lane.ops, &mut forms.owner, peer.link());
    let account = Account { link: index, on_gpu: false, is_lease: false };
    let Some(place) = place(ops, &mut owner.pools, command, Some(account), source, PASS_BYTES) else { return false };
    let (timing, link) = (ops.begin_short(copied_bytes(&place)), &mut cx.links[index]);
    let id = owner.open_descriptor(command.op, command.generation, &place);
    // Before the copy, so that the reader's misses on the frame and the claim overlap with it.
    let frames = &mut link.rings.frames_out;
    frames.slot_at(frames.position()).write_parcel(id, tag, tensor_of(ops, command));
    frames.commit();
    fill(owner, id, &place, source, || link.wake_if_asleep(work::LINK));
    let start = Start { kind: ShortKind::Send, path: Some(place.path()), tag, buffer: source, timing };
    forms.owner.add_filled(id, Some(index), source, place);
    records::make(ops, &mut cx.active.short, Some(link), command, start);
    link.wake_after_barrier();
    true
}

/// The endpoint must have few links, all on this host, since any peer may return the parcel.
#[inline]
pub(crate) fn put(
    forms: &mut Forms,
    cx: &mut LinkContext<'_>,
    command: &Command,
    source: ValidSpan,
    is_call_over: bool,
) -> bool {
    let (ops, owner, op) = (&mut cx.lane.ops, &mut forms.owner, command.op);
    // Puts get credit in the order of their arrival.
    if forms.ticket_sender.has_work() {
        return false;
    }
    let Some(place) = place(ops, &mut owner.pools, command, None, source, MAX_EAGER_PUT_BYTES) else { return false };
    let (timing, path) = (ops.begin_short(copied_bytes(&place)), Some(place.path()));
    let id = owner.open_descriptor(op, command.generation, &place);
    fill(owner, id, &place, source, || {});
    forms.owner.add_filled(id, None, source, place);
    let start = Start { kind: ShortKind::Put, path, tag: 0, buffer: source, timing };
    records::make(ops, &mut cx.active.short, None, command, start);
    if command.flags.has(Flags::REPORTS_COPY) && path == Some(Path::HostSlot) {
        let done = Done { op, path, len: source.len, peer: None, tag: 0 };
        ops.notices.push_back(Notice::Op(Outcome { steps: Steps::BUFFER_FREE, ..done.into() }));
    }
    // Until the call has returned its ticket, no reader can be asleep waiting for this parcel.
    if is_call_over {
        cx.links.owe_reader_wake(None);
        cx.links.wake_sleepers();
    }
    true
}

#[inline]
fn tensor_of<'a>(ops: &'a mut Ops, command: &Command) -> Option<&'a TensorInfo> {
    if command.flags.has(Flags::HAS_TENSOR) { arguments(ops, command.op).tensor.as_ref() } else { None }
}

/// A message in place is as quick as a small one, so it is timed as seldom.
fn copied_bytes(place: &Place) -> usize {
    place.slot.as_ref().map_or(0, |slot| slot.window.len)
}

/// A place where all of the message can lie now: where it is, or in the host pool if it has at most `max_copy_bytes`.
/// Any such place is one that `Placer` would give too. That has the rules for a message that must wait or stream.
#[inline]
fn place(
    ops: &mut Ops,
    pools: &mut Pools,
    command: &Command,
    account: Option<Account>,
    source: ValidSpan,
    max_copy_bytes: usize,
) -> Option<Place> {
    let admits = |pools: &mut Pools| account.is_none_or(|account| pools.admits(account, source.len));
    match command.path {
        None | Some(Path::HostSlot) if source.len <= max_copy_bytes && admits(pools) => {
            let mut is_within_share =
                |account| source.len <= pools.quota(false) && pools.room(account).is_none_or(|room| source.len <= room);
            let slot = account.is_none_or(&mut is_within_share).then(|| pools.take(false, source.len))?.ok()??;
            Place::in_slot(pools, slot, account).ok()
        }
        Some(Path::InPlace) => match arguments(ops, command.op).subject {
            Subject::Origin(Origin::Region { id, offset }) => Some(Place::in_region(*source, id, offset)),
            Subject::Origin(Origin::Pool) if admits(pools) => Place::in_reservation(pools, *source, account).ok(),
            _ => None,
        },
        _ => None,
    }
}

/// Copies a message into its slot, if it has one, and lets the reader follow. `on_chunk` comes between two chunks.
#[inline]
fn fill(owner: &mut ParcelOwner, id: ParcelId, place: &Place, source: ValidSpan, mut on_chunk: impl FnMut()) {
    let Some(slot) = &place.slot else { return };
    let (descriptor, mut copied) = (owner.table.descriptor(id.slot), 0);
    loop {
        let len = host_chunk_bytes(source.len).min(source.len - copied);
        let [to, from] = [slot.window, source].map(|span| span.part(copied, len).expect("both hold the message"));
        copy_between_cores(to, from, Stores::Cached);
        copied += len;
        descriptor.advance(copied as u64);
        if copied == source.len {
            return owner.pools.expect_another(slot);
        }
        on_chunk();
    }
}
