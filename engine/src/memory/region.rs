//! A caller's shareable memory, which peers map so as to read messages where they lie.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use rustix::fs::{Mode, OFlags, SealFlags};
use spinlane_ring::fork::{Fd, Lineage, NoFork};
use spinlane_ring::segment::{Access, Filled, HUGE_PAGE_BYTES};

use super::pool::check_fits_in_memory;
use super::shared::{create_filled_segment, join_segment};
use super::{Device, SharedMemory};
use crate::error::{Error, Result};
use crate::sys::cuda::{Context, Uuid, VirtualMemory};

pub(crate) struct Region {
    /// From 1, and never used again in this process.
    pub(crate) id: u64,
    pub(crate) memory: SharedMemory,
    /// What readers are given.
    pub(crate) fd: Fd,
    pub(crate) gpu: Option<Uuid>,
    pub(super) lineage: Lineage,
}

impl Region {
    pub(super) fn create(device: Device, len: usize) -> Result<Self> {
        let Some(context) = device.context()? else { return Self::in_host(len, None) };
        let (memory, fd) = SharedMemory::create_on_gpu(context, len)?;
        Ok(Self::new(memory, fd, Some(context.uuid)))
    }

    pub(super) fn in_host(len: usize, pinned_for: Option<&'static Context>) -> Result<Self> {
        check_fits_in_memory(len)?;
        let size = if len < HUGE_PAGE_BYTES { len.max(1) } else { len.next_multiple_of(HUGE_PAGE_BYTES) };
        let Filled { segment, fd, .. } = create_filled_segment("spinlane-region", size, None)?;
        Ok(Self::new(SharedMemory::host(segment, Access::ReadWrite, pinned_for)?, fd, None))
    }

    pub(super) fn adopt(fd: OwnedFd, device: Device, len: usize) -> Result<Self> {
        let fd = Fd::from(fd);
        if let Some(context) = device.context()? {
            let memory = VirtualMemory::import(context, fd.as_fd(), len, Access::ReadWrite)?;
            return Ok(Self::new(SharedMemory::Gpu(memory.into()), fd, Some(context.uuid)));
        }
        // If this fails and the seal is missing, joining says so.
        let _ = rustix::fs::fcntl_add_seals(&fd, SealFlags::SHRINK);
        let segment = join_segment(fd.as_fd(), len.max(1), Access::ReadWrite)?;
        // The caller may want more writable mappings, so we cannot seal it against writing.
        Ok(Self::new(SharedMemory::host(segment, Access::ReadWrite, None)?, reopen_read_only(&fd)?, None))
    }

    pub(crate) fn new(memory: SharedMemory, fd: Fd, gpu: Option<Uuid>) -> Self {
        Self { id: next_id(), memory, fd, gpu, lineage: Lineage::current() }
    }

    pub(super) fn addresses(&self) -> Range<usize> {
        self.memory.span().address..self.memory.span().address + self.memory.span().len
    }

    /// Lets a cache that lies in this region be recognised as shareable.
    pub(super) fn share(self) -> Arc<Self> {
        let region = Arc::new(self);
        with_shared(|shared| shared.insert(region.addresses().start, Arc::downgrade(&region)));
        region
    }

    /// The shared region in host memory that holds all these addresses.
    pub(super) fn around(addresses: Range<usize>) -> Option<Arc<Self>> {
        let region = with_shared(|shared| shared.range(..=addresses.start).next_back()?.1.upgrade())?;
        (addresses.end <= region.addresses().end && region.gpu.is_none() && !region.lineage.is_inherited())
            .then_some(region)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let start = self.addresses().start;
        // In a forked child, the addresses may have gone to another region.
        with_shared(|shared| {
            shared.get(&start).is_some_and(|region| region.strong_count() == 0).then(|| shared.remove(&start))
        });
    }
}

pub(super) fn next_id() -> u64 {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    NEXT_ID.fetch_add(1, Ordering::Relaxed)
}

/// Lends out the process's shared regions, by their first addresses.
fn with_shared<T>(work: impl FnOnce(&mut BTreeMap<usize, Weak<Region>>) -> T) -> T {
    static SHARED: Mutex<BTreeMap<usize, Weak<Region>>> = Mutex::new(BTreeMap::new());
    // No fork may happen while the lock is held, or the child could never take it.
    let _no_fork = NoFork::enter();
    work(&mut SHARED.lock().unwrap_or_else(PoisonError::into_inner))
}

pub(crate) fn reopen_read_only(memfd: &Fd) -> Result<Fd> {
    reopen(memfd, OFlags::RDONLY)
}

/// Opens a memfd anew. Unlike a duplicate, the result has an access mode and file locks of its own.
pub(crate) fn reopen(memfd: &Fd, access: OFlags) -> Result<Fd> {
    let path = format!("/proc/self/fd/{}", memfd.as_raw_fd());
    Fd::create(|| rustix::fs::open(&path, access | OFlags::CLOEXEC, Mode::empty()))
        .map_err(|cause| Error::system("reopen the memfd through /proc", cause))
}
