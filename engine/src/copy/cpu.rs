//! Copies that the CPU makes.

use crate::kv::{RangeCursor, next_run};
use crate::memory::ValidSpan;

/// Copies between two ranges of host memory that have the same length.
#[inline(always)]
pub(crate) fn copy_span(to: ValidSpan, from: ValidSpan) {
    assert!(to.len == from.len && !to.on_gpu && !from.on_gpu);
    // SAFETY: both spans are valid host memory of this length.
    unsafe { std::ptr::copy(from.address as *const u8, to.address as *mut u8, from.len) };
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
    // A tiny piece takes as long as this many bytes.
    const MIN_COST_BYTES: usize = 256;
    let mut copied = 0;
    while let Some([from, to, len]) = next_run(from, to, budget_bytes) {
        // SAFETY: the caller vouches for the ranges.
        unsafe { std::ptr::copy(from as *const u8, to as *mut u8, len) };
        copied += len;
        budget_bytes = budget_bytes.saturating_sub(len.max(MIN_COST_BYTES));
    }
    copied
}
