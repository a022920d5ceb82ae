//! A connection's requests, and whose turn it is with each one's memory.
//!
//! ```text
//! free --receive--> received --dispatch--> a handler's Request --answer--> answered --retire--> free
//! ```
//!
//! A slot belongs to the worker's [`SlotRing`], except while a handler has its [`Request`]. Over RDMA
//! the NIC also owns the request's bytes while the slot is free, and reads the reply until it is sent.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};

use arrayvec::ArrayVec;
use spinlane_ring::doorbell;
use zerocopy::{FromZeros, IntoBytes};

use super::Request;
use super::counters::ConnectionPermit;
use super::rdma_sender::RdmaSender;
use super::waker::WorkerWaker;
use crate::error::Result;
use crate::rpc::handshake::ConnectionLimits;
use crate::rpc::pieces::SentPieces;
use crate::rpc::pipe::{FrameProgress, FrameReader, FrameSink, Pipe, ShmPipe};
use crate::rpc::slot_memory::SlotMemory;
use crate::rpc::wire::{HEADER_BYTES, Header, PREFIX_BYTES, RemoteRange, parse_rdma_request, violation};
use crate::rpc::{Backend, MAX_RANGES, OP_ECHO};
use crate::sys::now_ns;
use crate::sys::verbs::{Domain, Writer};

/// One request and its answer.
pub(super) struct Exchange {
    /// The number of its slot, which never changes.
    pub(super) slot: usize,
    pub(super) request: Header,
    /// Over RDMA, where the reply goes.
    pub(super) ranges: ArrayVec<RemoteRange, MAX_RANGES>,
    /// Where the payload lies in the request's slot.
    pub(super) payload: Range<usize>,
    pub(super) reply_capacity: usize,
    pub(super) sent_early: SentPieces,
    pub(super) status: i32,
    pub(super) reply_len: u32,
    arrived_ns: u64,
    /// It keeps the memory while a handler has the request.
    pub(super) connection: Option<Arc<ConnectionShared>>,
}

/// The handler has the exchange, and the worker will look at it when the handler returns.
const HANDLING: u8 = 0;
/// The handler has returned and kept it, so its answer must wake the worker.
const KEPT: u8 = 1;
/// The worker has the exchange. For one that has been dispatched, this means that it is answered.
const WITH_WORKER: u8 = 2;

#[repr(C, align(128))]
pub(super) struct RequestSlot {
    owner: AtomicU8,
    pub(super) exchange: UnsafeCell<Exchange>,
}

// SAFETY: `owner` gives the exchange to one thread at a time.
unsafe impl Sync for RequestSlot {}

impl RequestSlot {
    fn new(slot: usize) -> Self {
        let exchange = Exchange {
            slot,
            request: Header::new_zeroed(),
            ranges: ArrayVec::new(),
            payload: 0..0,
            reply_capacity: 0,
            sent_early: SentPieces::default(),
            status: 0,
            reply_len: 0,
            arrived_ns: 0,
            connection: None,
        };
        Self { owner: AtomicU8::new(WITH_WORKER), exchange: UnsafeCell::new(exchange) }
    }

    /// Hands the exchange to `handler` as a [`Request`].
    ///
    /// # Safety
    /// The exchange is the worker's and is filled in. It is left alone until [`is_with_worker`](Self::is_with_worker).
    #[inline]
    unsafe fn lend(&self, connection: &Arc<ConnectionShared>, handler: &mut dyn FnMut(Request)) {
        // SAFETY: the caller vouches for the exchange.
        unsafe { (*self.exchange.get()).connection = Some(connection.clone()) };
        // Relaxed: whatever hands the request to another thread orders it.
        self.owner.store(HANDLING, Ordering::Relaxed);
        // SAFETY: as above.
        handler(unsafe { Request::new(self) });
        // Relaxed: `is_with_worker` acquires the answer. The first load spares a locked instruction.
        if self.owner.load(Ordering::Relaxed) == HANDLING {
            let _or_just_answered = self.owner.compare_exchange(HANDLING, KEPT, Ordering::Relaxed, Ordering::Relaxed);
        }
    }

    #[inline]
    fn is_with_worker(&self) -> bool {
        // Acquire: pairs with `give_back`.
        self.owner.load(Ordering::Acquire) == WITH_WORKER
    }

    /// Gives the answered exchange back to the worker, and says whether the worker must be told.
    ///
    /// # Safety
    /// The caller has the exchange, and does not touch it again.
    #[inline]
    pub(super) unsafe fn give_back(&self) -> bool {
        // Release: the worker that sees this sees the answer.
        self.owner.swap(WITH_WORKER, Ordering::Release) == KEPT
    }
}

/// What a connection's worker shares with the requests that handlers hold.
pub(super) struct ConnectionShared {
    /// Fields drop in their order, so the NIC stops before the memory goes.
    pub(super) rdma: Option<RdmaSender>,
    pub(super) requests: SlotMemory,
    pub(super) replies: SlotMemory,
    slots: Box<[RequestSlot]>,
    pub(super) backend: Backend,
    /// Its worker, and its index among that worker's connections.
    worker: OnceLock<(Arc<WorkerWaker>, usize)>,
    is_gone: AtomicBool,
    pub(super) permit: ConnectionPermit,
}

impl ConnectionShared {
    /// Says whom [`wake_worker`](Self::wake_worker) wakes.
    pub(super) fn set_worker(&self, waker: Arc<WorkerWaker>, index: usize) {
        self.worker.get_or_init(|| (waker, index));
    }

    /// Has the worker give this connection a turn.
    pub(super) fn wake_worker(&self) {
        if let Some((waker, index)) = self.worker.get() {
            waker.flag(*index);
        }
    }

    /// The client has gone. A worker that has yet to take the connection looks at the flag before it sleeps.
    pub(super) fn mark_gone(&self) {
        self.is_gone.store(true, Ordering::Relaxed);
        doorbell::barrier();
        self.wake_worker();
    }

    #[inline]
    pub(super) fn is_gone(&self) -> bool {
        // Relaxed: the flag publishes nothing.
        self.is_gone.load(Ordering::Relaxed)
    }
}

/// The worker's side of a connection's slots. They form a ring, in which `received` requests follow the oldest.
pub(super) struct SlotRing {
    shared: Arc<ConnectionShared>,
    limits: ConnectionLimits,
    oldest: usize,
    received: usize,
    /// How many of those have gone to the handler.
    dispatched: usize,
    /// The header of the oldest request's response, once it has been written before the reply.
    response: Option<Header>,
    /// Over RDMA, how many answers the NIC has been given.
    posted_answers: u64,
}

impl SlotRing {
    /// Makes a connection's memory and, in `domain`, its queue pair. `take_permit` counts the connection
    /// once that has succeeded.
    pub(super) fn new(
        backend: Backend,
        mut limits: ConnectionLimits,
        rdma: Option<(&Domain, RdmaSender)>,
        take_permit: impl FnOnce() -> ConnectionPermit,
    ) -> Result<Self> {
        let (domain, rdma) = rdma.unzip();
        let memory = |prefix_bytes, body_bytes| {
            SlotMemory::new(limits.inflight, prefix_bytes, body_bytes)?.registered(domain, Writer::Nic)
        };
        let (requests, replies) =
            (memory(PREFIX_BYTES, limits.request_bytes)?, memory(HEADER_BYTES, limits.reply_bytes)?);
        // The handshake may not lower a limit, so a handler sees the device's only in its capacity.
        limits.reply_bytes = limits.reply_bytes.min(rdma.as_ref().map_or(u32::MAX, RdmaSender::max_reply_bytes));
        let slots = (0..limits.inflight as usize).map(RequestSlot::new).collect();
        let (worker, is_gone, permit) = (OnceLock::new(), AtomicBool::new(false), take_permit());
        let shared = Arc::new(ConnectionShared { rdma, requests, replies, slots, backend, worker, is_gone, permit });
        let ring = Self { shared, limits, oldest: 0, received: 0, dispatched: 0, response: None, posted_answers: 0 };
        // SAFETY: the slots are new.
        (0..limits.inflight as usize).try_for_each(|slot| unsafe { ring.post_receive(slot) })?;
        Ok(ring)
    }

    #[inline]
    pub(super) fn shared(&self) -> &Arc<ConnectionShared> {
        &self.shared
    }

    #[inline]
    fn slot_at(&self, distance: usize) -> usize {
        let (slot, slots) = (self.oldest + distance, self.limits.inflight as usize);
        if slot >= slots { slot - slots } else { slot }
    }

    #[inline]
    fn free_slots(&self) -> usize {
        self.limits.inflight as usize - self.received
    }

    /// Over RDMA, hands the memory of a slot's request to the NIC.
    ///
    /// # Safety
    /// Nothing reads the slot's last request any more, and the NIC does not have the slot already.
    #[inline]
    unsafe fn post_receive(&self, slot: usize) -> Result<()> {
        let Some(rdma) = &self.shared.rdma else { return Ok(()) };
        let room = self.shared.requests.for_nic(slot, 0..PREFIX_BYTES + self.limits.request_bytes as usize);
        // SAFETY: the caller vouches for the slot, whose memory outlives the queue pair.
        unsafe { rdma.queue_pair.post_receive(room) }
    }

    /// Takes a turn at reading the next request from a stream, and says whether any of it came.
    #[inline]
    pub(super) fn receive_from_pipe(&mut self, pipe: &mut Pipe, reader: &mut FrameReader) -> Result<bool> {
        if self.free_slots() == 0 || self.shared.rdma.is_some() {
            return Ok(false);
        }
        let requests = &self.shared.requests;
        // SAFETY: the slot is free, and no NIC has it.
        let room = unsafe {
            requests.bytes_mut(self.slot_at(self.received), requests.body(self.limits.request_bytes as usize))
        };
        let progress = reader.read(pipe, &mut PayloadRoom(room))?;
        if progress == FrameProgress::Whole {
            let payload = requests.body(reader.header().len.get() as usize);
            self.push_request(reader.header(), payload);
        }
        Ok(progress != FrameProgress::Idle)
    }

    /// Takes the next request that the NIC has received, and says whether anything happened.
    #[inline]
    pub(super) fn receive_from_nic(&mut self) -> Result<bool> {
        let Some(rdma) = self.shared.rdma.as_ref().filter(|_| self.free_slots() > 0) else { return Ok(false) };
        // The NIC may still be reading the slot's last reply.
        let has_reclaimed = self.posted_answers > rdma.delivered_answers() && rdma.reclaim()?;
        let has_room = self.posted_answers - rdma.delivered_answers() < self.free_slots() as u64;
        let Some(arrival) = (if has_room { rdma.queue_pair.next_arrival()? } else { None }) else {
            return Ok(has_reclaimed);
        };
        if arrival.immediate.is_some() {
            return Err(violation("the client wrote where it should have sent"));
        }
        let (slot, len) = (self.slot_at(self.received), arrival.len as usize);
        // SAFETY: receives complete in the order of the slots, so the NIC has filled this one and is done with it.
        let message = unsafe { self.shared.requests.bytes(slot, 0..len) };
        let (&request, ranges, payload) = parse_rdma_request(message, self.limits.request_bytes)?;
        let (ranges, payload) = (ranges.iter().copied().collect(), len - payload.len()..len);
        let exchange = self.push_request(&request, payload);
        exchange.ranges = ranges;
        exchange.sent_early.clear();
        Ok(true)
    }

    /// Records the request that has arrived in the first free slot.
    #[inline]
    fn push_request(&mut self, request: &Header, payload: Range<usize>) -> &mut Exchange {
        assert!(self.free_slots() > 0);
        // SAFETY: a free slot is the worker's.
        let exchange = unsafe { &mut *self.shared.slots[self.slot_at(self.received)].exchange.get() };
        exchange.record(request, payload, self.limits.reply_bytes);
        self.received += 1;
        exchange
    }

    /// Whether some request has been received and not retired.
    #[inline]
    pub(super) fn has_requests(&self) -> bool {
        self.received > 0
    }

    #[inline]
    pub(super) fn has_undispatched(&self) -> bool {
        self.dispatched < self.received
    }

    /// Gives the next received request to `handler`, or answers it if it is an echo.
    #[inline]
    pub(super) fn dispatch(&mut self, handler: &mut dyn FnMut(Request)) {
        assert!(self.has_undispatched());
        let shared = &self.shared;
        let slot = &shared.slots[self.slot_at(self.dispatched)];
        self.dispatched += 1;
        // SAFETY: a request that has not been dispatched is the worker's.
        let exchange = unsafe { &mut *slot.exchange.get() };
        if exchange.request.op == OP_ECHO {
            let len = exchange.answer_echo();
            if !exchange.is_echoed_in_place(shared) {
                // SAFETY: so are the request's bytes and the reply's.
                unsafe {
                    let payload = &shared.requests.bytes(exchange.slot, exchange.payload.clone())[..len];
                    shared.replies.bytes_mut(exchange.slot, shared.replies.body(len)).copy_from_slice(payload);
                }
            }
            return;
        }
        // SAFETY: the exchange is complete, and `oldest_answer` looks at it only once it has been given back.
        unsafe { slot.lend(shared, handler) };
    }

    /// Takes a request in a short slot through all its steps at once, as far as it goes, if the ring is empty and
    /// nothing about the request is unusual. False means that it has changed nothing.
    #[inline(never)]
    pub(super) fn serve_short(&mut self, pipe: &mut ShmPipe, handler: &mut dyn FnMut(Request)) -> bool {
        let shared = &self.shared;
        let is_usual = |request: &Header| request.check_stream_request(self.limits.request_bytes).is_ok();
        let Some(request) = pipe.peek_short().filter(is_usual) else { return false };
        assert!(self.received == 0 && shared.rdma.is_none());
        let (slot, payload) = (&shared.slots[0], shared.requests.body(request.len.get() as usize));
        // SAFETY: all slots are free, and so the worker's.
        let (exchange, room) = unsafe { (&mut *slot.exchange.get(), shared.requests.bytes_mut(0, payload.clone())) };
        pipe.take_short(room);
        exchange.record(&request, payload, self.limits.reply_bytes);
        (self.oldest, self.received, self.dispatched) = (0, 1, 1);
        pipe.prepare_to_write();
        if request.op == OP_ECHO {
            exchange.answer_echo();
        } else {
            // SAFETY: the exchange is complete, and is looked at again only once it has been given back.
            unsafe { slot.lend(shared, handler) };
        }
        if slot.is_with_worker() {
            // SAFETY: an answered exchange is the worker's.
            let exchange = unsafe { &*slot.exchange.get() };
            let (memory, response) = (exchange.reply_memory(shared), exchange.respond(shared));
            // SAFETY: so is its memory.
            let reply = unsafe { memory.bytes(0, memory.body(response.len.get() as usize)) };
            if pipe.write_short(&response, reply) {
                (self.received, self.dispatched) = (0, 0);
            } else {
                AnsweredSlot(self).place_header(response);
            }
        }
        true
    }

    /// Whether the oldest answer has begun to leave, and has not been retired.
    #[inline]
    pub(super) fn is_sending(&self) -> bool {
        self.response.is_some()
    }

    /// The answer that must leave next, once its handler has given it. The first call for an answer counts
    /// it and writes its header.
    #[inline]
    pub(super) fn oldest_answer(&mut self) -> Result<Option<AnsweredSlot<'_>>> {
        if self.dispatched == 0 || !self.shared.slots[self.oldest].is_with_worker() {
            return Ok(None);
        }
        let mut answer = AnsweredSlot(self);
        if answer.0.response.is_none() {
            answer.begin()?;
        }
        Ok(Some(answer))
    }

    /// Starts the ring over if it is empty, so that a client that makes one call at a time touches one slot's
    /// memory. A NIC fills the slots in their order, so it does nothing over RDMA.
    #[inline]
    pub(super) fn rewind(&mut self, reader: &FrameReader) {
        if self.received == 0 && reader.is_between_frames() && self.shared.rdma.is_none() {
            self.oldest = 0;
        }
    }
}

impl Exchange {
    #[inline]
    fn record(&mut self, request: &Header, payload: Range<usize>, max_reply_bytes: u32) {
        (self.request, self.payload) = (*request, payload);
        self.reply_capacity = request.capacity.get().min(max_reply_bytes) as usize;
        self.arrived_ns = now_ns();
    }

    /// Returns the reply's length.
    #[inline]
    fn answer_echo(&mut self) -> usize {
        let len = self.payload.len().min(self.reply_capacity);
        (self.status, self.reply_len) = (0, len as u32);
        len
    }

    /// Counts the answer, which must come before the client can hear of it, and makes its header.
    #[inline]
    fn respond(&self, shared: &ConnectionShared) -> Header {
        let (counters, server_ns) = (&shared.permit.counters, now_ns() - self.arrived_ns);
        counters.requests.add(1);
        if self.status < 0 {
            counters.errors.add(1)
        } else {
            counters.reply_bytes.add(self.reply_len.into())
        }
        self.request.response(self.status, self.reply_len, server_ns)
    }

    /// The memory that holds the reply. In either, a header fits just before the body.
    #[inline]
    fn reply_memory<'a>(&self, shared: &'a ConnectionShared) -> &'a SlotMemory {
        if self.is_echoed_in_place(shared) { &shared.requests } else { &shared.replies }
    }

    /// A stream sends an echo back from the request's slot. A NIC may refill that slot before it has sent the reply.
    #[inline]
    fn is_echoed_in_place(&self, shared: &ConnectionShared) -> bool {
        self.request.op == OP_ECHO && shared.rdma.is_none()
    }
}

/// The body of a free slot, which is as long as the connection's limit.
struct PayloadRoom<'a>(&'a mut [u8]);

impl FrameSink for PayloadRoom<'_> {
    #[inline]
    fn check(&self, request: &Header) -> Result<()> {
        request.check_stream_request(self.0.len() as u32)
    }

    #[inline]
    fn room(&mut self, offset: usize) -> Option<&mut [u8]> {
        Some(&mut self.0[offset..])
    }
}

/// A ring whose oldest request has been answered, so that its slot is the worker's again.
pub(super) struct AnsweredSlot<'a>(&'a mut SlotRing);

impl AnsweredSlot<'_> {
    #[inline]
    fn exchange(&self) -> &Exchange {
        // SAFETY: an answered exchange is the worker's.
        unsafe { &*self.0.shared.slots[self.0.oldest].exchange.get() }
    }

    #[inline]
    fn memory(&self) -> &SlotMemory {
        self.exchange().reply_memory(&self.0.shared)
    }

    #[inline]
    fn begin(&mut self) -> Result<()> {
        self.place_header(self.exchange().respond(&self.0.shared));
        // SAFETY: the request is answered, and this runs once for it. Its client may send the next on seeing the answer.
        unsafe { self.0.post_receive(self.0.oldest) }
    }

    /// Writes the response's header before the reply. From now on the ring `is_sending`.
    #[inline]
    fn place_header(&mut self, response: Header) {
        let body = self.memory().body(0).start;
        // SAFETY: the slot is the worker's, and `receive_from_nic` has waited for the NIC to send its last reply.
        unsafe { self.memory().bytes_mut(self.0.oldest, body - HEADER_BYTES..body) }
            .copy_from_slice(response.as_bytes());
        self.0.response = Some(response);
    }

    #[inline]
    pub(super) fn header(&self) -> &Header {
        self.0.response.as_ref().expect("an answer has been begun")
    }

    #[inline]
    fn reply_len(&self) -> u32 {
        self.header().len.get()
    }

    /// The response as a stream carries it.
    #[inline]
    pub(super) fn frame(&self) -> &[u8] {
        let reply = self.memory().body(self.reply_len() as usize);
        // SAFETY: the slot is the worker's. The NIC writes only requests' slots, where no reply over RDMA lies.
        unsafe { self.memory().bytes(self.0.oldest, reply.start - HEADER_BYTES..reply.end) }
    }

    /// Over RDMA, gives the response to the NIC, and says whether its queue had room.
    #[inline]
    pub(super) fn post(&mut self) -> Result<bool> {
        let shared = &*self.0.shared;
        let Some(rdma) = &shared.rdma else { return Ok(false) };
        let is_posted = rdma.post_answer(&shared.replies, self.exchange(), self.reply_len())?;
        self.0.posted_answers += u64::from(is_posted);
        Ok(is_posted)
    }

    /// Frees the slot, once the stream or the NIC has taken the whole response.
    #[inline]
    pub(super) fn retire(self) {
        let ring = self.0;
        (ring.oldest, ring.response) = (ring.slot_at(1), None);
        (ring.received, ring.dispatched) = (ring.received - 1, ring.dispatched - 1);
    }
}
