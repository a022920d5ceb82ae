//! Where a new parcel goes: into one of the pools, or nowhere, to be read where it lies.

use spinlane_ring::parcel::Placement;

use super::pools::{Account, PoolSlot, Pools};
use super::transfer::{CallerMemory, Transfer};
use crate::error::{Error, ErrorKind};
use crate::memory::Span;
use crate::ops::{Origin, Path, Subject};
use crate::relay::context::{LinkContext, Role};
use crate::relay::limits::{MAX_PINNED_BYTES, MAX_STARVATION_CHECKS, MIN_WINDOW_BYTES, STARVATION_NS};
use crate::relay::wire::link_segment::ReceiverNeeds;
use crate::relay::wire::parcel_table::space;
use crate::sys::now_ns;

/// Where a parcel lies.
pub(crate) struct Place {
    pub(crate) window: Span,
    /// None if the parcel is read where its source lies.
    pub(crate) slot: Option<PoolSlot>,
    /// The account that was charged for it, and the bytes.
    pub(crate) charge: Option<(Account, usize)>,
    /// How a reader finds the window.
    pub(crate) space: u64,
    pub(crate) offset: usize,
}

impl Place {
    /// In a slot that has been taken from a pool. It charges the account.
    #[inline]
    pub(crate) fn in_slot(pools: &mut Pools, slot: PoolSlot, account: Option<Account>) -> Result<Self, ErrorKind> {
        Self::in_pool(pools, *slot.window, account, slot.credit_bytes()).map(|place| Self { slot: Some(slot), ..place })
    }

    /// Where the caller has reserved it. It charges the account.
    #[inline]
    pub(crate) fn in_reservation(pools: &mut Pools, window: Span, account: Option<Account>) -> Result<Self, ErrorKind> {
        Self::in_pool(pools, window, account, window.len)
    }

    #[inline]
    fn in_pool(pools: &mut Pools, window: Span, account: Option<Account>, bytes: usize) -> Result<Self, ErrorKind> {
        let (space, offset) = (pool_space(window.on_gpu), window.address - pools.span(window.on_gpu)?.address);
        let charge = account.inspect(|&account| pools.charge(account, bytes)).map(|account| (account, bytes));
        Ok(Self { window, slot: None, charge, space, offset })
    }

    pub(crate) fn in_region(window: Span, id: u64, offset: usize) -> Self {
        Self { window, slot: None, charge: None, space: space::FIRST_REGION + id, offset }
    }

    /// What a descriptor says of it.
    #[inline]
    pub(crate) fn placement(&self) -> Placement {
        let (space, offset, window) = (self.space, self.offset as u64, self.window.len as u64);
        Placement { space, offset, window, route: self.path().code().into() }
    }

    #[inline]
    pub(crate) fn path(&self) -> Path {
        match (&self.slot, self.window.on_gpu) {
            (None, _) => Path::InPlace,
            (Some(_), true) => Path::DeviceSlot,
            (Some(_), false) => Path::HostSlot,
        }
    }
}

/// A parcel's wait for credit that others hold.
#[derive(Clone, Copy)]
pub(crate) struct CreditWait {
    /// When it next looks whether the pool's turnover is still this.
    check_at_ns: u64,
    turnover: u32,
    checks_left: u32,
}

/// The search for one parcel's place. Each step gives None if the parcel must wait for credit.
/// `short::send` takes the first step of `in_pool` and `at_origin` itself, and must keep to the same quotas.
pub(crate) struct Placer<'a, 'b> {
    pub(crate) cx: &'a mut LinkContext<'b>,
    pub(crate) pools: &'a mut Pools,
    pub(crate) op: u16,
    pub(crate) transfer: &'a Transfer,
    /// Whether a reader on another host could read the device pool.
    pub(crate) exports_device_pool: bool,
    pub(crate) wait: &'a mut Option<CreditWait>,
}

type Placed = Result<Option<Place>, ErrorKind>;

impl Placer<'_, '_> {
    #[inline]
    pub(crate) fn place(&mut self) -> Placed {
        let (len, on_gpu) = (self.transfer.len, self.transfer.memory.on_gpu());
        let (path, link) = (self.cx.op(self.op).path, self.link());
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
            (None, _) if on_gpu => self.gpu_tensor(),
            _ => self.in_pool(false, true),
        }
    }

    #[inline]
    fn link(&mut self) -> Option<u16> {
        self.cx.op(self.op).link
    }

    fn gpu_tensor(&mut self) -> Placed {
        let (len, link, host_pool_bytes) = (self.transfer.len, self.link(), self.pools.span(false)?.len);
        let links = &*self.cx.links;
        let suits = |link: u16, len| links[link].min_device_slot_bytes.is_some_and(|min_bytes| len >= min_bytes);
        let (suits_device_slot, is_for_other_gpu) = match link {
            Some(link) => (suits(link, len), suits(link, 1)),
            None if len > host_pool_bytes => return self.in_pool(true, true),
            // A put's reader is unknown, and may be a later peer that has no GPU. Only a large one risks that.
            None => {
                (len > MAX_PINNED_BYTES && self.exports_device_pool && links.live().all(|link| suits(link, len)), false)
            }
        };
        if suits_device_slot && let Ok(device_pool) = self.pools.span(true) {
            // A message that streams cannot be borrowed, so one that could be whole in either pool does not.
            let may_stream = is_for_other_gpu && len > device_pool.len.max(self.pools.quota(false));
            if let Ok(Some(place)) = self.in_pool(true, may_stream) {
                return Ok(Some(place));
            }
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
        let account = self.account(on_gpu)?;
        if account.is_some_and(|account| !self.pools.admits(account, len)) {
            return Ok(None);
        }
        let room = account.filter(|_| !is_ordered).and_then(|account| self.pools.room(account));
        let mut slot = if room.is_none_or(|room| len <= room) { self.pools.take(on_gpu, len)? } else { None };
        if let (None, Some(account), true) = (&slot, account, may_stream && !is_ordered) {
            slot = self.take_from_full_pool(account, len, room)?;
        }
        slot.map(|slot| Place::in_slot(self.pools, slot, account)).transpose()
    }

    /// The place of a lease's round, which never waits for a larger window: the pull's next round gets a new one.
    pub(crate) fn in_what_is_free(&mut self, window_bytes: usize) -> Placed {
        let on_gpu = self.cx.op(self.op).path == Some(Path::DeviceSlot);
        let account = self.account(on_gpu)?;
        let slot = self.take_at_most(on_gpu, window_bytes, self.transfer.len)?;
        slot.map(|slot| Place::in_slot(self.pools, slot, account)).transpose()
    }

    /// Others hold so much that a window of `len` bytes is over the account's `room`, or cannot be had.
    /// They may never give it back, so a link that holds nothing streams through whatever there is.
    #[cold]
    fn take_from_full_pool(
        &mut self,
        account: Account,
        len: usize,
        room: Option<usize>,
    ) -> Result<Option<PoolSlot>, ErrorKind> {
        let could_be_whole = !account.is_lease && len == self.transfer.len;
        let needs =
            if could_be_whole { self.cx.links[account.link].rings.their_needs() } else { ReceiverNeeds::Nothing };
        if needs == ReceiverNeeds::WholeMessages {
            return self.pools.take(account.on_gpu, len);
        }
        // A peer announces its needs with its first receive, and wakes this lane then.
        if !self.pools.is_unused(account) || (needs == ReceiverNeeds::Unknown && len > MIN_WINDOW_BYTES) {
            return Ok(None);
        }
        // A window never grows, so one that is much smaller is the last resort.
        let is_nearly_enough = room.is_some_and(|room| (len / 2..len).contains(&room));
        if !is_nearly_enough && !self.is_starving(account.on_gpu) {
            return Ok(None);
        }
        let room = room.unwrap_or_else(|| self.pools.free_bytes(account.on_gpu));
        self.take_at_most(account.on_gpu, room, len)
    }

    /// A window for `len` bytes, of about `room` at most. The free bytes may lie in several pieces.
    fn take_at_most(&mut self, on_gpu: bool, room: usize, len: usize) -> Result<Option<PoolSlot>, ErrorKind> {
        let mut units = (room / MIN_WINDOW_BYTES).min(len.div_ceil(MIN_WINDOW_BYTES)).max(1);
        loop {
            match self.pools.take(on_gpu, len.min(units * MIN_WINDOW_BYTES))? {
                None if units > 1 => units /= 2,
                slot => return Ok(slot),
            }
        }
    }

    /// Whether the parcel has waited in vain for a large window to be given back, or for too long.
    fn is_starving(&mut self, on_gpu: bool) -> bool {
        if self.pools.is_congested(on_gpu) {
            return true;
        }
        let (now_ns, turnover) = (now_ns(), self.pools.turnover(on_gpu));
        let renewed = |checks_left| CreditWait { check_at_ns: now_ns + STARVATION_NS, turnover, checks_left };
        let wait = self.wait.get_or_insert(renewed(MAX_STARVATION_CHECKS));
        if now_ns >= wait.check_at_ns {
            if wait.turnover == turnover {
                self.pools.mark_congested(on_gpu);
            }
            if wait.turnover == turnover || wait.checks_left == 0 {
                return true;
            }
            *wait = renewed(wait.checks_left - 1);
        }
        self.cx.links.wake_by(wait.check_at_ns);
        false
    }

    /// The place of a buffer that the caller has published.
    #[inline]
    fn at_origin(&mut self, window: Span) -> Placed {
        let Subject::Origin(origin) = self.cx.lane.ops.arguments(self.op).subject else {
            return Err(ErrorKind::PathUnavailable);
        };
        match origin {
            Origin::Registered if self.link().is_some_and(|link| self.cx.links[link].transport.shm().is_some()) => {
                let text = "a peer on this host cannot read memory that is only registered; send it, or use a shareable buffer";
                Err(self.cx.lane.ops.explain(self.op, Error::fixed(ErrorKind::PathUnavailable, text)))
            }
            Origin::Registered => Ok(Some(registered(window))),
            Origin::Region { id, offset } => Ok(Some(Place::in_region(window, id, offset))),
            Origin::Pool => {
                let account = self.account(window.on_gpu)?;
                if account.is_some_and(|account| !self.pools.admits(account, window.len)) {
                    return Ok(None);
                }
                Place::in_reservation(self.pools, window, account).map(Some)
            }
        }
    }

    /// None for a put, whose reader is unknown.
    #[inline]
    fn account(&mut self, on_gpu: bool) -> Result<Option<Account>, ErrorKind> {
        let Some(link) = self.link() else { return Ok(None) };
        if on_gpu && !self.cx.links[link].reads_device_pool {
            let text = "the peer cannot read this endpoint's device pool";
            return Err(self.cx.lane.ops.explain(self.op, Error::fixed(ErrorKind::PathUnavailable, text)));
        }
        Ok(Some(Account { link, on_gpu, is_lease: self.cx.op(self.op).role == Role::Serve }))
    }
}

#[inline]
fn pool_space(on_gpu: bool) -> u64 {
    if on_gpu { space::DEVICE_POOL } else { space::HOST_POOL }
}

/// The place of bytes that are registered with NIXL. They are in no region that a peer could map.
fn registered(window: Span) -> Place {
    Place { window, slot: None, charge: None, space: space::FIRST_REGION, offset: 0 }
}
