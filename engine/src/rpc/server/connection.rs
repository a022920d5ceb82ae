//! One connection as its worker drives it: requests in, to the handler, and answers out in order.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Request;
use super::outlet::Outlet;
use super::table::{ANSWERED, Beacon, Exchange, HANDLING, KEPT, Table};
use crate::error::{Error, ErrorKind, Result};
use crate::rpc::handshake::Limits;
use crate::rpc::pipe::{FrameReader, Pipe, Reading, peer_gone};
use crate::rpc::runs::{Run, Runs};
use crate::rpc::wire::{HEADER_BYTES, Header, PREFIX_BYTES, parse_rdma_request, violation};
use crate::rpc::{Backend, OP_ECHO};
use crate::sys::poll::Interest;
use crate::sys::{now_ns, tcp};

#[expect(clippy::large_enum_variant, reason = "a session is boxed whole")]
pub(super) enum Transport {
    Stream {
        pipe: Pipe,
        reader: FrameReader,
        outgoing: Runs,
    },
    /// The queue pair is the table's. `posted` counts the answers that it has been given.
    Rdma {
        socket: tcp::TcpStream,
        posted: u64,
    },
}

/// Its slots form a ring, in which `received` requests follow the oldest.
pub(crate) struct Session {
    transport: Transport,
    pub(super) table: Arc<Table>,
    limits: Limits,
    oldest: usize,
    received: usize,
    /// How many of those have gone to the handler.
    dispatched: usize,
    /// The oldest is answered, and waits for room. New work would only make its client wait longer.
    is_congested: bool,
}

/// Hands a request's slot to the NIC.
///
/// # Safety
/// Nothing reads the slot's last request any more.
pub(super) unsafe fn post_receive(table: &Table, outlet: &Outlet, limits: Limits, slot: usize) -> Result<()> {
    let room = table.requests.local(table.requests.prefix(slot), PREFIX_BYTES + limits.request_bytes as usize);
    // SAFETY: the caller vouches for the slot, whose area outlives the queue pair.
    unsafe { outlet.queue_pair.post_receive(room) }
}

impl Session {
    pub(super) fn new(transport: Transport, table: Arc<Table>, mut limits: Limits) -> Self {
        // The handshake may not lower a limit, so a handler sees the device's only in its capacity.
        limits.reply_bytes = limits.reply_bytes.min(table.outlet.as_ref().map_or(u32::MAX, Outlet::max_reply_bytes));
        Self { transport, table, limits, oldest: 0, received: 0, dispatched: 0, is_congested: false }
    }

    /// Whether looking at it takes a system call.
    #[inline(always)]
    pub(crate) fn is_costly(&self) -> bool {
        self.table.backend == Backend::Tcp
    }

    /// Says where answers that come later are announced.
    pub(crate) fn report_to(&self, beacon: Arc<Beacon>, bit: u64) {
        self.table.beacon.get_or_init(|| (beacon, bit));
    }

    #[inline(always)]
    fn slot(&self, distance: usize) -> usize {
        let (slot, slots) = (self.oldest + distance, self.limits.inflight as usize);
        if slot >= slots { slot - slots } else { slot }
    }

    /// Takes one bounded turn, and says whether anything happened. An error ends the connection.
    #[inline]
    pub(crate) fn turn(&mut self, handler: &mut dyn FnMut(Request)) -> Result<bool> {
        if self.table.is_gone() {
            return Err(peer_gone());
        }
        let mut worked = self.dispatched > 0 && self.send()?;
        worked |= self.receive()?;
        if self.dispatched < self.received && !self.is_congested {
            self.dispatch(handler);
            self.send()?;
            worked = true;
        }
        Ok(worked)
    }

    #[inline(always)]
    fn receive(&mut self) -> Result<bool> {
        let (limits, free_slots) = (self.limits, self.limits.inflight as usize - self.received);
        if free_slots == 0 {
            return Ok(false);
        }
        let (slot, table) = (self.slot(self.received), &*self.table);
        // SAFETY: the slot is past the requests that have been received, so it is the worker's.
        let exchange = || unsafe { &mut *table.berths[slot].exchange.get() };
        match (&mut self.transport, &table.outlet) {
            (Transport::Stream { pipe, reader, .. }, _) => {
                let place = |request: &Header, body: &mut Runs| {
                    request.check_stream_request(limits.request_bytes)?;
                    let payload = Run { address: table.requests.body(slot), len: request.len.get() as usize };
                    (exchange().request, exchange().payload) = (*request, payload);
                    body.push(payload);
                    Ok(())
                };
                // SAFETY: the checked length fits the slot, which stays the next until it is whole.
                match unsafe { reader.read(pipe, true, place) }? {
                    Reading::Whole => {}
                    reading => return Ok(reading == Reading::Partway),
                }
            }
            (Transport::Rdma { posted, .. }, Some(outlet)) => {
                // The NIC may still be reading the slot's last reply.
                let has_reclaimed = *posted > outlet.delivered() && outlet.reclaim()?;
                let has_room = *posted - outlet.delivered() < free_slots as u64;
                let Some(arrival) = (if has_room { outlet.queue_pair.next_arrival()? } else { None }) else {
                    return Ok(has_reclaimed);
                };
                if arrival.immediate.is_some() {
                    return Err(violation("the client wrote where it should have sent"));
                }
                // SAFETY: the NIC has filled that much of the slot, and is done with it.
                let message =
                    unsafe { std::slice::from_raw_parts(table.requests.prefix(slot) as _, arrival.len as usize) };
                let (request, ranges, payload) = parse_rdma_request(message, limits.request_bytes)?;
                let exchange = exchange();
                (exchange.request, exchange.payload) =
                    (*request, Run { address: payload.as_ptr() as usize, len: payload.len() });
                exchange.ranges.clear();
                exchange.ranges.extend(ranges.iter().copied());
                exchange.sent_early.clear();
            }
            (Transport::Rdma { .. }, None) => unreachable!("an RDMA session has an outlet"),
        }
        let exchange = exchange();
        let capacity = exchange.request.capacity.get().min(limits.reply_bytes);
        exchange.reply = Run { address: table.replies.body(slot), len: capacity as usize };
        exchange.arrived_ns = now_ns();
        self.received += 1;
        Ok(true)
    }

    #[inline(always)]
    fn dispatch(&mut self, handler: &mut dyn FnMut(Request)) {
        let berth = &self.table.berths[self.slot(self.dispatched)];
        self.dispatched += 1;
        // SAFETY: a request that has not been dispatched is the worker's.
        let exchange = unsafe { &mut *berth.exchange.get() };
        if exchange.request.op == OP_ECHO {
            return echo(exchange, self.table.outlet.is_some());
        }
        exchange.table = Some(self.table.clone());
        // Relaxed: whatever hands the request to another thread orders it.
        berth.state.store(HANDLING, Ordering::Relaxed);
        // SAFETY: the exchange is complete, and `send` looks at it only once it is answered.
        handler(unsafe { Request::new(berth) });
        // Relaxed: `send` acquires the answer. The first load spares a locked instruction.
        if berth.state.load(Ordering::Relaxed) == HANDLING {
            let _or_just_answered = berth.state.compare_exchange(HANDLING, KEPT, Ordering::Relaxed, Ordering::Relaxed);
        }
    }

    /// Sends the answers that are next in line, as far as there is room.
    #[inline(always)]
    fn send(&mut self) -> Result<bool> {
        let mut worked = false;
        // Acquire: pairs with the request's `finish`.
        while self.dispatched > 0 && self.table.berths[self.oldest].state.load(Ordering::Acquire) == ANSWERED {
            let (table, is_resumed) = (&*self.table, self.is_congested);
            // SAFETY: an answered exchange is the worker's.
            let exchange = unsafe { &*table.berths[self.oldest].exchange.get() };
            let response =
                || exchange.request.response(exchange.status, exchange.reply_len, now_ns() - exchange.arrived_ns);
            if !is_resumed {
                // Before the client can hear of the answer.
                let tally = &table.seat.tally;
                tally.requests.add(1);
                if exchange.status < 0 { tally.errors.add(1) } else { tally.reply_bytes.add(exchange.reply_len.into()) }
            }
            self.is_congested = match (&mut self.transport, &table.outlet) {
                (Transport::Stream { pipe, outgoing, .. }, _) => {
                    if !is_resumed {
                        let (response, address) = (response(), exchange.reply.address - HEADER_BYTES);
                        // SAFETY: a slot has room for a header before its body.
                        unsafe { (address as *mut Header).write(response) };
                        outgoing.push(Run { address, len: HEADER_BYTES + response.len.get() as usize });
                    }
                    // SAFETY: the slot is not used again until all of it has left.
                    worked |= unsafe { pipe.write(outgoing) }?;
                    !outgoing.is_empty()
                }
                (Transport::Rdma { posted, .. }, Some(outlet)) => {
                    match is_resumed {
                        true => worked |= outlet.reclaim()?,
                        // SAFETY: the request is answered. Its client sends the next when it sees that.
                        false => unsafe { post_receive(table, outlet, self.limits, self.oldest) }?,
                    }
                    let is_posted = outlet.post_answer(&table.replies, exchange, &response())?;
                    *posted += u64::from(is_posted);
                    !is_posted
                }
                (Transport::Rdma { .. }, None) => unreachable!("an RDMA session has an outlet"),
            };
            if self.is_congested {
                // A first failure counts as work, so that the worker tries again before it sleeps.
                return Ok(worked || !is_resumed);
            }
            self.retire_oldest();
            worked = true;
        }
        Ok(worked)
    }

    #[inline(always)]
    fn retire_oldest(&mut self) {
        (self.oldest, self.received, self.dispatched) = (self.slot(1), self.received - 1, self.dispatched - 1);
        // A client that makes one call at a time then touches one slot's memory.
        if self.received == 0
            && matches!(&self.transport, Transport::Stream { reader, .. } if reader.is_between_frames())
        {
            self.oldest = 0;
        }
    }

    /// What a sleeping worker must watch.
    pub(crate) fn descriptor(&self) -> (BorrowedFd<'_>, Interest) {
        match (&self.transport, &self.table.outlet) {
            (Transport::Stream { pipe, .. }, _) => (pipe.as_fd(), pipe.interest()),
            (_, outlet) => (outlet.as_ref().map_or(self.socket(), |outlet| outlet.queue_pair.as_fd()), Interest::IN),
        }
    }

    pub(super) fn socket(&self) -> BorrowedFd<'_> {
        match &self.transport {
            Transport::Stream { pipe, .. } => pipe.as_fd(),
            Transport::Rdma { socket, .. } => socket.as_fd(),
        }
    }

    pub(crate) fn arm(&self) {
        match &self.transport {
            Transport::Stream { pipe, .. } => pipe.arm(self.is_congested),
            Transport::Rdma { .. } => self.table.outlet.iter().for_each(|outlet| outlet.queue_pair.arm()),
        }
    }

    pub(crate) fn disarm(&self) {
        if let Transport::Stream { pipe, .. } = &self.transport {
            pipe.disarm();
        }
    }

    /// Silences the descriptor.
    pub(crate) fn clear(&self) {
        match &self.transport {
            Transport::Stream { pipe, .. } if !pipe.clear() => self.table.mark_gone(),
            _ => self.table.outlet.iter().for_each(|outlet| outlet.queue_pair.clear()),
        }
    }

    /// Tells the client at once that the connection has ended. Freeing its memory can wait.
    #[cold]
    pub(crate) fn end(&self, cause: &Error) {
        // A transfer fails too when its client breaks off, and the socket may show that only later.
        if !matches!(cause.kind(), ErrorKind::PeerGone | ErrorKind::Closed | ErrorKind::Rdma) {
            self.table.seat.tally.errors.add(1);
            tracing::warn!(connection = self.table.seat.connection, error = %cause, "an rpc connection was closed");
        }
        self.table.mark_gone();
        // It fails only if the client has closed first.
        let _ = rustix::net::shutdown(self.socket(), rustix::net::Shutdown::Both);
        self.table.outlet.iter().for_each(|outlet| outlet.queue_pair.fail());
    }
}

/// A stream sends the payload back from where it lies. The NIC may refill that before it has sent it.
#[inline(always)]
fn echo(exchange: &mut Exchange, must_copy: bool) {
    let len = exchange.payload.len.min(exchange.reply.len);
    (exchange.status, exchange.reply_len) = (0, len as u32);
    if must_copy {
        // SAFETY: both slots are the worker's, and hold that much.
        unsafe { (exchange.reply.address as *mut u8).copy_from_nonoverlapping(exchange.payload.address as _, len) };
    } else {
        exchange.reply.address = exchange.payload.address;
    }
}
