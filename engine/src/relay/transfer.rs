//! The relay's record of one operation. For parcels that we own, these are the ledger against
//! which every return is checked.

use std::sync::Arc;

use spinlane_ring::credits::Credit;
use spinlane_ring::parcel::ParcelId;

use super::limits::{GPU_STEP_COST_BYTES, PASS_BYTES, STEP_COST_BYTES, STRIDES};
use crate::copy::{Direction, StreamClass, choose_method, copy_by_cpu};
use crate::error::ErrorKind;
use crate::memory::{SharedMemory, Span};
use crate::ops::{Path, Sink};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Role {
    #[default]
    Idle,
    Connect,
    Send,
    Put,
    Reserve,
    Recv,
    Get,
    /// The caller holds a reservation.
    Reserved,
    /// The caller holds a loan.
    Borrowed,
    /// A loan ends once the caller's stream is done with it.
    Releasing,
    Offer,
    OfferLayers,
    /// Gathers one round of an offer for one reader. It is the core's own.
    Serve,
    Pull,
    Renew,
    EndLease,
}

/// Which list an operation waits in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Queue {
    #[default]
    None,
    /// The port's puts and reservations that wait for credit.
    Credit,
    /// The port's puts that are being copied in.
    Filling,
    /// The port's receives from any peer.
    AnyRecvs,
    /// The port's gets that wait for a connection.
    Unrouted,
    Sends,
    Recvs,
    Gets,
    /// A link's pulls, renewals and releases.
    Asks,
}

/// What an operation has in shared memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stake {
    #[default]
    None,
    /// Owner: an inline message in the frame with this index. Reader: the ring's next frame.
    Frame(u8),
    /// Owner: an open descriptor.
    Open,
    /// Owner: a parcel that the reader with this number claimed, and has yet to return.
    Quarantined {
        reader: u16,
    },
    /// Reader: a claim, which it must return.
    Claimed,
    /// Far reader: it has returned the parcel, and waits to hear that it was still open.
    Unconfirmed,
    Confirmed,
}

#[derive(Default)]
pub(super) struct Transfer {
    pub(super) role: Role,
    pub(super) queue: Queue,
    pub(super) sink: Sink,
    pub(super) port: u8,
    pub(super) link: Option<u16>,
    pub(super) stake: Stake,
    /// The path that the caller insists on.
    pub(super) insisted: Option<Path>,
    /// Set once, when the result is known. Memory may be tied up for longer.
    pub(super) status: Option<Result<(), ErrorKind>>,
    /// The caller's memory. For a reader, its length becomes the message's at the claim.
    pub(super) buffer: Span,
    pub(super) parcel: ParcelId,
    /// Where the parcel lies, once it has a place.
    pub(super) window: Option<Span>,
    /// Bytes whose copy has been started.
    pub(super) queued: usize,
    /// Bytes whose copy has finished.
    pub(super) copied: usize,
    /// Strides of a streaming parcel that the reader has emptied.
    pub(super) strides: usize,
    /// What it counts against its link's quota.
    pub(super) quota_bytes: usize,
    pub(super) credit: Option<Credit>,
    pub(super) region: Option<Arc<SharedMemory>>,
    /// A far read is past its deadline.
    pub(super) is_overdue: bool,
}

impl Transfer {
    /// How far the owner may write without overtaking the reader.
    #[inline]
    pub(super) fn writable_bytes(&self, window: Span) -> usize {
        self.buffer.len.min(window.len + self.strides * (window.len / STRIDES))
    }

    /// The next piece before `end`, as it lies in the window.
    #[inline]
    fn next_piece(&self, window: Span, end: usize, max_len: usize) -> Span {
        let offset = if self.queued < window.len { self.queued } else { self.queued % window.len };
        let len = (end - self.queued).min(window.len - offset).min(max_len);
        Span { address: window.address + offset, len, ..window }
    }
}

/// What the relay's steps work on.
pub(super) struct Cx<'a> {
    pub(super) lane: &'a mut crate::resources::Resources,
    pub(super) transfers: &'a mut [Transfer],
    /// How much more the current source may copy in this pass.
    pub(super) budget_bytes: usize,
    /// Whether anything has happened.
    pub(super) worked: bool,
}

impl Cx<'_> {
    #[inline(always)]
    pub(super) fn transfer(&mut self, op: u16) -> &mut Transfer {
        &mut self.transfers[usize::from(op)]
    }

    #[inline(always)]
    pub(super) fn spend(&mut self, bytes: usize) {
        self.budget_bytes = self.budget_bytes.saturating_sub(bytes.max(STEP_COST_BYTES));
        self.worked = true;
    }

    /// Starts on the next piece of a parcel, into its window or out of it as the role says. The
    /// piece ends by `end`, which is past what has been queued and within the buffer.
    #[inline]
    pub(super) fn copy_piece(&mut self, op: u16, window: Span, end: usize, max_len: usize) -> Result<(), ErrorKind> {
        let shared = self.transfer(op).next_piece(window, end, max_len);
        self.copy_with(op, shared)
    }

    /// The same for a piece that lies at `shared`.
    #[inline(always)]
    pub(super) fn copy_with(&mut self, op: u16, shared: Span) -> Result<(), ErrorKind> {
        let transfer = &mut self.transfers[usize::from(op)];
        let callers = Span { address: transfer.buffer.address + transfer.queued, len: shared.len, ..transfer.buffer };
        if matches!(transfer.role, Role::Serve | Role::Pull) {
            return self.copy_blocks(op, shared);
        }
        let (to, from) =
            if matches!(transfer.role, Role::Send | Role::Put) { (shared, callers) } else { (callers, shared) };
        let progress = transfer.queued + from.len;
        if to.on_gpu || from.on_gpu {
            // SAFETY: an operation that is copying keeps its buffer and its window.
            unsafe { self.lane.copy(op, to, from, progress) }?;
            transfer.queued = progress;
            self.spend(GPU_STEP_COST_BYTES);
        } else {
            // SAFETY: the buffer is the operation's and the window is mapped. If a peer changes
            // the window meanwhile, the reader finds the parcel ended and fails.
            unsafe { std::ptr::copy_nonoverlapping(from.address as *const u8, to.address as *mut u8, from.len) };
            (transfer.queued, transfer.copied) = (progress, progress);
            self.spend(from.len);
        }
        Ok(())
    }

    /// Gathers the next blocks of a serve into `shared`, or scatters those of a pull from it, as
    /// far as one batch goes.
    fn copy_blocks(&mut self, op: u16, mut shared: Span) -> Result<(), ErrorKind> {
        let transfer = &mut self.transfers[usize::from(op)];
        let (gathers, on_gpu, queued) = (transfer.role == Role::Serve, transfer.buffer.on_gpu, transfer.queued);
        let direction =
            if gathers { Direction::between(on_gpu, shared.on_gpu) } else { Direction::between(shared.on_gpu, on_gpu) };
        let bytes = self.lane.with_plan(op, |ops, plan| {
            let (source, destination) = (&mut plan.source, &mut plan.destination);
            let batch = match (on_gpu, gathers) {
                (false, _) if shared.on_gpu => return Err(ErrorKind::PathUnavailable),
                // SAFETY: the blocks are the operation's and the window is mapped, both in host memory.
                (false, true) => return Ok(unsafe { copy_by_cpu(source, &mut shared, PASS_BYTES) }),
                // SAFETY: as above.
                (false, false) => return Ok(unsafe { copy_by_cpu(&mut shared, destination, PASS_BYTES) }),
                (true, true) => ops.launcher()?.list(source, &mut shared, usize::MAX, usize::MAX),
                (true, false) => ops.launcher()?.list(&mut shared, destination, usize::MAX, usize::MAX),
            };
            let Some(batch) = batch else { return Ok(0) };
            let (bytes, method) =
                (batch.bytes, choose_method(batch.pieces, batch.bytes, direction == Direction::WithinGpu, None));
            // SAFETY: an operation that is copying keeps its blocks and its window, which is pinned.
            unsafe { ops.launch(op, (StreamClass::Urgent, direction), batch, method, queued + bytes) }.map(|()| bytes)
        })?;
        transfer.queued += bytes;
        match (bytes, on_gpu) {
            // The pool of descriptors is in use, so the rest waits for a later pass.
            (0, _) => self.budget_bytes = 0,
            (_, true) => self.spend(GPU_STEP_COST_BYTES),
            (_, false) => {
                transfer.copied = transfer.queued;
                self.spend(bytes);
            }
        }
        Ok(())
    }
}
