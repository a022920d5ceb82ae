//! The shared memory of the chunks, and the headers that say what each slot holds.
//!
//! The arena is two files, so that the chunks can lie in huge pages while unused headers take no memory:
//!
//! ```text
//! chunks:   | extent 0 | extent 1 | ...
//! headers:  | ArenaHeader | a record for each namespace | each extent's stride | a header for each 4 KiB of chunks
//! ```
//!
//! An extent's slots use its headers from the first on. Only the daemon writes headers. It may be killed between any
//! two stores, so each record has one word that is cleared before the rest changes, and set after it.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use rustix::fs::SealFlags;
use spinlane_ring::fork::Fd;
use spinlane_ring::segment::Access;

use super::geometry::{ALIGNMENT_BYTES, ArenaGeometry, SlotId};
use super::limits::{MAX_NAMESPACE_BYTES, MAX_NAMESPACES};
use super::wire::{ChunkFormat, Key};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{AtomicLayout, AtomicMemory, HostMapping, create_segment, join_segment, load_bytes, store_bytes};
use crate::sys::random;

/// Its last byte is the version.
const MAGIC: u64 = u64::from_le_bytes(*b"SPLCARN\x01");
const NAMESPACES_OFFSET: usize = 4096;
const STRIDES_OFFSET: usize = NAMESPACES_OFFSET + MAX_NAMESPACES * size_of::<NamespaceRecord>();

/// The generations that are no entry's.
const FREE: u64 = 0;
const RESERVED: u64 = 1;

#[repr(C)]
pub(super) struct ArenaHeader {
    magic: AtomicU64,
    id: AtomicU64,
    extent_bytes: AtomicU64,
    extent_count: AtomicU64,
    /// Ties the two files together.
    chunks_inode: AtomicU64,
    /// The incarnation of the daemon that has the arena, or had it last.
    pub(super) daemon: AtomicU64,
    /// No generation and no writer's number is used twice in an arena's life.
    pub(super) last_generation: AtomicU64,
    pub(super) last_writer: AtomicU64,
    /// How much of the chunks, from the start, the daemon has backed with memory.
    pub(super) filled_bytes: AtomicU64,
    /// How much of that lies in huge pages.
    pub(super) huge_page_bytes: AtomicU64,
    /// Not zero once another arena has taken its place.
    pub(super) is_retired: AtomicU64,
    /// No namespace's record from this number on has been used.
    namespaces_end: AtomicU64,
}

#[repr(C)]
struct NamespaceRecord {
    /// Zero while the record is unused.
    name_bytes: AtomicU64,
    chunk_bytes: AtomicU64,
    digest: [AtomicU64; 4],
    name: [AtomicU64; 32],
}

#[repr(C)]
struct SlotHeader {
    generation: AtomicU64,
    /// Of a reserved slot.
    writer: AtomicU64,
    process: AtomicU64,
    /// Of an entry. Bit 32 of the first word says that it has a parent.
    namespace: AtomicU64,
    key: [AtomicU64; 4],
    parent: [AtomicU64; 4],
}

// SAFETY: each is made of atomics.
unsafe impl AtomicLayout for ArenaHeader {}
// SAFETY: as above.
unsafe impl AtomicLayout for NamespaceRecord {}
// SAFETY: as above.
unsafe impl AtomicLayout for SlotHeader {}

/// Who may write to a reserved slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WriterId {
    pub(super) number: u64,
    /// The process's id, with the inode of the PID namespace that it is an id in above it. It is 0 if unknown.
    pub(super) process: u64,
}

impl WriterId {
    /// The daemon itself, whose writes end with it.
    pub(super) const DAEMON: Self = Self { number: 0, process: 0 };
}

/// An entry's place in its namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct EntryName {
    /// The number of the namespace's record.
    pub(super) namespace: u32,
    pub(super) key: Key,
    pub(super) parent: Option<Key>,
}

/// What a slot's header says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SlotContents {
    Free,
    Reserved(WriterId),
    Entry { name: EntryName, generation: u64 },
}

/// An arena's descriptors, in the order in which they travel.
#[derive(Debug)]
pub(super) struct ArenaFiles {
    pub(super) chunks: Fd,
    pub(super) headers: Fd,
}

impl ArenaFiles {
    /// None unless there are exactly two.
    pub(super) fn from_fds(fds: Vec<Fd>) -> Option<Self> {
        <[Fd; 2]>::try_from(fds).ok().map(|[chunks, headers]| Self { chunks, headers })
    }

    pub(super) fn as_fds(&self) -> [BorrowedFd<'_>; 2] {
        [self.chunks.as_fd(), self.headers.as_fd()]
    }
}

/// One process's mapping of an arena. A forked child does not get it.
pub(super) struct Arena {
    id: u64,
    geometry: ArenaGeometry,
    chunks: HostMapping,
    headers: AtomicMemory,
}

impl Arena {
    /// Maps an arena that another process made. It touches none of the chunks.
    pub(super) fn join(files: &ArenaFiles) -> Result<Self> {
        let refuse = |fault| Error::new(ErrorKind::Protocol, format!("the cache's arena {fault}"));
        let map_headers = |len| join_segment(files.headers.as_fd(), len, Access::ReadWrite).map(AtomicMemory::shared);
        let first_page = map_headers(NAMESPACES_OFFSET)?;
        let header = &first_page.view::<ArenaHeader>(0, 1)[0];
        // Relaxed: these never change, and the socket that brought the files ordered them.
        if header.magic.load(Relaxed) != MAGIC {
            return Err(Error::fixed(ErrorKind::Incompatible, "the cache's arena is of another version"));
        }
        let (extent_bytes, extent_count) = (header.extent_bytes.load(Relaxed), header.extent_count.load(Relaxed));
        let geometry = ArenaGeometry::checked(extent_bytes as usize, extent_count as usize);
        let geometry = geometry.ok_or_else(|| refuse("has impossible extents"))?;

        // A file that could shrink would kill whoever touched the missing part.
        let is_sealed = rustix::fs::fcntl_get_seals(&files.chunks).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let is_whole = rustix::fs::fstat(&files.chunks).is_ok_and(|file| {
            file.st_ino == header.chunks_inode.load(Relaxed) && file.st_size as usize >= geometry.capacity_bytes()
        });
        if !(is_sealed && is_whole) {
            return Err(refuse("has chunks that do not belong to its headers"));
        }
        let (chunks, headers) = (map_chunks(&files.chunks, geometry)?, map_headers(headers_bytes(geometry))?);
        Ok(Self { id: header.id.load(Relaxed), geometry, chunks, headers })
    }

    /// Makes an empty arena over a sealed memfd of the geometry's capacity.
    pub(super) fn create(geometry: ArenaGeometry, chunks_file: Fd) -> Result<(Self, ArenaFiles)> {
        let chunks = map_chunks(&chunks_file, geometry)?;
        let file =
            rustix::fs::fstat(&chunks_file).map_err(|cause| Error::system("inspect the cache's arena", cause))?;
        let (headers, headers_file) =
            create_segment("spinlane-cache-headers", headers_bytes(geometry), Access::ReadWrite)?;
        let arena = Self { id: random::seed()?, geometry, chunks, headers: AtomicMemory::shared(headers) };
        let header = arena.header();
        header.id.store(arena.id, Relaxed);
        header.extent_bytes.store(geometry.extent_bytes() as u64, Relaxed);
        header.extent_count.store(geometry.extent_count() as u64, Relaxed);
        header.chunks_inode.store(file.st_ino, Relaxed);
        header.last_generation.store(RESERVED, Relaxed);
        header.magic.store(MAGIC, Release);
        Ok((arena, ArenaFiles { chunks: chunks_file, headers: headers_file }))
    }

    pub(super) fn id(&self) -> u64 {
        self.id
    }

    pub(super) fn geometry(&self) -> ArenaGeometry {
        self.geometry
    }

    /// The first of the capacity's bytes. Other processes write them, so they are only ever copied.
    pub(super) fn chunks(&self) -> *mut u8 {
        self.chunks.as_ptr()
    }

    /// Pinning more than this would charge the memory to the client's cgroup, and not to the daemon's.
    pub(super) fn filled_bytes(&self) -> usize {
        (self.header().filled_bytes.load(Relaxed) as usize).min(self.geometry.capacity_bytes())
    }

    /// The incarnation of the daemon that has the arena, or had it last.
    pub(super) fn daemon(&self) -> u64 {
        self.header().daemon.load(Relaxed)
    }

    /// Whether a held slot still has the entry that the daemon named. A reader asks after its copy has ended, and
    /// takes the load for a miss otherwise.
    pub(super) fn is_unchanged(&self, slot: SlotId, generation: u64) -> bool {
        // The copy's loads come before this one. It pairs with the fence in `set_slot`.
        fence(Acquire);
        generation > RESERVED
            && self.slot_header(slot).is_some_and(|header| header.generation.load(Relaxed) == generation)
    }

    pub(super) fn header(&self) -> &ArenaHeader {
        &self.headers.view(0, 1)[0]
    }

    /// The namespace of a record, if that is in use and well formed.
    pub(super) fn namespace(&self, number: u32) -> Option<(String, ChunkFormat)> {
        let record = self.namespace_records().get(number as usize)?;
        let len =
            Some(record.name_bytes.load(Acquire) as usize).filter(|len| (1..=MAX_NAMESPACE_BYTES).contains(len))?;
        let mut name = vec![0; len];
        load_bytes(&record.name, &mut name);
        let format =
            ChunkFormat { chunk_bytes: record.chunk_bytes.load(Relaxed) as usize, digest: load_key(&record.digest) };
        Some((String::from_utf8(name).ok()?, format))
    }

    pub(super) fn namespaces(&self) -> impl Iterator<Item = (u32, (String, ChunkFormat))> {
        let end = self.header().namespaces_end.load(Relaxed).min(MAX_NAMESPACES as u64);
        (0..end as u32).filter_map(|number| Some((number, self.namespace(number)?)))
    }

    /// No entry may refer to the record.
    pub(super) fn set_namespace(&self, number: u32, namespace: Option<(&str, ChunkFormat)>) {
        let record = &self.namespace_records()[number as usize];
        record.name_bytes.store(0, Relaxed);
        let Some((name, format)) = namespace else { return };
        self.header().namespaces_end.fetch_max(u64::from(number) + 1, Relaxed);
        fence(Release);
        record.chunk_bytes.store(format.chunk_bytes as u64, Relaxed);
        store_bytes(&record.digest, &format.digest);
        store_bytes(&record.name, name.as_bytes());
        record.name_bytes.store(name.len() as u64, Release);
    }

    /// The stride that the extent has, or had last. None if it never had one.
    pub(super) fn stride(&self, extent: usize) -> Option<u32> {
        let stride = u32::try_from(self.strides()[extent].load(Relaxed)).ok().filter(|&stride| stride != 0)?;
        (self.geometry.stride(stride as usize) == Ok(stride)).then_some(stride)
    }

    /// All of the extent's slots must be free.
    pub(super) fn set_stride(&self, extent: usize, stride: u32) {
        self.strides()[extent].store(stride.into(), Release);
    }

    pub(super) fn slot(&self, slot: SlotId) -> SlotContents {
        let Some(header) = self.slot_header(slot) else { return SlotContents::Free };
        match header.generation.load(Acquire) {
            FREE => SlotContents::Free,
            RESERVED => SlotContents::Reserved(WriterId {
                number: header.writer.load(Relaxed),
                process: header.process.load(Relaxed),
            }),
            generation => {
                let word = header.namespace.load(Relaxed);
                let parent = (word >> 32 != 0).then(|| load_key(&header.parent));
                let name = EntryName { namespace: word as u32, key: load_key(&header.key), parent };
                SlotContents::Entry { name, generation }
            }
        }
    }

    /// A slot goes from free to reserved to an entry, or back to free. Each step writes words that the state before it
    /// does not use, and then the generation.
    pub(super) fn set_slot(&self, slot: SlotId, contents: &SlotContents) {
        let header = self.slot_header(slot).expect("the daemon names only slots that exist");
        let generation = match contents {
            SlotContents::Free => FREE,
            SlotContents::Reserved(writer) => {
                header.writer.store(writer.number, Relaxed);
                header.process.store(writer.process, Relaxed);
                RESERVED
            }
            SlotContents::Entry { name, generation } => {
                self.header().last_generation.store(*generation, Relaxed);
                header.namespace.store(u64::from(name.namespace) | u64::from(name.parent.is_some()) << 32, Relaxed);
                store_bytes(&header.key, &name.key);
                store_bytes(&header.parent, &name.parent.unwrap_or_default());
                *generation
            }
        };
        header.generation.store(generation, Release);
        // Whoever sees a later write to the chunk then sees the new generation too.
        fence(Release);
    }

    fn namespace_records(&self) -> &[NamespaceRecord] {
        self.headers.view(NAMESPACES_OFFSET, MAX_NAMESPACES)
    }

    fn strides(&self) -> &[AtomicU64] {
        self.headers.view(STRIDES_OFFSET, self.geometry.extent_count())
    }

    fn slot_header(&self, slot: SlotId) -> Option<&SlotHeader> {
        let (extent, place) = self.geometry.locate(slot)?;
        let index = extent * (self.geometry.extent_bytes() / ALIGNMENT_BYTES) + place;
        self.headers.view(slots_offset(self.geometry) + index * size_of::<SlotHeader>(), 1).first()
    }
}

fn slots_offset(geometry: ArenaGeometry) -> usize {
    STRIDES_OFFSET + geometry.extent_count() * size_of::<AtomicU64>()
}

fn headers_bytes(geometry: ArenaGeometry) -> usize {
    slots_offset(geometry) + geometry.capacity_bytes() / ALIGNMENT_BYTES * size_of::<SlotHeader>()
}

fn map_chunks(file: &Fd, geometry: ArenaGeometry) -> Result<HostMapping> {
    let len = geometry.capacity_bytes();
    let chunks = HostMapping::shared_for_huge_pages(file.as_fd(), len, Access::ReadWrite)
        .map_err(|cause| Error::system(format_args!("map the cache's {len} bytes"), cause))?;
    for advice in [libc::MADV_HUGEPAGE, libc::MADV_DONTDUMP] {
        // SAFETY: the mapping is ours, and the advice is only a hint, which changes none of its contents.
        unsafe { libc::madvise(chunks.as_ptr().cast(), len, advice) };
    }
    Ok(chunks)
}

fn load_key(words: &[AtomicU64; 4]) -> Key {
    let mut key = Key::default();
    load_bytes(words, &mut key);
    key
}
