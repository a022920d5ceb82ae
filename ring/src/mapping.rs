//! Host addresses that a forked child does not get, unless they are copy-on-write.
//!
//! They are mapped and unmapped through the C library. UCX and MPI hook its calls to keep their caches
//! of registrations right, and after a bare system call a NIC would go on using the old pages.

use std::ffi::c_void;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::null_mut;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::fork::{Lineage, NoFork};
use crate::segment::{Access, HUGE_PAGE_BYTES};

/// Anonymous pages take memory only once they are touched or pinned.
const ANONYMOUS: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// A range of this process's addresses, and whatever is mapped there.
///
/// It hands out only a raw pointer. Whoever uses that pointer must stop before the mapping changes
/// or drops, and must not use it in a forked child.
#[derive(Debug)]
pub struct HostMapping {
    address: usize,
    len: usize,
    lineage: Lineage,
}

impl HostMapping {
    /// Zeroed, writable memory of this process alone.
    pub fn private(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks a free range.
        Self::new(len, || unsafe { mmap(null_mut(), len, protection(Access::ReadWrite), ANONYMOUS, None) })
    }

    /// The first `len` bytes of a file. Touching a part that the file lacks kills the process.
    pub fn shared(fd: BorrowedFd<'_>, len: usize, access: Access) -> io::Result<Self> {
        // SAFETY: the kernel picks a free range.
        Self::new(len, || unsafe { mmap(null_mut(), len, protection(access), MapFlags::SHARED, Some(fd)) })
    }

    /// As [`shared`](Self::shared), at an address where the file can have transparent huge pages. The kernel picks such
    /// an address by itself only if shared memory gets huge pages by default.
    pub fn shared_for_huge_pages(fd: BorrowedFd<'_>, len: usize, access: Access) -> io::Result<Self> {
        let mut mapping = Self::reserve(len + HUGE_PAGE_BYTES)?;
        let (start, end) = (mapping.address, mapping.address + mapping.len);
        (mapping.address, mapping.len) = (start.next_multiple_of(HUGE_PAGE_BYTES), len);
        let used_end = mapping.address + len.next_multiple_of(rustix::param::page_size());
        for spare in [start..mapping.address, used_end..end].into_iter().filter(|spare| !spare.is_empty()) {
            // SAFETY: the range is ours, and no longer part of the mapping.
            unsafe { libc::munmap(spare.start as *mut c_void, spare.len()) };
        }
        mapping.map(fd, access).map(|()| mapping)
    }

    /// Addresses with no memory behind them, for [`map`](Self::map) to fill.
    pub fn reserve(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks a free range.
        Self::new(len, || unsafe { mmap(null_mut(), len, ProtFlags::empty(), ANONYMOUS, None) })
    }

    fn new(len: usize, map: impl FnOnce() -> io::Result<*mut c_void>) -> io::Result<Self> {
        let (lineage, _until_advised) = (Lineage::current(), NoFork::enter());
        let mapping = Self { address: map()? as usize, len, lineage };
        mapping.keep_from_children().map(|()| mapping)
    }

    /// Puts the start of a file at these addresses. After an error they are reserved and empty.
    pub fn map(&mut self, fd: BorrowedFd<'_>, access: Access) -> io::Result<()> {
        self.map_file(fd, protection(access), MapFlags::SHARED)
    }

    /// As [`map`](Self::map), but a write copies its page and leaves the file alone. Since a forked child can
    /// then harm nobody, it gets the memory too, and keeps it until it exits.
    pub fn map_copy_on_write(&mut self, fd: BorrowedFd<'_>) -> io::Result<()> {
        self.map_file(fd, protection(Access::ReadWrite), MapFlags::PRIVATE | MapFlags::NORESERVE)?;
        // SAFETY: the advice changes nothing in this process.
        Ok(unsafe { mm::madvise(self.start(), self.len, Advice::LinuxDoFork) }?)
    }

    fn map_file(&mut self, fd: BorrowedFd<'_>, protection: ProtFlags, flags: MapFlags) -> io::Result<()> {
        // The kernel would round a mapping of huge pages up, over whatever follows this range.
        let page_bytes = rustix::fs::fstatfs(fd)?.f_bsize as usize;
        let (start, len) = (self.start(), self.len);
        if page_bytes > rustix::param::page_size() && !len.is_multiple_of(page_bytes) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "the range is not a whole number of huge pages"));
        }
        // SAFETY: the range is ours.
        let map = || unsafe { mmap(start, len, protection, flags | MapFlags::FIXED, Some(fd)) };
        // A failed call may leave a hole, which the kernel could give to someone else.
        self.replace(map).inspect_err(|_| drop(self.unmap()))
    }

    /// Lets go of the memory, and keeps the addresses.
    pub fn unmap(&mut self) -> io::Result<()> {
        let (start, len) = (self.start(), self.len);
        // SAFETY: the range is ours.
        self.replace(|| unsafe { mmap(start, len, ProtFlags::empty(), ANONYMOUS | MapFlags::FIXED, None) })
    }

    fn replace(&mut self, map: impl FnOnce() -> io::Result<*mut c_void>) -> io::Result<()> {
        if self.lineage.is_inherited() {
            return Err(io::Error::other("the addresses belong to the parent of this forked process"));
        }
        let _until_advised = NoFork::enter();
        map()?;
        self.keep_from_children()
    }

    fn keep_from_children(&self) -> io::Result<()> {
        // SAFETY: the advice changes nothing in this process.
        Ok(unsafe { mm::madvise(self.start(), self.len, Advice::LinuxDontFork) }?)
    }

    fn start(&self) -> *mut c_void {
        self.address as *mut c_void
    }

    /// The first byte, aligned to a page.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.address as *mut u8
    }

    /// The length in bytes.
    #[inline]
    #[expect(clippy::len_without_is_empty, reason = "the kernel refuses an empty mapping")]
    pub fn len(&self) -> usize {
        self.len
    }
}

/// Maps the start of a file, or anonymous pages.
///
/// # Safety
/// With `MapFlags::FIXED`, nothing else uses the range.
unsafe fn mmap(
    start: *mut c_void,
    len: usize,
    protection: ProtFlags,
    flags: MapFlags,
    fd: Option<BorrowedFd<'_>>,
) -> io::Result<*mut c_void> {
    let (fd, anonymous) = fd.map_or((-1, libc::MAP_ANONYMOUS), |fd| (fd.as_raw_fd(), 0));
    // SAFETY: the caller vouches for the range.
    let address =
        unsafe { libc::mmap(start, len, protection.bits() as _, flags.bits() as libc::c_int | anonymous, fd, 0) };
    if address == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(address) }
}

fn protection(access: Access) -> ProtFlags {
    match access {
        Access::Read => ProtFlags::READ,
        Access::ReadWrite => ProtFlags::READ | ProtFlags::WRITE,
    }
}

impl Drop for HostMapping {
    fn drop(&mut self) {
        // In a child these addresses are free, and may hold something else by now.
        if !self.lineage.is_inherited() {
            // SAFETY: the range is ours, and is not used again.
            unsafe { libc::munmap(self.start(), self.len) };
        }
    }
}
