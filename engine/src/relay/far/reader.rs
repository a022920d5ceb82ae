//! Where an operation that reads a far parcel differs from one that reads a near one.

use spinlane_ring::parcel::{ParcelId, Placement};
use spinlane_ring::returns::Verdict;

use super::wire::Record;
use crate::error::ErrorKind;
use crate::kv::BlockCursor;
use crate::memory::Span;
use crate::ops::{Flags, Path, Sink};
use crate::relay::inbound::Finding;
use crate::relay::layout::space;
use crate::relay::port::Port;
use crate::relay::transfer::{Cx, Queue, Role, Stake};

/// A shorter read is over before a claim would be of use.
const MIN_CLAIMED_BYTES: usize = 256 << 10;
/// Smaller pages are quicker packed together, since each costs a read of its own.
const MIN_DIRECT_PIECE_BYTES: usize = 16 << 10;

impl Port {
    /// Has the copy of a get's descriptor filled in: from its ticket if that says where the
    /// parcel lies whole, or else by the owner.
    pub(in crate::relay) fn follow_ticket(&mut self, cx: &mut Cx<'_>, index: u16, op: u16) {
        let (id, whole) = (cx.transfer(op).parcel, cx.lane.ops.annex(op).whole_at);
        let link = &mut self.links[index];
        let (board, Some(far)) = (&link.remote.board, link.far.as_deref_mut()) else { return };
        if usize::from(id.slot) >= board.slots {
            return;
        }
        let descriptor = board.descriptor(id.slot);
        // The card that covers it may still be on its way.
        match Some(whole).filter(|&span| {
            span.address != 0 && descriptor.generation() < id.generation && far.card.ranges.covers(span)
        }) {
            Some(Span { address, len, .. }) => {
                let is_in_pool = address.wrapping_sub(far.card.pool_address) < far.card.profile.pool_bytes;
                let space = if is_in_pool { space::HOST_POOL } else { space::HOST_REGISTERED };
                descriptor.open(id, len as u64);
                descriptor.place(Placement {
                    space,
                    offset: address as u64,
                    window: len as u64,
                    route: Path::HostSlot.code().into(),
                });
                descriptor.advance(len as u64);
            }
            None => far.send(&Record::Watch { id }),
        }
    }

    /// The window of a parcel of `len` bytes in its owner's memory, and the path that `op` would take.
    pub(in crate::relay) fn locate_far(
        &mut self,
        cx: &mut Cx<'_>,
        index: u16,
        op: u16,
        placement: Placement,
        len: usize,
    ) -> Result<(Span, Path), Finding> {
        let (transfer, flags) = (&cx.transfers[usize::from(op)], cx.lane.ops.flags(op));
        let (is_pull, buffer, insisted) = (transfer.role == Role::Pull, transfer.buffer, transfer.insisted);
        if transfer.sink == Sink::Borrow || flags.has(Flags::ORDERED) || placement.space > space::DEVICE_PAGES {
            return Err(Finding::Unsuitable { len, reason: ErrorKind::PathUnavailable });
        }
        let window = Span {
            address: placement.offset as usize,
            len: placement.window as usize,
            on_gpu: placement.space % 2 == 1,
        };
        let (far, is_pages) = (self.links[index].far(), placement.space >= space::HOST_PAGES);
        let is_there = if is_pages {
            is_pull && far.pages_bytes == len && window.len == len
        } else {
            far.card.ranges.covers(window)
        };
        if !is_there {
            return Err(Finding::Malformed);
        }
        // A read cannot be stopped, so one that a blocking call makes could outlast its time-out.
        let is_direct = insisted.map_or(!flags.has(Flags::BLOCKING), |path| path == Path::Nixl)
            && match is_pull {
                true => cx.lane.with_plan(op, |_, plan| self.goes_direct(&plan.destination, insisted)),
                false => self.far().ranges.covers(Span { len, ..buffer }),
            };
        self.far().reads.plan(op, is_direct, is_pages);
        Ok((window, if is_direct && is_pull == is_pages { Path::Nixl } else { Path::NixlStaged }))
    }

    /// Whether the blocks that a far reader has asked for stay in place, or are packed in a slot.
    pub(in crate::relay) fn path_of_far_serve(
        &self,
        cx: &mut Cx<'_>,
        serve: u16,
        insisted: Option<Path>,
    ) -> Result<Path, ErrorKind> {
        match insisted {
            _ if cx.lane.with_plan(serve, |_, plan| self.goes_direct(&plan.source, insisted)) => Ok(Path::InPlace),
            None | Some(Path::NixlStaged) => Ok(Path::HostSlot),
            Some(_) => Err(ErrorKind::PathUnavailable),
        }
    }

    /// Whether NIXL should read or write these blocks where they lie.
    fn goes_direct(&self, blocks: &BlockCursor, insisted: Option<Path>) -> bool {
        insisted.map_or(blocks.mean_piece_bytes() >= MIN_DIRECT_PIECE_BYTES, |path| path == Path::Nixl)
            && self.far.as_ref().is_some_and(|far| blocks.extents().all(|extent| far.ranges.covers(extent)))
    }

    /// Whether a far peer can read a send's buffer where it lies.
    pub(in crate::relay) fn is_exposed_to(&self, index: u16, buffer: Span) -> bool {
        self.links[index].far.is_some() && self.far.as_ref().is_some_and(|far| far.ranges.covers(buffer))
    }

    /// Takes the place of `drain`: the reads are made when the lane next has the agent.
    pub(in crate::relay) fn start_reads(&mut self, cx: &mut Cx<'_>, index: u16, op: u16) {
        let transfer = cx.transfer(op);
        let (id, is_long) = (transfer.parcel, transfer.buffer.len >= MIN_CLAIMED_BYTES && transfer.role != Role::Pull);
        if transfer.queue == Queue::Gets {
            self.requeue(cx, op, Queue::None);
        }
        if self.far().reads.start(op) && is_long {
            self.links[index].far().send(&Record::Claim { id });
        }
    }

    /// An operation on a far link has a result. Says whether it must wait for the owner's word first.
    pub(in crate::relay) fn awaits_confirmation(
        &mut self,
        cx: &mut Cx<'_>,
        index: u16,
        op: u16,
        status: Result<(), ErrorKind>,
    ) -> bool {
        self.far().reads.stop(op);
        let transfer = cx.transfer(op);
        if status.is_err() || transfer.status.is_some() || transfer.stake != Stake::Claimed {
            return false;
        }
        let verdict = if transfer.sink == Sink::Discard { Verdict::Declined } else { Verdict::Read };
        let link = &mut self.links[index];
        link.far().send(&Record::Return { id: transfer.parcel, verdict, op });
        *link.claimed_bytes.of(transfer.window.is_some_and(|window| window.on_gpu)) -= transfer.quota_bytes;
        transfer.stake = Stake::Unconfirmed;
        if transfer.queue == Queue::Gets {
            self.requeue(cx, op, Queue::None);
        }
        true
    }

    pub(super) fn on_confirmation(&mut self, cx: &mut Cx<'_>, index: u16, id: ParcelId, op: u16, was_open: bool) {
        let Some(transfer) = cx.transfers.get_mut(usize::from(op)) else { return };
        // The operation may have timed out meanwhile.
        if transfer.role != Role::Idle
            && (transfer.stake, transfer.parcel, transfer.port, transfer.link)
                == (Stake::Unconfirmed, id, self.handle.port(), Some(index))
        {
            transfer.stake = Stake::Confirmed;
            let reason = if transfer.role == Role::Recv { ErrorKind::Aborted } else { ErrorKind::Stale };
            self.end_inbound(cx, op, if was_open { Ok(()) } else { Err(reason) });
        }
    }
}
