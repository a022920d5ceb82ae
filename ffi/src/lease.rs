//! Leases: blocks of a KV cache, under a key that both sides know.

use std::ffi::c_void;
use std::time::Duration;

use spinlane::{Offer, Operation};

use crate::argument::{Growable, array, unknown_value};
use crate::blocks::cache::{read_required, spl_kv_cache};
use crate::blocks::copy::{read_blocks, spl_blocks};
use crate::endpoint::{spl_endpoint, spl_peer, to_endpoint, to_peer};
use crate::event::{ResultOutput, complete_on, spl_event};
use crate::guard::{Failure, Opaque, Result};
use crate::lane::{spl_lane, spl_operation, start_on};
use crate::options::{read_options, spl_options};
use crate::status::spl_status;

/// No layer of the offer may be read until `spl_offer_layers` says so.
pub const SPL_LEASE_BY_LAYER: u32 = 1;
/// Retires the key when the offer ends. A later pull then fails at once with `SPL_ERROR_STALE`, rather
/// than wait for the key's next offer, and a later offer fails with `SPL_ERROR_KEY_IN_USE`. Since ABI 2.
// The first release's tests expect 2 to be refused.
pub const SPL_LEASE_ONCE: u32 = 4;

const MAX_GROUPS: usize = 256;

/// What an offer lets its readers pull.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_lease {
    /// `sizeof(spl_lease)`.
    pub size: usize,
    /// The cache that the blocks are in.
    pub cache: *const spl_kv_cache,
    /// The blocks of group 0, then those of group 1, and so on.
    pub block_ids: *const u32,
    /// How many that is in all.
    pub block_count: usize,
    /// How many of them each group has. Unless set, all are of group 0.
    pub group_lengths: *const usize,
    /// The length of `group_lengths`, at most 256.
    pub group_count: usize,
    /// How many peers must release it before it completes: 1 unless set.
    pub readers: u32,
    /// `SPL_LEASE_` constants.
    pub flags: u32,
}

// SAFETY: it starts with its size, and is integers and pointers with no padding.
unsafe impl Growable for spl_lease {
    const NAME: &str = "spl_lease";
}

/// Cuts `ids` into the groups' lists, and returns as many of those as there are.
fn split_groups<'a, 'b>(mut ids: &'a [u32], lengths: &[usize], lists: &'b mut [&'a [u32]]) -> Result<&'b [&'a [u32]]> {
    let lists = lists.get_mut(..lengths.len()).ok_or_else(|| {
        Failure::invalid(format_args!("`group_count` is {}, but the limit is {MAX_GROUPS}", lengths.len()))
    })?;
    let wrong_sum = || Failure::invalid("`group_lengths` do not add up to `block_count`");
    for (list, &len) in lists.iter_mut().zip(lengths) {
        *list = ids.split_off(..len).ok_or_else(wrong_sum)?;
    }
    if ids.is_empty() { Ok(lists) } else { Err(wrong_sum()) }
}

/// # Safety
/// The pointer keeps the header's conventions during `'a`.
#[inline]
unsafe fn read_key<'a>(key: *const c_void, key_len: usize) -> Result<&'a [u8]> {
    // SAFETY: the caller vouches for the pointer.
    unsafe { array(key.cast(), key_len, "key") }
}

/// Lets the endpoint's peers pull blocks, under a key of at most 192 bytes. This lane gathers them, so
/// it must be polled.
///
/// The offer completes when its readers have released it, with the bytes that they pulled as its `len`;
/// until then the blocks' ready layers must not change. Its timeout is the length of the lease. A
/// reader that dies counts as a release, and the offer then ends with `SPL_ERROR_PEER_GONE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_offer(
    lane: *mut spl_lane,
    token: u64,
    endpoint: spl_endpoint,
    key: *const c_void,
    key_len: usize,
    lease: *const spl_lease,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_on(lane, token, operation, |state, token| {
            let (lease, mut lists) = (read_required(lease, "lease")?, [&[][..]; MAX_GROUPS]);
            let (cache, ids) =
                (spl_kv_cache::get(lease.cache)?, array(lease.block_ids, lease.block_count, "block_ids")?);
            let offer = match array(lease.group_lengths, lease.group_count, "group_lengths")? {
                [] => Offer::new(cache, ids),
                lengths => Offer::by_group(cache, split_groups(ids, lengths, &mut lists)?),
            };
            if lease.flags & !(SPL_LEASE_BY_LAYER | SPL_LEASE_ONCE) != 0 {
                return Err(unknown_value("flags", lease.flags));
            }
            let offer = if lease.flags & SPL_LEASE_BY_LAYER != 0 { offer.layers_ready(0) } else { offer };
            let offer = offer.once(lease.flags & SPL_LEASE_ONCE != 0);
            let (key, offer) = (read_key(key, key_len)?, offer.readers(lease.readers.max(1)));
            Ok(state.lane.offer(token, to_endpoint(endpoint)?, key, &offer, &read_options(options)?)?)
        })
    }
}

/// Makes an offer's layers below `layers_ready` readable, `after` the kernels that write them. It fails
/// with `SPL_ERROR_STALE` if the offer has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_offer_layers(
    lane: *mut spl_lane,
    token: u64,
    offer: spl_operation,
    layers_ready: u32,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_on(lane, token, operation, |state, token| {
            Ok(state.lane.offer_layers(token, Operation::from_raw(offer), layers_ready, &read_options(options)?)?)
        })
    }
}

/// Copies blocks of the peer's offer into `cache`. The source ids of `blocks` are positions in the
/// offer's list for their group. It waits for the offer, and takes each layer as soon as it is ready.
///
/// It fails with `SPL_ERROR_STALE` if the offer has expired, with `SPL_ERROR_MISMATCH` if the caches
/// differ in fingerprint, dtype or shape, and with `SPL_ERROR_INVALID_ARGUMENT` if a position is past the
/// offer's end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_pull(
    lane: *mut spl_lane,
    token: u64,
    peer: spl_peer,
    key: *const c_void,
    key_len: usize,
    cache: *const spl_kv_cache,
    blocks: *const spl_blocks,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_on(lane, token, operation, |state, token| {
            let (key, cache, blocks) = (read_key(key, key_len)?, spl_kv_cache::get(cache)?, read_blocks(blocks)?);
            Ok(state.lane.pull(token, to_peer(peer)?, key, cache, &blocks, &read_options(options)?)?)
        })
    }
}

/// `spl_pull`, waiting for its completion. `result` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_pull_blocking(
    lane: *mut spl_lane,
    peer: spl_peer,
    key: *const c_void,
    key_len: usize,
    cache: *const spl_kv_cache,
    blocks: *const spl_blocks,
    options: *const spl_options,
    result: *mut spl_event,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        complete_on(lane, ResultOutput::Maybe(result), |state| {
            let (key, cache, blocks) = (read_key(key, key_len)?, spl_kv_cache::get(cache)?, read_blocks(blocks)?);
            Ok(state.lane.pull_blocking(to_peer(peer)?, key, cache, &blocks, &read_options(options)?)?)
        })
    }
}

/// Keeps the peer's offer from expiring for `duration_ns` from now, which may be `SPL_FOREVER`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_renew(
    lane: *mut spl_lane,
    token: u64,
    peer: spl_peer,
    key: *const c_void,
    key_len: usize,
    duration_ns: u64,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_on(lane, token, operation, |state, token| {
            let (key, duration) = (read_key(key, key_len)?, Duration::from_nanos(duration_ns));
            Ok(state.lane.renew(token, to_peer(peer)?, key, duration, &read_options(options)?)?)
        })
    }
}

/// `spl_renew`, waiting for its completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_renew_blocking(
    lane: *mut spl_lane,
    peer: spl_peer,
    key: *const c_void,
    key_len: usize,
    duration_ns: u64,
    options: *const spl_options,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            let (key, duration) = (read_key(key, key_len)?, Duration::from_nanos(duration_ns));
            Ok(state.lane.renew_blocking(to_peer(peer)?, key, duration, &read_options(options)?)?)
        })
    }
}

/// Tells the peer that this reader is done with an offer, whether or not it has read any of it. It
/// waits for the offer, and for the pulls under the same key that were made before.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_release_lease(
    lane: *mut spl_lane,
    token: u64,
    peer: spl_peer,
    key: *const c_void,
    key_len: usize,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_on(lane, token, operation, |state, token| {
            Ok(state.lane.release_lease(token, to_peer(peer)?, read_key(key, key_len)?, &read_options(options)?)?)
        })
    }
}

/// `spl_release_lease`, waiting for its completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_release_lease_blocking(
    lane: *mut spl_lane,
    peer: spl_peer,
    key: *const c_void,
    key_len: usize,
    options: *const spl_options,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            Ok(state.lane.release_lease_blocking(to_peer(peer)?, read_key(key, key_len)?, &read_options(options)?)?)
        })
    }
}
