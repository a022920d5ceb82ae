//! What the two halves of a client share: its settings, its slots' memory, and each call's plan.

use std::cell::UnsafeCell;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use arrayvec::ArrayVec;
use zerocopy::FromZeros;

use super::{Client, ClientConfig, ClientInfo};
use crate::error::{Error, Result};
use crate::memory::Span;
use crate::ops::Path;
use crate::rpc::handshake::{ConnectionLimits, check_service};
use crate::rpc::slot_memory::SlotMemory;
use crate::rpc::url::Url;
use crate::rpc::wire::{HEADER_BYTES, Header, PREFIX_BYTES};
use crate::rpc::{Backend, MAX_PARTS, MAX_RANGES};
use crate::sys::cuda::Context;
use crate::sys::tcp;
use crate::sys::verbs::{Domain, MessageLimits, Writer};

/// How a part of a request gets to the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PartRoute {
    /// The caller's thread copies it into the slot as it submits.
    CopiedAtOnce,
    /// The lane or its GPU copies it into the slot when the call may start.
    Copied,
    /// The stream takes it from where it lies.
    Direct,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct PlannedPart {
    pub(super) source: Span,
    /// Where it starts in the request.
    pub(super) offset: usize,
    pub(super) route: PartRoute,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct PlannedRange {
    pub(super) target: Span,
    /// The address of the host memory that the backend writes: the target itself, or the slot's room for replies.
    pub(super) written_at: usize,
    pub(super) remote_key: u32,
}

impl PlannedRange {
    #[inline]
    pub(super) fn is_staged(&self) -> bool {
        self.written_at != self.target.address
    }
}

/// A checked call. No part or range in it is empty.
#[repr(align(128))]
pub(super) struct CallPlan {
    /// The request's header. The core adds the id to its own copy.
    pub(super) header: Header,
    pub(super) path: Path,
    /// A timeout abandons the call, and keeps the connection.
    pub(super) abandons: bool,
    /// The caller has its memory back as soon as the call is abandoned, so no stream or NIC may be given it.
    pub(super) is_detached: bool,
    /// It is a short call, whose request was sent before it started.
    pub(super) has_left: bool,
    pub(super) parts: ArrayVec<PlannedPart, MAX_PARTS>,
    pub(super) ranges: ArrayVec<PlannedRange, MAX_RANGES>,
}

pub(crate) struct ClientShared {
    pub(super) handle: Client,
    pub(super) url: Url,
    pub(super) service: String,
    pub(super) limits: ConnectionLimits,
    /// What an error calls `limits.request_bytes`.
    pub(super) request_limit_name: &'static str,
    pub(super) stages_replies: bool,
    pub(super) allowed_users: Vec<u32>,
    pub(super) requests: SlotMemory,
    /// Staged replies, and before each the place for an RDMA response's header.
    pub(super) replies: SlotMemory,
    pub(super) domain: Option<Arc<Domain>>,
    /// A plan is written by the caller's side while its slot is free, and only read otherwise.
    plans: Box<[UnsafeCell<CallPlan>]>,
    /// These three are written by the core alone.
    pub(super) granted_inflight: AtomicU32,
    pub(super) has_unsent_requests: AtomicBool,
    last_error: Mutex<Option<Error>>,
}

// SAFETY: the command and the notice that retires it carry a plan between the sides.
unsafe impl Sync for ClientShared {}

impl ClientShared {
    pub(super) fn new(handle: Client, config: &ClientConfig, gpu: Option<&'static Context>) -> Result<Self> {
        let mut url: Url = config.url.parse()?;
        check_service(&config.service)?;
        let mut limits = ConnectionLimits::new(
            url.request_bytes.unwrap_or(config.max_request_bytes),
            url.reply_bytes.unwrap_or(config.max_reply_bytes),
            config.max_inflight,
        )?;
        let domain = match url.backend {
            Backend::Rdma => {
                let local = local_address(&url)?;
                url.bind = Some(local);
                Some(Domain::open(&url.rdma, local)?)
            }
            _ => None,
        };
        let request_limit_name =
            limits.fit_requests_to(domain.as_deref().map_or(MessageLimits::NONE, Domain::message_limits));
        let memory = |prefix_bytes, body_bytes, writer| {
            SlotMemory::new(limits.inflight, prefix_bytes, body_bytes)?
                .registered(domain.as_deref(), writer)?
                .pinned(gpu)
        };
        let blank = |_| {
            let (header, parts, ranges) = (Header::new_zeroed(), ArrayVec::new(), ArrayVec::new());
            UnsafeCell::new(CallPlan {
                header,
                path: Path::HostSlot,
                abandons: false,
                is_detached: false,
                has_left: false,
                parts,
                ranges,
            })
        };
        Ok(Self {
            requests: memory(PREFIX_BYTES, limits.request_bytes, Writer::Nic)?,
            replies: memory(HEADER_BYTES, if config.stages_replies { limits.reply_bytes } else { 0 }, Writer::Peer)?,
            handle,
            url,
            service: config.service.clone(),
            limits,
            request_limit_name,
            stages_replies: config.stages_replies,
            allowed_users: config.allowed_users.clone(),
            domain,
            plans: (0..limits.inflight).map(blank).collect(),
            granted_inflight: AtomicU32::new(0),
            has_unsent_requests: AtomicBool::new(false),
            last_error: Mutex::new(None),
        })
    }

    /// # Safety
    /// The slot has a call in flight for as long as the reference is used.
    #[inline]
    pub(super) unsafe fn plan(&self, slot: u8) -> &CallPlan {
        // SAFETY: nobody writes the plan of a call in flight.
        unsafe { &*self.plans[usize::from(slot)].get() }
    }

    /// # Safety
    /// The slot is free for as long as the reference is used, and the caller holds no other.
    #[inline]
    #[expect(clippy::mut_from_ref, reason = "ownership follows the call, not the borrow")]
    pub(super) unsafe fn free_plan(&self, slot: u8) -> &mut CallPlan {
        // SAFETY: the core does not look at a free slot.
        unsafe { &mut *self.plans[usize::from(slot)].get() }
    }

    /// Where a part belongs in its slot.
    #[inline]
    pub(super) fn place_of(&self, slot: usize, part: &PlannedPart) -> Span {
        let (start, len) = (PREFIX_BYTES + part.offset, part.source.len);
        Span { address: self.requests.address(slot, start..start + len), len, on_gpu: false }
    }

    /// # Safety
    /// The part's source is valid host memory, and no other thread uses the slot.
    #[inline]
    pub(super) unsafe fn copy_part(&self, slot: usize, part: &PlannedPart) {
        let to = self.place_of(slot, part);
        // SAFETY: `place_of` has checked the bounds. A C caller's source may lie in this very slot.
        unsafe { std::ptr::copy(part.source.address as *const u8, to.address as *mut u8, to.len) };
    }

    pub(crate) fn last_error(&self) -> Option<Error> {
        self.last_error.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(super) fn set_last_error(&self, error: Option<Error>) {
        *self.last_error.lock().unwrap_or_else(PoisonError::into_inner) = error;
    }

    #[inline]
    pub(crate) fn info(&self) -> ClientInfo {
        // Relaxed: they publish nothing else.
        ClientInfo {
            backend: self.url.backend,
            max_request_bytes: self.limits.request_bytes as usize,
            max_reply_bytes: self.limits.reply_bytes as usize,
            max_inflight: self.limits.inflight as usize,
            granted_inflight: self.granted_inflight.load(Ordering::Relaxed) as usize,
            has_unsent_requests: self.has_unsent_requests.load(Ordering::Relaxed),
        }
    }
}

/// The address that selects the RDMA device.
fn local_address(url: &Url) -> Result<IpAddr> {
    if let Some(given) = url.bind {
        return Ok(given);
    }
    let route = url.host_port().resolve()?.into_iter().find_map(|remote| tcp::route_to(remote).ok());
    route.ok_or_else(|| Error::invalid(format!("there is no route to {url}; give the local address as ?bind=IP")))
}
