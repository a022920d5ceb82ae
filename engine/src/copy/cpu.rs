//! Copies that the CPU makes.

use spinlane_ring::stores::Stores;

use super::runs::{Runs, list_runs};
use crate::kv::RangeCursor;
use crate::memory::ValidSpan;

/// Copies between two ranges of host memory that have the same length.
#[inline]
pub(crate) fn copy_span(to: ValidSpan, from: ValidSpan) {
    assert!(to.len == from.len && !to.on_gpu && !from.on_gpu);
    // SAFETY: both spans are valid host memory of this length.
    unsafe { std::ptr::copy(from.address as *const u8, to.address as *mut u8, from.len) };
}

/// As [`copy_span`], into or out of memory that a peer uses.
#[inline]
pub(crate) fn copy_between_cores(to: ValidSpan, from: ValidSpan, stores: Stores) {
    assert!(to.len == from.len && !to.on_gpu && !from.on_gpu);
    // SAFETY: both spans are valid host memory of this length.
    unsafe { stores.copy_between_cores(from.address as *const u8, to.address as *mut u8, from.len) };
}

/// Copies until a cursor ends or the budget is spent, and returns how many bytes that was.
///
/// # Safety
/// The cursors' ranges are host memory that may be read and written.
pub(crate) unsafe fn copy_by_cpu(
    from: &mut impl RangeCursor,
    to: &mut impl RangeCursor,
    mut budget_bytes: usize,
) -> usize {
    let (stores, mut runs, mut copied) = (Stores::for_bytes(to.cache_bytes()), Runs::new(), 0);
    while let bytes @ 1.. = list_runs(from, to, &mut budget_bytes, &mut runs) {
        // SAFETY: the caller vouches for the ranges.
        unsafe { stores.copy(&runs) };
        copied += bytes;
    }
    stores.finish();
    copied
}
