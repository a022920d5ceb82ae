//! The owner's side of a parcel: filling it, and getting its place back. These records are the
//! ledger against which every return is checked.

use std::sync::Arc;

use spinlane_ring::parcel::ParcelId;
use spinlane_ring::returns::{Return, Verdict};

use super::claimants::LiveClaimants;
use super::placement::{CreditWait, Place, Placer};
use super::pools::{PoolSlot, Pools};
use super::transfer::{CallerMemory, Flow, Transfer};
use crate::error::{ErrorKind, Result};
use crate::memory::{Span, ValidSpan};
use crate::ops::{OpMap, Peer, Steps};
use crate::relay::context::{LinkContext, Role};
use crate::relay::limits::{PASS_BYTES, gpu_chunk_bytes, host_chunk_bytes};
use crate::relay::short::records::{finish_sent, promote};
use crate::relay::wire::link_segment::work;
use crate::relay::wire::parcel_table::{ParcelTable, parcel_id};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum OwnedState {
    /// No reader can know of it yet.
    Unopened,
    /// Its descriptor is open. A put is so from its start, and any other parcel once it has a place.
    Open,
    /// Its operation has failed, but the reader with this number claimed it and may still read it.
    Quarantined { reader: u16 },
    /// No read of it can succeed any more. Its place is kept while the GPU still fills it.
    Ended,
}

struct OwnedParcel {
    id: ParcelId,
    /// The link that it is for. A put has none, and is for whoever claims it.
    link: Option<u16>,
    state: OwnedState,
    transfer: Transfer,
    place: Option<Place>,
    wait: Option<CreditWait>,
    /// Set once, when the result is known. Memory may be tied up for longer.
    result: Option<Result<(), ErrorKind>>,
}

impl OwnedParcel {
    fn credit_bytes(&self) -> u64 {
        self.place.as_ref().and_then(|place| place.slot.as_ref()).map_or(0, PoolSlot::credit_bytes) as u64
    }
}

/// How far an open parcel has come, for a transport that must tell its reader.
pub(crate) struct ParcelProgress {
    pub(crate) window: Span,
    pub(crate) written: usize,
    /// No more will be written until the reader has emptied a stride, or at all.
    pub(crate) is_stalled: bool,
    /// It is blocks of a cache, read where they lie.
    pub(crate) is_pages: bool,
}

/// What is left of a parcel that has a result.
pub(crate) struct Settlement {
    pub(crate) status: Result<(), ErrorKind>,
    pub(crate) len: usize,
    /// The GPU or a reader may still read the caller's memory.
    pub(crate) is_source_touched: bool,
    /// The parcel holds nothing any more, and has been forgotten.
    pub(crate) is_over: bool,
}

pub(crate) struct ParcelOwner {
    pub(crate) table: ParcelTable,
    pub(crate) pools: Pools,
    pub(crate) claimants: Arc<LiveClaimants>,
    incarnation: u64,
    parcels: OpMap<OwnedParcel>,
    /// How many parcels any peer might return.
    open_puts: usize,
    /// Whether a reader on another host could read the device pool.
    exports_device_pool: bool,
}

impl ParcelOwner {
    pub(crate) fn new(incarnation: u64, table: ParcelTable, pools: Pools, exports_device_pool: bool) -> Result<Self> {
        let (parcels, claimants) = (OpMap::new(table.slots)?, Arc::new(LiveClaimants::new()));
        Ok(Self { table, pools, claimants, incarnation, parcels, open_puts: 0, exports_device_pool })
    }

    #[inline]
    pub(crate) fn has_open_puts(&self) -> bool {
        self.open_puts > 0
    }

    #[inline]
    pub(crate) fn has(&self, op: u16) -> bool {
        self.parcels.get(op).is_some()
    }

    #[inline]
    pub(crate) fn is_placed(&self, op: u16) -> bool {
        self.parcels.get(op).is_some_and(|parcel| parcel.place.is_some())
    }

    /// Whether the copy of every byte has been started.
    #[inline]
    pub(crate) fn is_queued(&self, op: u16) -> bool {
        self.parcels
            .get(op)
            .is_some_and(|parcel| parcel.place.is_some() && parcel.transfer.queued == parcel.transfer.len)
    }

    #[inline]
    pub(crate) fn has_result(&self, op: u16) -> bool {
        self.parcels[op].result.is_some()
    }

    /// The name of the parcel that an active operation has, or would have.
    #[inline]
    pub(crate) fn id_of(&self, cx: &LinkContext<'_>, op: u16) -> ParcelId {
        parcel_id(self.incarnation, op, cx.active.by_slot[op].generation)
    }

    /// Makes the record of an active operation's parcel, for the link that the operation is bound to.
    #[inline]
    pub(crate) fn create(&mut self, cx: &mut LinkContext<'_>, op: u16, memory: CallerMemory, len: usize) -> ParcelId {
        let active = cx.op(op);
        let (id, transfer) = (parcel_id(self.incarnation, op, active.generation), Transfer::new(memory, len));
        let state = OwnedState::Unopened;
        self.parcels
            .insert(op, OwnedParcel { id, link: active.link, state, transfer, place: None, wait: None, result: None });
        id
    }

    /// Finds a parcel its place. False means that it must wait for credit.
    #[inline]
    pub(crate) fn place(&mut self, cx: &mut LinkContext<'_>, op: u16) -> Result<bool, ErrorKind> {
        self.place_round(cx, op, None)
    }

    /// The same for a lease's round. With `window_bytes`, it takes that much of a pool, or whatever less there is.
    #[inline]
    pub(crate) fn place_round(
        &mut self,
        cx: &mut LinkContext<'_>,
        op: u16,
        window_bytes: Option<usize>,
    ) -> Result<bool, ErrorKind> {
        let (parcel, exports_device_pool) = (&mut self.parcels[op], self.exports_device_pool);
        let (pools, transfer, wait) = (&mut self.pools, &parcel.transfer, &mut parcel.wait);
        let mut placer = Placer { cx, pools, op, transfer, exports_device_pool, wait };
        let Some(place) =
            (if let Some(bytes) = window_bytes { placer.in_what_is_free(bytes) } else { placer.place() })?
        else {
            return Ok(false);
        };
        self.table.descriptor(op).place(place.placement());
        cx.lane.ops.outcome(op).path = Some(place.path());
        parcel.transfer.set_window_bytes(place.window.len);
        if place.slot.is_none() {
            (parcel.transfer.queued, parcel.transfer.copied) = (parcel.transfer.len, parcel.transfer.len);
        }
        parcel.place = Some(place);
        Ok(true)
    }

    /// Lets a reader see and claim a parcel, and returns its name.
    #[inline]
    pub(crate) fn open(&mut self, cx: &mut LinkContext<'_>, op: u16) -> ParcelId {
        let parcel = &mut self.parcels[op];
        parcel.state = OwnedState::Open;
        self.table.descriptor(op).open(parcel.id, parcel.transfer.len as u64);
        if parcel.link.is_none() {
            self.open_puts += 1;
            cx.links.owe_reader_wake(None);
        }
        parcel.id
    }

    /// For a short operation: lets a reader see the parcel that lies whole at `place` or is about to, and returns its name.
    #[inline]
    pub(crate) fn open_descriptor(&self, op: u16, generation: u64, place: &Place) -> ParcelId {
        let (id, descriptor) = (parcel_id(self.incarnation, op, generation), self.table.descriptor(op));
        descriptor.place(place.placement());
        descriptor.open(id, place.window.len as u64);
        if place.slot.is_none() {
            descriptor.advance(place.window.len as u64);
        }
        id
    }

    /// Enters that parcel in the ledger, once it has been filled.
    #[inline]
    pub(crate) fn add_filled(&mut self, id: ParcelId, link: Option<u16>, source: ValidSpan, place: Place) {
        let (transfer, state, place) = (Transfer::finished(source), OwnedState::Open, Some(place));
        self.parcels.insert(id.slot, OwnedParcel { id, link, state, transfer, place, wait: None, result: None });
        self.open_puts += usize::from(link.is_none());
    }

    /// Copies as much into a placed parcel as the budget and the reader allow, and says whether that was all.
    pub(crate) fn fill(&mut self, cx: &mut LinkContext<'_>, op: u16) -> Result<bool, ErrorKind> {
        let parcel = &mut self.parcels[op];
        let Some(window) = parcel.place.as_ref().and_then(|place| place.slot.as_ref()).map(|slot| slot.window) else {
            return Ok(parcel.place.is_some());
        };
        let (len, end) = (parcel.transfer.len, parcel.transfer.writable_bytes(window.len));
        let chunk = match (parcel.transfer.memory.on_gpu(), window.on_gpu) {
            // A copy of blocks ends its own steps.
            (false, false) if matches!(parcel.transfer.memory, CallerMemory::Blocks { .. }) => usize::MAX,
            (false, false) => host_chunk_bytes(len),
            // In one piece, since each copy within the GPU waits for a time slice.
            (true, true) => usize::MAX,
            // The source may be pageable, and then the call lasts as long as the copy.
            (false, true) => PASS_BYTES,
            (true, false) => gpu_chunk_bytes(len),
        };
        let is_by_cpu = !window.on_gpu && !parcel.transfer.memory.on_gpu();
        while parcel.transfer.queued < end && cx.budget_bytes > 0 {
            let piece = parcel.transfer.next_piece(window, end, chunk);
            parcel.transfer.copy(cx, op, piece, Flow::IntoWindow)?;
            if is_by_cpu {
                publish(&self.table, cx, parcel);
            }
        }
        let is_queued = parcel.transfer.queued == len;
        if let Some(Place { slot: Some(slot), .. }) = parcel.place.as_ref().filter(|_| is_by_cpu && is_queued) {
            self.pools.expect_another(slot);
        }
        Ok(is_queued)
    }

    /// Lets the reader have what has been copied. `fill` does so itself.
    #[inline]
    pub(crate) fn publish_progress(&mut self, cx: &mut LinkContext<'_>, op: u16) {
        publish(&self.table, cx, &self.parcels[op]);
    }

    /// The GPU has filled a parcel this far. True means that the parcel has a result, and must be settled.
    pub(crate) fn on_copied(&mut self, cx: &mut LinkContext<'_>, op: u16, progress: usize) -> bool {
        let parcel = &mut self.parcels[op];
        if parcel.result.is_none() {
            parcel.transfer.copied = progress;
            publish(&self.table, cx, parcel);
        }
        parcel.result.is_some()
    }

    /// Acts on a reader's return, and gives the operation that must be settled now, if any.
    ///
    /// A return that the ledger does not know is ignored: an honest reader sends one when a faulty
    /// peer has wiped its claim.
    #[inline]
    pub(crate) fn on_return(&mut self, cx: &mut LinkContext<'_>, link: u16, message: Return) -> Option<u16> {
        let op = message.slot();
        let parcel = self.parcels.get_mut(op).filter(|parcel| {
            parcel.link.is_none_or(|own| own == link)
                && matches!(parcel.state, OwnedState::Open | OwnedState::Quarantined { .. })
        })?;
        let verdict = message.verdict_on(parcel.id)?;
        if cx.role(op).is_none() {
            if verdict == Verdict::Read && finish_sent(&mut cx.lane.ops, &mut cx.active.short, &mut cx.links[link], op)
            {
                self.table.descriptor(op).end(parcel.id);
                self.open_puts -= usize::from(parcel.link.is_none());
                self.forget(op);
                return None;
            }
            promote(cx, op);
        }
        let (transfer, window) = (&mut parcel.transfer, parcel.place.as_ref().map(|place| place.window));
        let status = match verdict {
            Verdict::Drained if window.is_some_and(|window| transfer.writable_bytes(window.len) < transfer.len) => {
                transfer.strides += 1;
                window.inspect(|&window| self.pools.count_turnover(window));
                return None;
            }
            Verdict::Read if window.is_some() && transfer.is_copied() => Ok(()),
            Verdict::Declined => Err(ErrorKind::Declined),
            Verdict::Abandoned => Err(ErrorKind::Aborted),
            Verdict::Drained | Verdict::Read => {
                cx.links.mark_faulty(link, ErrorKind::Protocol);
                Err(ErrorKind::Protocol)
            }
        };
        parcel.result.get_or_insert(status);
        let (outcome, link) = (cx.lane.ops.outcome(op), &cx.links[link]);
        (outcome.peer, outcome.path) = (link.peer, outcome.path.map(|path| link.transport.reported_path(path)));
        self.end(cx, op);
        Some(op)
    }

    /// The same from a peer that left before the lane had its link, and so can have read only tickets.
    /// A return that makes no sense is ignored, and the peer's claim then fails the parcel.
    #[cold]
    pub(crate) fn on_last_return(&mut self, cx: &mut LinkContext<'_>, peer: Peer, message: Return) -> Option<u16> {
        let op = message.slot();
        let parcel = self.parcels.get_mut(op).filter(|parcel| {
            parcel.link.is_none() && matches!(parcel.state, OwnedState::Open | OwnedState::Quarantined { .. })
        })?;
        let status = match message.verdict_on(parcel.id)? {
            Verdict::Read if parcel.place.is_some() && parcel.transfer.is_copied() => Ok(()),
            Verdict::Declined => Err(ErrorKind::Declined),
            Verdict::Abandoned => Err(ErrorKind::Aborted),
            Verdict::Drained | Verdict::Read => return None,
        };
        parcel.result.get_or_insert(status);
        cx.lane.ops.outcome(op).peer = Some(peer);
        self.end(cx, op);
        Some(op)
    }

    /// Fails a parcel, and takes it back unless a reader has it. It must be settled afterwards.
    pub(crate) fn abort(&mut self, cx: &mut LinkContext<'_>, op: u16, reason: ErrorKind) {
        // A closed endpoint hears of no link any more, not even of one whose handshake has just ended.
        let may_return = |reader| !cx.links.is_closed && self.claimants.contains(reader);
        let parcel = &mut self.parcels[op];
        parcel.result.get_or_insert(Err(reason));
        match parcel.state {
            OwnedState::Open => {
                let link = parcel.link;
                match self.table.claim(op).revoke(parcel.id) {
                    // A pull that is cut short fails, so nothing is kept for it.
                    Err(reader) if may_return(reader) && cx.role(op) != Some(Role::Serve) => {
                        parcel.state = OwnedState::Quarantined { reader };
                        self.pools.gauges.quarantined_bytes.add(parcel.credit_bytes());
                        // A whole message may still be read. Half of one never will be whole.
                        if !parcel.transfer.is_copied() {
                            self.table.descriptor(op).end(parcel.id);
                        }
                    }
                    _ => self.end(cx, op),
                }
                cx.links.owe_reader_wake(link);
            }
            OwnedState::Quarantined { reader } if !may_return(reader) => self.end(cx, op),
            OwnedState::Unopened => parcel.state = OwnedState::Ended,
            OwnedState::Quarantined { .. } | OwnedState::Ended => {}
        }
    }

    /// From here on, no read of the parcel succeeds.
    #[inline]
    fn end(&mut self, cx: &mut LinkContext<'_>, op: u16) {
        let parcel = &mut self.parcels[op];
        self.table.descriptor(op).end(parcel.id);
        if let OwnedState::Quarantined { .. } = std::mem::replace(&mut parcel.state, OwnedState::Ended) {
            self.pools.gauges.quarantined_bytes.sub(parcel.credit_bytes());
        }
        if parcel.link.is_none() {
            self.open_puts -= 1;
            // Another reader may be asleep, waiting for bytes that will not come.
            if parcel.place.is_none() || !parcel.transfer.is_copied() {
                cx.links.owe_reader_wake(None);
            }
        }
    }

    /// Frees whatever neither the GPU nor a reader still uses of a parcel that has a result.
    #[inline]
    pub(crate) fn settle(&mut self, cx: &mut LinkContext<'_>, op: u16) -> Settlement {
        let (parcel, is_copying) = (&mut self.parcels[op], cx.lane.ops.is_copying(op));
        let may_still_be_read = parcel.state != OwnedState::Ended;
        let settlement = Settlement {
            status: parcel.result.unwrap_or(Ok(())),
            len: parcel.transfer.len,
            is_source_touched: is_copying
                || (may_still_be_read && parcel.place.as_ref().is_some_and(|place| place.slot.is_none())),
            is_over: !is_copying && !may_still_be_read,
        };
        if settlement.is_over {
            if settlement.status.is_ok() {
                cx.lane.ops.count_bytes(op, settlement.len);
            }
            self.forget(op);
            cx.retire(op);
        }
        settlement
    }

    /// Gives back the place of a parcel that nothing uses any more.
    #[inline]
    fn forget(&mut self, op: u16) {
        if let Some(place) = self.parcels[op].place.take() {
            place.slot.into_iter().for_each(|slot| self.pools.give_back(slot));
            place.charge.into_iter().for_each(|(account, bytes)| self.pools.discharge(account, bytes));
        }
        self.parcels.remove(op);
    }

    /// Settles the parcel of a send or a put, and tells the caller.
    #[inline]
    pub(crate) fn complete(&mut self, cx: &mut LinkContext<'_>, op: u16) {
        let Settlement { status, is_source_touched, is_over, .. } = self.settle(cx, op);
        cx.lane.ops.outcome(op).status = status;
        let steps = Steps::COMPLETED.with(Steps::BUFFER_FREE, !is_source_touched).with(Steps::RETIRED, is_over);
        cx.lane.ops.advance(op, steps);
    }

    /// Whether the reader with this number has claimed an operation's parcel.
    pub(crate) fn is_claimed_by(&self, op: u16, claimant: u16) -> bool {
        self.parcels.get(op).is_some_and(|parcel| match parcel.state {
            OwnedState::Open => self.table.claim(op).claimant(parcel.id) == Some(claimant),
            OwnedState::Quarantined { reader } => reader == claimant,
            OwnedState::Unopened | OwnedState::Ended => false,
        })
    }

    /// Claims a parcel for a reader that cannot reach the table. Says whether the parcel is open, and that reader's.
    pub(crate) fn claim_for(&self, cx: &LinkContext<'_>, link: u16, id: ParcelId) -> bool {
        let parcel = self.parcels.get(id.slot).filter(|parcel| (parcel.id, parcel.state) == (id, OwnedState::Open));
        parcel.is_some_and(|parcel| match parcel.link {
            // Nobody else can have a parcel that was made for one link, whatever its claim says.
            Some(own) => own == link,
            None => {
                let (claim, claimant) = (self.table.claim(id.slot), cx.links[link].claimant);
                claim.claimant(id) == Some(claimant) || claim.take(self.table.descriptor(id.slot), id, claimant)
            }
        })
    }

    /// How much of a parcel has been filled. None while it has no place.
    pub(crate) fn filled_bytes(&self, op: u16) -> Option<usize> {
        self.parcels[op].place.as_ref().map(|_| self.parcels[op].transfer.copied)
    }

    /// None unless the parcel has a place.
    pub(crate) fn progress(&self, id: ParcelId) -> Option<ParcelProgress> {
        let parcel = self.parcels.get(id.slot).filter(|parcel| parcel.id == id)?;
        let (place, transfer) = (parcel.place.as_ref()?, &parcel.transfer);
        Some(ParcelProgress {
            window: place.window,
            written: transfer.copied,
            is_stalled: transfer.copied == transfer.writable_bytes(place.window.len),
            is_pages: place.slot.is_none() && matches!(transfer.memory, CallerMemory::Blocks { .. }),
        })
    }
}

#[inline]
fn publish(table: &ParcelTable, cx: &mut LinkContext<'_>, parcel: &OwnedParcel) {
    table.descriptor(parcel.id.slot).advance(parcel.transfer.copied as u64);
    cx.links.owe_reader_wake(parcel.link);
    match (parcel.transfer.is_copied(), parcel.link) {
        // A sleeping reader can start while we carry on.
        (false, Some(link)) => cx.links[link].wake_if_asleep(work::LINK),
        (true, _) if parcel.place.as_ref().is_some_and(|place| place.slot.is_some()) => {
            cx.lane.ops.advance(parcel.id.slot, Steps::BUFFER_FREE);
        }
        _ => {}
    }
}
