//! Where a new parcel goes: into one of the pools, or nowhere, to be read where it lies.

use super::pools::{PoolSlot, Pools};
use super::transfer::{CallerMemory, Transfer};
use crate::error::ErrorKind;
use crate::memory::Span;
use crate::ops::{Origin, Path, Subject};
use crate::relay::context::{Context, Role};
use crate::relay::limits::MAX_PINNED_BYTES;
use crate::relay::wire::parcel_table::space;

/// Where a parcel lies.
pub(crate) struct Place {
    pub(crate) window: Span,
    /// None if the parcel is read where its source lies.
    pub(crate) slot: Option<PoolSlot>,
    /// What it counts against its link's quota.
    pub(crate) charged_bytes: usize,
    /// How a reader finds the window.
    pub(crate) space: u64,
    pub(crate) offset: usize,
}

impl Place {
    #[inline(always)]
    pub(crate) fn path(&self) -> Path {
        match (&self.slot, self.window.on_gpu) {
            (None, _) => Path::InPlace,
            (Some(_), true) => Path::DeviceSlot,
            (Some(_), false) => Path::HostSlot,
        }
    }
}

/// The search for one parcel's place. Each step gives None if the parcel must wait for credit.
pub(crate) struct Placer<'a, 'b> {
    pub(crate) cx: &'a mut Context<'b>,
    pub(crate) pools: &'a mut Pools,
    pub(crate) op: u16,
    pub(crate) transfer: &'a Transfer,
    /// Whether a reader on another host could read the device pool.
    pub(crate) exports_device_pool: bool,
}

type Placed = Result<Option<Place>, ErrorKind>;

impl Placer<'_, '_> {
    #[inline]
    pub(crate) fn place(&mut self) -> Placed {
        let (len, on_gpu) = (self.transfer.len, self.transfer.memory.on_gpu());
        let (path, link) = (self.cx.op(self.op).path, self.link());
        let host_pool_bytes = self.pools.span(false)?.len;
        match (path, self.transfer.memory) {
            (Some(Path::InPlace), CallerMemory::Buffer(buffer)) => self.at_origin(*buffer),
            (Some(Path::InPlace), CallerMemory::Blocks { .. }) => {
                Ok(Some(registered(Span { address: 0, len, on_gpu })))
            }
            (None, CallerMemory::Buffer(buffer))
                if link.is_some_and(|link| self.cx.links[link].transport.exposes(*buffer))
                    && !self.cx.is_ordered(self.op) =>
            {
                Ok(Some(registered(*buffer)))
            }
            (Some(Path::DeviceSlot), _) => self.in_pool(true, true),
            (None, _) if on_gpu && len > MAX_PINNED_BYTES.min(host_pool_bytes) => {
                self.large_gpu_tensor(host_pool_bytes)
            }
            _ => self.in_pool(false, true),
        }
    }

    #[inline(always)]
    fn link(&mut self) -> Option<u16> {
        self.cx.op(self.op).link
    }

    fn large_gpu_tensor(&mut self, host_pool_bytes: usize) -> Placed {
        let (len, link) = (self.transfer.len, self.link());
        if link.is_none() && len > host_pool_bytes {
            return self.in_pool(true, true);
        }
        // A put's reader is unknown, so every peer so far must be able to read a device slot.
        let links = &*self.cx.links;
        let is_readable =
            link.is_some() || (self.exports_device_pool && links.live().all(|link| links[link].reads_device_pool));
        if is_readable
            && len > MAX_PINNED_BYTES
            && let Ok(Some(place)) = self.in_pool(true, false)
        {
            return Ok(Some(place));
        }
        self.in_pool(false, true)
    }

    #[inline]
    fn in_pool(&mut self, on_gpu: bool, may_stream: bool) -> Placed {
        let (mut len, link, is_ordered) = (self.transfer.len, self.link(), self.cx.is_ordered(self.op));
        let pool = self.pools.span(on_gpu)?;
        if is_ordered && len > pool.len {
            return Err(ErrorKind::TooLarge);
        }
        if link.is_some() && may_stream && !is_ordered {
            len = len.min(self.pools.quota(on_gpu));
        }
        // A reader may pull before it receives, so messages that it has not read must not keep blocks from it.
        let charged_link = link.filter(|_| self.cx.op(self.op).role == Role::Send);
        if !self.admits(charged_link, on_gpu, len)? {
            return Ok(None);
        }
        let Some(slot) = self.pools.take(on_gpu, len)? else { return Ok(None) };
        let (window, charged_bytes) = (*slot.window, self.charge(charged_link, on_gpu, slot.credit_bytes()));
        let offset = window.address - pool.address;
        Ok(Some(Place { window, slot: Some(slot), charged_bytes, space: pool_space(on_gpu), offset }))
    }

    /// The place of a buffer that the caller has published.
    fn at_origin(&mut self, window: Span) -> Placed {
        let Subject::Origin(origin) = self.cx.lane.ops.arguments(self.op).subject else {
            return Err(ErrorKind::PathUnavailable);
        };
        let link = self.link();
        let (space, offset, charged_bytes) = match origin {
            Origin::Registered => return Ok(Some(registered(window))),
            Origin::Region { id, offset } => (space::FIRST_REGION + id, offset, 0),
            Origin::Pool if !self.admits(link, window.on_gpu, window.len)? => return Ok(None),
            Origin::Pool => {
                let offset = window.address - self.pools.span(window.on_gpu)?.address;
                (pool_space(window.on_gpu), offset, self.charge(link, window.on_gpu, window.len))
            }
        };
        Ok(Some(Place { window, slot: None, charged_bytes, space, offset }))
    }

    #[inline(always)]
    fn admits(&mut self, link: Option<u16>, on_gpu: bool, len: usize) -> Result<bool, ErrorKind> {
        let Some(link) = link else { return Ok(true) };
        if on_gpu && !self.cx.links[link].reads_device_pool {
            return Err(ErrorKind::PathUnavailable);
        }
        Ok(self.pools.admits(link, on_gpu, len))
    }

    /// Returns what has been charged.
    #[inline(always)]
    fn charge(&mut self, link: Option<u16>, on_gpu: bool, bytes: usize) -> usize {
        link.map_or(0, |link| {
            self.pools.charge(link, on_gpu, bytes);
            bytes
        })
    }
}

#[inline(always)]
fn pool_space(on_gpu: bool) -> u64 {
    if on_gpu { space::DEVICE_POOL } else { space::HOST_POOL }
}

/// The place of bytes that are registered with NIXL. They are in no region that a peer could map.
fn registered(window: Span) -> Place {
    Place { window, slot: None, charged_bytes: 0, space: space::FIRST_REGION, offset: 0 }
}
