//! ofl's tickets and regions, over a lane that has one client.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use spinlane::rpc::{Call, Client, ClientConfig, MAX_RANGES};
use spinlane::{Buffer, Completion, Device, Engine, ErrorKind, Event, Lane, LaneConfig, Options};

use crate::config::spin_for;
use crate::failure::{EBROKEN, EBUSY, ETIMEDOUT, Failure, Result};

/// How long a wait spins. A drafter answers within this, and waking from sleep takes tens of microseconds.
const SPIN: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ofl_seg {
    region: u32,
    reserved: u32,
    offset: u64,
    len: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ofl_result {
    pub(crate) status: i32,
    resp_len: u32,
    req_id: u64,
    generation: u64,
    elapsed_ns: i64,
    server_ns: i64,
}

/// What `ofl_client_call` and `ofl_client_submit` are given.
pub(crate) struct Submission {
    pub(crate) op: u16,
    pub(crate) generation: u64,
    pub(crate) payload: *const u8,
    pub(crate) len: u32,
    pub(crate) segs: *const ofl_seg,
    pub(crate) nseg: u32,
}

/// A request that has not been waited for.
#[derive(Clone, Copy)]
struct Ticket {
    id: u64,
    submitted: Instant,
    payload_area: usize,
    state: TicketState,
}

#[derive(Clone, Copy)]
enum TicketState {
    InFlight,
    Answered(ofl_result),
    /// The connection broke first.
    Broken,
}

pub(crate) struct TicketClient {
    pub(crate) lane: Lane,
    pub(crate) client: Client,
    connect_timeout: Duration,
    /// The start and length of each registered region. Its id is its index.
    regions: Vec<(usize, usize)>,
    /// The reverse, so that registering the same memory at every step costs nothing more.
    region_ids: HashMap<(usize, usize), u32>,
    /// A ticket lies at its id modulo the length, which is the number of calls that the server has granted.
    tickets: Vec<Option<Ticket>>,
    /// The next request's id, which is its ticket. The lane numbers its requests in the same way.
    next_id: u64,
    /// The first wait that a break fails hears its cause, and all later calls only that it is broken.
    has_reported_cause: bool,
}

/// # Safety
/// As for [`Buffer::from_raw`].
#[inline]
unsafe fn host_memory(address: usize, len: usize) -> Buffer {
    // SAFETY: the caller vouches for the memory.
    unsafe { Buffer::from_raw(address as *mut u8, len, Device::Cpu) }
}

impl TicketClient {
    pub(crate) fn connect(config: &ClientConfig, connect_timeout: Duration) -> Result<Self> {
        // Room for every call and a connect.
        let lane_config =
            LaneConfig::new().idle(spin_for(SPIN)).max_operations(spinlane::rpc::MAX_INFLIGHT + 1).max_offers(0);
        let mut lane = Engine::new()?.lane(&lane_config)?;
        let (client, regions, tickets) = (lane.rpc_open(config)?, Vec::new(), Vec::new());
        let mut connected = Self {
            lane,
            client,
            connect_timeout,
            regions,
            region_ids: HashMap::new(),
            tickets,
            next_id: 1,
            has_reported_cause: false,
        };
        connected.reconnect().map(|()| connected)
    }

    pub(crate) fn reconnect(&mut self) -> Result<()> {
        self.disconnect()?;
        self.tickets.clear();
        self.lane.rpc_connect_blocking(self.client, &Options::new().timeout(self.connect_timeout))?;
        self.tickets.resize(self.lane.rpc_info(self.client)?.granted_inflight.max(1), None);
        self.has_reported_cause = false;
        Ok(())
    }

    fn disconnect(&mut self) -> Result<()> {
        self.has_reported_cause = true;
        if !self.is_broken() {
            self.lane.rpc_disconnect(self.client)?;
        }
        self.poll()
    }

    #[inline]
    pub(crate) fn is_broken(&self) -> bool {
        !self.lane.rpc_info(self.client).is_ok_and(|info| info.is_connected())
    }

    #[inline]
    pub(crate) fn has_unsent_requests(&self) -> bool {
        self.lane.rpc_info(self.client).is_ok_and(|info| info.has_unsent_requests)
    }

    #[cold]
    fn broken(&mut self) -> Failure {
        match self.lane.rpc_last_error(self.client) {
            Ok(Some(cause)) if !std::mem::replace(&mut self.has_reported_cause, true) => cause.into(),
            Ok(Some(cause)) if cause.kind() != ErrorKind::Closed => {
                Failure::Text(EBROKEN, format!("the connection is broken: {cause}"))
            }
            _ => Failure::Fixed(EBROKEN, "the connection is broken; reconnect"),
        }
    }

    /// # Safety
    /// The memory stays valid, and the server may write it, until this client drops.
    pub(crate) unsafe fn register(&mut self, address: usize, len: usize) -> Result<u32> {
        if address == 0 || address.checked_add(len).is_none() {
            return Err(Failure::invalid("the region is null, or runs past the end of memory"));
        }
        // SAFETY: the caller vouches for the memory.
        unsafe { self.lane.rpc_register(self.client, &host_memory(address, len)) }?;
        Ok(*self.region_ids.entry((address, len)).or_insert_with(|| {
            self.regions.push((address, len));
            self.regions.len() as u32 - 1
        }))
    }

    #[inline]
    fn ticket_slot(&mut self, id: u64) -> Option<&mut Option<Ticket>> {
        let index = id.checked_rem(self.tickets.len() as u64)?;
        self.tickets.get_mut(index as usize)
    }

    /// The next request's payload area, and its capacity.
    #[inline]
    pub(crate) fn payload_area(&mut self) -> Result<(usize, usize)> {
        if self.is_broken() {
            return Err(Failure::Fixed(EBROKEN, "the connection is broken; reconnect"));
        }
        let capacity = self.lane.rpc_info(self.client)?.max_request_bytes;
        match self.ticket_slot(self.next_id).and_then(|place| *place) {
            // The next request must wait for this one, and may then have its area.
            Some(Ticket { payload_area, state: TicketState::InFlight, .. }) => Ok((payload_area, capacity)),
            _ => Ok((self.lane.rpc_payload(self.client)?.as_mut_ptr() as usize, capacity)),
        }
    }

    /// Returns the ticket. A payload that `is_lent` is sent from where it lies.
    ///
    /// # Safety
    /// The pointers are as the header asks, and a lent payload stays valid until its ticket has ended.
    #[inline]
    pub(crate) unsafe fn submit(&mut self, given: &Submission, is_lent: bool, submitted: Instant) -> Result<u64> {
        if self.is_broken() {
            return Err(self.broken());
        }
        if (given.payload.is_null() && given.len > 0) || (given.segs.is_null() && given.nseg > 0) {
            return Err(Failure::invalid("the payload or the ranges are null, but have a length"));
        }
        if given.nseg as usize > MAX_RANGES {
            return Err(Failure::invalid("a reply has at most 16 ranges"));
        }
        let (id, len, mut call) = (self.next_id, given.len as usize, Call::new(given.op));
        call.generation(given.generation);
        for index in 0..given.nseg as usize {
            // SAFETY: the caller vouches for the array, and `register` for each region.
            unsafe { call.reply_lent(&self.locate(given.segs.add(index).read_unaligned())?) };
        }
        if self.ticket_slot(id).is_some_and(|place| place.is_some()) {
            return Err(Failure::Fixed(EBUSY, "the next slot's ticket has not been waited for"));
        }
        let payload_area = self.lane.rpc_payload(self.client)?.as_mut_ptr() as usize;
        // SAFETY: the caller vouches for the payload.
        let (payload, nothing) = unsafe { (host_memory(given.payload as usize, len), host_memory(0, 0)) };
        match given.payload as usize {
            address if address == payload_area => call.part_in_place(len),
            // SAFETY: as above.
            _ if is_lent => unsafe { call.part_lent(&payload) },
            _ => call.part(&payload),
        };
        self.lane.rpc_call(id, self.client, &call, nothing, &Options::new()).map_err(|refused| refused.error)?;
        self.next_id += 1;
        self.ticket_slot(id)
            .map(|place| place.replace(Ticket { id, submitted, payload_area, state: TicketState::InFlight }));
        Ok(id)
    }

    #[inline]
    fn locate(&self, seg: ofl_seg) -> Result<Buffer> {
        let &(start, len) = self.regions.get(seg.region as usize).ok_or(Failure::invalid("a range names no region"))?;
        if seg.offset.checked_add(seg.len).is_none_or(|end| end > len as u64) {
            return Err(Failure::invalid("a range lies outside its region"));
        }
        // SAFETY: `register` vouched for the region.
        Ok(unsafe { host_memory(start + seg.offset as usize, seg.len as usize) })
    }

    /// Waits for a ticket until `timeout` after `start`, and breaks the connection if that passes.
    #[inline]
    pub(crate) fn wait(&mut self, id: u64, start: Instant, timeout: Duration) -> Result<ofl_result> {
        let mut left = timeout;
        loop {
            let Some(place) = self.ticket_slot(id).filter(|place| place.is_some_and(|ticket| ticket.id == id)) else {
                return Err(Failure::invalid("the ticket is unknown, or has been waited for already"));
            };
            match place.take_if(|ticket| !matches!(ticket.state, TicketState::InFlight)) {
                Some(Ticket { state: TicketState::Answered(result), .. }) => return Ok(result),
                Some(_) => return Err(self.broken()),
                None => {}
            }
            match self.lane.wait(Some(left))? {
                Some(Event::Completed(completion)) => left = timeout.saturating_sub(self.record(&completion) - start),
                Some(_) => {}
                None => return Err(self.expire(id)),
            }
        }
    }

    /// Breaks the connection for a ticket that is late.
    #[cold]
    pub(crate) fn expire(&mut self, id: u64) -> Failure {
        self.ticket_slot(id).map(Option::take);
        self.disconnect().err().unwrap_or(Failure::Fixed(ETIMEDOUT, "the time-out passed, which broke the connection"))
    }

    /// Takes in what has completed.
    pub(crate) fn poll(&mut self) -> Result<()> {
        while let Some(Event::Completed(completion)) = self.lane.poll()? {
            self.record(&completion);
        }
        Ok(())
    }

    /// Stores a completion in its ticket, and returns the time.
    #[inline]
    fn record(&mut self, completion: &Completion) -> Instant {
        let now = Instant::now();
        if let Some(Some(ticket)) = self.ticket_slot(completion.token) {
            ticket.state = completion.reply.map_or(TicketState::Broken, |reply| {
                TicketState::Answered(ofl_result {
                    status: reply.status,
                    resp_len: completion.len as u32,
                    req_id: ticket.id,
                    generation: completion.tag,
                    elapsed_ns: (now - ticket.submitted).as_nanos() as i64,
                    server_ns: reply.server_ns as i64,
                })
            });
        }
        now
    }
}
