//! What lanes have done, for this process or the whole host. Reading never stops a lane.
//!
//! ```
//! # fn main() -> spinlane::Result<()> {
//! let lane = spinlane::Engine::new()?.lane(&spinlane::LaneConfig::new())?;
//! assert!(spinlane::metrics::prometheus(&[lane.metrics()?]).contains("spinlane_credit_bytes"));
//! # Ok(())
//! # }
//! ```

mod discovery;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod histogram;
mod prometheus;

pub use discovery::on_host;
pub use histogram::Histogram;
pub use prometheus::prometheus;

pub(crate) use discovery::{memfds_on_host, own_pid};
pub(crate) use prometheus::{Text, label_value};

use crate::error::ErrorKind;
use crate::memory::Device;
use crate::ops::counters::{CounterPage, total};
use crate::ops::{LaneStats, Path};

/// One reading of a lane's counters. The lane goes on meanwhile, so they may disagree slightly.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LaneMetrics {
    /// Its process, as the reader numbers it.
    pub pid: u32,
    /// That process's name. It is the process's own choice, and may hold any character.
    pub process: String,
    /// Its number among the lanes that the process has made.
    pub lane: u64,
    /// Its GPU, as its process numbers them.
    pub device: Device,
    /// The core that its worker is pinned to.
    pub core: Option<usize>,
    /// Its totals.
    pub stats: LaneStats,
    /// Its successes, for each path that has had one.
    pub paths: Vec<PathMetrics>,
    /// Its failures, for each kind that has occurred.
    pub errors: Vec<(ErrorKind, u64)>,
    /// The bytes of its pools that are taken.
    pub credit_bytes: u64,
    /// Those of them that belong to failed operations, and wait for a reader to let go.
    pub quarantined_bytes: u64,
    /// How many peers its endpoints have.
    pub peers: u64,
    /// How long its passes took that did some work while a timed operation was in flight.
    pub polls: Histogram,
    /// The longest of those.
    pub longest_poll_ns: u64,
}

/// A lane's successes on one path.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PathMetrics {
    /// None for operations that move nothing, such as a connect.
    pub path: Option<Path>,
    /// How many there were.
    pub operations: u64,
    /// What they moved.
    pub bytes: u64,
    /// From submission to completion, with any wait for the peer. Operations of 16 KiB or more are
    /// all timed. Of the others, one in 61 is, and counts as 61.
    pub latency: Histogram,
}

impl LaneMetrics {
    pub(crate) fn read(page: &CounterPage, pid: u32) -> Self {
        let paths = (0..).zip(page.paths.iter().zip(&page.latencies)).filter_map(|(code, (counters, latencies))| {
            let (path, operations, bytes) = (Path::from_code(code), counters.operations.get(), counters.bytes.get());
            let is_shown = (operations, bytes) != (0, 0) && (code == 0 || path.is_some());
            is_shown.then(|| PathMetrics { path, operations, bytes, latency: Histogram::read(latencies) })
        });
        let errors =
            (0..).zip(&page.errors).filter_map(|(code, count)| Some((ErrorKind::from_code(code)?, count.get())));
        let name = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
        Self {
            pid,
            process: String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into(),
            lane: page.lane.get(),
            device: u32::try_from(page.gpu.get()).map_or(Device::Cpu, Device::Cuda),
            core: u32::try_from(page.core.get()).ok().map(|core| core as usize),
            stats: page.stats(),
            paths: paths.collect(),
            errors: errors.filter(|&(_, count)| count > 0).collect(),
            credit_bytes: total(page.endpoints.iter().map(|levels| &levels.credit_bytes)),
            quarantined_bytes: total(page.endpoints.iter().map(|levels| &levels.quarantined_bytes)),
            peers: total(page.endpoints.iter().map(|levels| &levels.peers)),
            polls: Histogram::read(&page.polls),
            longest_poll_ns: page.longest_poll_ns.get(),
        }
    }
}
