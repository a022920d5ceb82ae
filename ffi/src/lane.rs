//! Lanes, and the calls that belong to no one service.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use spinlane::{Endpoint, Error, Idle, Lane, LaneConfig, Operation};

use crate::argument::{Growable, Output, StructOutput, set_if_given, unknown_value};
use crate::engine::spl_engine;
use crate::guard::{Failure, Opaque, Result};
use crate::holdings::Holdings;
use crate::memory::{spl_device, to_device};
use crate::status::spl_status;
use crate::tokens::{Purpose, Tokens};

/// A timeout that never passes.
pub const SPL_FOREVER: u64 = 0xffff_ffff_ffff_ffff;

/// The lane advances only inside calls, and has the lowest latency.
pub const SPL_DRIVEN_BY_CALLER: u32 = 0;
/// A pinned thread drives the lane while the caller does other work. Workers take the cores of the
/// CPU mask that the engine was made under, from the last down.
pub const SPL_DRIVEN_BY_WORKER: u32 = 1;
/// A thread that is pinned to the config's `core` drives the lane.
pub const SPL_DRIVEN_BY_WORKER_ON_CORE: u32 = 2;
/// A thread that is not pinned drives the lane. It suits processes that share a CPU mask.
pub const SPL_DRIVEN_BY_WORKER_UNPINNED: u32 = 3;

/// A waiting thread spins for the config's `spin_ns`, then sleeps until there is work.
pub const SPL_IDLE_SPIN_THEN_PARK: u32 = 0;
/// A waiting thread spins for ever: the lowest latency, for a core of its own.
pub const SPL_IDLE_SPIN: u32 = 1;

const DEFAULT_MAX_OPERATIONS: usize = 2048;
const DEFAULT_MAX_OFFERS: usize = 4096;
const DEFAULT_COPY_CONCURRENCY: usize = 32;
const DEFAULT_COPY_BATCH_PIECES: usize = 4096;

/// One thread's share of the engine: endpoints, a fixed table of operations, and one queue of events.
pub struct spl_lane;

impl Opaque for spl_lane {
    type Value = LaneState;
    const NAME: &str = "lane";
}

/// Names an operation in flight, for `spl_cancel`.
pub type spl_operation = u64;

/// How to make a lane.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_lane_config {
    /// `sizeof(spl_lane_config)`.
    pub size: usize,
    /// An `SPL_DRIVEN_BY_` constant.
    pub driven_by: u32,
    /// For `SPL_DRIVEN_BY_WORKER_ON_CORE`.
    pub core: u32,
    /// The GPU whose memory and streams the lane works with, besides host memory.
    pub device: spl_device,
    /// An `SPL_IDLE_` constant.
    pub idle: u32,
    /// For `SPL_IDLE_SPIN_THEN_PARK`: 200 microseconds unless set.
    pub spin_ns: u64,
    /// How many operations, reservations and loans there may be at once: 2,048 unless set, and at
    /// most 32,768.
    pub max_operations: usize,
    /// How many block copies the pinned pool of descriptors serves at once: 32 unless set, and at most
    /// 1,024. Further ones wait their turn.
    pub copy_concurrency: usize,
    /// The pieces in one batch of a block copy: 4,096 unless set, and from 16 to 65,536. Larger copies
    /// are split.
    pub copy_batch_pieces: usize,
    /// How many threads share each large copy of blocks within host memory, the lane's own among them: 1
    /// unless set, and at most 64. Since ABI 2.
    pub copy_threads: usize,
    /// How many offers may be open at once, besides the `max_operations`: 4,096 unless set. The two together
    /// are 32,768 at most. Since ABI 2.
    pub max_offers: usize,
}

// SAFETY: it starts with its size, and is integers with no padding.
unsafe impl Growable for spl_lane_config {
    const NAME: &str = "spl_lane_config";
}

pub(crate) fn to_idle(idle: u32, spin_ns: u64) -> Result<Idle> {
    match (idle, spin_ns) {
        (SPL_IDLE_SPIN_THEN_PARK, 0) => Ok(Idle::default()),
        (SPL_IDLE_SPIN_THEN_PARK, spin_ns) => Ok(Idle::SpinThenPark(Duration::from_nanos(spin_ns))),
        (SPL_IDLE_SPIN, _) => Ok(Idle::Spin),
        (other, _) => Err(unknown_value("idle", other)),
    }
}

impl spl_lane_config {
    fn max_operations(&self) -> usize {
        if self.max_operations == 0 { DEFAULT_MAX_OPERATIONS } else { self.max_operations }
    }

    fn to_rust(self) -> Result<LaneConfig> {
        let idle = to_idle(self.idle, self.spin_ns)?;
        let config = LaneConfig::new().idle(idle).device(to_device(self.device)?).max_operations(self.max_operations());
        let or = |given, default| if given == 0 { default } else { given };
        let config = config.block_copies(
            or(self.copy_concurrency, DEFAULT_COPY_CONCURRENCY),
            or(self.copy_batch_pieces, DEFAULT_COPY_BATCH_PIECES),
        );
        let config = set_if_given(config, self.copy_threads, LaneConfig::copy_threads);
        let config = set_if_given(config, self.max_offers, LaneConfig::max_offers);
        match (self.driven_by, self.core) {
            (SPL_DRIVEN_BY_CALLER, 0) => Ok(config),
            (SPL_DRIVEN_BY_WORKER, 0) => Ok(config.worker()),
            (SPL_DRIVEN_BY_WORKER_UNPINNED, 0) => Ok(config.worker_unpinned()),
            (SPL_DRIVEN_BY_WORKER_ON_CORE, core) => Ok(config.worker_on(core as usize)),
            (other, 0) => Err(unknown_value("driven_by", other)),
            _ => Err(Failure::invalid("`core` is set, so `driven_by` must be SPL_DRIVEN_BY_WORKER_ON_CORE")),
        }
    }
}

/// What a lane has done since it was made.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_lane_stats {
    /// `sizeof(spl_lane_stats)`.
    pub size: usize,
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

// SAFETY: it starts with its size, and is integers with no padding.
unsafe impl Growable for spl_lane_stats {
    const NAME: &str = "spl_lane_stats";
}

pub(crate) struct LaneState {
    /// Dropped before the lane, so that loans count as read.
    pub(crate) holdings: Holdings,
    pub(crate) lane: Lane,
    pub(crate) tokens: Tokens,
    /// Those that are open, which tells a sender that is an endpoint from one that is a peer.
    pub(crate) endpoints: Vec<Endpoint>,
    /// Of the last failed completion that the caller has taken from the queue.
    pub(crate) last_failure: Option<Error>,
}

/// Runs the body of a function that starts an operation. `submit` is given the engine's token.
///
/// # Safety
/// The pointers keep the header's conventions.
#[inline]
pub(crate) unsafe fn start_for(
    purpose: Purpose,
    lane: *mut spl_lane,
    token: u64,
    operation: *mut spl_operation,
    submit: impl FnOnce(&mut LaneState, u64) -> Result<Operation>,
) -> spl_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            let engines = state.tokens.next(token, purpose);
            let accepted = submit(state, engines)?;
            state.tokens.add(engines, token, purpose);
            Output::optional(operation).finish(accepted.to_raw())
        })
    }
}

/// The same for an operation that has nothing to do with a reservation.
///
/// # Safety
/// As for `start_for`.
#[inline]
pub(crate) unsafe fn start_on(
    lane: *mut spl_lane,
    token: u64,
    operation: *mut spl_operation,
    submit: impl FnOnce(&mut LaneState, u64) -> Result<Operation>,
) -> spl_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe { start_for(Purpose::Plain, lane, token, operation, submit) }
}

/// Makes a lane, and its worker if it has one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_lane_new(
    engine: *const spl_engine,
    config: *const spl_lane_config,
    lane: *mut *mut spl_lane,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_engine::with(engine, |engine| {
            let (output, config) = (Output::required(lane, "lane")?, Growable::read(config)?);
            let lane = engine.lane(&config.to_rust()?)?;
            let capacity = config.max_operations();
            let offers = if config.max_offers == 0 { DEFAULT_MAX_OFFERS } else { config.max_offers };
            let (holdings, tokens) = (Holdings::new(capacity), Tokens::new(capacity + offers));
            let state = LaneState { holdings, lane, tokens, endpoints: Vec::new(), last_failure: None };
            output.finish(spl_lane::create(state))
        })
    }
}

/// Frees a lane, or ignores null. It fails what is in flight, closes its endpoints, ends its
/// reservations and loans, and waits for its own GPU copies. Then no memory that it was given is in use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_lane_free(lane: *mut spl_lane) {
    // SAFETY: the header's conventions cover the pointer.
    unsafe { spl_lane::free(lane) }
}

/// Reads the lane's counters. A worker's may be a moment old.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_lane_get_stats(lane: *const spl_lane, stats: *mut spl_lane_stats) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with(lane, |state| {
            let spinlane::LaneStats { submitted, succeeded, failed, bytes, parks, .. } = state.lane.stats();
            let counted = spl_lane_stats { size: 0, submitted, succeeded, failed, bytes, parks };
            StructOutput::required(stats, "stats")?.finish(counted)
        })
    }
}

/// Gives the lane's descriptor, for `spl_prepare_to_sleep`. Wait for it to be readable; never read or
/// close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_lane_get_fd(lane: *const spl_lane, fd: *mut c_int) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe { spl_lane::with(lane, |state| Output::required(fd, "fd")?.finish(state.lane.as_fd().as_raw_fd())) }
}

/// Readies the lane's descriptor for another event loop, and says whether to sleep on it.
///
/// If so, the descriptor becomes readable when `spl_poll` has work to do. If not, poll again. Call
/// this last before every sleep. A caller-driven lane answers no for as long as it waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_prepare_to_sleep(lane: *mut spl_lane, may_sleep: *mut bool) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_lane::with_mut(lane, |state| {
            Output::required(may_sleep, "may_sleep")?.finish(state.lane.prepare_to_sleep()?)
        })
    }
}

/// Ends an operation of this lane with `SPL_ERROR_CANCELLED`, unless it ends otherwise first. Either
/// way it completes once. One that has completed already is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_cancel(lane: *mut spl_lane, operation: spl_operation) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    unsafe { spl_lane::with_mut(lane, |state| Ok(state.lane.cancel(Operation::from_raw(operation))?)) }
}
