//! The reader's side of a parcel: checking it, claiming it, copying or borrowing it, and returning it.

use std::sync::Arc;

use spinlane_ring::parcel::{ParcelId, Sighting};
use spinlane_ring::returns::Verdict;
use spinlane_ring::sync::prefetch;

use super::transfer::{CallerMemory, Flow, Transfer};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{SharedMemory, Span, ValidSpan};
use crate::ops::{Flags, OpMap, Path, Sink};
use crate::relay::context::{LinkContext, Role};
use crate::relay::limits::{PASS_BYTES, STRIDES, is_within_quota};
use crate::relay::link::PerPool;
use crate::relay::links::PerLink;
use crate::relay::transport::location::{Obstacle, ReadRequest, ReadTarget, RemoteWindow, Window};
use crate::relay::transport::shm::control::ToControl;
use crate::relay::wire::features::Features;
use crate::relay::wire::parcel_table::space;

/// How much longer a read at its deadline gets while only our own copy is left. It gets this again
/// each time, until the copy ends or the owner takes the parcel back.
pub(crate) const GRACE_NS: u64 = 1_000_000;
/// The same for a read over NIXL. It depends on the peer, so it is given only once.
const REMOTE_GRACE_NS: u64 = 100_000_000;
/// A shorter read over NIXL is over before a claim would be of use.
const MIN_LONG_READ_BYTES: usize = 256 << 10;

/// What an operation finds when it looks at a parcel.
pub(crate) enum Inspection {
    Wait,
    /// The parcel has ended.
    Gone,
    /// The peer wrote nonsense.
    Malformed,
    /// A message of `len` bytes is there, but this operation cannot take it. The cause has been recorded.
    Unsuitable {
        len: usize,
        reason: ErrorKind,
    },
    Ready(CheckedParcel),
}

/// A parcel that may be claimed.
#[derive(Clone, Copy)]
pub(crate) struct CheckedParcel {
    id: ParcelId,
    pub(crate) len: usize,
    /// None for an operation that discards it.
    window: Option<Window>,
    path: Option<Path>,
    space: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ReadState {
    /// The parcel is this reader's to read.
    Claimed,
    /// Over NIXL: it has been read, and the owner has been asked whether it was still open.
    Unconfirmed,
    /// Over NIXL: the owner has answered.
    Confirmed,
}

struct ParcelRead {
    id: ParcelId,
    link: u16,
    state: ReadState,
    /// The owner has yet to hear what became of the parcel.
    must_return: bool,
    sink: Sink,
    /// None if the parcel is discarded, or its memory has gone with its owner.
    window: Option<Window>,
    /// Keeps the window mapped, if it lies in a region or the device pool.
    region: Option<Arc<SharedMemory>>,
    transfer: Transfer,
    /// What it counts against our quota of the owner's pool.
    charged_bytes: usize,
    /// Set once, when the result is known. The GPU or a NIC may go on for longer.
    result: Option<Result<(), ErrorKind>>,
    /// Of a remote window: the bytes that NIXL has been asked for, or None before the read is started.
    requested: Option<usize>,
    has_had_grace: bool,
}

/// How a read stands after a step. The form that started it acts on this.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub(crate) enum ReadStep {
    /// It needs more passes.
    Copying,
    /// The pass has nothing left to do for it. The GPU or the transport will report.
    Waiting,
    /// The caller may read the message here. The read goes on until the loan ends.
    Borrowed(Span),
    /// The result is known. If the operation's memory is still touched, another such step follows.
    Ended { status: Result<(), ErrorKind>, is_touched: bool },
}

impl ReadStep {
    /// The end of an operation that had begun on nothing.
    pub(crate) fn failed(reason: ErrorKind) -> Self {
        Self::Ended { status: Err(reason), is_touched: false }
    }

    /// Tells the caller, if there is anything to tell.
    #[inline]
    pub(crate) fn report(self, cx: &mut LinkContext<'_>, op: u16) {
        match self {
            Self::Copying | Self::Waiting => {}
            Self::Borrowed(message) => cx.hand_over(op, Role::Loan, message),
            Self::Ended { status, is_touched } => cx.end_read(op, status, is_touched),
        }
    }
}

/// What NIXL needs to know in order to go on with a read.
pub(crate) struct RemoteRead<'a> {
    pub(crate) id: ParcelId,
    pub(crate) window: RemoteWindow,
    pub(crate) transfer: &'a mut Transfer,
    pub(crate) requested: &'a mut usize,
}

pub(crate) struct ParcelReader {
    reads: OpMap<ParcelRead>,
    /// What we have claimed by ticket in each peer's pools.
    claimed_bytes: PerLink<PerPool>,
}

impl ParcelReader {
    pub(crate) fn new(slots: usize) -> Result<Self> {
        Ok(Self { reads: OpMap::new(slots)?, claimed_bytes: PerLink::default() })
    }

    pub(crate) fn add_link(&mut self, link: u16) {
        self.claimed_bytes.reset(link);
    }

    #[inline]
    pub(crate) fn has(&self, op: u16) -> bool {
        self.reads.get(op).is_some()
    }

    /// Whether a get holds a part of the host pool of a link's peer.
    #[inline]
    pub(crate) fn has_claims_at(&mut self, link: u16) -> bool {
        *self.claimed_bytes[link].of(false) > 0
    }

    /// Whether [`advance`](Self::advance) may have something to do for an operation.
    #[inline]
    pub(crate) fn is_reading(&self, op: u16) -> bool {
        self.reads.get(op).is_some_and(|read| read.state == ReadState::Claimed && read.result.is_none())
    }

    /// Whether the copy of every byte has been started.
    pub(crate) fn is_queued(&self, op: u16) -> bool {
        self.reads.get(op).is_some_and(|read| read.window.is_some() && read.transfer.queued == read.transfer.len)
    }

    /// Checks everything that the owner says of a parcel, and whether `op` can take it now.
    #[inline]
    pub(crate) fn inspect(&mut self, cx: &mut LinkContext<'_>, link: u16, op: u16, id: ParcelId) -> Inspection {
        let (role, insisted, buffer) = (cx.op(op).role, cx.op(op).path, *cx.op(op).buffer);
        let (sink, by_ticket) = (sink_of(role), matches!(role, Role::Get(_)));
        let table = &cx.links[link].remote.parcels;
        if !table.has_slot(id.slot) {
            return if by_ticket { Inspection::Gone } else { Inspection::Malformed };
        }
        prefetch(table.claim(id.slot));
        let (len, placement) = match table.descriptor(id.slot).inspect(id) {
            Sighting::Open { len, placement } => (len as usize, placement),
            // A ticket can overtake its put, but a frame or an answer cannot.
            Sighting::Early if by_ticket => return Inspection::Wait,
            Sighting::Early => return Inspection::Malformed,
            Sighting::Gone => return Inspection::Gone,
        };
        match sink {
            Sink::Discard => return Inspection::Ready(CheckedParcel { id, len, window: None, path: None, space: 0 }),
            Sink::Copy if role != Role::Pull && len > buffer.len => {
                return unsuitable(cx, op, len, too_small(len, buffer));
            }
            _ => {}
        }
        let Some(placement) = placement else { return Inspection::Wait };
        let is_whole = table.descriptor(id.slot).written() == Some(len as u64);
        let needs_whole = sink == Sink::Borrow || cx.is_ordered(op);
        let request = ReadRequest {
            path: insisted,
            is_blocking: cx.lane.ops.flags(op).has(Flags::BLOCKING),
            target: match role {
                _ if needs_whole => ReadTarget::Mapping,
                Role::Pull => {
                    let plan = cx.lane.ops.plan(op);
                    ReadTarget::Blocks { destination: &plan.destination, knows_source: !plan.source.ids.is_empty() }
                }
                _ => ReadTarget::Buffer(Span { len, ..buffer }),
            },
        };
        let (window, path) = match cx.links[link].transport.locate(placement, len, request) {
            Ok(located) => located,
            Err(obstacle) => return on_obstacle(cx, op, len, obstacle),
        };
        let span = window.span();
        if span.len != len && !(span.len > 0 && span.len < len && span.len.is_multiple_of(STRIDES)) {
            return Inspection::Malformed;
        }
        if insisted.is_some_and(|insisted| insisted != path) {
            return unsuitable(cx, op, len, other_path());
        }
        prefetch(span.address as *const u8);
        if needs_whole && span.len < len {
            let text =
                "the message is over the sender's peer quota, or over the room in its pool, so it can only be copied";
            return unsuitable(cx, op, len, Error::fixed(ErrorKind::TooLarge, text));
        }
        let quota = *cx.links[link].remote.quotas.of(span.on_gpu);
        let is_over_quota = by_ticket
            && placement.space <= space::DEVICE_POOL
            && !is_within_quota(*self.claimed_bytes[link].of(span.on_gpu), span.len, quota);
        if is_over_quota || (needs_whole && !is_whole) {
            return Inspection::Wait;
        }
        Inspection::Ready(CheckedParcel { id, len, window: Some(window), path: Some(path), space: placement.space })
    }

    /// Races the owner's expiry and other readers for a parcel, and says whether `op` won. The
    /// winner must [`begin`](Self::begin) on it, or withdraw its claim.
    #[inline]
    pub(crate) fn claim(cx: &LinkContext<'_>, link: u16, parcel: &CheckedParcel) -> bool {
        cx.links[link].remote.claim(parcel.id)
    }

    /// Takes on a parcel that is this operation's alone. The operation is bound to the link.
    #[inline]
    pub(crate) fn begin(&mut self, cx: &mut LinkContext<'_>, link: u16, op: u16, parcel: &CheckedParcel) {
        cx.spend_step();
        cx.lane.ops.outcome(op).path = parcel.path;
        let role = cx.op(op).role;
        let memory = match role {
            Role::Pull => CallerMemory::Blocks { on_gpu: cx.lane.ops.flags(op).has(Flags::ON_GPU) },
            _ => CallerMemory::Buffer(cx.op(op).buffer),
        };
        let region = cx.links[link].transport.shm().map_or(Ok(None), |shm| shm.region(parcel.space));
        let (window, mut charged_bytes) = (parcel.window.filter(|_| region.is_ok()), 0);
        if let (Role::Get(_), Some(window), ..=space::DEVICE_POOL) = (role, window, parcel.space) {
            charged_bytes = window.span().len;
            *self.claimed_bytes[link].of(window.span().on_gpu) += charged_bytes;
        }
        let read = ParcelRead {
            id: parcel.id,
            link,
            state: ReadState::Claimed,
            must_return: true,
            sink: sink_of(role),
            window,
            region: region.unwrap_or_default(),
            transfer: Transfer::new(memory, parcel.len),
            charged_bytes,
            result: None,
            requested: None,
            has_had_grace: false,
        };
        self.reads.insert(op, read);
    }

    /// Follows the owner's progress through a claimed parcel.
    pub(crate) fn advance(&mut self, cx: &mut LinkContext<'_>, op: u16) -> ReadStep {
        let read = &mut self.reads[op];
        match (read.sink, read.window) {
            (Sink::Copy, Some(Window::Mapped(window))) => match copy_out(cx, op, read, window) {
                Err(reason) => self.end(cx, op, Err(reason)),
                Ok(()) if read.transfer.is_copied() => self.end(cx, op, Ok(())),
                Ok(()) if read.transfer.queued == read.transfer.len => ReadStep::Waiting,
                Ok(()) => ReadStep::Copying,
            },
            (Sink::Copy, Some(Window::Remote(_))) if read.transfer.len > 0 => {
                if read.requested.is_none() {
                    read.requested = Some(0);
                    // The parcel of a pull is the link's alone, and its owner watches over it already.
                    let is_long = read.transfer.len >= MIN_LONG_READ_BYTES && cx.op(op).role != Role::Pull;
                    cx.links[read.link].transport.start_read(op, read.id, is_long);
                }
                ReadStep::Waiting
            }
            (Sink::Borrow, Some(window)) => ReadStep::Borrowed(window.span()),
            (Sink::Copy | Sink::Borrow, None) => self.end(cx, op, Err(ErrorKind::PeerGone)),
            _ => self.end(cx, op, Ok(())),
        }
    }

    /// The read of an operation that NIXL has been told to [start](crate::relay::transport::Transport::start_read).
    pub(crate) fn remote(&mut self, op: u16) -> RemoteRead<'_> {
        match &mut self.reads[op] {
            ParcelRead { id, window: Some(Window::Remote(window)), transfer, requested: Some(requested), .. } => {
                RemoteRead { id: *id, window: *window, transfer, requested }
            }
            _ => unreachable!("a remote read has been started"),
        }
    }

    /// The GPU or NIXL has brought the first `progress` bytes into place.
    pub(crate) fn on_copied(&mut self, cx: &mut LinkContext<'_>, op: u16, progress: usize) -> Option<ReadStep> {
        let read = &mut self.reads[op];
        read.transfer.copied = progress;
        if read.result.is_some() || read.transfer.is_copied() {
            return Some(self.end(cx, op, Ok(())));
        }
        report_strides(cx, read);
        None
    }

    /// The owner of a remote parcel has said whether it was still open after the read.
    pub(crate) fn on_confirmation(
        &mut self,
        cx: &mut LinkContext<'_>,
        (link, op): (u16, u16),
        id: ParcelId,
        was_open: bool,
    ) -> Option<ReadStep> {
        // The operation may have timed out meanwhile.
        let read = self
            .reads
            .get_mut(op)
            .filter(|read| (read.state, read.id, read.link) == (ReadState::Unconfirmed, id, link))?;
        (read.state, read.must_return) = (ReadState::Confirmed, read.must_return && was_open);
        let reason = if matches!(cx.op(op).role, Role::Recv(_)) { ErrorKind::Aborted } else { ErrorKind::Stale };
        Some(self.end(cx, op, if was_open { Ok(()) } else { Err(reason) }))
    }

    /// Gives a read its result, unless it has one, and returns its parcel unless that is still touched.
    /// A success over NIXL first waits for the owner's confirmation.
    pub(crate) fn end(&mut self, cx: &mut LinkContext<'_>, op: u16, mut status: Result<(), ErrorKind>) -> ReadStep {
        let read = &mut self.reads[op];
        let (link, is_claimed) = (&mut cx.links[read.link], read.state == ReadState::Claimed);
        let success = if read.sink == Sink::Discard { Verdict::Declined } else { Verdict::Read };
        if let Some(requested) = read.requested {
            link.transport.stop_read(op, requested < read.transfer.len);
        }
        // A send succeeds on its parcel's return, so that must wait until this read can no longer fail.
        // A pull can be made again, and a declined message is not meant to arrive.
        let returns_later = link.remote.features.has(Features::VERIFIED_READS)
            && matches!(cx.active.by_slot[op].role, Role::Recv(Sink::Copy) | Role::Get(Sink::Copy));
        let verdict = (!returns_later).then_some(success);
        if is_claimed && status.is_ok() && read.result.is_none() && link.transport.confirm(op, read.id, verdict) {
            (read.state, read.must_return) = (ReadState::Unconfirmed, returns_later);
            discharge(&mut self.claimed_bytes, read);
            return ReadStep::Waiting;
        }
        if is_claimed && read.sink != Sink::Discard && !link.remote.parcels.descriptor(read.id.slot).is_intact(read.id)
        {
            status = status.and(Err(ErrorKind::Aborted));
        }
        let (status, is_touched) = (*read.result.get_or_insert(status), is_touched(cx, op));
        if !is_touched {
            if read.must_return {
                cx.links.give_back(read.link, read.id, if status.is_ok() { success } else { Verdict::Abandoned });
            }
            discharge(&mut self.claimed_bytes, read);
            // Unmapping is slow, so the last reference goes to the reaper.
            if let Some(region) = read.region.take().and_then(Arc::into_inner) {
                cx.lane.reaper.free(region);
            }
            self.reads.remove(op);
        }
        ReadStep::Ended { status, is_touched }
    }

    /// The same for an operation that may have no parcel: it has not found one, or has an inline message.
    #[inline]
    pub(crate) fn end_any(&mut self, cx: &mut LinkContext<'_>, op: u16, status: Result<(), ErrorKind>) -> ReadStep {
        if self.has(op) { self.end(cx, op, status) } else { ReadStep::Ended { status, is_touched: is_touched(cx, op) } }
    }

    /// How much longer a read at its deadline gets, since failing it would destroy a message that is nearly there.
    pub(crate) fn grace_ns(&mut self, cx: &LinkContext<'_>, op: u16) -> Option<u64> {
        let read = self.reads.get_mut(op)?;
        let link = &cx.links[read.link];
        if link.transport.nixl().is_some() {
            return (!std::mem::replace(&mut read.has_had_grace, true)).then_some(REMOTE_GRACE_NS);
        }
        let len = read.transfer.len;
        let is_whole = link.remote.parcels.descriptor(read.id.slot).written() == Some(len as u64);
        (is_whole && read.window.is_some_and(|window| window.span().len == len)).then_some(GRACE_NS)
    }
}

#[inline]
fn sink_of(role: Role) -> Sink {
    if let Role::Recv(sink) | Role::Get(sink) = role { sink } else { Sink::Copy }
}

/// Whether the GPU or a NIC may still write an operation's destination, or a kernel read its loan.
#[inline]
fn is_touched(cx: &LinkContext<'_>, op: u16) -> bool {
    cx.lane.ops.is_copying(op) || (cx.role(op) == Some(Role::EndLoan) && cx.lane.ops.is_gated(op))
}

/// Copies what the owner has written, as far as the budget goes.
#[inline]
fn copy_out(cx: &mut LinkContext<'_>, op: u16, read: &mut ParcelRead, window: ValidSpan) -> Result<(), ErrorKind> {
    // A copy to host memory lasts as long as its call, since that memory may be pageable.
    let is_one_call = matches!(read.transfer.memory, CallerMemory::Buffer(buffer) if !buffer.on_gpu);
    let (len, max_piece) = (read.transfer.len, if is_one_call { PASS_BYTES } else { usize::MAX });
    while read.transfer.queued < len && cx.budget_bytes > 0 {
        let descriptor = cx.links[read.link].remote.parcels.descriptor(read.id.slot);
        let end = descriptor.written().map_or(0, |written| written.min(len as u64) as usize);
        let is_intact = descriptor.is_intact(read.id);
        if is_intact && end <= read.transfer.queued {
            break;
        }
        cx.worked = true;
        if !is_intact {
            return Err(ErrorKind::Aborted);
        }
        let piece = read.transfer.next_piece(window, end, max_piece);
        read.transfer.copy(cx, op, piece, Flow::OutOfWindow)?;
        report_strides(cx, read);
    }
    Ok(())
}

/// Tells the owner of a streaming parcel which parts of the window it may fill again.
#[inline]
fn report_strides(cx: &mut LinkContext<'_>, read: &mut ParcelRead) {
    let (transfer, Some(window_len)) = (&mut read.transfer, read.window.map(|window| window.span().len)) else {
        return;
    };
    while transfer.writable_bytes(window_len) < transfer.len
        && (transfer.strides + 1) * (window_len / STRIDES) <= transfer.copied
        && cx.links.give_back(read.link, read.id, Verdict::Drained)
    {
        transfer.strides += 1;
    }
}

#[inline]
fn discharge(claimed_bytes: &mut PerLink<PerPool>, read: &mut ParcelRead) {
    let on_gpu = read.window.is_some_and(|window| window.span().on_gpu);
    *claimed_bytes[read.link].of(on_gpu) -= std::mem::take(&mut read.charged_bytes);
}

#[cold]
fn on_obstacle(cx: &mut LinkContext<'_>, op: u16, len: usize, obstacle: Obstacle) -> Inspection {
    match obstacle {
        Obstacle::Malformed => Inspection::Malformed,
        Obstacle::Unreachable => {
            let text = "this lane cannot map the memory that the message lies in, as this read needs";
            unsuitable(cx, op, len, Error::fixed(ErrorKind::PathUnavailable, text))
        }
        Obstacle::UnmappedRegion { connection, id } => {
            cx.links.control.post(ToControl::WantRegion { connection, id });
            Inspection::Wait
        }
        Obstacle::AwaitingRegion => Inspection::Wait,
        Obstacle::Shortage(cause) => unsuitable(cx, op, len, *cause),
    }
}

#[cold]
fn unsuitable(cx: &mut LinkContext<'_>, op: u16, len: usize, cause: Error) -> Inspection {
    Inspection::Unsuitable { len, reason: cx.lane.ops.explain(op, cause) }
}

#[cold]
pub(crate) fn too_small(len: usize, destination: Span) -> Error {
    Error::limit(ErrorKind::TooSmall, "the destination's length", len, destination.len)
}

#[cold]
pub(crate) fn other_path() -> Error {
    Error::fixed(ErrorKind::PathUnavailable, "the message comes by another path than the one that the read insists on")
}
