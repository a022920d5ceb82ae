//! Memory that several processes map, in the host or on a GPU.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Once};

use spinlane_ring::fork::Fd;
use spinlane_ring::segment::{Access, Filled, Segment};

use super::gpu_mapping::allocate_on_gpu;
use super::{GpuMapping, Span, check_fits_in_memory};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::cpu;
use crate::sys::cuda::{Context, HostRegistration, OwnedStream, VirtualMemory};

/// Filling the page tables of more than this would hold up the control thread for too long.
const MAX_PREFAULT_BYTES: usize = 1 << 30;

/// One process's mapping.
pub(crate) enum SharedMemory {
    /// The registration drops first, while the segment is still mapped.
    Host {
        _pinned: Option<HostRegistration>,
        segment: Segment,
    },
    Gpu(GpuMapping),
    /// Mapped by a service, for as long as its keeper lives.
    Kept {
        span: Span,
        _keeper: Arc<dyn Send + Sync>,
    },
}

/// Creates a segment, with an error that says what for.
pub(crate) fn create_segment(name: &str, len: usize, others: Access) -> Result<(Segment, Fd)> {
    Segment::create(name, len, others)
        .map_err(|cause| Error::system(format_args!("create {len} bytes of shared memory ({name})"), cause))
}

/// Creates a segment that others may only read, with all its memory, on `numa_node` if the system allows.
pub(crate) fn create_filled_segment(name: &str, len: usize, numa_node: Option<u32>) -> Result<Filled> {
    check_fits_in_memory(len)?;
    let set_policy =
        |segment: &Segment| numa_node.into_iter().for_each(|node| _ = cpu::prefer_node(segment.as_ptr(), len, node));
    Segment::create_filled(name, len, set_policy)
        .map_err(|cause| Error::system(format_args!("create {len} bytes of shared memory ({name})"), cause))
}

/// Maps a segment that came from outside.
pub(crate) fn join_segment(fd: BorrowedFd<'_>, len: usize, access: Access) -> Result<Segment> {
    Segment::join(fd, len, access).map_err(|cause| match cause.raw_os_error() {
        None => Error::new(ErrorKind::InvalidArgument, cause.to_string()),
        Some(_) => Error::system(format_args!("map {len} bytes of shared memory"), cause),
    })
}

impl SharedMemory {
    /// Takes over a segment, and pins it if a GPU will copy to or from it.
    pub(crate) fn host(segment: Segment, access: Access, gpu: Option<&'static Context>) -> Result<Self> {
        // SAFETY: the segment outlives the registration.
        let pin = |context| unsafe { HostRegistration::new(context, segment.as_ptr(), segment.len(), access) };
        Ok(Self::Host { _pinned: gpu.map(pin).transpose()?, segment })
    }

    /// Allocates GPU memory, zeroed so that peers learn nothing of its earlier use.
    pub(crate) fn create_on_gpu(context: &'static Context, len: usize) -> Result<(Self, Fd)> {
        let (memory, fd) = allocate_on_gpu(|| VirtualMemory::create(context, len))?;
        // SAFETY: the memory is ours.
        unsafe { zero_on_gpu(context, memory.address(), memory.len()) }?;
        Ok((Self::Gpu(memory.into()), fd))
    }

    /// Maps a peer's host memory for reading, and pins it if the GPU can pin what it may not write.
    pub(crate) fn join_host(fd: BorrowedFd<'_>, len: usize, gpu: Option<&'static Context>) -> Result<Self> {
        let segment = join_segment(fd, len, Access::Read)?;
        if len <= MAX_PREFAULT_BYTES {
            segment.prefault();
        }
        let pinned_for = gpu.filter(|gpu| gpu.abilities.pins_read_only);
        if gpu.is_some() && pinned_for.is_none() {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                tracing::warn!(
                    "the GPU cannot pin read-only memory, so the CPU stages what peers send it through the host"
                )
            });
        }
        Self::host(segment, Access::Read, pinned_for)
    }

    /// Maps a peer's GPU memory for reading.
    pub(crate) fn join_gpu(fd: BorrowedFd<'_>, len: usize, context: &'static Context) -> Result<Self> {
        VirtualMemory::import(context, fd, len, Access::Read).map(|memory| Self::Gpu(memory.into()))
    }

    #[inline]
    pub(crate) fn span(&self) -> Span {
        match self {
            Self::Host { segment, .. } => {
                Span { address: segment.as_ptr() as usize, len: segment.len(), on_gpu: false }
            }
            Self::Gpu(memory) => Span { address: memory.address(), len: memory.len(), on_gpu: true },
            Self::Kept { span, .. } => *span,
        }
    }
}

/// Zeroes GPU memory, and waits for that alone.
///
/// # Safety
/// The caller may write the range.
pub(super) unsafe fn zero_on_gpu(context: &'static Context, address: usize, len: usize) -> Result<()> {
    let stream = OwnedStream::new(context, false)?;
    // SAFETY: the caller vouches for the range, and we wait for the work.
    unsafe { context.zero(stream.get(), address, len) }?;
    context.synchronize(stream.get())
}
