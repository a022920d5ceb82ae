//! How to make a lane, and how to run one operation.

use std::time::Duration;

use super::slots::SlotCounts;
use crate::error::{Error, ErrorKind, Result, check_range};
use crate::memory::{Device, TensorInfo};
use crate::ops::Path;
use crate::ops::limits::MAX_OPERATIONS;
use crate::sys::cuda::Stream;
use crate::sys::{NEVER, duration_ns};
use crate::threads::Idle;

const DEFAULT_OFFER_SLOTS: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub(super) enum DrivenBy {
    Caller,
    WorkerOnNextCore,
    Worker { core: Option<usize> },
}

/// How to make a lane.
#[derive(Clone, Debug)]
#[must_use]
pub struct LaneConfig {
    pub(super) driven_by: DrivenBy,
    pub(super) idle: Idle,
    pub(super) device: Device,
    pub(super) max_operations: usize,
    max_offers: Option<usize>,
    pub(super) copy_concurrency: usize,
    pub(super) copy_batch_pieces: usize,
    pub(super) copy_threads: usize,
}

impl Default for LaneConfig {
    fn default() -> Self {
        Self::new()
    }
}

impl LaneConfig {
    /// A lane for host memory that the caller drives: it has the lowest latency, and advances
    /// only inside calls.
    pub fn new() -> Self {
        Self {
            driven_by: DrivenBy::Caller,
            idle: Idle::default(),
            device: Device::Cpu,
            max_operations: 2048,
            max_offers: None,
            copy_concurrency: 32,
            copy_batch_pieces: 4096,
            copy_threads: 1,
        }
    }

    /// Has a pinned thread drive the lane, so that it advances while the caller does other work.
    /// Workers take the cores of the CPU mask that the engine was made under, from the last down.
    pub fn worker(self) -> Self {
        Self { driven_by: DrivenBy::WorkerOnNextCore, ..self }
    }

    /// Has a thread that is not pinned drive the lane. It suits processes that share a CPU mask,
    /// whose pinned workers would all take the same core.
    pub fn worker_unpinned(self) -> Self {
        Self { driven_by: DrivenBy::Worker { core: None }, ..self }
    }

    /// Has a thread that is pinned to this core drive the lane.
    pub fn worker_on(self, core: usize) -> Self {
        Self { driven_by: DrivenBy::Worker { core: Some(core) }, ..self }
    }

    /// What the lane's threads do while they wait.
    pub fn idle(self, idle: Idle) -> Self {
        Self { idle, ..self }
    }

    /// The GPU whose memory and streams the lane works with, besides host memory.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// How many operations, reservations and loans there may be at once: 2,048 unless set, and at
    /// most 32,768. Offers have [room of their own](Self::max_offers).
    pub fn max_operations(self, max_operations: usize) -> Self {
        Self { max_operations, ..self }
    }

    /// How many offers may be open at once, besides the `max_operations`. The two together are 32,768 at most.
    ///
    /// Unless set, there is room for 4,096, or for as many as that sum allows. If `max_operations` is more
    /// than that room, so many offers may be open, and those that have no room count as operations.
    pub fn max_offers(self, max_offers: usize) -> Self {
        Self { max_offers: Some(max_offers), ..self }
    }

    /// Sizes the pinned pool of descriptors: for this many scattered copies on the GPU at once (32
    /// unless set, at most 1,024), in batches of this many pieces (4,096 unless set, from 16 to
    /// 65,536). Further copies wait their turn, and larger ones are split.
    pub fn block_copies(self, concurrency: usize, batch_pieces: usize) -> Self {
        Self { copy_concurrency: concurrency, copy_batch_pieces: batch_pieces, ..self }
    }

    /// How many threads share each large copy of blocks within host memory, the lane's own among
    /// them: 1 unless set, and at most 64.
    pub fn copy_threads(self, copy_threads: usize) -> Self {
        Self { copy_threads, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        check_range("copy_threads", self.copy_threads, 1..=64)?;
        check_range("max_operations", self.max_operations, 1..=MAX_OPERATIONS)?;
        if let Some(max_offers) = self.max_offers.filter(|&count| count > MAX_OPERATIONS - self.max_operations) {
            return Err(Error::invalid(format!(
                "max_offers is {max_offers} and max_operations is {}, but together they must be at most {MAX_OPERATIONS}",
                self.max_operations
            )));
        }
        check_range("the concurrency of block copies", self.copy_concurrency, 1..=1024)?;
        check_range("the batch size of block copies", self.copy_batch_pieces, 16..=1 << 16)
    }

    /// For settings that have been checked.
    pub(super) fn slot_counts(&self) -> SlotCounts {
        let operations = self.max_operations;
        let offers = self.max_offers.unwrap_or(DEFAULT_OFFER_SLOTS.min(MAX_OPERATIONS - operations));
        // In the first release, every operation could be an offer.
        SlotCounts { operations, offers, max_offers: self.max_offers.unwrap_or(offers.max(operations)) }
    }
}

/// How to run one operation.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Options {
    pub(super) timeout_ns: u64,
    pub(super) after: Option<Stream>,
    pub(super) then: Option<Stream>,
    pub(super) path: Option<Path>,
    pub(super) is_background: bool,
    pub(super) releases_early: bool,
    pub(super) max_sms: Option<u32>,
    pub(super) offer_timeout_ns: Option<u64>,
    pub(super) readers: Option<u32>,
    pub(super) waits_for_listener: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl Options {
    /// No timeout, no streams, and any path.
    #[inline]
    pub const fn new() -> Self {
        Self {
            timeout_ns: NEVER,
            after: None,
            then: None,
            path: None,
            is_background: false,
            releases_early: false,
            max_sms: None,
            offer_timeout_ns: None,
            readers: None,
            waits_for_listener: true,
        }
    }

    /// Fails the operation with `TimedOut` if it has not completed in this time. With zero, it
    /// gets one chance.
    ///
    /// A read finishes if its message has wholly arrived. One that times out while the sender is
    /// still writing fails both sides, and the message is not delivered.
    #[inline]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout_ns: duration_ns(Some(timeout)), ..self }
    }

    /// For the bindings: [`timeout`](Self::timeout), where `u64::MAX` means never.
    #[doc(hidden)]
    #[inline]
    pub fn timeout_ns(self, timeout_ns: u64) -> Self {
        Self { timeout_ns, ..self }
    }

    /// Touches the buffer only after the work that is on this stream now.
    #[inline]
    pub fn after(self, stream: Stream) -> Self {
        Self { after: Some(stream), ..self }
    }

    /// Makes later work on this stream wait until the operation is done with its GPU buffer.
    ///
    /// The whole copy is queued before the call returns. If it cannot be, because a send lacks
    /// credit, a message has not wholly arrived or an earlier receive from that peer is in flight,
    /// the call is refused with `NotReady`. A blocking call needs no such option: it returns when
    /// the copy has finished.
    #[inline]
    pub fn then(self, stream: Stream) -> Self {
        Self { then: Some(stream), ..self }
    }

    /// Takes this path or fails with `PathUnavailable`. A reader that fails so leaves the message.
    #[inline]
    pub fn path(self, path: Path) -> Self {
        Self { path: Some(path), ..self }
    }

    /// Lets every other block copy or pull overtake this one, as an offload should.
    #[inline]
    pub fn background(self) -> Self {
        Self { is_background: true, ..self }
    }

    /// Has a put give its source back as soon as that is copied, in an
    /// [`Event::Released`](crate::Event::Released) that comes before the completion. If both
    /// happen at once, there is only the completion.
    #[inline]
    pub fn release_early(self) -> Self {
        Self { releases_early: true, ..self }
    }

    /// The most SMs that the kernels of a block copy, an offer or a pull may use. Unless set, that is what
    /// fills the link.
    #[inline]
    pub fn max_sms(self, max_sms: u32) -> Self {
        Self { max_sms: Some(max_sms), ..self }
    }

    /// Fails a pull, a renewal or a release with `TimedOut` if its key has no offer within this time. With
    /// zero, the offer must be there already. The [`timeout`](Self::timeout) then counts from when it is found.
    ///
    /// Connecting to [an address](crate::Lane::peer_at) does not count, unless nothing answers there for 0.7 s.
    #[inline]
    pub fn offer_timeout(self, timeout: Duration) -> Self {
        Self { offer_timeout_ns: Some(duration_ns(Some(timeout))), ..self }
    }

    /// Has a [release](crate::Lane::release_lease) say how many releases the offer gets in all, from all
    /// its readers. One peer may make several of them.
    #[inline]
    pub fn readers(self, readers: u32) -> Self {
        Self { readers: Some(readers), ..self }
    }

    /// Whether a [`connect`](crate::Lane::connect) tries again until something listens, as it does unless set.
    ///
    /// If not, it tries once, and fails with `Unreachable` as soon as it finds that nothing listens. If the
    /// other side is silent, it ends at its timeout, or with `Unreachable` when that one try is given up.
    #[inline]
    pub fn wait_for_listener(self, waits_for_listener: bool) -> Self {
        Self { waits_for_listener, ..self }
    }

    /// Whether a message's call can be [plain](super::plain).
    #[inline]
    pub(super) fn are_plain(&self) -> bool {
        self.after.is_none() && self.then.is_none() && self.path.is_none() && !self.releases_early
    }

    pub(super) fn check_max_sms(&self) -> Result<()> {
        if self.max_sms == Some(0) {
            return Err(Error::fixed(ErrorKind::InvalidArgument, "max_sms is 0, but a kernel needs an SM"));
        }
        Ok(())
    }
}

/// What travels with a channel's message. It converts from a bare tag.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Label {
    pub(super) tag: u64,
    pub(super) tensor: Option<TensorInfo>,
}

impl Label {
    /// A number for the receiver. It plays no part in matching.
    #[inline]
    pub fn new(tag: u64) -> Self {
        Self { tag, tensor: None }
    }

    /// The message's dtype and shape, which must agree with its length.
    #[inline]
    pub fn tensor(self, tensor: TensorInfo) -> Self {
        Self { tensor: Some(tensor), ..self }
    }
}

impl From<u64> for Label {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::new(tag)
    }
}
