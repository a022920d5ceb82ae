//! Transparent huge pages for shared memory, which most systems give none by themselves.

use spinlane_ring::segment::HUGE_PAGE_BYTES;

/// From `linux/mman.h`; not every C library has it yet.
const MADV_COLLAPSE: libc::c_int = 25;

/// Backs the range with huge pages if it can, and says whether it could.
///
/// # Safety
/// The range lies in a readable mapping of shared memory.
pub(super) unsafe fn collapse(start: *mut u8, len: usize) -> bool {
    if len < HUGE_PAGE_BYTES {
        return false;
    }
    for offset in (0..len).step_by(HUGE_PAGE_BYTES) {
        // SAFETY: the offset is inside the mapping, and the value is not used. The kernel needs a page to start from.
        unsafe { start.add(offset).read_volatile() };
    }
    // SAFETY: the advice changes none of the contents.
    unsafe { libc::madvise(start.cast(), len, MADV_COLLAPSE) == 0 }
}
