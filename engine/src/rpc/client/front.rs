//! The caller's half of a client: it checks calls, plans them, and knows which slots are free.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::call::Place;
use super::stage::{Part, Passage, Plan, Range, Stage};
use super::{Call, Client, ClientConfig};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Span;
use crate::ops::Path;
use crate::rpc::Backend;
use crate::rpc::wire::{Header, Kind};
use crate::sys::cuda::Context;
use crate::sys::verbs::{Domain, Registration, Writer};

/// A shorter part is cheaper to copy beside its header than to send from where it lies.
const MIN_DIRECT_BYTES: usize = 4096;

/// An operation of the lane, as its slot in the lane's table and its generation.
pub(crate) type Occupant = (u16, u64);

/// How a call is made.
#[derive(Clone, Copy)]
pub(crate) struct Manner {
    pub(crate) is_blocking: bool,
    /// The path that the caller insists on.
    pub(crate) path: Option<Path>,
    /// A stream is to wait for it.
    pub(crate) is_ordered: bool,
}

pub(crate) struct Desk {
    pub(crate) stage: Arc<Stage>,
    /// The last call that each slot was given to.
    occupants: Box<[Option<Occupant>]>,
    /// The slot whose payload area the caller has been shown.
    shown: Option<u8>,
    /// By start and end. Over a stream there is nothing to register.
    regions: BTreeMap<(usize, usize), Option<Registration>>,
}

impl Desk {
    pub(crate) fn new(index: u8, config: &ClientConfig, gpu: Option<&'static Context>) -> Result<Self> {
        let stage = Arc::new(Stage::new(Client::new(index), config, gpu)?);
        Ok(Self {
            occupants: vec![None; stage.limits.inflight as usize].into(),
            stage,
            shown: None,
            regions: BTreeMap::new(),
        })
    }

    #[inline(always)]
    pub(crate) fn handle(&self) -> Client {
        self.stage.handle
    }

    pub(crate) fn occupants(&self) -> impl Iterator<Item = Occupant> {
        self.occupants.iter().flatten().copied()
    }

    /// The slot that the next call gets: the lowest, whose memory is likeliest to be in the cache.
    #[inline(always)]
    pub(crate) fn next_slot(&self, is_live: impl Fn(Occupant) -> bool) -> Result<u8> {
        let free = || self.occupants.iter().position(|occupant| !occupant.is_some_and(&is_live)).map(|slot| slot as u8);
        let count = self.occupants.len();
        self.shown
            .or_else(free)
            .ok_or_else(|| Error::limit(ErrorKind::Full, "the client's max_inflight", count + 1, count))
    }

    /// The payload area of `slot`, which came from `next_slot` and stays the next.
    #[inline]
    pub(crate) fn show(&mut self, slot: u8) -> &mut [u8] {
        self.shown = Some(slot);
        let (start, len) = (self.stage.requests.body(slot.into()), self.stage.limits.request_bytes as usize);
        // SAFETY: the area is mapped and initialised, the slot is free, and no peer can write it.
        unsafe { std::slice::from_raw_parts_mut(start as *mut u8, len) }
    }

    /// # Safety
    /// The memory stays mapped, and the server may write it, until it is unregistered or the desk drops.
    pub(crate) unsafe fn register(&mut self, memory: Span) -> Result<()> {
        if memory.on_gpu || memory.len == 0 {
            let text = "only host memory that is not empty can be registered; GPU ranges are staged";
            return Err(Error::fixed(ErrorKind::InvalidArgument, text));
        }
        let bounds = (memory.address, memory.address + memory.len);
        if !self.regions.contains_key(&bounds) {
            // SAFETY: the caller vouches for the memory.
            let register = |domain: &Domain| unsafe { domain.register(memory.address, memory.len, Writer::Peer) };
            self.regions.insert(bounds, self.stage.domain.as_deref().map(register).transpose()?);
        }
        Ok(())
    }

    pub(crate) fn unregister(&mut self, memory: Span, is_live: impl Fn(Occupant) -> bool) -> Result<()> {
        let (start, end) = (memory.address, memory.address + memory.len);
        let is_used = |(occupant, slot): (&Option<Occupant>, u8)| {
            // SAFETY: the slot has a call in flight, which only this thread could see retire.
            let ranges = || &unsafe { self.stage.plan(slot) }.ranges;
            occupant.is_some_and(&is_live) && ranges().iter().any(|range| (start..end).contains(&range.landing))
        };
        if self.occupants.iter().zip(0..).any(is_used) {
            return Err(Error::fixed(ErrorKind::NotReady, "a call in flight has a range in this memory"));
        }
        let unknown = || Error::fixed(ErrorKind::InvalidArgument, "this very memory is not registered with the client");
        self.regions.remove(&(start, end)).map(drop).ok_or_else(unknown)
    }

    /// Checks a call and writes its plan, and says whether it has GPU memory. Nothing else changes
    /// until [`commit`](Self::commit).
    ///
    /// # Safety
    /// `slot` has just come from `next_slot`.
    #[inline(always)]
    pub(crate) unsafe fn plan(&self, slot: u8, call: &Call<'_>, buffer: Span, manner: Manner) -> Result<bool> {
        call.check()?;
        // SAFETY: the caller vouches that the slot is free.
        let plan = unsafe { self.stage.free_plan(slot) };
        (plan.abandons, plan.is_detached) = (call.abandons, call.abandons && manner.is_blocking);
        plan.header = Header::new(Kind::Request, self.plan_parts(plan, call, buffer, manner)?);
        (plan.header.op, plan.header.generation) = (call.op.into(), call.generation.into());
        plan.header.capacity = self.plan_ranges(plan, slot, call, buffer, manner)?.into();
        plan.path = match self.stage.url.backend {
            Backend::Tcp => Path::RpcTcp,
            Backend::Rdma if plan.ranges.iter().any(Range::is_staged) => Path::RpcRdmaStaged,
            Backend::Rdma => Path::RpcRdma,
            Backend::SharedMemory => Path::HostSlot,
        };
        if manner.path.is_some_and(|path| path != plan.path) {
            let text = "the client's backend, or a range that is not registered, rules out the required path";
            return Err(Error::fixed(ErrorKind::PathUnavailable, text));
        }
        Ok(plan.parts.iter().any(|part| part.source.on_gpu) || plan.ranges.iter().any(|range| range.target.on_gpu))
    }

    /// Returns the request's length.
    #[inline(always)]
    fn plan_parts(&self, plan: &mut Plan, call: &Call<'_>, buffer: Span, manner: Manner) -> Result<u32> {
        let may_go_direct = self.stage.domain.is_none() && !plan.is_detached;
        let mut offset = 0usize;
        plan.parts.clear();
        for &place in &call.parts {
            if let Place::InPayloadArea { len } = place {
                if self.shown.is_none() && self.occupants.len() > 1 {
                    let text = "the payload area moves with each call; ask for it before each one that is in place";
                    return Err(Error::fixed(ErrorKind::InvalidArgument, text));
                }
                offset = offset.saturating_add(len);
                continue;
            }
            let source = locate(place, buffer)?;
            let passage = match place {
                Place::Borrowed(_) if !manner.is_blocking && source.on_gpu => {
                    let text = "a call that does not block cannot borrow GPU memory; use part_in or part_lent";
                    return Err(Error::fixed(ErrorKind::InvalidArgument, text));
                }
                Place::Borrowed(_) if !manner.is_blocking => Passage::CopiedAtOnce,
                _ if may_go_direct && !source.on_gpu && source.len >= MIN_DIRECT_BYTES => Passage::Direct,
                _ => Passage::Copied,
            };
            if source.len > 0 {
                plan.parts.push(Part { source, offset, passage });
            }
            offset = offset.saturating_add(source.len);
        }
        within(offset, self.stage.limits.request_bytes, self.stage.request_limit_name)
    }

    /// Returns the reply's capacity.
    #[inline(always)]
    fn plan_ranges(&self, plan: &mut Plan, slot: u8, call: &Call<'_>, buffer: Span, manner: Manner) -> Result<u32> {
        let Stage { limits, replies, domain, stages_replies, .. } = &*self.stage;
        let whole = [Place::InBuffer { start: 0, end: buffer.len.min(limits.reply_bytes as usize) }];
        let mut offset = 0usize;
        plan.ranges.clear();
        for &place in if call.ranges.is_empty() { &whole[..] } else { &call.ranges } {
            let target = locate(place, buffer)?;
            let straight = |remote_key| Range { target, landing: target.address, remote_key };
            let direct = match domain {
                _ if target.len == 0 => continue,
                _ if target.on_gpu && manner.is_ordered => {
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
            let landing = replies.body(slot.into()).wrapping_add(offset);
            plan.ranges.push(direct.unwrap_or(Range { target, landing, remote_key: replies.remote_key() }));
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
    /// The plan's call is still borrowed, and `occupant` is launched next.
    #[inline(always)]
    pub(crate) unsafe fn commit(&mut self, slot: u8, occupant: Occupant) {
        // SAFETY: the slot is free until the launch, and the caller vouches for the sources.
        unsafe {
            let parts = &self.stage.free_plan(slot).parts;
            for part in parts.iter().filter(|part| part.passage == Passage::CopiedAtOnce) {
                self.stage.copy_part(slot, part);
            }
        }
        (self.occupants[usize::from(slot)], self.shown) = (Some(occupant), None);
    }
}

impl Stage {
    /// Where a part belongs in its slot.
    #[inline(always)]
    pub(super) fn place_of(&self, slot: u8, part: &Part) -> Span {
        Span { address: self.requests.body(slot.into()) + part.offset, len: part.source.len, on_gpu: false }
    }

    /// # Safety
    /// The part is the slot's, its source is valid host memory, and nothing is sending the slot.
    #[inline(always)]
    pub(super) unsafe fn copy_part(&self, slot: u8, part: &Part) {
        let to = self.place_of(slot, part);
        // SAFETY: the plan has checked the length. A C caller's source may lie in this very area.
        unsafe { std::ptr::copy(part.source.address as *const u8, to.address as *mut u8, to.len) };
    }
}

#[inline(always)]
fn locate(place: Place, buffer: Span) -> Result<Span> {
    match place {
        Place::Borrowed(span) | Place::Lent(span) => Ok(span),
        Place::InBuffer { start, end } => end
            .checked_sub(start)
            .and_then(|len| buffer.part(start, len))
            .ok_or_else(|| Error::limit(ErrorKind::InvalidArgument, "the buffer's length", start.max(end), buffer.len)),
        Place::InPayloadArea { .. } => Ok(Span::default()),
    }
}

#[inline(always)]
fn within(len: usize, limit: u32, name: &'static str) -> Result<u32> {
    if len > limit as usize {
        Err(Error::limit(ErrorKind::TooLarge, name, len, limit as usize))
    } else {
        Ok(len as u32)
    }
}
