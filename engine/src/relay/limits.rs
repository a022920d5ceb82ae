//! The relay's limits and tuning, in one place.

use std::ops::RangeInclusive;

/// Endpoints are numbered in 8 bits.
pub(crate) const MAX_ENDPOINTS: usize = 256;
pub(crate) const MAX_PEERS: usize = 1 << 14;
/// Peers on this host claim under lower numbers than this, and those over NIXL under this plus their link's index.
pub(crate) const FIRST_NIXL_CLAIMANT: u16 = 0x8000;
pub(crate) const MIN_POOL_BYTES: usize = 4096;
pub(crate) const MAX_POOL_BYTES: usize = spinlane_ring::credits::MAX_CAPACITY_BYTES as usize;
/// Shareable allocations that one endpoint has lent from and that are still alive.
pub(crate) const MAX_REGIONS: usize = 4096;

/// An owner that has said nothing this long after a dial began is silent: it is stopped, or its host is cut off.
pub(crate) const SILENCE_NS: u64 = 700_000_000;

/// Frames in each direction of a channel.
pub(crate) const FRAMES: usize = 256;

/// How many frames ahead a sender prefetches, as does a reader that has fallen behind.
pub(crate) const PREFETCH_FRAMES: u64 = 6;

/// A parcel that streams gives its window back in this many strides.
pub(crate) const STRIDES: usize = 4;

/// The least that a parcel streams through when other links hold most of the pool.
pub(crate) const MIN_WINDOW_BYTES: usize = 1024;
/// How long a send waits for others' credit before it streams through what is left.
pub(crate) const STARVATION_NS: u64 = 500_000_000;
/// How often it waits that long again while large windows are being read.
pub(crate) const MAX_STARVATION_CHECKS: u32 = 20;

/// Up to this size a GPU tensor is quicker through pinned memory, or nearly so, whenever other
/// kernels run: a device-to-device copy waits for its process's time slice, about 2 ms.
/// That holds within one GPU. Between two, the processes share no time slices.
pub(crate) const MAX_PINNED_BYTES: usize = 64 << 20;

/// A longer window reaches its reader sooner through memory than through the CPU's caches.
pub(crate) const MAX_CACHED_WINDOW_BYTES: usize = 8 << 20;
/// Messages of these lengths that come one at a time take turns in two windows, and the one that is free is prefetched.
/// A shorter one has few lines to wait for. Two longer ones would crowd the core's cache.
pub(crate) const PREFETCHED_WINDOW_BYTES: RangeInclusive<usize> = 512..=64 << 10;

/// How much one source may copy in one pass, so that the others do not wait long.
pub(crate) const PASS_BYTES: usize = 256 << 10;
/// What any step counts against `PASS_BYTES`, which bounds a pass over tiny messages.
pub(crate) const STEP_COST_BYTES: usize = 4 << 10;
/// What queueing a GPU copy counts: it takes the CPU as long as copying this much.
pub(crate) const GPU_STEP_COST_BYTES: usize = 64 << 10;

/// How many returns one link may deliver in one pass.
pub(crate) const RETURNS_PER_PASS: usize = 64;

/// A put up to this size is copied before its ticket is returned. A larger one gains more from
/// the ticket travelling meanwhile.
pub(crate) const MAX_EAGER_PUT_BYTES: usize = 4 << 10;

/// How many of an endpoint's links may have short operations at once, since every pass visits them all.
pub(crate) const MAX_SHORT_LINKS: usize = 32;
/// How many messages one link's short receives take in one pass.
pub(crate) const MAX_SHORT_RECEIVES_PER_PASS: usize = PASS_BYTES / STEP_COST_BYTES;
/// The longest parcel that a short read takes. A longer one has several chunks, and the full path follows those.
pub(crate) const MAX_SHORT_READ_BYTES: usize = MIN_HOST_CHUNK_BYTES;
const MIN_HOST_CHUNK_BYTES: usize = 8 << 10;

/// How much of a pool one peer may hold. It is whole pages, so it divides into strides.
pub(crate) fn quota_bytes(pool_bytes: usize, percent: usize) -> usize {
    (pool_bytes * percent / 100 / MIN_POOL_BYTES).max(1) * MIN_POOL_BYTES
}

/// Whether a peer that holds `held` bytes may take `more`. One that holds nothing may exceed its
/// quota with a single message, which could otherwise never reach it.
#[inline]
pub(crate) fn is_within_quota(held: usize, more: usize, quota: usize) -> bool {
    held == 0 || held + more <= quota
}

/// How much of a message of `len` bytes the CPU writes before it lets the reader follow.
#[inline]
pub(crate) fn host_chunk_bytes(len: usize) -> usize {
    (len / 8).next_power_of_two().clamp(MIN_HOST_CHUNK_BYTES, 32 << 10)
}

/// The same for a copy across PCIe. Each chunk costs a few microseconds, and the last one cannot
/// overlap with the reader's, so the best size grows as the root of the length.
#[inline]
pub(crate) fn gpu_chunk_bytes(len: usize) -> usize {
    (len.isqrt() * 256).next_power_of_two().clamp(128 << 10, 4 << 20)
}
