//! A lane that is connected to its like in the other process, through the Rust API or the C API. Every operation has a
//! timeout, and settings are the defaults unless a case says otherwise.

use std::ffi::{CStr, CString};
use std::ops::Range;
use std::ptr::null;

use anyhow::{Result, anyhow};
use spinlane::{Completion, Endpoint, EndpointConfig, Event, Lane, LaneConfig, Options, Peer, Ticket};

use super::pair::Pair;
use super::payload::Payload;
use crate::c_api::header::{self, DEVICE_CPU};
use crate::c_api::{CApi, CLane, call_c};
use crate::harness::timed_options;

/// The calls that are timed through both APIs.
///
/// Each but `complete` starts an operation, and is unsafe for one reason: the bytes must lie within the payload, and be
/// left alone until the operation has completed or the lane is dropped. Every case makes its payloads before its lanes.
pub(crate) trait Api {
    unsafe fn send(&mut self, source: &mut Payload, bytes: Range<usize>) -> Result<()>;

    unsafe fn recv(&mut self, destination: &mut Payload, bytes: Range<usize>) -> Result<()>;

    /// Gives the ticket's bytes to `hand_over`.
    unsafe fn put(&mut self, source: &mut Payload, hand_over: impl FnOnce(&[u8])) -> Result<()>;

    unsafe fn get(&mut self, ticket: &[u8], destination: &mut Payload) -> Result<()>;

    /// Waits for the next operation to succeed.
    fn complete(&mut self) -> Result<()>;
}

pub(crate) struct Link {
    pub(crate) lane: Lane,
    pub(crate) peer: Peer,
    pub(crate) endpoint: Endpoint,
    pub(crate) options: Options,
}

impl Link {
    pub(crate) fn new(pair: &Pair<'_>, config: &LaneConfig) -> Result<Self> {
        Self::with_endpoint(pair, config, &EndpointConfig::new())
    }

    pub(super) fn with_endpoint(pair: &Pair<'_>, config: &LaneConfig, endpoint: &EndpointConfig) -> Result<Self> {
        let (mut lane, options) = (pair.engine.lane(config)?, timed_options());
        let endpoint = lane.open(endpoint)?;
        let address: String = pair.control_socket.swap(&lane.endpoint_info(endpoint)?.address)?;
        let peer = if pair.is_sender {
            lane.accept_blocking(endpoint, Some(crate::harness::TIMEOUT))?
        } else {
            lane.connect_blocking(endpoint, &address, &options)?
        };
        Ok(Self { lane, peer, endpoint, options })
    }

    /// Waits for the next operation to succeed, and takes what is wanted of its completion.
    #[inline(always)]
    pub(crate) fn complete_with<T>(&mut self, take: impl FnOnce(&mut Completion) -> T) -> Result<T> {
        complete_with(&mut self.lane, take)
    }
}

/// [`Link::complete_with`], for any lane.
#[inline(always)]
pub(crate) fn complete_with<T>(lane: &mut Lane, take: impl FnOnce(&mut Completion) -> T) -> Result<T> {
    match &mut lane.wait(None) {
        Ok(Some(Event::Completed(completion))) if completion.status.is_ok() => Ok(take(completion)),
        other => Err(unexpected(other)),
    }
}

#[cold]
fn unexpected(event: &spinlane::Result<Option<Event>>) -> anyhow::Error {
    match event {
        Ok(Some(Event::Completed(failed @ Completion { status: Err(reason), .. }))) => {
            failed.error().unwrap_or((*reason).into()).into()
        }
        Ok(Some(Event::PeerLeft { reason, .. })) => (*reason).into(),
        Ok(other) => anyhow!("the lane gave {other:?} instead of a completion"),
        Err(error) => error.clone().into(),
    }
}

impl Api for Link {
    #[inline(always)]
    unsafe fn send(&mut self, source: &mut Payload, bytes: Range<usize>) -> Result<()> {
        // SAFETY: the caller vouches for the bytes.
        self.lane.send(0, self.peer, unsafe { source.lend(bytes.start, bytes.len()) }, 0, &self.options)?;
        Ok(())
    }

    #[inline(always)]
    unsafe fn recv(&mut self, destination: &mut Payload, bytes: Range<usize>) -> Result<()> {
        // SAFETY: the caller vouches for the bytes.
        self.lane.recv(0, self.peer, unsafe { destination.lend(bytes.start, bytes.len()) }, &self.options)?;
        Ok(())
    }

    #[inline(always)]
    unsafe fn put(&mut self, source: &mut Payload, hand_over: impl FnOnce(&[u8])) -> Result<()> {
        // SAFETY: the caller vouches for the bytes.
        let (_, ticket) = self.lane.put(0, self.endpoint, unsafe { source.lend(0, source.len()) }, &self.options)?;
        hand_over(ticket.as_bytes());
        Ok(())
    }

    #[inline(always)]
    unsafe fn get(&mut self, ticket: &[u8], destination: &mut Payload) -> Result<()> {
        // SAFETY: the caller vouches for the bytes.
        let destination = unsafe { destination.lend(0, destination.len()) };
        self.lane.get(0, self.endpoint, &Ticket::from_bytes(ticket)?, destination, &self.options)?;
        Ok(())
    }

    #[inline(always)]
    fn complete(&mut self) -> Result<()> {
        self.complete_with(|_| ())
    }
}

/// It takes host memory alone.
pub(super) struct CLink {
    lane: CLane,
    peer: u64,
    endpoint: u64,
    ticket: header::Ticket,
}

impl CLink {
    pub(super) fn new(pair: &Pair<'_>, api: CApi, worker_core: Option<usize>) -> Result<Self> {
        let mut config = header::LaneConfig::default();
        if let Some(core) = worker_core {
            (config.driven_by, config.core) = (header::DRIVEN_BY_WORKER_ON_CORE, core as u32);
        }
        let lane = CLane::new(api, &config)?;
        let (mut endpoint, mut peer, mut info) = (0, 0, header::EndpointInfo::default());
        // SAFETY: the lane is live, and an address ends with a zero.
        unsafe {
            call_c!(api, spl_open(lane.handle, null(), &mut endpoint))?;
            call_c!(api, spl_endpoint_get_info(lane.handle, endpoint, &mut info))?;
            let address: CString = pair.control_socket.swap(CStr::from_ptr(info.address.as_ptr()))?;
            if pair.is_sender {
                call_c!(api, spl_accept_blocking(lane.handle, endpoint, lane.options.timeout_ns, &mut peer))?;
            } else {
                call_c!(api, spl_connect_blocking(lane.handle, endpoint, address.as_ptr(), &lane.options, &mut peer))?;
            }
        }
        Ok(Self { lane, peer, endpoint, ticket: header::Ticket { len: 0, bytes: [0; Ticket::MAX_BYTES] } })
    }
}

impl Api for CLink {
    #[inline(always)]
    unsafe fn send(&mut self, source: &mut Payload, bytes: Range<usize>) -> Result<()> {
        let (CLane { api, handle, options, .. }, data) = (&self.lane, source.host_ptr().wrapping_add(bytes.start));
        // SAFETY: the lane is live, and the caller vouches for the bytes.
        unsafe { call_c!(api, spl_send(*handle, 0, self.peer, data, bytes.len(), DEVICE_CPU, null(), options, None)) }
    }

    #[inline(always)]
    unsafe fn recv(&mut self, destination: &mut Payload, bytes: Range<usize>) -> Result<()> {
        let (CLane { api, handle, options, .. }, data) = (&self.lane, destination.host_ptr().wrapping_add(bytes.start));
        // SAFETY: as in `send`.
        unsafe { call_c!(api, spl_recv(*handle, 0, self.peer, data, bytes.len(), DEVICE_CPU, options, None)) }
    }

    #[inline(always)]
    unsafe fn put(&mut self, source: &mut Payload, hand_over: impl FnOnce(&[u8])) -> Result<()> {
        let (CLane { api, handle, options, .. }, ticket) = (&self.lane, &mut self.ticket);
        let (data, len) = (source.host_ptr(), source.len());
        // SAFETY: as in `send`.
        unsafe { call_c!(api, spl_put(*handle, 0, self.endpoint, data, len, DEVICE_CPU, options, ticket, None)) }?;
        hand_over(&ticket.bytes[..ticket.len]);
        Ok(())
    }

    #[inline(always)]
    unsafe fn get(&mut self, bytes: &[u8], destination: &mut Payload) -> Result<()> {
        let (CLane { api, handle, options, .. }, ticket) = (&self.lane, &mut self.ticket);
        let (data, len) = (destination.host_ptr(), destination.len());
        // SAFETY: as in `send`.
        unsafe {
            call_c!(api, spl_ticket_from_bytes(bytes.as_ptr(), bytes.len(), ticket))?;
            call_c!(api, spl_get(*handle, 0, self.endpoint, ticket, data, len, DEVICE_CPU, options, None))
        }
    }

    #[inline(always)]
    fn complete(&mut self) -> Result<()> {
        self.lane.complete()
    }
}
