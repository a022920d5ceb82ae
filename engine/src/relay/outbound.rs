//! The owner's side of a parcel: finding it a place, filling it, and getting the place back.

use spinlane_ring::parcel::Placement;
use spinlane_ring::returns::{Return, Verdict};

use super::far::Record;
use super::layout::space;
use super::limits::{
    MAX_EAGER_PUT_BYTES, MAX_PINNED_BYTES, PASS_BYTES, gpu_chunk_bytes, host_chunk_bytes, is_within_quota,
};
use super::port::Port;
use super::transfer::{Cx, Queue, Role, Stake};
use crate::error::ErrorKind;
use crate::memory::{Pool, Span};
use crate::ops::{Flags, NO_OP, Path, Steps};

/// Returns that one link may deliver in one pass.
const RETURNS_PER_PASS: usize = 64;

impl Port {
    /// Starts a put or a reservation, or resumes one whose gate has opened.
    pub(super) fn start_put(&mut self, cx: &mut Cx<'_>, op: u16) {
        let transfer = cx.transfer(op);
        let (buffer, in_place) = (transfer.buffer, transfer.insisted == Some(Path::InPlace));
        if transfer.role == Role::Put && transfer.stake == Stake::None {
            self.state.puts += 1;
            self.open_parcel(cx, op);
        }
        if cx.lane.ops.is_gated(op) {
            return;
        }
        if !cx.lane.ops.flags(op).has(Flags::ORDERED) && !buffer.on_gpu && buffer.len > MAX_EAGER_PUT_BYTES {
            cx.budget_bytes = 0;
        }
        // One that needs no credit takes nobody's turn.
        if !((in_place || self.state.credit_waiters.is_empty()) && self.grant(cx, op)) {
            self.requeue(cx, op, Queue::Credit);
        } else if cx.transfer(op).queue == Queue::Filling && self.fill(cx, op) {
            self.requeue(cx, op, Queue::None);
        }
    }

    /// Gives credit in arrival order, and carries on copying.
    pub(super) fn serve_puts(&mut self, cx: &mut Cx<'_>) {
        while self.state.credit_waiters.front().is_some_and(|op| self.grant(cx, op)) {
            cx.worked = true;
        }
        while let Some(op) = self.state.filling.front()
            && self.fill(cx, op)
        {
            self.requeue(cx, op, Queue::None);
        }
    }

    /// Tries to place a put or a reservation, and says whether it is done with waiting.
    fn grant(&mut self, cx: &mut Cx<'_>, op: u16) -> bool {
        match self.place(cx, op) {
            Ok(None) => return false,
            Ok(Some(window)) if cx.transfer(op).role == Role::Reserve => {
                self.requeue(cx, op, Queue::None);
                cx.transfer(op).role = Role::Reserved;
                let outcome = cx.lane.ops.outcome(op);
                outcome.delivery = crate::ops::Delivery::Memory { address: window.address, on_gpu: window.on_gpu };
                cx.lane.ops.advance(op, Steps::ALL.with(Steps::RETIRED, false));
            }
            Ok(Some(_)) => {
                let transfer = cx.transfer(op);
                let queue = if transfer.queued < transfer.buffer.len { Queue::Filling } else { Queue::None };
                self.requeue(cx, op, queue);
                if queue == Queue::None {
                    self.publish_progress(cx, op);
                }
            }
            Err(reason) => self.abort_outbound(cx, op, reason),
        }
        true
    }

    #[inline]
    pub(super) fn open_parcel(&mut self, cx: &mut Cx<'_>, op: u16) {
        let transfer = cx.transfer(op);
        transfer.stake = Stake::Open;
        self.board.descriptor(op).open(transfer.parcel, transfer.buffer.len as u64);
        self.state.tickets_moved |= transfer.role == Role::Put;
    }

    #[inline]
    fn pool(&mut self, on_gpu: bool) -> Option<&mut Pool> {
        if on_gpu { self.device_pool.as_mut() } else { Some(&mut self.pool) }
    }

    /// Finds an operation its window. None means that it must wait for credit.
    pub(super) fn place(&mut self, cx: &mut Cx<'_>, op: u16) -> Result<Option<Span>, ErrorKind> {
        let transfer = cx.transfer(op);
        let (buffer, link, insisted) = (transfer.buffer, transfer.link, transfer.insisted);
        match insisted {
            Some(Path::InPlace) if transfer.role == Role::Serve => return Ok(Some(self.expose(cx, op))),
            Some(Path::InPlace) => return self.place_as_it_lies(cx, op),
            None if link.is_some_and(|index| self.is_exposed_to(index, buffer))
                && !cx.lane.ops.flags(op).has(Flags::ORDERED) =>
            {
                return Ok(Some(self.expose(cx, op)));
            }
            Some(Path::DeviceSlot) => return self.place_in_pool(cx, op, true, true),
            None if buffer.on_gpu && buffer.len > MAX_PINNED_BYTES.min(self.pool.span.len) => {}
            _ => return self.place_in_pool(cx, op, false, true),
        }
        let fits_host_pool = link.is_some() || buffer.len <= self.pool.span.len;
        if !fits_host_pool {
            return self.place_in_pool(cx, op, true, true);
        }
        // A put's reader is unknown, so every peer so far must be able to read a device slot.
        let is_readable = link.is_some()
            || (self.far.as_ref().is_none_or(|far| far.gpu_direct)
                && self.state.live.iter().all(|&(_, index)| self.links[index].reads_device_pool));
        if is_readable
            && buffer.len > MAX_PINNED_BYTES
            && let Ok(Some(window)) = self.place_in_pool(cx, op, true, false)
        {
            return Ok(Some(window));
        }
        self.place_in_pool(cx, op, false, true)
    }

    fn place_in_pool(
        &mut self,
        cx: &mut Cx<'_>,
        op: u16,
        on_gpu: bool,
        may_stream: bool,
    ) -> Result<Option<Span>, ErrorKind> {
        let is_ordered = cx.lane.ops.flags(op).has(Flags::ORDERED);
        let transfer = cx.transfer(op);
        let mut len = transfer.buffer.len;
        if is_ordered && self.pool(on_gpu).is_some_and(|pool| len > pool.span.len) {
            return Err(ErrorKind::TooLarge);
        }
        if transfer.link.is_some() && may_stream && !is_ordered {
            len = len.min(*self.quotas.of(on_gpu));
        }
        // A reader may pull before it receives, so messages that it has not read must not keep blocks from it.
        let is_metered = transfer.role != Role::Serve;
        if is_metered && !self.admits(transfer.link, on_gpu, len)? {
            return Ok(None);
        }
        let pool = self.pool(on_gpu).ok_or(ErrorKind::PathUnavailable)?;
        let Some(credit) = pool.credits.take(len as u64) else { return Ok(None) };
        let offset = credit.offset() as usize;
        let window = Span { address: pool.span.address + offset, len, on_gpu };
        self.gauges.credit_bytes.add(credit.bytes());
        transfer.credit = Some(credit);
        if is_metered {
            self.charge(cx, op, window);
        }
        let (space, path) =
            if on_gpu { (space::DEVICE_POOL, Path::DeviceSlot) } else { (space::HOST_POOL, Path::HostSlot) };
        self.record_place(cx, op, window, (space, offset), path);
        Ok(Some(window))
    }

    fn place_as_it_lies(&mut self, cx: &mut Cx<'_>, op: u16) -> Result<Option<Span>, ErrorKind> {
        let (window, link) = (cx.transfer(op).buffer, cx.transfer(op).link);
        let position = match cx.lane.ops.annex(op).region {
            Some((id, offset)) => (space::FIRST_REGION + id, offset),
            None if !self.admits(link, window.on_gpu, window.len)? => return Ok(None),
            None => {
                self.charge(cx, op, window);
                let pool = self.pool(window.on_gpu).ok_or(ErrorKind::PathUnavailable)?;
                (if window.on_gpu { space::DEVICE_POOL } else { space::HOST_POOL }, window.address - pool.span.address)
            }
        };
        Ok(Some(self.record_in_place(cx, op, position)))
    }

    /// Leaves bytes that are registered with NIXL where they lie. They are in no region that a peer could map.
    fn expose(&mut self, cx: &mut Cx<'_>, op: u16) -> Span {
        self.record_in_place(cx, op, (space::FIRST_REGION, 0))
    }

    #[inline]
    fn record_in_place(&mut self, cx: &mut Cx<'_>, op: u16, position: (u64, usize)) -> Span {
        let transfer = cx.transfer(op);
        let window = transfer.buffer;
        (transfer.queued, transfer.copied, transfer.insisted) = (window.len, window.len, Some(Path::InPlace));
        self.record_place(cx, op, window, position, Path::InPlace);
        window
    }

    /// Whether a channel may put `len` more bytes in a pool. A ticket's reader minds the quota itself.
    #[inline]
    fn admits(&mut self, link: Option<u16>, on_gpu: bool, len: usize) -> Result<bool, ErrorKind> {
        let Some(index) = link else { return Ok(true) };
        let link = &mut self.links[index];
        if on_gpu && !link.reads_device_pool {
            return Err(ErrorKind::PathUnavailable);
        }
        Ok(is_within_quota(*link.sent_bytes.of(on_gpu), len, *self.quotas.of(on_gpu)))
    }

    #[inline]
    fn charge(&mut self, cx: &mut Cx<'_>, op: u16, window: Span) {
        let transfer = cx.transfer(op);
        if let Some(index) = transfer.link {
            transfer.quota_bytes = transfer.credit.as_ref().map_or(window.len, |credit| credit.bytes() as usize);
            *self.links[index].sent_bytes.of(window.on_gpu) += transfer.quota_bytes;
        }
    }

    #[inline]
    fn record_place(&mut self, cx: &mut Cx<'_>, op: u16, window: Span, (space, offset): (u64, usize), path: Path) {
        cx.lane.ops.outcome(op).path = Some(path);
        let transfer = cx.transfer(op);
        transfer.window = Some(window);
        if transfer.role != Role::Reserve {
            let placement =
                Placement { space, offset: offset as u64, window: window.len as u64, route: path.code().into() };
            self.board.descriptor(op).place(placement);
        }
    }

    /// Copies as much as the budget and the reader allow, and says whether that was all.
    pub(super) fn fill(&mut self, cx: &mut Cx<'_>, op: u16) -> bool {
        let transfer = cx.transfer(op);
        let Some(window) = transfer.window else { return false };
        let (len, end) = (transfer.buffer.len, transfer.writable_bytes(window));
        let by_cpu = !window.on_gpu && !transfer.buffer.on_gpu;
        let chunk = match (window.on_gpu, transfer.buffer.on_gpu) {
            (false, false) => host_chunk_bytes(len),
            // In one piece, since each copy within the GPU waits for a time slice.
            (true, true) => usize::MAX,
            // It may be pageable, and then the call lasts as long as the copy.
            (true, false) => PASS_BYTES,
            (false, true) => gpu_chunk_bytes(len),
        };
        while cx.transfer(op).queued < end && cx.budget_bytes > 0 {
            if let Err(reason) = cx.copy_piece(op, window, end, chunk) {
                self.abort_outbound(cx, op, reason);
                return true;
            }
            if by_cpu {
                self.publish_progress(cx, op);
            }
        }
        cx.transfer(op).queued == len
    }

    /// Lets the reader have what has been copied.
    #[inline]
    pub(super) fn publish_progress(&mut self, cx: &mut Cx<'_>, op: u16) {
        let transfer = cx.transfer(op);
        self.board.descriptor(op).advance(transfer.copied as u64);
        let is_staged = transfer.copied == transfer.buffer.len && transfer.credit.is_some();
        let is_streaming = transfer.copied < transfer.buffer.len;
        match transfer.link {
            Some(index) => {
                self.owe_ring(index);
                if is_streaming {
                    // A sleeping reader can start while we carry on.
                    self.links[index].ring_if_asleep(super::layout::work::LINK);
                }
            }
            None => self.state.tickets_moved = true,
        }
        if is_staged {
            cx.lane.ops.advance(op, Steps::BUFFER_FREE);
        }
    }

    pub(super) fn on_filled(&mut self, cx: &mut Cx<'_>, op: u16, progress: usize) {
        let transfer = cx.transfer(op);
        if transfer.status.is_some() {
            return self.settle_outbound(cx, op);
        }
        transfer.copied = progress;
        self.publish_progress(cx, op);
    }

    pub(super) fn collect_returns(&mut self, cx: &mut Cx<'_>, index: u16) {
        for _ in 0..RETURNS_PER_PASS {
            let Some(message) = self.links[index].rings.returns_in.pop() else { break };
            cx.worked = true;
            self.on_return(cx, index, message);
        }
    }

    /// A return that the ledger does not know is ignored: an honest reader sends one when a faulty
    /// peer has wiped its claim.
    pub(super) fn on_return(&mut self, cx: &mut Cx<'_>, index: u16, message: Return) {
        let op = message.slot();
        let Some(transfer) = cx.transfers.get_mut(usize::from(op)) else { return };
        let is_out = matches!(transfer.role, Role::Send | Role::Put | Role::Serve)
            && transfer.port == self.handle.port()
            && transfer.link.is_none_or(|link| link == index)
            && matches!(transfer.stake, Stake::Open | Stake::Quarantined { .. });
        let Some(verdict) = message.verdict_on(transfer.parcel).filter(|_| is_out) else { return };
        let status = match verdict {
            Verdict::Drained
                if transfer.window.is_some_and(|window| transfer.writable_bytes(window) < transfer.buffer.len) =>
            {
                transfer.strides += 1;
                return;
            }
            Verdict::Read if transfer.window.is_some() && transfer.copied == transfer.buffer.len => Ok(()),
            Verdict::Declined => Err(ErrorKind::Declined),
            Verdict::Abandoned => Err(ErrorKind::Aborted),
            Verdict::Drained | Verdict::Read => {
                self.condemn(index, ErrorKind::Protocol);
                Err(ErrorKind::Protocol)
            }
        };
        transfer.status.get_or_insert(status);
        let outcome = cx.lane.ops.outcome(op);
        outcome.peer = self.links[index].peer;
        if self.links[index].far.is_some() {
            outcome.path = outcome.path.map(|path| if path == Path::InPlace { Path::Nixl } else { Path::NixlStaged });
        }
        self.requeue(cx, op, Queue::None);
        self.end_parcel(cx, op);
        self.settle_outbound(cx, op);
    }

    /// Fails an operation, and takes its message back unless a reader has it.
    pub(super) fn abort_outbound(&mut self, cx: &mut Cx<'_>, op: u16, reason: ErrorKind) {
        cx.transfer(op).status.get_or_insert(Err(reason));
        self.requeue(cx, op, Queue::None);
        let transfer = cx.transfer(op);
        match (transfer.stake, transfer.link) {
            (Stake::Frame(frame), Some(index)) => {
                let link = &mut self.links[index];
                link.rings.frames_out.slot_at(frame.into()).withdraw();
                link.far.iter_mut().for_each(|far| far.send(&Record::Withdrawal { frame }));
                link.frame_owners[usize::from(frame)] = NO_OP;
                link.inline_sends -= 1;
                transfer.stake = Stake::None;
            }
            (Stake::Open, link) => {
                match self.board.claim(op).revoke(transfer.parcel) {
                    // A pull that is cut short fails, so nothing is kept for it.
                    Err(reader) if self.may_return(reader) && transfer.role != Role::Serve => {
                        transfer.stake = Stake::Quarantined { reader };
                        self.gauges.quarantined_bytes.add(transfer.credit.as_ref().map_or(0, |credit| credit.bytes()));
                        // A whole message may still be read. Half of one never will be whole.
                        if transfer.copied < transfer.buffer.len {
                            self.board.descriptor(op).end(transfer.parcel);
                        }
                    }
                    _ => self.end_parcel(cx, op),
                }
                match link {
                    Some(index) => self.owe_ring(index),
                    None => self.state.tickets_moved = true,
                }
            }
            (Stake::Quarantined { reader }, _) if !self.may_return(reader) => self.end_parcel(cx, op),
            _ => {}
        }
        self.settle_outbound(cx, op);
    }

    /// A closed port hears of no link any more, not even of one whose handshake has just ended.
    fn may_return(&self, reader: u16) -> bool {
        !self.state.closed && self.roster.has(reader)
    }

    /// From here on, no read of the parcel succeeds.
    #[inline]
    fn end_parcel(&mut self, cx: &mut Cx<'_>, op: u16) {
        let transfer = cx.transfer(op);
        self.board.descriptor(op).end(transfer.parcel);
        if let Stake::Quarantined { .. } = std::mem::take(&mut transfer.stake) {
            self.gauges.quarantined_bytes.sub(transfer.credit.as_ref().map_or(0, |credit| credit.bytes()));
        }
        if transfer.role == Role::Put {
            self.state.puts -= 1;
            // Another reader may be asleep, waiting for bytes that will not come.
            self.state.tickets_moved |= transfer.window.is_none() || transfer.copied < transfer.buffer.len;
        }
    }

    /// Reports an operation's result, and frees whatever neither the GPU nor a reader still uses.
    pub(super) fn settle_outbound(&mut self, cx: &mut Cx<'_>, op: u16) {
        let is_copying = cx.lane.ops.is_copying(op);
        let transfer = cx.transfer(op);
        let (status, len) = (transfer.status.unwrap_or(Ok(())), transfer.buffer.len);
        let is_read = transfer.stake != Stake::None;
        let is_touched = is_copying || (is_read && transfer.insisted == Some(Path::InPlace));
        let (retires, is_serve) = (!is_copying && !is_read, transfer.role == Role::Serve);
        if retires {
            if let Some(window) = transfer.window {
                if let Some(index) = transfer.link {
                    *self.links[index].sent_bytes.of(window.on_gpu) -= transfer.quota_bytes;
                }
                if let Some((credit, pool)) = transfer.credit.take().zip(self.pool(window.on_gpu)) {
                    let bytes = credit.bytes();
                    pool.credits.give_back(credit);
                    self.gauges.credit_bytes.sub(bytes);
                }
            }
            if status.is_ok() && transfer.role != Role::Reserved {
                cx.lane.ops.count_bytes(op, len);
            }
            self.retire(cx, op);
        }
        if is_serve {
            return if retires {
                self.end_serve(cx, op)
            };
        }
        cx.lane.ops.outcome(op).status = status;
        cx.lane.ops.advance(op, Steps::COMPLETED.with(Steps::BUFFER_FREE, !is_touched).with(Steps::RETIRED, retires));
    }
}
