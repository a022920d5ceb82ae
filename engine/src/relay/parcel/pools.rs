//! An endpoint's two pools, and how much of them each link's parcels hold.

use spinlane_ring::credits::Credit;

use crate::error::ErrorKind;
use crate::memory::{Pool, Span, ValidSpan};
use crate::ops::counters::Gauges;
use crate::relay::limits::is_within_quota;
use crate::relay::link::PerPool;
use crate::relay::links::PerLink;

/// A part of a pool, which is nobody else's until it is given back.
pub(crate) struct PoolSlot {
    credit: Credit,
    pub(crate) window: ValidSpan,
}

impl PoolSlot {
    /// The window's length after rounding.
    #[inline(always)]
    pub(crate) fn credit_bytes(&self) -> usize {
        self.credit.bytes() as usize
    }
}

pub(crate) struct Pools {
    host: Pool,
    device: Option<Pool>,
    quotas: PerPool,
    /// What a link's channel holds. The reader of a ticket minds the quota itself.
    charged: PerLink<PerPool>,
    pub(crate) gauges: Gauges,
}

impl Pools {
    pub(crate) fn new(host: Pool, device: Option<Pool>, quotas: PerPool, gauges: Gauges) -> Self {
        Self { host, device, quotas, charged: PerLink::default(), gauges }
    }

    pub(crate) fn add_link(&mut self, link: u16) {
        self.charged.reset(link);
    }

    #[inline(always)]
    fn pool(&mut self, on_gpu: bool) -> Result<&mut Pool, ErrorKind> {
        if on_gpu { self.device.as_mut().ok_or(ErrorKind::PathUnavailable) } else { Ok(&mut self.host) }
    }

    /// The whole of a pool.
    #[inline(always)]
    pub(crate) fn span(&mut self, on_gpu: bool) -> Result<Span, ErrorKind> {
        self.pool(on_gpu).map(|pool| pool.span)
    }

    /// None means that the pool has no room now.
    #[inline]
    pub(crate) fn take(&mut self, on_gpu: bool, len: usize) -> Result<Option<PoolSlot>, ErrorKind> {
        let pool = self.pool(on_gpu)?;
        let Some(credit) = pool.credits.take(len as u64) else { return Ok(None) };
        let window = Span { address: pool.span.address + credit.offset() as usize, len, on_gpu };
        self.gauges.credit_bytes.add(credit.bytes());
        // SAFETY: the credit keeps the range ours, and an endpoint keeps its pools until its last
        // operation has retired.
        #[expect(unsafe_code)]
        Ok(Some(PoolSlot { credit, window: unsafe { ValidSpan::new(window) } }))
    }

    #[inline]
    pub(crate) fn give_back(&mut self, slot: PoolSlot) {
        self.gauges.credit_bytes.sub(slot.credit.bytes());
        if let Ok(pool) = self.pool(slot.window.on_gpu) {
            pool.credits.give_back(slot.credit);
        }
    }

    /// How much of a pool one peer may hold.
    #[inline(always)]
    pub(crate) fn quota(&mut self, on_gpu: bool) -> usize {
        *self.quotas.of(on_gpu)
    }

    /// Whether a link's channel may hold `len` more bytes of a pool.
    #[inline(always)]
    pub(crate) fn admits(&mut self, link: u16, on_gpu: bool, len: usize) -> bool {
        is_within_quota(*self.charged[link].of(on_gpu), len, self.quota(on_gpu))
    }

    #[inline(always)]
    pub(crate) fn charge(&mut self, link: u16, on_gpu: bool, bytes: usize) {
        *self.charged[link].of(on_gpu) += bytes;
    }

    #[inline(always)]
    pub(crate) fn discharge(&mut self, link: u16, on_gpu: bool, bytes: usize) {
        *self.charged[link].of(on_gpu) -= bytes;
    }
}
