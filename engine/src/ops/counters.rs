//! A lane's counters, in shared memory that other processes of the same user can find and read.
//!
//! ```text
//! 0      8        16   24    32   40      48
//! +------+--------+----+-----+----+-------+--------------------------------------+
//! | SPLC | length | id | pid | gpu| core  | counts, levels and histograms (CounterPage) |
//! | v. 1 |        |    |     |    |       |                                      |
//! +------+--------+----+-----+----+-------+--------------------------------------+
//! ```
//! Every field is a 64-bit word. Later releases add words at the end, and raise the length.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use spinlane_ring::counter::Counter;
use spinlane_ring::fork::Fd;
use spinlane_ring::segment::{Access, Segment};

use super::Path;
use crate::error::{Error, Result};
use crate::memory::Device;

/// What `/proc/PID/fd` calls the memory.
pub(crate) const SEGMENT_NAME: &str = "spinlane-counters";
pub(crate) const MAGIC: u64 = u64::from_le_bytes(*b"SPLC\x01\0\0\0");
/// In place of a GPU or a core.
pub(crate) const NONE: u64 = u64::MAX;
/// Four for each power of two, up to 2^41 ns. The last also takes all that is longer.
pub(crate) const BUCKETS: usize = 160;

/// Reading the clock twice would add a tenth to a small message, so one in this many is timed. It
/// is prime, so that no loop of a few calls always has the same one timed.
const SAMPLE_PERIOD: u8 = 61;
const MIN_ALWAYS_TIMED_BYTES: usize = 16 << 10;

/// Chooses the small operations that are timed.
pub(crate) struct Sampler {
    until_sample: u8,
}

impl Sampler {
    /// A lane's first operations are slow, so the first sample is not among them.
    pub(crate) const NEW: Self = Self { until_sample: SAMPLE_PERIOD / 2 + 1 };

    /// For an operation that has just been found to be timed: how many its time stands for.
    pub(crate) fn take_weight(&mut self, len: usize) -> u8 {
        if self.until_sample == 0 {
            self.until_sample = SAMPLE_PERIOD;
        }
        if len >= MIN_ALWAYS_TIMED_BYTES { 1 } else { SAMPLE_PERIOD }
    }
}

#[repr(transparent)]
pub(crate) struct Buckets(pub(crate) [Counter; BUCKETS]);

impl Buckets {
    fn add(&self, ns: u64, weight: u64) {
        self.0[bucket_of(ns)].add(weight);
    }
}

fn bucket_of(ns: u64) -> usize {
    let shift = (ns | 4).ilog2() - 2;
    (4 * shift as usize + (ns >> shift) as usize).min(BUCKETS - 1)
}

/// The least time that is too long for a bucket.
pub(crate) fn bucket_end_ns(bucket: usize) -> u64 {
    let shift = (bucket / 4).saturating_sub(1);
    ((bucket - 4 * shift + 1) as u64) << shift
}

#[repr(C)]
pub(crate) struct PathCounters {
    pub(crate) operations: Counter,
    pub(crate) bytes: Counter,
}

/// An endpoint's levels.
#[repr(C)]
pub(crate) struct EndpointGauges {
    pub(crate) credit_bytes: Counter,
    pub(crate) quarantined_bytes: Counter,
    pub(crate) peers: Counter,
}

/// Written by the lane's core alone.
#[repr(C)]
pub(crate) struct CounterPage {
    /// Written last.
    pub(crate) magic: AtomicU64,
    len: Counter,
    pub(crate) lane: Counter,
    pub(crate) pid: Counter,
    pub(crate) gpu: Counter,
    pub(crate) core: Counter,
    pub(crate) parks: Counter,
    pub(crate) submitted: Counter,
    pub(crate) longest_poll_ns: Counter,
    /// Successes by their path's number. Those with no path are at 0.
    pub(crate) paths: [PathCounters; 32],
    /// Failures by their kind's number.
    pub(crate) errors: [Counter; 64],
    pub(crate) endpoints: [EndpointGauges; 256],
    pub(crate) polls: Buckets,
    pub(crate) latencies: [Buckets; 32],
}

#[inline]
fn index_of(path: Option<Path>) -> usize {
    path.map_or(0, |path| path as usize)
}

impl CounterPage {
    #[inline]
    pub(crate) fn of(&self, path: Option<Path>) -> &PathCounters {
        &self.paths[index_of(path)]
    }

    /// Counts a new operation, and says whether it is timed.
    #[inline]
    pub(crate) fn count_submission(&self, len: usize, sampler: &mut Sampler) -> bool {
        self.submitted.add(1);
        sampler.until_sample -= 1;
        sampler.until_sample == 0 || len >= MIN_ALWAYS_TIMED_BYTES
    }

    pub(crate) fn add_latency(&self, path: Option<Path>, ns: u64, weight: u8) {
        self.latencies[index_of(path)].add(ns, weight.into());
    }

    pub(crate) fn add_poll(&self, ns: u64) {
        self.polls.add(ns, 1);
        self.longest_poll_ns.set(self.longest_poll_ns.get().max(ns));
    }

    pub(crate) fn stats(&self) -> LaneStats {
        LaneStats {
            submitted: self.submitted.get(),
            succeeded: total(self.paths.iter().map(|path| &path.operations)),
            failed: total(&self.errors),
            bytes: total(self.paths.iter().map(|path| &path.bytes)),
            parks: self.parks.get(),
        }
    }
}

/// Another process may have written the counters, so their sum may be of any size.
pub(crate) fn total<'a>(counters: impl IntoIterator<Item = &'a Counter>) -> u64 {
    counters.into_iter().fold(0, |sum, counter| sum.saturating_add(counter.get()))
}

/// A lane's own page. A forked child does not have it, and must not look.
pub(crate) struct Counters {
    segment: Segment,
    _fd: Fd,
}

impl Counters {
    pub(crate) fn new(device: Device, core: Option<usize>) -> Result<Self> {
        static LANES: AtomicU64 = AtomicU64::new(0);
        let (segment, fd) = Segment::create(SEGMENT_NAME, size_of::<CounterPage>(), Access::Read)
            .and_then(|(segment, fd)| segment.populate().map(|_| (segment, fd)))
            .map_err(|cause| Error::system("make the lane's counters", cause))?;
        let counters = Self { segment, _fd: fd };
        counters.len.set(size_of::<CounterPage>() as u64);
        counters.lane.set(LANES.fetch_add(1, Ordering::Relaxed));
        counters.pid.set(std::process::id().into());
        counters.gpu.set(if let Device::Cuda(ordinal) = device { ordinal.into() } else { NONE });
        counters.core.set(core.map_or(NONE, |core| core as u64));
        // Release: a reader that sees the magic sees the rest of the header.
        counters.magic.store(MAGIC, Ordering::Release);
        Ok(counters)
    }
}

impl Deref for Counters {
    type Target = CounterPage;

    #[inline]
    fn deref(&self) -> &CounterPage {
        // SAFETY: the segment has the page's size, and a page is atomics alone.
        unsafe { &*self.segment.as_ptr().cast() }
    }
}

/// One endpoint's place in the page.
#[derive(Clone)]
pub(crate) struct Gauges(Arc<Counters>, u8);

impl Gauges {
    pub(crate) fn new(counters: &Arc<Counters>, endpoint_index: u8) -> Self {
        Self(counters.clone(), endpoint_index)
    }
}

impl Deref for Gauges {
    type Target = EndpointGauges;

    #[inline]
    fn deref(&self) -> &EndpointGauges {
        &self.0.endpoints[usize::from(self.1)]
    }
}

/// What a lane has done since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaneStats {
    /// Operations started.
    pub submitted: u64,
    /// Operations that completed well.
    pub succeeded: u64,
    /// Operations that completed with an error.
    pub failed: u64,
    /// The bytes of the messages that were sent or received whole.
    pub bytes: u64,
    /// How often the thread that drives the lane has prepared to sleep.
    pub parks: u64,
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn a_time_lies_in_its_bucket_which_is_a_quarter_wide_at_most() {
        for ns in (0..5000).chain((12..40).flat_map(|power| [(1 << power) - 1, 1 << power, 5 << (power - 2)])) {
            let bucket = bucket_of(ns);
            let start = bucket.checked_sub(1).map_or(0, bucket_end_ns);
            assert!((start..bucket_end_ns(bucket)).contains(&ns), "{ns}");
            assert!(bucket_end_ns(bucket) - start <= (start / 4).max(1), "{ns}");
        }
        assert_eq!(bucket_of(u64::MAX), BUCKETS - 1);
    }

    #[test]
    fn the_layout_is_that_of_version_1() {
        let offsets =
            [offset_of!(CounterPage, paths), offset_of!(CounterPage, errors), offset_of!(CounterPage, endpoints)];
        assert_eq!(offsets, [72, 584, 1096]);
        assert_eq!(
            [offset_of!(CounterPage, polls), offset_of!(CounterPage, latencies), size_of::<CounterPage>()],
            [7240, 8520, 49480]
        );
    }
}
