//! A preallocated pool of shared memory, handed out as credits.

use spinlane_ring::credits::Credits;
use spinlane_ring::fork::Fd;
use spinlane_ring::segment::{Access, Filled};

use super::shared::create_filled_segment;
use super::{SharedMemory, Span};
use crate::error::{Error, ErrorKind, Result, no_memory_for_tables};
use crate::sys::cuda::Context;

pub(crate) struct Pool {
    pub(crate) credits: Credits,
    pub(crate) span: Span,
    pub(crate) locked: bool,
    pub(crate) huge_pages: bool,
    _memory: SharedMemory,
}

/// Where a pool's user runs.
#[derive(Clone, Copy)]
pub(crate) struct Locality {
    pub(crate) gpu: Option<&'static Context>,
    pub(crate) numa_node: Option<u32>,
}

impl Pool {
    /// A pool in host memory, locked if the system allows it and pinned for the GPU if any.
    pub(crate) fn in_host(len: usize, max_credits: usize, locality: Locality, must_lock: bool) -> Result<(Self, Fd)> {
        let Filled { segment, fd, has_huge_pages: huge_pages } =
            create_filled_segment("spinlane-pool", len, locality.numa_node)?;
        // Pinning for the GPU keeps pages in memory too, and is free of the limit.
        let locked = match segment.lock() {
            Err(cause) if must_lock && locality.gpu.is_none() => return Err(cannot_lock(len, &cause)),
            result => result.is_ok() || locality.gpu.is_some(),
        };
        let memory = SharedMemory::host(segment, Access::ReadWrite, locality.gpu)?;
        Ok((Self { locked, huge_pages, ..Self::over(memory, len, max_credits)? }, fd))
    }

    pub(crate) fn on_gpu(context: &'static Context, len: usize, max_credits: usize) -> Result<(Self, Fd)> {
        let (memory, fd) = SharedMemory::create_on_gpu(context, len)?;
        Ok((Self::over(memory, len, max_credits)?, fd))
    }

    fn over(memory: SharedMemory, len: usize, max_credits: usize) -> Result<Self> {
        let credits = Credits::try_new(len as u64, max_credits).map_err(no_memory_for_tables)?;
        Ok(Self { credits, span: Span { len, ..memory.span() }, locked: true, huge_pages: false, _memory: memory })
    }
}

/// Filling shared memory that the machine does not have ends with the OOM killer, not an error.
pub(crate) fn check_fits_in_memory(len: usize) -> Result<()> {
    // SAFETY: `sysconf` takes no pointers.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
    match usize::try_from(pages).map(|pages| pages.saturating_mul(rustix::param::page_size())) {
        Ok(total) if len > total => Err(Error::limit(ErrorKind::OutOfMemory, "this machine's memory", len, total)),
        _ => Ok(()),
    }
}

fn cannot_lock(len: usize, cause: &std::io::Error) -> Error {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Memlock).current;
    let limit = limit.map_or("unlimited".into(), |bytes| format!("{bytes} bytes"));
    Error::new(
        ErrorKind::OutOfMemory,
        format!(
            "cannot lock a pool of {len} bytes: {cause}; the locked-memory limit (RLIMIT_MEMLOCK) is {limit}: \
             raise it with `ulimit -l` or Docker's `--ulimit memlock=-1`, or use a smaller pool"
        ),
    )
}
