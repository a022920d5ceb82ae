//! A client's mapping of the arena, and the thread that pins it and lets go of it.
//!
//! The driver holds up the process's kernel launches for as long as a call pins memory. So the thread fills the page
//! tables first, pins a small part at a time, and pauses after each to let the launches through.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender};
use spinlane_ring::segment::Access;

use crate::cache::arena::Arena;
use crate::error::{Error, ErrorKind, Result};
use crate::kv::ChunkMemory;
use crate::sys::cpu::CpuMask;
use crate::sys::cuda::{Context, HostRegistration};

/// Pinning this much holds a launch up for about a millisecond. Smaller parts take longer in all.
const PART_BYTES: usize = 16 << 20;
const PAUSE: Duration = Duration::from_micros(200);
/// How often the thread looks whether the daemon has backed more of the arena with memory.
const FILL_POLL_PERIOD: Duration = Duration::from_millis(10);

struct ArenaPins {
    arena: Arena,
    /// From the arena's start. It stays pinned while there is a [`MappedArena`].
    pinned_bytes: AtomicUsize,
    /// Set when there is no more to pin.
    outcome: OnceLock<Result<()>>,
}

/// Dropping it is quick, since its thread does the unpinning and the unmapping.
pub(super) struct MappedArena {
    /// It drops first, so that the thread has the last reference.
    pins: Arc<ArenaPins>,
    _in_use: Sender<()>,
}

impl MappedArena {
    /// The thread calls `on_pinned` when it has pinned all that it can. It ends once the mapping has been dropped.
    pub(super) fn start(
        arena: Arena,
        gpu: Option<&'static Context>,
        cores: &CpuMask,
        on_pinned: impl FnOnce() + Send + 'static,
    ) -> Result<(Self, JoinHandle<()>)> {
        let outcome = if gpu.is_some() { OnceLock::new() } else { Ok(()).into() };
        let pins = Arc::new(ArenaPins { arena, pinned_bytes: AtomicUsize::new(0), outcome });
        let ((in_use, dropped), own_pins) = (crossbeam::channel::bounded(0), pins.clone());
        let thread = cores.spawn("spinlane-pin", move || {
            let mut parts = Vec::new();
            if let Some(gpu) = gpu {
                let outcome = own_pins.pin(gpu, &mut parts, &dropped);
                if let Err(error) = &outcome {
                    tracing::warn!(%error, "some of the cache's memory is not pinned, so copies of it are staged");
                }
                own_pins.outcome.get_or_init(|| outcome);
            }
            on_pinned();
            let _ = dropped.recv();
            for part in parts {
                drop(part);
                std::thread::sleep(PAUSE);
            }
        })?;
        Ok((Self { pins, _in_use: in_use }, thread))
    }

    pub(super) fn get(&self) -> &Arena {
        &self.pins.arena
    }

    pub(super) fn is_pinning(&self) -> bool {
        self.pins.outcome.get().is_none()
    }

    pub(super) fn check_pinned(&self) -> Result<()> {
        self.pins.outcome.get().cloned().unwrap_or_else(|| {
            let (pinned, all) =
                (self.pins.pinned_bytes.load(Ordering::Relaxed), self.get().geometry().capacity_bytes());
            Err(Error::new(ErrorKind::TimedOut, format!("{pinned} of the cache's {all} bytes are pinned so far")))
        })
    }

    /// For a copy that touches only the arena's first `used_bytes`.
    pub(super) fn memory(&self, stride: usize, used_bytes: usize) -> ChunkMemory {
        // Acquire: the driver knows of those parts.
        let is_pinned = used_bytes <= self.pins.pinned_bytes.load(Ordering::Acquire);
        ChunkMemory { base: self.get().chunks() as usize, stride, pinned_part_bytes: is_pinned.then_some(PART_BYTES) }
    }
}

impl ArenaPins {
    /// It returns early if the mapping is dropped. The parts must be dropped before the arena.
    fn pin(&self, gpu: &'static Context, parts: &mut Vec<HostRegistration>, dropped: &Receiver<()>) -> Result<()> {
        let (capacity_bytes, mut start) = (self.arena.geometry().capacity_bytes(), 0);
        while start < capacity_bytes {
            let len = PART_BYTES.min(capacity_bytes - start);
            let is_filled = start + len <= self.arena.filled_bytes();
            if is_filled {
                // SAFETY: the part lies in the arena, which outlives its registration. The advice changes no contents,
                // and without it the driver fills the page tables itself.
                parts.push(unsafe {
                    let address = self.arena.chunks().add(start);
                    libc::madvise(address.cast(), len, libc::MADV_POPULATE_READ);
                    HostRegistration::new(gpu, address, len, Access::ReadWrite)
                }?);
                start += len;
                self.pinned_bytes.store(start, Ordering::Release);
            }
            if dropped.recv_timeout(if is_filled { PAUSE } else { FILL_POLL_PERIOD }) != Err(RecvTimeoutError::Timeout)
            {
                break;
            }
        }
        Ok(())
    }
}
