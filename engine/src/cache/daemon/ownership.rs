//! An arena that this daemon alone may change: a new one, or one that a client has handed back.
//!
//! A daemon has a file lock on the headers for as long as it has them mapped, so no two ever have one arena.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::fs::{FallocateFlags, FlockOperation, MemfdFlags, OFlags, SealFlags};
use rustix::io::Errno;
use spinlane_ring::fork::Fd;
use spinlane_ring::segment::HUGE_PAGE_BYTES;

use super::filling::fill_huge_pages;
use crate::cache::arena::{Arena, ArenaFiles, SlotContents};
use crate::cache::geometry::{ArenaGeometry, SlotId};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::reopen;
use crate::sys::{cpu, random};

pub(super) struct OwnedArena {
    pub(super) arena: Arc<Arena>,
    /// No client shares these headers' locks.
    pub(super) files: ArenaFiles,
    /// The daemon's, which it has written into the arena.
    pub(super) incarnation: u64,
}

impl OwnedArena {
    /// An arena whose pages take memory as they are filled.
    pub(super) fn create(geometry: ArenaGeometry, numa_node: Option<u32>) -> Result<Self> {
        Self::create_with(geometry, numa_node, MemfdFlags::empty())
    }

    /// An arena in the system's reserved huge pages, if this process can have them. They are filled at once, since only
    /// that shows whether the cgroup has a quota for them, and touching one that cannot be had kills a process.
    pub(super) fn in_huge_pages(geometry: ArenaGeometry, numa_node: Option<u32>) -> Option<Self> {
        let is_whole = geometry.capacity_bytes().is_multiple_of(HUGE_PAGE_BYTES);
        let owned =
            is_whole.then(|| Self::create_with(geometry, numa_node, MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB));
        owned?.ok().filter(|owned| fill_huge_pages(&owned.arena))
    }

    fn create_with(geometry: ArenaGeometry, numa_node: Option<u32>, flags: MemfdFlags) -> Result<Self> {
        let create = || -> Result<OwnedFd, Errno> {
            let file =
                rustix::fs::memfd_create("spinlane-cache", flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            rustix::fs::ftruncate(&file, geometry.capacity_bytes() as u64)?;
            rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL).map(|()| file)
        };
        let chunks = Fd::create(create).map_err(|cause| Error::system("create the cache's memory", cause))?;
        let (arena, files) = Arena::create(geometry, chunks)?;
        numa_node.map(|node| place_on_node(&arena, node)).transpose()?;
        lock(&files)?;
        Self::new(arena, files)
    }

    /// Takes an arena that a client has. It fails with `AddressInUse` while another daemon has it, and with `Stale` if
    /// another arena has taken its place.
    pub(super) fn claim(handed: &ArenaFiles) -> Result<Self> {
        let chunks = Fd::create(|| handed.chunks.as_fd().try_clone_to_owned());
        let chunks = chunks.map_err(|cause| Error::system("keep the cache's memory", cause))?;
        // Only a memfd has seals. Opening any other kind of file could block.
        rustix::fs::fcntl_get_seals(&handed.headers).map_err(|cause| Error::system("inspect an arena", cause))?;
        let files = ArenaFiles { chunks, headers: reopen(&handed.headers, OFlags::RDWR)? };
        lock(&files)?;
        let arena = Arena::join(&files)?;
        if arena.header().is_retired.load(Relaxed) != 0 {
            return Err(Error::fixed(ErrorKind::Stale, "the arena has been replaced"));
        }
        Self::new(arena, files)
    }

    fn new(arena: Arena, files: ArenaFiles) -> Result<Self> {
        let incarnation = random::seed()?;
        // SeqCst: an earlier daemon's readers see this before any change to the slots that they had held.
        arena.header().daemon.store(incarnation, SeqCst);
        Ok(Self { arena: Arc::new(arena), files, incarnation })
    }

    /// The slots that are not free, in rising order.
    pub(super) fn taken_slots(&self) -> impl Iterator<Item = (SlotId, SlotContents)> {
        let (arena, geometry) = (&self.arena, self.arena.geometry());
        let strides = (0..geometry.extent_count()).filter_map(|extent| Some((extent, arena.stride(extent)?)));
        let slots = strides.flat_map(move |(extent, stride)| {
            geometry.slots_in(extent, stride).map(move |number| SlotId { stride, number })
        });
        slots.map(|slot| (slot, arena.slot(slot))).filter(|(_, contents)| *contents != SlotContents::Free)
    }

    /// How much ordinary memory would be free without it.
    pub(super) fn resident_bytes(&self) -> usize {
        let is_huge = rustix::fs::fstatfs(&self.files.chunks).is_ok_and(|fs| fs.f_bsize as usize >= HUGE_PAGE_BYTES);
        if is_huge { 0 } else { self.arena.filled_bytes() }
    }

    /// Keeps any daemon from taking the arena again.
    pub(super) fn retire(&self) {
        self.arena.header().is_retired.store(1, SeqCst);
    }

    /// Retires an arena of ordinary pages, and frees those of them that no client has pinned.
    pub(super) fn discard(self) {
        self.retire();
        let (flags, len) =
            (FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, self.arena.geometry().capacity_bytes());
        // Without this the memory goes a little later, with the last client's mapping.
        let _ = rustix::fs::fallocate(&self.files.chunks, flags, 0, len as u64);
    }
}

fn lock(files: &ArenaFiles) -> Result<()> {
    rustix::fs::flock(&files.headers, FlockOperation::NonBlockingLockExclusive).map_err(|cause| match cause {
        Errno::WOULDBLOCK => Error::fixed(ErrorKind::AddressInUse, "a daemon has the arena"),
        _ => Error::system("lock the cache's arena", cause),
    })
}

/// The policy belongs to the file, so it also places pages that a client touches first.
pub(super) fn place_on_node(arena: &Arena, node: u32) -> Result<()> {
    let placed = cpu::prefer_node(arena.chunks(), arena.geometry().capacity_bytes(), node);
    placed.map_err(|cause| match cause.raw_os_error() {
        Some(libc::EINVAL) => Error::invalid(format!("there is no NUMA node {node} whose memory this process may use")),
        Some(libc::EPERM) => Error::new(
            ErrorKind::PermissionDenied,
            format!("this process may not place memory on NUMA node {node}; a container needs CAP_SYS_NICE for that"),
        ),
        _ => Error::system(format_args!("place memory on NUMA node {node}"), cause),
    })
}
