//! How the CPU writes the destination of a copy.

/// A cache that takes less than this in one copy is likely to be read again from the CPU's own caches.
const MIN_STREAMED_COPY_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stores {
    Cached,
    /// Non-temporal, so that the destination is not read first and evicts nothing. It is `Cached` but on x86-64.
    Streaming,
}

impl Stores {
    /// For a copy that writes about so many bytes of a KV cache. A window counts for none, since another
    /// core reads it at once.
    pub(super) fn for_cache_bytes(cache_bytes: usize) -> Self {
        if cache_bytes >= MIN_STREAMED_COPY_BYTES { Self::Streaming } else { Self::Cached }
    }

    /// Copies a run. The same thread must call [`finish`](Self::finish) before the destination is used.
    ///
    /// # Safety
    /// Both ranges are host memory that may be read and written.
    #[inline(always)]
    pub(super) unsafe fn copy(self, [from, to, len]: [usize; 3]) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Streaming && len >= streaming::MIN_RUN_BYTES && from.abs_diff(to) >= len {
            // SAFETY: the caller vouches for the ranges, and they do not overlap.
            return unsafe { streaming::copy(from as *const u8, to as *mut u8, len) };
        }
        // SAFETY: the caller vouches for the ranges.
        unsafe { std::ptr::copy(from as *const u8, to as *mut u8, len) }
    }

    /// Orders this thread's copies before its next store, which a release alone does not do for streaming stores.
    #[inline(always)]
    pub(super) fn finish(self) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Streaming {
            // SAFETY: every x86-64 has SSE.
            unsafe { std::arch::x86_64::_mm_sfence() };
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod streaming {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_stream_si128};
    use std::ptr::copy_nonoverlapping;

    /// A shorter run may be mostly partial lines, which cannot be streamed.
    pub(super) const MIN_RUN_BYTES: usize = 1 << 10;
    const LINE_BYTES: usize = 64;
    /// The prefetcher follows one sequence in each page, so several pages are read side by side.
    /// Memory is then the limit, and wider vectors gain nothing.
    const PAGES_AT_ONCE: usize = 4;
    const PAGE_BYTES: usize = 4096;

    /// # Safety
    /// The ranges may be read and written, do not overlap, and are at least a line long.
    pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
        let mut done = to.addr().wrapping_neg() % LINE_BYTES;
        // SAFETY: every offset stays below `len`, and each line is aligned in the destination.
        unsafe {
            copy_nonoverlapping(from, to, done);
            while len - done >= PAGES_AT_ONCE * PAGE_BYTES {
                for line in (done..done + PAGE_BYTES).step_by(LINE_BYTES) {
                    for page in 0..PAGES_AT_ONCE {
                        copy_line(from.add(line + page * PAGE_BYTES), to.add(line + page * PAGE_BYTES));
                    }
                }
                done += PAGES_AT_ONCE * PAGE_BYTES;
            }
            while len - done >= LINE_BYTES {
                copy_line(from.add(done), to.add(done));
                done += LINE_BYTES;
            }
            copy_nonoverlapping(from.add(done), to.add(done), len - done);
        }
    }

    /// # Safety
    /// A line may be read and written there, and `to` is aligned to one.
    #[inline(always)]
    unsafe fn copy_line(from: *const u8, to: *mut u8) {
        // SAFETY: the caller vouches for the lines, and every x86-64 has SSE2.
        unsafe {
            let (from, to) = (from.cast::<__m128i>(), to.cast::<__m128i>());
            let (first, second) = (_mm_loadu_si128(from), _mm_loadu_si128(from.add(1)));
            let (third, fourth) = (_mm_loadu_si128(from.add(2)), _mm_loadu_si128(from.add(3)));
            _mm_stream_si128(to, first);
            _mm_stream_si128(to.add(1), second);
            _mm_stream_si128(to.add(2), third);
            _mm_stream_si128(to.add(3), fourth);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streaming_copies_exactly_its_run_at_any_alignment() {
        let source: Vec<u8> = (0..40_000u32).map(|index| (index % 251) as u8 + 1).collect();
        for len in [1023, 1024, 1100, 16_383, 16_384, 16_447, 32_768, 39_001] {
            for (from, to) in (0..64).map(|to| (to * 7 % 64, to)) {
                let (mut copied, mut expected) = (vec![0; len + 128], vec![0; len + 128]);
                expected[to..to + len].copy_from_slice(&source[from..from + len]);
                // SAFETY: both runs lie in their vectors.
                unsafe {
                    Stores::Streaming.copy([source.as_ptr() as usize + from, copied.as_mut_ptr() as usize + to, len])
                };
                Stores::Streaming.finish();
                assert!(copied == expected, "{len} bytes from {from} to {to}");
            }
        }
    }
}
