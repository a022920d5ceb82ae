//! How the CPU writes the destination of a copy.

use crate::sync::{LINE_BYTES, prefetch, prefetch_for_write, prefetch_range_for_write};

const PREFETCHED_BYTES: usize = 512;
/// A destination that takes less than this in one copy is likely to be read again from the CPU's own caches.
const MIN_STREAMED_COPY_BYTES: usize = 4 << 20;
/// How far a copy between cores fetches ahead. A core has about this many bytes of misses in flight.
const LOOKAHEAD_BYTES: usize = 1 << 10;
/// Up to this length, fetching ahead beats `memcpy` on an EPYC too.
const ALWAYS_FETCHED_BYTES: usize = 4 << 10;

/// The kind of stores that a copy makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    /// The usual ones.
    Cached,
    /// Non-temporal, so that the destination is not read first and evicts nothing. Only x86-64 has them, and on
    /// AMD's processors only a copy between cores uses them.
    Streaming,
}

impl Stores {
    /// For a copy that writes about so many bytes, not counting those that another core reads at once.
    #[inline]
    pub fn for_bytes(bytes: usize) -> Self {
        if bytes >= MIN_STREAMED_COPY_BYTES { Self::Streaming } else { Self::Cached }
    }

    /// Copies runs, in any order. The same thread must call [`finish`](Self::finish) before a destination is used.
    ///
    /// # Safety
    /// The ranges are host memory that may be read and written.
    pub unsafe fn copy(self, mut runs: &[[usize; 3]]) {
        let is_parallel = gains_from_parallel_misses();
        while let &[[from, to, len], ref rest @ ..] = runs {
            #[cfg(target_arch = "x86_64")]
            if is_parallel && self == Self::Streaming && streaming::suits([from, to, len]) {
                // SAFETY: the caller vouches for the ranges.
                runs = &runs[unsafe { streaming::copy_first(runs) }..];
                continue;
            }
            if is_parallel && let Some(&[_, next_to, next_len]) = rest.first() {
                // Stores take their lines in order, so without this each run would wait for its first ones. The
                // CPU's own prefetcher takes over within a run.
                prefetch_range_for_write(next_to as *const u8, next_len.min(PREFETCHED_BYTES));
            }
            // SAFETY: the caller vouches for the ranges.
            unsafe { std::ptr::copy(from as *const u8, to as *mut u8, len) };
            runs = rest;
        }
    }

    /// Copies one run, to or from lines that another core has touched last, and [finishes](Self::finish).
    ///
    /// # Safety
    /// As for [`copy`](Self::copy). If the ranges overlap, the destination may get wrong bytes.
    #[inline]
    pub unsafe fn copy_between_cores(self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            match self {
                _ if len <= LOOKAHEAD_BYTES || !cfg!(target_arch = "x86_64") => std::ptr::copy(from, to, len),
                Self::Cached if len <= ALWAYS_FETCHED_BYTES || gains_from_parallel_misses() => {
                    copy_with_lookahead(from, to, len)
                }
                #[cfg(target_arch = "x86_64")]
                Self::Streaming if streaming::suits([from.addr(), to.addr(), len]) => {
                    streaming::copy(from, to, len, gains_from_parallel_misses());
                    self.finish();
                }
                _ => std::ptr::copy(from, to, len),
            }
        }
    }

    /// Orders this thread's copies before its next store, which a release alone does not do for streaming stores.
    pub fn finish(self) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Streaming {
            // SAFETY: every x86-64 has SSE.
            unsafe { std::arch::x86_64::_mm_sfence() };
        }
    }
}

/// Whether to use the loops that keep more misses in flight, which were tuned on Xeons. On an EPYC they take up to twice
/// as long as `memcpy`, or as streaming one page after another. Only AMD's processors have SSE4a.
#[inline]
fn gains_from_parallel_misses() -> bool {
    #[cfg(target_arch = "x86_64")]
    return !std::arch::is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// `memcpy` is tuned for lines that are near. For another core's, this keeps more misses in flight. It fetches nothing
/// past the ranges, since that would take lines from whoever uses them.
///
/// # Safety
/// The ranges may be read and written, and are longer than the lookahead.
#[inline(never)]
unsafe fn copy_with_lookahead(from: *const u8, to: *mut u8, len: usize) {
    let fetch = |offset| {
        prefetch(from.wrapping_add(offset));
        prefetch_for_write(to.wrapping_add(offset));
    };
    (0..LOOKAHEAD_BYTES / LINE_BYTES).for_each(|line| fetch(line * LINE_BYTES));
    let mut done = 0;
    // SAFETY: a line is shorter than the lookahead, so every offset stays below `len`.
    unsafe {
        while done < len - LOOKAHEAD_BYTES {
            fetch(done + LOOKAHEAD_BYTES);
            std::ptr::copy(from.add(done), to.add(done), LINE_BYTES);
            done += LINE_BYTES;
        }
        std::ptr::copy(from.add(done), to.add(done), len - done);
    }
}

#[cfg(target_arch = "x86_64")]
mod streaming {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_stream_si128};
    use std::ptr::copy_nonoverlapping;

    use super::LINE_BYTES;

    /// A shorter run may be mostly partial lines, which cannot be streamed.
    const MIN_RUN_BYTES: usize = 1 << 10;
    /// A Xeon's prefetcher follows one sequence in each page, so several pages may be read side by side.
    /// Memory is then the limit, and wider vectors gain nothing.
    const PAGES_AT_ONCE: usize = 4;
    const PAGE_BYTES: usize = 4096;

    pub(super) fn suits([from, to, len]: [usize; 3]) -> bool {
        len >= MIN_RUN_BYTES && from.abs_diff(to) >= len
    }

    /// Copies the first run, and the next ones too if they can be read beside it. Returns how many it has copied.
    ///
    /// # Safety
    /// The ranges may be read and written, and the first run [`suits`].
    pub(super) unsafe fn copy_first(runs: &[[usize; 3]]) -> usize {
        let [from, to, len] = runs[0];
        let is_whole_lines = |&run: &[usize; 3]| suits(run) && run[2] == len && (run[1] | len) % LINE_BYTES == 0;
        // SAFETY: the caller vouches for the ranges, and those that suit do not overlap.
        unsafe {
            match runs.first_chunk() {
                Some(alike) if len < PAGES_AT_ONCE * PAGE_BYTES && alike.iter().all(is_whole_lines) => {
                    copy_side_by_side(alike.map(|[from, to, _]| (from as *const u8, to as *mut u8)), len);
                    PAGES_AT_ONCE
                }
                _ => {
                    copy(from as *const u8, to as *mut u8, len, true);
                    1
                }
            }
        }
    }

    /// # Safety
    /// The ranges may be read and written, do not overlap, and are at least a line long.
    pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize, is_side_by_side: bool) {
        let mut done = to.addr().wrapping_neg() % LINE_BYTES;
        // SAFETY: every offset stays below `len`, and each line is aligned in the destination.
        unsafe {
            copy_nonoverlapping(from, to, done);
            while is_side_by_side && len - done >= PAGES_AT_ONCE * PAGE_BYTES {
                let page = |page| (from.add(done + page * PAGE_BYTES), to.add(done + page * PAGE_BYTES));
                copy_side_by_side(std::array::from_fn(page), PAGE_BYTES);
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
    /// Each pair of ranges may be read and written, and its destination is whole lines.
    #[inline]
    unsafe fn copy_side_by_side(pairs: [(*const u8, *mut u8); PAGES_AT_ONCE], len: usize) {
        for line in (0..len).step_by(LINE_BYTES) {
            for (from, to) in pairs {
                // SAFETY: the caller vouches for the ranges.
                unsafe { copy_line(from.add(line), to.add(line)) };
            }
        }
    }

    /// # Safety
    /// A line may be read and written there, and `to` is aligned to one.
    #[inline]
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

    /// Every way to copy runs, whichever of them this machine would choose.
    #[derive(Clone, Copy, Debug)]
    enum Way {
        Runs(Stores),
        BetweenCores(Stores),
        Lookahead,
        #[cfg(target_arch = "x86_64")]
        Streamed {
            is_side_by_side: bool,
        },
    }

    const WAYS: &[Way] = &[
        Way::Runs(Stores::Cached),
        Way::Runs(Stores::Streaming),
        Way::BetweenCores(Stores::Cached),
        Way::BetweenCores(Stores::Streaming),
        Way::Lookahead,
        #[cfg(target_arch = "x86_64")]
        Way::Streamed { is_side_by_side: true },
        #[cfg(target_arch = "x86_64")]
        Way::Streamed { is_side_by_side: false },
    ];

    impl Way {
        /// # Safety
        /// The runs may be read and written.
        unsafe fn copy(self, mut runs: &[[usize; 3]]) {
            while let Some(&[from, to, len]) = runs.first() {
                let (source, destination, mut count) = (from as *const u8, to as *mut u8, 1);
                // SAFETY: the caller vouches for the runs, and each loop gets only those that suit it.
                unsafe {
                    match self {
                        Self::Runs(stores) => {
                            stores.copy(runs);
                            count = runs.len();
                        }
                        Self::BetweenCores(stores) => stores.copy_between_cores(source, destination, len),
                        Self::Lookahead if len > LOOKAHEAD_BYTES => copy_with_lookahead(source, destination, len),
                        #[cfg(target_arch = "x86_64")]
                        Self::Streamed { is_side_by_side } if streaming::suits(runs[0]) => match is_side_by_side {
                            true => count = streaming::copy_first(runs),
                            false => streaming::copy(source, destination, len, false),
                        },
                        _ => std::ptr::copy(source, destination, len),
                    }
                }
                runs = &runs[count..];
            }
            Stores::Streaming.finish();
        }
    }

    #[test]
    fn every_way_copies_exactly_its_run_at_any_alignment() {
        let source: Vec<u8> = (0..40_000u32).map(|index| (index % 251) as u8 + 1).collect();
        for len in [0, 1023, 1024, 1025, 1088, 1100, 16_383, 16_384, 16_447, 32_768, 39_001] {
            for (way, from, to) in WAYS.iter().flat_map(|way| (0..64).map(move |to| (way, to * 7 % 64, to))) {
                let (mut copied, mut expected) = (vec![0; len + 128], vec![0; len + 128]);
                expected[to..to + len].copy_from_slice(&source[from..from + len]);
                // SAFETY: both runs lie in their vectors.
                unsafe { way.copy(&[[source.as_ptr() as usize + from, copied.as_mut_ptr() as usize + to, len]]) };
                assert!(copied == expected, "{way:?}: {len} bytes from {from} to {to}");
            }
        }
    }

    #[test]
    fn a_run_that_overlaps_itself_is_moved() {
        let ways = WAYS.iter().filter(|way| !matches!(way, Way::BetweenCores(_) | Way::Lookahead));
        for (way, (from, to)) in ways.flat_map(|way| [(0, 128), (4096, 0)].map(|ends| (way, ends))) {
            let mut moved: Vec<u8> = (0..40_000u32).map(|index| (index % 251) as u8).collect();
            let (mut expected, start) = (moved.clone(), moved.as_mut_ptr() as usize);
            expected.copy_within(from..from + 32_768, to);
            // SAFETY: both ranges lie in the vector.
            unsafe { way.copy(&[[start + from, start + to, 32_768]]) };
            assert!(moved == expected, "{way:?}: from {from} to {to}");
        }
    }

    #[test]
    fn runs_side_by_side_copy_exactly_their_bytes_whichever_of_them_differs() {
        let source: Vec<u8> = (0..20_000u32).map(|index| (index % 251) as u8 + 1).collect();
        let cases = (0..9).flat_map(|run| [(0, 1088), (0, 960), (16, 1024)].map(|odd| (run, odd)));
        for (way, (odd_run, (shift, odd_len))) in cases.flat_map(|case| WAYS.iter().map(move |way| (way, case))) {
            let (mut copied, mut expected) = (vec![0; 20_000], vec![0; 20_000]);
            let (first, destination) = (copied.as_ptr().align_offset(LINE_BYTES), copied.as_mut_ptr() as usize);
            let runs: Vec<_> = (0..9)
                .map(|run| {
                    let (shift, len) = if run == odd_run { (shift, odd_len) } else { (0, 1024) };
                    let (from, to) = (run * 1999, first + (8 - run) * 2048 + shift);
                    expected[to..][..len].copy_from_slice(&source[from..][..len]);
                    [source.as_ptr() as usize + from, destination + to, len]
                })
                .collect();
            // SAFETY: the runs lie in their vectors.
            unsafe { way.copy(&runs) };
            assert!(copied == expected, "{way:?}: run {odd_run} has {odd_len} bytes, {shift} past a line");
        }
    }
}
