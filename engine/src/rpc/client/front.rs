//! The caller's half of a client: it checks calls, plans them, and knows which slots are free.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::call::CallBytes;
use super::shared::{CallPlan, ClientShared, PartRoute, PlannedPart, PlannedRange};
use super::short::ShortCall;
use super::{Call, Client, ClientConfig};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Span;
use crate::ops::Path;
use crate::rpc::Backend;
use crate::rpc::pipe::MAX_SHORT_BYTES;
use crate::rpc::wire::{Header, MessageKind};
use crate::sys::cuda::Context;
use crate::sys::verbs::{Domain, Registration, Writer};

/// A shorter part is cheaper to copy beside its header than to send from where it lies.
const MIN_DIRECT_BYTES: usize = 4096;
const _: () = assert!(MIN_DIRECT_BYTES > MAX_SHORT_BYTES);

/// An operation, as its index in the lane's table and its generation. Each `is_live` says whether
/// such an operation has yet to retire.
pub(super) type OpId = (u16, u64);

/// How a call is made.
#[derive(Clone, Copy)]
pub(crate) struct CallMode {
    pub(crate) is_blocking: bool,
    /// The path that the caller insists on.
    pub(crate) path: Option<Path>,
    /// A CUDA stream is to wait for it.
    pub(crate) is_ordered: bool,
}

pub(crate) struct ClientFront {
    pub(crate) shared: Arc<ClientShared>,
    /// The last call that each slot was given to.
    last_calls: Box<[Option<OpId>]>,
    /// The slot whose payload area the caller has been shown.
    reserved_slot: Option<u8>,
    /// The registered memory, by its start and end. Over a stream there is nothing to register.
    regions: BTreeMap<(usize, usize), Option<Registration>>,
}

impl ClientFront {
    pub(crate) fn new(index: u8, config: &ClientConfig, gpu: Option<&'static Context>) -> Result<Self> {
        let shared = Arc::new(ClientShared::new(Client::new(index), config, gpu)?);
        Ok(Self {
            last_calls: vec![None; shared.limits.inflight as usize].into(),
            shared,
            reserved_slot: None,
            regions: BTreeMap::new(),
        })
    }

    #[inline]
    pub(crate) fn handle(&self) -> Client {
        self.shared.handle
    }

    pub(crate) fn last_calls(&self) -> impl Iterator<Item = OpId> {
        self.last_calls.iter().flatten().copied()
    }

    /// The slot that the next call gets: the lowest, whose memory is likeliest to be in the cache.
    #[inline]
    pub(crate) fn next_slot(&self, is_live: impl Fn(OpId) -> bool) -> Result<u8> {
        let count = self.last_calls.len();
        self.free_slot(is_live)
            .ok_or_else(|| Error::limit(ErrorKind::Full, "the client's max_inflight", count + 1, count))
    }

    #[inline]
    pub(crate) fn free_slot(&self, is_live: impl Fn(OpId) -> bool) -> Option<u8> {
        let free = || self.last_calls.iter().position(|call_id| !call_id.is_some_and(&is_live)).map(|slot| slot as u8);
        self.reserved_slot.or_else(free)
    }

    /// Whether the caller can know where the next call's payload area is.
    #[inline]
    fn is_payload_area_known(&self) -> bool {
        self.reserved_slot.is_some() || self.last_calls.len() == 1
    }

    /// The payload area of the next call, which keeps its slot from now on.
    #[inline]
    pub(crate) fn payload_area(&mut self, is_live: impl Fn(OpId) -> bool) -> Result<&mut [u8]> {
        let slot = *self.reserved_slot.insert(self.next_slot(is_live)?);
        let ClientShared { requests, limits, .. } = &*self.shared;
        // SAFETY: the slot is free, and no peer can write it.
        Ok(unsafe { requests.bytes_mut(slot.into(), requests.body(limits.request_bytes as usize)) })
    }

    /// # Safety
    /// The memory stays mapped, and the server may write it, until it is unregistered or the front drops.
    pub(crate) unsafe fn register(&mut self, memory: Span) -> Result<()> {
        if memory.on_gpu || memory.len == 0 {
            let text = "only host memory that is not empty can be registered; GPU ranges are staged";
            return Err(Error::fixed(ErrorKind::InvalidArgument, text));
        }
        let bounds = (memory.address, memory.address + memory.len);
        if !self.regions.contains_key(&bounds) {
            // SAFETY: the caller vouches for the memory.
            let register = |domain: &Domain| unsafe { domain.register(memory.address, memory.len, Writer::Peer) };
            self.regions.insert(bounds, self.shared.domain.as_deref().map(register).transpose()?);
        }
        Ok(())
    }

    pub(crate) fn unregister(&mut self, memory: Span, is_live: impl Fn(OpId) -> bool) -> Result<()> {
        let (start, end) = (memory.address, memory.address + memory.len);
        let is_used = |(call_id, slot): (&Option<OpId>, u8)| {
            // SAFETY: the slot has a call in flight, which only this thread could see retire.
            let ranges = || &unsafe { self.shared.plan(slot) }.ranges;
            call_id.is_some_and(&is_live) && ranges().iter().any(|range| (start..end).contains(&range.written_at))
        };
        if self.last_calls.iter().zip(0..).any(is_used) {
            return Err(Error::fixed(ErrorKind::NotReady, "a call in flight has a range in this memory"));
        }
        let unknown = || Error::fixed(ErrorKind::InvalidArgument, "this very memory is not registered with the client");
        self.regions.remove(&(start, end)).map(drop).ok_or_else(unknown)
    }

    /// Checks a call and writes its plan into the next slot. Returns that slot, and whether the call has GPU
    /// memory. Nothing else changes until [`commit`](Self::commit). [`ShortCall`] must refuse all that this does,
    /// and plan the rest alike.
    #[inline]
    pub(crate) fn plan(
        &mut self,
        call: &Call<'_>,
        buffer: Span,
        mode: CallMode,
        is_live: impl Fn(OpId) -> bool,
    ) -> Result<(u8, bool)> {
        let slot = self.next_slot(is_live)?;
        call.check()?;
        // SAFETY: the slot is free, and `&mut self` rules out a second reference.
        let plan = unsafe { self.shared.free_plan(slot) };
        (plan.abandons, plan.is_detached, plan.has_left) = (call.abandons, call.abandons && mode.is_blocking, false);
        plan.header = Header::new(MessageKind::Request, self.plan_parts(plan, call, buffer, mode)?);
        (plan.header.op, plan.header.generation) = (call.op.into(), call.generation.into());
        plan.header.capacity = self.plan_ranges(plan, slot, call, buffer, mode)?.into();
        plan.path = match self.shared.url.backend {
            Backend::Tcp => Path::RpcTcp,
            Backend::Rdma if plan.ranges.iter().any(PlannedRange::is_staged) => Path::RpcRdmaStaged,
            Backend::Rdma => Path::RpcRdma,
            Backend::SharedMemory => Path::HostSlot,
        };
        if mode.path.is_some_and(|path| path != plan.path) {
            let text = "the client's backend, or a range that is not registered, rules out the required path";
            return Err(Error::fixed(ErrorKind::PathUnavailable, text));
        }
        let has_gpu_part = plan.parts.iter().any(|part| part.source.on_gpu);
        Ok((slot, has_gpu_part || plan.ranges.iter().any(|range| range.target.on_gpu)))
    }

    /// Returns the request's length.
    #[inline]
    fn plan_parts(&self, plan: &mut CallPlan, call: &Call<'_>, buffer: Span, mode: CallMode) -> Result<u32> {
        let may_go_direct = self.shared.domain.is_none() && !plan.is_detached;
        let mut offset = 0usize;
        plan.parts.clear();
        for &place in &call.parts {
            if let CallBytes::InPayloadArea { len } = place {
                if !self.is_payload_area_known() {
                    let text = "the payload area moves with each call; ask for it before each one that is in place";
                    return Err(Error::fixed(ErrorKind::InvalidArgument, text));
                }
                offset = offset.saturating_add(len);
                continue;
            }
            let source = locate(place, buffer)?;
            let route = match place {
                CallBytes::Borrowed(_) if !mode.is_blocking && source.on_gpu => {
                    let text = "a call that does not block cannot borrow GPU memory; use part_in or part_lent";
                    return Err(Error::fixed(ErrorKind::InvalidArgument, text));
                }
                CallBytes::Borrowed(_) if !mode.is_blocking => PartRoute::CopiedAtOnce,
                _ if may_go_direct && !source.on_gpu && source.len >= MIN_DIRECT_BYTES => PartRoute::Direct,
                _ => PartRoute::Copied,
            };
            if source.len > 0 {
                plan.parts.push(PlannedPart { source, offset, route });
            }
            offset = offset.saturating_add(source.len);
        }
        within(offset, self.shared.limits.request_bytes, self.shared.request_limit_name)
    }

    /// Returns the reply's capacity.
    #[inline]
    fn plan_ranges(&self, plan: &mut CallPlan, slot: u8, call: &Call<'_>, buffer: Span, mode: CallMode) -> Result<u32> {
        let ClientShared { limits, replies, domain, stages_replies, .. } = &*self.shared;
        let whole = [CallBytes::InBuffer { start: 0, end: buffer.len.min(limits.reply_bytes as usize) }];
        let mut offset = 0usize;
        plan.ranges.clear();
        for &place in if call.ranges.is_empty() { &whole[..] } else { &call.ranges } {
            let target = locate(place, buffer)?;
            let straight = |remote_key| PlannedRange { target, written_at: target.address, remote_key };
            let direct = match domain {
                _ if target.len == 0 => continue,
                _ if target.on_gpu && mode.is_ordered => {
                    let text = "no stream can wait for a reply that has not come; wait for the completion instead";
                    return Err(Error::fixed(ErrorKind::NotReady, text));
                }
                _ if target.on_gpu => None,
                None => Some(straight(0)),
                Some(_) if plan.is_detached => None,
                Some(_) => self.remote_key(target).map(straight),
            };
            if direct.is_none() && !stages_replies {
                return Err(Error::fixed(
                    ErrorKind::PathUnavailable,
                    "a range must be staged, but the client stages none",
                ));
            }
            let written_at = replies.address(slot.into(), replies.body(0)).wrapping_add(offset);
            plan.ranges.push(direct.unwrap_or(PlannedRange { target, written_at, remote_key: replies.remote_key() }));
            offset = offset.saturating_add(target.len);
        }
        within(offset, limits.reply_bytes, "the client's max_reply_bytes")
    }

    /// The nearest region is nearly always the one, unless regions overlap.
    fn remote_key(&self, target: Span) -> Option<u32> {
        let mut earlier = self.regions.range(..=(target.address, usize::MAX)).rev();
        earlier.find(|((_, end), _)| target.address + target.len <= *end)?.1.as_ref().map(Registration::remote_key)
    }

    /// Gives the slot to the call that has just been planned, and copies what it only borrows.
    ///
    /// # Safety
    /// The plan's call is still borrowed, and `call_id` is launched next.
    #[inline]
    pub(crate) unsafe fn commit(&mut self, slot: u8, call_id: OpId) {
        // SAFETY: the slot is free until the launch, and the caller vouches for the sources.
        unsafe {
            let parts = &self.shared.free_plan(slot).parts;
            for part in parts.iter().filter(|part| part.route == PartRoute::CopiedAtOnce) {
                self.shared.copy_part(slot.into(), part);
            }
        }
        (self.last_calls[usize::from(slot)], self.reserved_slot) = (Some(call_id), None);
    }

    /// The call as a short one, if it is and a slot is free.
    #[inline(always)]
    pub(crate) fn as_short(&self, call: &Call<'_>, buffer: Span, is_live: impl Fn(OpId) -> bool) -> Option<ShortCall> {
        ShortCall::new(&self.shared, (self.free_slot(is_live)?, self.is_payload_area_known()), call, buffer)
    }

    /// Gives its slot to a short call whose request has left.
    ///
    /// # Safety
    /// The call is what [`as_short`](Self::as_short) gave last, and `call_id` is launched next.
    #[inline]
    pub(crate) unsafe fn commit_short(&mut self, call: &ShortCall, is_blocking: bool, call_id: OpId) {
        // SAFETY: the slot is free until the launch.
        call.write_plan(unsafe { self.shared.free_plan(call.slot) }, is_blocking);
        (self.last_calls[usize::from(call.slot)], self.reserved_slot) = (Some(call_id), None);
    }
}

#[inline]
fn locate(place: CallBytes, buffer: Span) -> Result<Span> {
    match (place.within(buffer), place) {
        (None, CallBytes::InBuffer { start, end }) => {
            Err(Error::limit(ErrorKind::InvalidArgument, "the buffer's length", start.max(end), buffer.len))
        }
        (span, _) => Ok(span.unwrap_or_default()),
    }
}

#[inline]
fn within(len: usize, limit: u32, name: &'static str) -> Result<u32> {
    if len > limit as usize {
        Err(Error::limit(ErrorKind::TooLarge, name, len, limit as usize))
    } else {
        Ok(len as u32)
    }
}
