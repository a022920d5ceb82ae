//! Shared memory as a sealed `memfd`: it has no name to leave behind, goes when its last user
//! does, and cannot be shrunk under a process that has mapped it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};

use crate::fork::Fd;
use crate::mapping::HostMapping;

/// The size of the huge pages that segments ask for.
pub const HUGE_PAGE_BYTES: usize = 2 << 20;

/// From `linux/mman.h`; not every C library has it yet.
const MADV_COLLAPSE: libc::c_int = 25;

/// What a process other than the creator may do with a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only read. The kernel enforces it.
    Read,
    /// Read and write.
    ReadWrite,
}

/// A mapping of a segment. A forked child does not get it.
#[derive(Debug)]
pub struct Segment {
    map: HostMapping,
}

/// A new segment that has all its memory.
#[derive(Debug)]
pub struct Filled {
    /// The creator's mapping, which is writable.
    pub segment: Segment,
    /// What shares it.
    pub fd: Fd,
    /// Whether it got huge pages, reserved or transparent.
    pub has_huge_pages: bool,
}

impl Segment {
    /// Creates a zeroed, writable segment of `len` bytes, and the descriptor that shares it.
    /// `name` shows in `/proc/PID/maps`. Its pages take memory as they are touched.
    pub fn create(name: &str, len: usize, others: Access) -> io::Result<(Self, Fd)> {
        Self::create_with(name, len, others, MemfdFlags::empty())
    }

    /// As [`create`](Self::create), for a segment that others only read, and that has all its memory
    /// from the start: the system's reserved huge pages, if this process can have them.
    /// `set_policy` sees each mapping that is tried, before any of its pages exists.
    pub fn create_filled(name: &str, len: usize, set_policy: impl Fn(&Self)) -> io::Result<Filled> {
        let create = |flags| Self::create_with(name, len, Access::Read, flags).inspect(|made| set_policy(&made.0));
        // Mapping reserved huge pages succeeds in a cgroup that has no quota for them. Only filling shows that.
        if len.is_multiple_of(HUGE_PAGE_BYTES)
            && let Ok((segment, fd)) = create(MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB)
            && segment.fill_huge_pages(&fd).is_ok()
        {
            return Ok(Filled { segment, fd, has_huge_pages: true });
        }
        let (segment, fd) = create(MemfdFlags::empty())?;
        Ok(Filled { has_huge_pages: segment.populate()?, segment, fd })
    }

    fn create_with(name: &str, len: usize, others: Access, flags: MemfdFlags) -> io::Result<(Self, Fd)> {
        let fd =
            Fd::create(|| rustix::fs::memfd_create(name, flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))?;
        rustix::fs::ftruncate(&fd, len as u64)?;
        let segment = Self::map(fd.as_fd(), len, Access::ReadWrite, flags.contains(MemfdFlags::HUGETLB))?;
        let mut seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        seals.set(SealFlags::FUTURE_WRITE, others == Access::Read);
        rustix::fs::fcntl_add_seals(&fd, seals)?;
        Ok((segment, fd))
    }

    /// Maps the first `len` bytes of another's segment. It refuses one that is shorter or could
    /// shrink, since touching the missing part would kill this process.
    pub fn join(fd: BorrowedFd<'_>, len: usize, access: Access) -> io::Result<Self> {
        if !rustix::fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "the memory is not a memfd sealed against shrinking",
            ));
        }
        // A hole in ordinary pages reads as zeros, but the system may have no huge page to fill one with.
        let is_huge = rustix::fs::fstatfs(fd)?.f_type as u32 == libc::HUGETLBFS_MAGIC as u32;
        if is_huge && !rustix::fs::fcntl_get_seals(fd)?.intersects(SealFlags::WRITE | SealFlags::FUTURE_WRITE) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "the memfd has huge pages, and is not sealed against writing",
            ));
        }
        let size = rustix::fs::fstat(fd)?.st_size as u64;
        if size < len as u64 {
            return Err(io::Error::new(io::ErrorKind::InvalidData, format!("the memfd has {size} bytes, not {len}")));
        }
        Self::map(fd, len, access, is_huge)
    }

    fn map(fd: BorrowedFd<'_>, len: usize, access: Access, has_reserved_huge_pages: bool) -> io::Result<Self> {
        if len < HUGE_PAGE_BYTES || has_reserved_huge_pages {
            return Ok(Self { map: HostMapping::shared(fd, len, access)? });
        }
        let segment = Self { map: HostMapping::shared_for_huge_pages(fd, len, access)? };
        // Only a hint: not every kernel has huge pages.
        let _ = segment.advise(libc::MADV_HUGEPAGE);
        Ok(segment)
    }

    /// Only for advice that leaves the contents as they are.
    fn advise(&self, advice: libc::c_int) -> io::Result<()> {
        self.advise_part(0, self.len(), advice)
    }

    fn advise_part(&self, offset: usize, len: usize, advice: libc::c_int) -> io::Result<()> {
        assert!(offset + len <= self.len());
        // SAFETY: the range is ours, and no caller's advice changes its contents.
        let result = unsafe { libc::madvise(self.as_ptr().add(offset).cast(), len, advice) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Creator: backs the whole segment with memory now, so that no page fault lands on a
    /// message. Returns whether that memory is in huge pages.
    pub fn populate(&self) -> io::Result<bool> {
        // Collapsing needs one page to start from, and would copy any others. It works even where shared memory gets
        // no huge pages by itself.
        let start_from = |offset| self.advise_part(offset, 1, libc::MADV_POPULATE_WRITE);
        let is_huge = self.len() >= HUGE_PAGE_BYTES
            && (0..self.len()).step_by(HUGE_PAGE_BYTES).try_for_each(start_from).is_ok()
            && self.advise(MADV_COLLAPSE).is_ok();
        match self.advise(libc::MADV_POPULATE_WRITE) {
            // Before Linux 5.14.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => self.touch_pages(),
            other => other?,
        }
        Ok(is_huge)
    }

    fn fill_huge_pages(&self, fd: &Fd) -> io::Result<()> {
        match self.advise(libc::MADV_POPULATE_WRITE) {
            // Before Linux 5.14. Touching a huge page that cannot be had would kill the process.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                rustix::fs::fallocate(fd, FallocateFlags::empty(), 0, self.len() as u64)?;
                self.touch_pages();
                Ok(())
            }
            other => other,
        }
    }

    /// Joiner: fills this process's page tables now.
    pub fn prefault(&self) {
        // Without it the first reads are slower, and nothing else.
        let _ = self.advise(libc::MADV_POPULATE_READ);
    }

    fn touch_pages(&self) {
        for offset in (0..self.len()).step_by(rustix::param::page_size()) {
            // SAFETY: the offset is inside the mapping. Reading shared memory allocates it.
            unsafe { self.as_ptr().add(offset).read_volatile() };
        }
    }

    /// Locks the segment in memory.
    pub fn lock(&self) -> io::Result<()> {
        // SAFETY: the mapping is ours, and locking changes none of its contents.
        Ok(unsafe { rustix::mm::mlock(self.as_ptr().cast(), self.len()) }?)
    }

    /// The first byte, aligned to a page.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.map.as_ptr()
    }

    /// The mapped length in bytes.
    #[inline]
    #[expect(clippy::len_without_is_empty, reason = "nobody shares an empty segment")]
    pub fn len(&self) -> usize {
        self.map.len()
    }

    /// Views `count` values from `offset` on.
    ///
    /// # Safety
    /// `T` consists of atomics alone. Through a read-only mapping they may only be loaded.
    ///
    /// # Panics
    /// If the values are misaligned or lie outside the segment.
    #[inline]
    pub unsafe fn view<T>(&self, offset: usize, count: usize) -> &[T] {
        assert!(offset.is_multiple_of(align_of::<T>()) && offset + count * size_of::<T>() <= self.len());
        // SAFETY: in range and aligned; atomics are valid for any bits and any concurrent writer.
        unsafe { std::slice::from_raw_parts(self.as_ptr().add(offset).cast(), count) }
    }
}
