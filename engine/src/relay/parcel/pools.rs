//! An endpoint's two pools, and how much of them each link's parcels hold.

use spinlane_ring::credits::{Credit, GRANULE_BYTES};

use super::spares::Spares;
use crate::error::ErrorKind;
use crate::memory::{Pool, Span, ValidSpan};
use crate::ops::counters::Gauges;
use crate::relay::limits::{MIN_WINDOW_BYTES, PREFETCHED_WINDOW_BYTES, is_within_quota};
use crate::relay::link::PerPool;
use crate::relay::links::PerLink;

/// A part of a pool, which is nobody else's until it is given back.
pub(crate) struct PoolSlot {
    credit: Credit,
    pub(crate) window: ValidSpan,
}

impl PoolSlot {
    /// The window's length after rounding.
    #[inline]
    pub(crate) fn credit_bytes(&self) -> usize {
        self.credit.bytes() as usize
    }
}

/// What one link's parcels hold of one pool.
#[derive(Clone, Copy, Default)]
struct Holding {
    /// It counts against the quota. The reader of a ticket minds that itself.
    channel_bytes: usize,
    /// A reader may pull before it receives, so messages that it has not read must not keep blocks from it.
    lease_bytes: usize,
}

impl Holding {
    #[inline]
    fn bytes(self) -> usize {
        self.channel_bytes + self.lease_bytes
    }
}

/// The part of a link's holding that a parcel belongs to.
#[derive(Clone, Copy)]
pub(crate) struct Account {
    pub(crate) link: u16,
    pub(crate) on_gpu: bool,
    pub(crate) is_lease: bool,
}

pub(crate) struct Pools {
    host: Pool,
    device: Option<Pool>,
    quotas: PerPool,
    spares: Spares,
    /// The length of the last message that [`expect_another`](Self::expect_another) has heard of.
    last_message_bytes: usize,
    /// These four have a value for the host pool, and one for the device pool.
    holdings: PerLink<[Holding; 2]>,
    /// How many links hold anything.
    holders: [usize; 2],
    /// A send has starved, and the pool has not had room for a whole quota since.
    is_congested: [bool; 2],
    /// How often a reader has emptied a large window, or a stride of one. A send that waits for
    /// such a window has a chance while this rises.
    turnover: [u32; 2],
    pub(crate) gauges: Gauges,
}

impl Pools {
    pub(crate) fn new(host: Pool, device: Option<Pool>, quotas: PerPool, gauges: Gauges) -> Self {
        Self {
            host,
            device,
            quotas,
            spares: Spares::default(),
            last_message_bytes: 0,
            holdings: PerLink::default(),
            holders: [0; 2],
            is_congested: [false; 2],
            turnover: [0; 2],
            gauges,
        }
    }

    pub(crate) fn add_link(&mut self, link: u16) {
        self.holdings.reset(link);
    }

    #[inline]
    fn pool(&mut self, on_gpu: bool) -> Result<&mut Pool, ErrorKind> {
        if on_gpu { self.device.as_mut().ok_or(ErrorKind::PathUnavailable) } else { Ok(&mut self.host) }
    }

    /// The whole of a pool.
    #[inline]
    pub(crate) fn span(&mut self, on_gpu: bool) -> Result<Span, ErrorKind> {
        self.pool(on_gpu).map(|pool| pool.span)
    }

    /// None means that the pool has no room now.
    #[inline]
    pub(crate) fn take(&mut self, on_gpu: bool, len: usize) -> Result<Option<PoolSlot>, ErrorKind> {
        let bytes = (len as u64).max(1).div_ceil(GRANULE_BYTES).wrapping_mul(GRANULE_BYTES);
        let credit = match self.spares.take(on_gpu, bytes) {
            None => self.take_from_allocator(on_gpu, len)?,
            spare => spare,
        };
        let Some(credit) = credit else { return Ok(None) };
        let window = Span { address: self.span(on_gpu)?.address + credit.offset() as usize, len, on_gpu };
        self.gauges.credit_bytes.add(credit.bytes());
        // SAFETY: the credit keeps the range ours, and an endpoint keeps its pools until its last
        // operation has retired.
        #[expect(unsafe_code)]
        Ok(Some(PoolSlot { credit, window: unsafe { ValidSpan::new(window) } }))
    }

    #[inline(never)]
    fn take_from_allocator(&mut self, on_gpu: bool, len: usize) -> Result<Option<Credit>, ErrorKind> {
        self.free_spares();
        Ok(self.pool(on_gpu)?.credits.take(len as u64))
    }

    fn free_spares(&mut self) {
        while let Some(spare) = self.spares.take_any() {
            self.give_to_allocator(spare);
        }
    }

    #[inline]
    pub(crate) fn give_back(&mut self, slot: PoolSlot) {
        self.gauges.credit_bytes.sub(slot.credit.bytes());
        self.count_turnover(*slot.window);
        if let Some(unkept) = self.spares.keep(slot.window.on_gpu, slot.credit) {
            self.give_to_allocator(unkept);
        }
    }

    fn give_to_allocator(&mut self, (on_gpu, credit): (bool, Credit)) {
        if let Ok(pool) = self.pool(on_gpu) {
            pool.credits.give_back(credit);
        }
    }

    /// The CPU has filled a slot of the host pool. If messages of its size come one at a time, this chooses the
    /// next one's window, for [`prefetch`](Self::prefetch).
    #[inline]
    pub(crate) fn expect_another(&mut self, slot: &PoolSlot) {
        let bytes = slot.credit_bytes();
        let is_repeated = std::mem::replace(&mut self.last_message_bytes, bytes) == bytes;
        if is_repeated && PREFETCHED_WINDOW_BYTES.contains(&bytes) {
            self.choose_next_window(slot);
        }
    }

    /// The windows at the pool's two ends take turns, if they are a small part of it.
    fn choose_next_window(&mut self, slot: &PoolSlot) {
        let (bytes, capacity) = (slot.credit.bytes(), self.host.credits.capacity_bytes());
        let is_alone = self.host.credits.taken_bytes() - self.spares.bytes(false) == bytes;
        if is_alone
            && [0, capacity - bytes].contains(&slot.credit.offset())
            && 64 * bytes <= capacity
            && let Some(credit) = self.spares.take(false, bytes).or_else(|| self.take_other_end(&slot.credit))
        {
            let start = self.host.span.address + credit.offset() as usize;
            self.spares.set_next(credit, start..start + slot.window.len);
        }
    }

    /// As much again as the host pool's only credit, which is at one of its ends.
    #[cold]
    fn take_other_end(&mut self, only: &Credit) -> Option<Credit> {
        self.free_spares();
        let credits = &mut self.host.credits;
        // The allocator takes from the start of what is free.
        let middle =
            if only.offset() == 0 { Some(credits.take(credits.capacity_bytes() - 2 * only.bytes())?) } else { None };
        let other = credits.take(only.bytes());
        middle.into_iter().for_each(|middle| credits.give_back(middle));
        other
    }

    /// Takes a step at prefetching that window. It is for a pass in which no short operation has moved.
    #[inline]
    pub(crate) fn prefetch(&mut self) {
        self.spares.prefetch();
    }

    /// How much of a pool one peer may hold.
    #[inline]
    pub(crate) fn quota(&mut self, on_gpu: bool) -> usize {
        *self.quotas.of(on_gpu)
    }

    #[inline]
    fn holding(&self, account: Account) -> Holding {
        self.holdings[account.link][usize::from(account.on_gpu)]
    }

    /// Whether an account has no parcel, so that its next one waits for others alone.
    #[inline]
    pub(crate) fn is_unused(&self, account: Account) -> bool {
        account.is_lease || self.holding(account).channel_bytes == 0
    }

    /// Whether an account's quota allows it `len` more bytes.
    #[inline]
    pub(crate) fn admits(&mut self, account: Account, len: usize) -> bool {
        account.is_lease || is_within_quota(self.holding(account).channel_bytes, len, self.quota(account.on_gpu))
    }

    /// How much more an account may take, or None if no other link holds anything.
    ///
    /// Quotas alone would let a few stopped peers fill the pool. So the last eighth is given out in
    /// shares that shrink as more links hold a part, and some of it is left after hundreds of them.
    #[inline]
    pub(crate) fn room(&mut self, account: Account) -> Option<usize> {
        let held = self.holding(account).bytes();
        let others =
            Some(self.holders[usize::from(account.on_gpu)] - usize::from(held > 0)).filter(|&others| others > 0)?;
        let (free, reserve) = self.free_and_reserved_bytes(account.on_gpu);
        Some(free.saturating_sub(reserve).max(((free + held) / (2 * others)).saturating_sub(held)))
    }

    /// How much of a pool the next round of a link's pulls may take: an equal part beside its rivals, and never
    /// all that the link has left, so that a pull that comes later finds some too.
    ///
    /// Within one GPU each round costs two switches between the processes, so there a link has the whole pool
    /// unless it must keep to its quota.
    ///
    /// None means that a round of `len` bytes would get so little that it had better wait for the link's others to end.
    pub(crate) fn window_for_round(
        &mut self,
        account: Account,
        len: usize,
        rivals: usize,
        keeps_to_quota: bool,
    ) -> Option<usize> {
        let (quota, free) = (self.quota(account.on_gpu), self.free_bytes(account.on_gpu));
        let share =
            if account.on_gpu && !keeps_to_quota { self.span(true).map_or(quota, |pool| pool.len) } else { quota };
        let held = self.holding(account).lease_bytes;
        let left = share.saturating_sub(held).min(self.room(account).unwrap_or(free));
        let most = if rivals == 0 { left / 8 * 7 } else { (left / 2).min(share / 8 * 7 / (rivals.min(7) + 1)) };
        (held == 0 || most >= len.min(share / 32)).then_some(most / MIN_WINDOW_BYTES * MIN_WINDOW_BYTES)
    }

    /// Whether a link's rounds hold more of a pool than its quota.
    pub(crate) fn are_rounds_over_quota(&mut self, account: Account) -> bool {
        self.holding(account).lease_bytes > self.quota(account.on_gpu)
    }

    fn free_and_reserved_bytes(&mut self, on_gpu: bool) -> (usize, usize) {
        let spare_bytes = self.spares.bytes(on_gpu);
        let sizes =
            |pool: &mut Pool| (pool.span.len - (pool.credits.taken_bytes() - spare_bytes) as usize, pool.span.len / 8);
        self.pool(on_gpu).map_or((0, 0), sizes)
    }

    pub(crate) fn free_bytes(&mut self, on_gpu: bool) -> usize {
        self.free_and_reserved_bytes(on_gpu).0
    }

    #[inline]
    pub(crate) fn count_turnover(&mut self, window: Span) {
        if 2 * window.len >= self.quota(window.on_gpu) {
            let pool = usize::from(window.on_gpu);
            (self.turnover[pool], self.is_congested[pool]) = (self.turnover[pool].wrapping_add(1), false);
        }
    }

    pub(crate) fn turnover(&self, on_gpu: bool) -> u32 {
        self.turnover[usize::from(on_gpu)]
    }

    pub(crate) fn is_congested(&self, on_gpu: bool) -> bool {
        self.is_congested[usize::from(on_gpu)]
    }

    pub(crate) fn mark_congested(&mut self, on_gpu: bool) {
        self.is_congested[usize::from(on_gpu)] = true;
    }

    #[inline]
    pub(crate) fn charge(&mut self, account: Account, bytes: usize) {
        self.change_holding(account, |held| held + bytes);
    }

    /// Comes after the slot has been given back.
    #[inline]
    pub(crate) fn discharge(&mut self, account: Account, bytes: usize) {
        self.change_holding(account, |held| held - bytes);
        let pool = usize::from(account.on_gpu);
        if self.is_congested[pool] {
            let (free, reserve) = self.free_and_reserved_bytes(account.on_gpu);
            self.is_congested[pool] = self.holders[pool] > 0 && free < reserve + self.quota(account.on_gpu);
        }
    }

    #[inline]
    fn change_holding(&mut self, account: Account, change: impl FnOnce(usize) -> usize) {
        let pool = usize::from(account.on_gpu);
        let (holding, holders) = (&mut self.holdings[account.link][pool], &mut self.holders[pool]);
        *holders -= usize::from(holding.bytes() > 0);
        let held = if account.is_lease { &mut holding.lease_bytes } else { &mut holding.channel_bytes };
        *held = change(*held);
        *holders += usize::from(holding.bytes() > 0);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::memory::{Device, Locality};
    use crate::ops::Counters;

    const POOL_BYTES: usize = 128 << 10;

    fn pools() -> Pools {
        let (pool, _) = Pool::in_host(POOL_BYTES, 64, Locality { gpu: None, numa_node: None }, false).unwrap();
        let counters = Arc::new(Counters::new(Device::Cpu, None).unwrap());
        Pools::new(pool, None, PerPool::default(), Gauges::new(&counters, 0))
    }

    #[test]
    fn only_repeated_messages_of_a_small_part_of_the_pool_take_turns() {
        let last = POOL_BYTES as u64 - 1024;
        for (len, offsets) in [(256, [0; 5]), (1000, [0, 0, last, 0, last]), (POOL_BYTES / 64 + 1, [0; 5])] {
            let mut pools = pools();
            let send = |_| {
                let slot = pools.take(false, len).unwrap().unwrap();
                pools.expect_another(&slot);
                let offset = slot.credit.offset();
                pools.give_back(slot);
                offset
            };
            assert_eq!([(); 5].map(send), offsets, "{len} bytes");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

        #[test]
        fn spares_count_as_free_and_never_split_an_empty_pool(
            steps in vec((select(&[1024, 1024, 1024, 1024, 2048, 64, 9000][..]), 0..3usize, any::<usize>()), 0..60),
        ) {
            let (mut pools, mut taken) = (pools(), Vec::<PoolSlot>::new());
            for (len, kept, choice) in steps {
                let slot = pools.take(false, len).unwrap().unwrap();
                let range = |slot: &PoolSlot| slot.window.address..slot.window.address + slot.window.len;
                prop_assert!(taken.iter().map(range).all(|other| other.end <= range(&slot).start || range(&slot).end <= other.start));
                if taken.is_empty() && choice % 4 == 0 {
                    let rest = pools.take(false, POOL_BYTES - slot.credit_bytes()).unwrap();
                    pools.give_back(rest.expect("a pool's only credit leaves the rest of it in one piece"));
                }
                pools.expect_another(&slot);
                pools.prefetch();
                taken.push(slot);
                while taken.len() > kept {
                    pools.give_back(taken.swap_remove(choice % taken.len()));
                }
                let taken_bytes: usize = taken.iter().map(PoolSlot::credit_bytes).sum();
                prop_assert_eq!(pools.free_bytes(false), POOL_BYTES - taken_bytes);
            }
            taken.into_iter().for_each(|slot| pools.give_back(slot));
            prop_assert!(pools.take(false, POOL_BYTES).unwrap().is_some());
        }
    }
}
