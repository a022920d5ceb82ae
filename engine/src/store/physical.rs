//! The memory behind allocations: CUDA VMM handles or memfds, made and never mapped.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};
use serde_bytes::ByteArray;
use spinlane_ring::fork::Fd;

use super::wire::StoreDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Device;
use crate::sys::cuda::{Physical, PhysicalAllocator, gpus};
use crate::sys::host_limits::HostLimits;

/// Descriptors that host allocations leave free, so that readers can still connect and map.
const SPARE_DESCRIPTORS: u64 = 128;
/// A signal undoes a whole `fallocate` on older kernels, so a long one might never end.
const FILL_STEP_BYTES: usize = 16 << 20;

/// One device's memory, up to a capacity. The layouts of a daemon share it.
pub(super) struct PhysicalPool {
    source: MemorySource,
    pub(super) granularity: usize,
    pub(super) store_device: StoreDevice,
    used_bytes: AtomicUsize,
}

enum MemorySource {
    Host(HostLimits),
    Gpu(PhysicalAllocator),
}

/// One allocation's memory, which counts against the capacity until it is dropped.
pub(super) struct PhysicalMemory {
    handle: MemoryHandle,
    len: usize,
    pool: Arc<PhysicalPool>,
}

enum MemoryHandle {
    Host(Fd),
    Gpu(Physical),
}

impl PhysicalPool {
    pub(super) fn new(device: Device, capacity_bytes: usize) -> Result<Self> {
        let (source, granularity, mut store_device) = match device {
            Device::Cpu => {
                let limits = HostLimits::new();
                let store_device = StoreDevice { gpu_uuid: None, ordinal: 0, capacity_bytes: limits.total_bytes() };
                (MemorySource::Host(limits), rustix::param::page_size(), store_device)
            }
            Device::Cuda(ordinal) => {
                let allocator = PhysicalAllocator::new(ordinal)?;
                let gpu = gpus()?.swap_remove(ordinal as usize);
                let (gpu_uuid, capacity_bytes) = (Some(ByteArray::new(gpu.uuid)), gpu.memory_bytes as usize);
                (
                    MemorySource::Gpu(allocator),
                    allocator.granularity()?,
                    StoreDevice { gpu_uuid, ordinal, capacity_bytes },
                )
            }
        };
        if capacity_bytes < granularity {
            return Err(Error::invalid(format!(
                "the capacity is {capacity_bytes} bytes, but the smallest allocation on {device} takes {granularity}"
            )));
        }
        store_device.capacity_bytes = store_device.capacity_bytes.min(capacity_bytes) / granularity * granularity;
        Ok(Self { source, granularity, store_device, used_bytes: AtomicUsize::new(0) })
    }

    pub(super) fn used_bytes(&self) -> usize {
        // Relaxed: the layouts that share a pool have one owner.
        self.used_bytes.load(Ordering::Relaxed)
    }

    /// `len` is a multiple of the granularity. `OutOfMemory` means that a later try may succeed.
    pub(super) fn allocate(self: &Arc<Self>, len: usize) -> Result<PhysicalMemory> {
        check_room("the store's free capacity", len, self.store_device.capacity_bytes - self.used_bytes())?;
        let handle = match &self.source {
            MemorySource::Gpu(allocator) => MemoryHandle::Gpu(allocator.allocate(len)?),
            MemorySource::Host(limits) => {
                check_room("the host's available memory", len, limits.available_bytes())?;
                MemoryHandle::Host(create_memfd(len)?)
            }
        };
        self.used_bytes.fetch_add(len, Ordering::Relaxed);
        Ok(PhysicalMemory { handle, len, pool: self.clone() })
    }
}

fn check_room(name: &'static str, len: usize, room: usize) -> Result<()> {
    if len <= room { Ok(()) } else { Err(Error::limit(ErrorKind::OutOfMemory, name, len, room)) }
}

/// The pages are taken now, so that the writer cannot run out, and they are charged to the
/// process that outlives it.
fn create_memfd(len: usize) -> Result<Fd> {
    let failed = |cause| Error::system(format_args!("allocate {len} bytes of host memory"), cause);
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let fd = Fd::create(|| rustix::fs::memfd_create("spinlane-store", flags)).map_err(failed)?;
    // A new descriptor has the lowest free number, so all below it are taken.
    if let Some(limit) = getrlimit(Resource::Nofile).current
        && fd.as_raw_fd() as u64 + SPARE_DESCRIPTORS.min(limit / 2) >= limit
    {
        return Err(Error::new(
            ErrorKind::Full,
            format!("each host allocation takes one of the store's {limit} descriptors; raise that with `ulimit -n`"),
        ));
    }
    for offset in (0..len).step_by(FILL_STEP_BYTES) {
        let step = FILL_STEP_BYTES.min(len - offset) as u64;
        rustix::io::retry_on_intr(|| rustix::fs::fallocate(&fd, FallocateFlags::empty(), offset as u64, step))
            .map_err(failed)?;
    }
    rustix::fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW).map_err(failed)?;
    Ok(fd)
}

impl PhysicalMemory {
    pub(super) fn export(&self) -> Result<OwnedFd> {
        match &self.handle {
            MemoryHandle::Gpu(physical) => physical.export(),
            MemoryHandle::Host(fd) => {
                fd.as_fd().try_clone_to_owned().map_err(|cause| Error::system("export host memory", cause))
            }
        }
    }

    /// Has the kernel refuse new writable mappings and writes, through every descriptor there is.
    /// CUDA has nothing like it.
    pub(super) fn seal(&self) -> Result<()> {
        let MemoryHandle::Host(fd) = &self.handle else { return Ok(()) };
        if rustix::fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::FUTURE_WRITE)) {
            return Ok(());
        }
        rustix::fs::fcntl_add_seals(fd, SealFlags::FUTURE_WRITE | SealFlags::SEAL)
            .map_err(|cause| Error::system("seal host memory against writing", cause))
    }
}

impl Drop for PhysicalMemory {
    fn drop(&mut self) {
        self.pool.used_bytes.fetch_sub(self.len, Ordering::Relaxed);
    }
}
