//! Looking at a daemon without taking its lock.

use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::connection::DaemonConnection;
use super::{State, wire};
use crate::error::Result;
use crate::memory::Device;
use crate::net::socket_path;

/// A daemon's state. The optional fields are those that only spinlane's daemon tells.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// Who has the store.
    pub state: State,
    /// How many readers hold the lock.
    pub readers: usize,
    /// How many clients wait to write.
    pub waiting_writers: usize,
    /// The writer's allocations, the committed or sealed ones, and those of older commits that have readers.
    pub allocation_count: usize,
    /// The committed or sealed layout's hash, if there is one.
    pub layout_hash: Option<String>,
    /// Where the memory lies, as the daemon numbers its GPUs.
    pub device: Option<Device>,
    /// What the allocations take, after rounding.
    pub used_bytes: Option<usize>,
    /// The most that they may take.
    pub capacity_bytes: Option<usize>,
}

/// Something that happened in a daemon.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Event {
    /// `rw_connected`, `rw_aborted`, `allocations_cleared`, `committed` or `allocation_oom`.
    pub kind: String,
    /// How many allocations were cleared. It is zero for the other kinds.
    #[serde(default)]
    pub allocation_count: usize,
}

/// Asks the daemon at `path` for its state. It never waits for the lock.
pub fn status(path: impl AsRef<Path>) -> Result<Status> {
    status_within(path, Duration::MAX)
}

/// As [`status`], but a daemon that is still silent 2 s after `timeout` gives `TimedOut`.
#[doc(hidden)]
pub fn status_within(path: impl AsRef<Path>, timeout: Duration) -> Result<Status> {
    let told = DaemonConnection::open(&socket_path(path.as_ref())?, Some(timeout), None)?
        .call(&wire::GetRuntimeStateRequest {})?;
    let store_device = told.spinlane_site;
    Ok(Status {
        state: told.state,
        readers: told.ro_session_count,
        waiting_writers: told.waiting_writers,
        allocation_count: told.allocation_count.unwrap_or(0),
        layout_hash: told.memory_layout_hash.filter(|_| told.committed || told.layout_committed == Some(true)),
        device: store_device
            .map(|store_device| store_device.gpu_uuid.map_or(Device::Cpu, |_| Device::Cuda(store_device.ordinal))),
        used_bytes: told.spinlane_used_bytes,
        capacity_bytes: store_device.map(|store_device| store_device.capacity_bytes),
    })
}

/// Asks the daemon at `path` for its last 256 events, oldest first.
pub fn history(path: impl AsRef<Path>) -> Result<Vec<Event>> {
    Ok(DaemonConnection::open(&socket_path(path.as_ref())?, None, None)?
        .call(&wire::GetEventHistoryRequest {})?
        .events
        .unwrap_or_default())
}
