//! A range of addresses that stays ours while memory comes and goes, on the host or a GPU.

use std::os::fd::BorrowedFd;

use rustix::fs::SealFlags;
use spinlane_ring::mapping::HostMapping;
use spinlane_ring::segment::Access;

use super::connection::malformed;
use crate::error::{Error, Result};
use crate::memory::{Device, GpuMapping, Span};
use crate::sys::cuda::VirtualMemory;

pub(super) enum AddressRange {
    Host { range: HostMapping, is_copy_on_write: bool },
    Gpu(GpuMapping),
}

impl AddressRange {
    /// `is_copy_on_write` applies to a reader's host memory.
    pub(super) fn reserve(device: Device, len: usize, is_copy_on_write: bool) -> Result<Self> {
        match device.context()? {
            Some(context) => VirtualMemory::reserve(context, len).map(|memory| Self::Gpu(memory.into())),
            None => HostMapping::reserve(len)
                .map(|range| Self::Host { range, is_copy_on_write })
                .map_err(|cause| Error::system(format_args!("reserve {len} bytes of addresses"), cause)),
        }
    }

    pub(super) fn map(&mut self, fd: BorrowedFd<'_>, access: Access) -> Result<()> {
        match self {
            Self::Host { range, is_copy_on_write } => {
                let len = range.len();
                check_memfd(fd, len)?;
                let is_private = *is_copy_on_write && access == Access::Read;
                let mapped = if is_private { range.map_copy_on_write(fd) } else { range.map(fd, access) };
                mapped.map_err(|cause| Error::system(format_args!("map {len} bytes of the store"), cause))
            }
            Self::Gpu(memory) => memory.map(fd, access),
        }
    }

    pub(super) fn unmap(&mut self) -> Result<()> {
        match self {
            Self::Host { range, .. } => range.unmap().map_err(|cause| Error::system("unmap the store's memory", cause)),
            Self::Gpu(memory) => memory.unmap(),
        }
    }

    pub(super) fn span(&self) -> Span {
        match self {
            Self::Host { range, .. } => Span { address: range.as_ptr() as usize, len: range.len(), on_gpu: false },
            Self::Gpu(memory) => Span { address: memory.address(), len: memory.len(), on_gpu: true },
        }
    }
}

/// Touching a part that the file lacks would kill this process, so the file must have it and keep it.
fn check_memfd(fd: BorrowedFd<'_>, len: usize) -> Result<()> {
    let cannot_shrink = rustix::fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    if cannot_shrink && rustix::fs::fstat(fd).is_ok_and(|file| file.st_size as usize >= len) {
        return Ok(());
    }
    Err(malformed(format_args!("its descriptor is not a sealed memfd of {len} bytes")))
}
