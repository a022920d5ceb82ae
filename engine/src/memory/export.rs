//! A caller's memory that peers may map whole, so as to pull blocks straight out of it.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::region::next_id;
use super::{Region, SharedMemory, Span};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::cpu::CpuMask;
use crate::sys::cuda::{Context, IpcHandle, IpcMapping, PartedMapping, Physical, Shareable, Uuid};
use crate::threads::Reaper;

/// A range of addresses that a peer maps as one. Its id is of the same series as a region's.
pub(crate) enum Export {
    Host(Arc<Region>),
    Gpu(Arc<GpuExport>),
}

pub(crate) struct GpuExport {
    pub(crate) id: u64,
    pub(crate) gpu: Uuid,
    pub(crate) addresses: Range<usize>,
    pub(crate) backing: GpuBacking,
}

pub(crate) enum GpuBacking {
    Allocation(IpcHandle),
    /// Physical memory that is mapped end to end, each part with its length.
    Parts(Vec<(Physical, usize)>),
}

fn not_exportable(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::PathUnavailable, format!("the cache cannot allow direct pulls: {cause}"))
}

impl Export {
    /// The fewest exports of which one holds each extent, in the order of their addresses. The extents lie on `gpu`,
    /// or without one in the host.
    pub(crate) fn covering(mut extents: Vec<Range<usize>>, gpu: Option<&'static Context>) -> Result<Vec<Self>> {
        extents.sort_by_key(|extent| extent.start);
        if let Some(gpu) = gpu {
            let exports = GpuExport::covering(extents, gpu).map_err(not_exportable)?;
            return Ok(exports.into_iter().map(|export| Self::Gpu(Arc::new(export))).collect());
        }
        let mut exports = Vec::<Self>::new();
        for extent in extents {
            if exports.last().is_none_or(|last| last.addresses().end < extent.end) {
                let cure = "its host memory is not in shareable buffers; allocate it as such";
                exports.push(Self::Host(Region::around(extent).ok_or_else(|| not_exportable(cure))?));
            }
        }
        Ok(exports)
    }

    pub(crate) fn id(&self) -> u64 {
        match self {
            Self::Host(region) => region.id,
            Self::Gpu(export) => export.id,
        }
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        match self {
            Self::Host(region) => region.addresses(),
            Self::Gpu(export) => export.addresses.clone(),
        }
    }
}

impl GpuExport {
    /// The extents are sorted by their starts.
    fn covering(extents: Vec<Range<usize>>, gpu: &'static Context) -> Result<Vec<Self>> {
        let mut exports = Vec::<Self>::new();
        for extent in extents {
            if exports.last().is_none_or(|last| last.addresses.end <= extent.start) {
                let (addresses, shareable) = gpu.shareable_at(extent.start)?;
                let backing = match shareable {
                    Shareable::Ipc(handle) => GpuBacking::Allocation(handle),
                    Shareable::Physical(part) => GpuBacking::Parts(vec![(part, addresses.len())]),
                };
                exports.push(Self { id: next_id(), gpu: gpu.uuid, addresses, backing });
            }
            while let Some(last) = exports.last_mut().filter(|last| last.addresses.end < extent.end) {
                let (GpuBacking::Parts(parts), (next, Shareable::Physical(part))) =
                    (&mut last.backing, gpu.shareable_at(last.addresses.end)?)
                else {
                    return Err(Error::invalid(
                        "one of its regions runs from one allocation of cudaMalloc into another",
                    ));
                };
                parts.push((part, next.len()));
                last.addresses.end = next.end;
            }
        }
        Ok(exports)
    }
}

/// A peer's export on the GPU, while its parts arrive.
pub(crate) struct GpuImport(ReapedOnDrop<PartedMapping>);

impl GpuImport {
    pub(crate) fn of_allocation(gpu: &'static Context, handle: IpcHandle, len: usize) -> Result<SharedMemory> {
        let mapping = IpcMapping::open(gpu, handle, len)?;
        let span = Span { address: mapping.address(), len, on_gpu: true };
        Ok(SharedMemory::Kept { span, _keeper: Arc::new(ReapedOnDrop(Some(mapping))) })
    }

    pub(crate) fn in_parts(gpu: &'static Context, len: usize) -> Result<Self> {
        PartedMapping::reserve(gpu, len).map(|mapping| Self(ReapedOnDrop(Some(mapping))))
    }

    pub(crate) fn add_part(&mut self, fd: BorrowedFd<'_>, len: usize) -> Result<()> {
        self.0.0.as_mut().map_or(Ok(()), |mapping| mapping.map_next(fd, len))
    }

    /// The memory of the parts that have been added.
    pub(crate) fn finish(self) -> SharedMemory {
        let addresses = self.0.0.as_ref().map_or(0..0, PartedMapping::mapped);
        let span = Span { address: addresses.start, len: addresses.len(), on_gpu: true };
        SharedMemory::Kept { span, _keeper: Arc::new(self.0) }
    }
}

/// Unmapping may wait for kernels, so whichever thread lets go last leaves it to the reaper.
struct ReapedOnDrop<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> Drop for ReapedOnDrop<T> {
    fn drop(&mut self) {
        if !Reaper::is_current_thread()
            && let Ok(reaper) = Reaper::get(&CpuMask::current())
        {
            // The last handle waits for the reaper's thread, so one travels with the memory.
            reaper.free((self.0.take(), reaper.clone()));
        }
    }
}
