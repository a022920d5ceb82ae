//! The memory tier: the index, with the arena and the directory that show it to clients and to the next daemon.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use super::index::{CacheIndex, IndexChange};
use super::ownership::OwnedArena;
use super::writers::{DepartedWriters, WriterProcess};
use crate::cache::arena::{Arena, EntryName, SlotContents, WriterId};
use crate::cache::directory::{DirectoryWriter, KeyDigester};
use crate::cache::geometry::SlotId;
use crate::cache::status::Status;
use crate::cache::wire::{ChunkFormat, Key, KeyList};
use crate::error::Result;
use crate::memory::{Span, ValidSpan};
use crate::sys::cpu::CpuMask;
use crate::threads::Reaper;

/// How much is copied out of other arenas between two looks at the sockets.
const IMPORT_STEP_BYTES: usize = 4 << 20;
/// Each keeps an arena's memory in use.
const MAX_IMPORTS: usize = 4;

/// An earlier daemon's arena that could not be adopted, and its entries that are yet to be copied, the oldest last.
struct ArenaImport {
    source: OwnedArena,
    slots: Vec<SlotId>,
}

pub(super) struct MemoryTier {
    pub(super) owned: OwnedArena,
    /// Whoever changes it calls [`apply`](Self::apply) before anything touches a slot or hears of one.
    pub(super) index: CacheIndex,
    pub(super) directory: DirectoryWriter,
    pub(super) departed: DepartedWriters,
    /// What has been published since the service last took this, for the disk.
    pub(super) new_entries: Vec<EntryName>,
    imports: VecDeque<ArenaImport>,
    /// After a clear, another arena could bring back what was cleared.
    was_cleared: bool,
    /// Freeing a large arena takes seconds.
    reaper: Option<Reaper>,
}

impl MemoryTier {
    /// Builds the index from what the arena's headers say.
    pub(super) fn new(owned: OwnedArena, digester: KeyDigester, max_entries: usize) -> Result<Self> {
        let arena = &owned.arena;
        let mut index =
            CacheIndex::new(arena.geometry(), digester, max_entries, arena.header().last_generation.load(Relaxed));
        let (mut departed, mut entries) = (DepartedWriters::default(), Vec::new());
        arena.namespaces().for_each(|(number, (name, format))| index.restore_namespace(number, &name, format));
        for (slot, contents) in owned.taken_slots() {
            index.restore_slot(slot);
            match contents {
                SlotContents::Reserved(WriterId { number: number @ 1.., process }) => {
                    departed.add(number, || WriterProcess::recorded(process), &[slot]);
                }
                SlotContents::Entry { generation, .. } => entries.push((generation, slot)),
                _ => entries.push((0, slot)),
            }
        }
        let mut directory = DirectoryWriter::new(digester)?;
        directory.reserve(entries.len().min(max_entries));
        let mut tier = Self {
            owned,
            index,
            directory,
            departed,
            new_entries: Vec::new(),
            imports: VecDeque::new(),
            was_cleared: false,
            reaper: None,
        };
        entries.sort_unstable();
        for (_, slot) in entries {
            match tier.owned.arena.slot(slot) {
                SlotContents::Entry { name, generation } => tier.index.restore_entry(slot, name, generation),
                _ => tier.index.free_reserved(slot),
            }
            tier.apply();
        }
        tier.apply();
        Ok(tier)
    }

    /// Carries out the index's changes.
    pub(super) fn apply(&mut self) {
        let arena = &*self.owned.arena;
        for change in self.index.changes.drain(..) {
            match change {
                IndexChange::Namespace { number, record } => {
                    arena.set_namespace(number, record.as_deref().map(|(name, format)| (name.as_str(), *format)));
                }
                IndexChange::Stride { extent, stride } => arena.set_stride(extent, stride),
                IndexChange::Slot(slot, contents) => {
                    arena.set_slot(slot, &contents);
                    if let SlotContents::Entry { name, .. } = contents {
                        self.new_entries.push(name);
                    }
                }
                IndexChange::Move { from, to, generation } => {
                    // A header that a client has overwritten leaves the new one free, and the entry's loads then fail.
                    if let SlotContents::Entry { name, .. } = arena.slot(from) {
                        arena.set_slot(to, &SlotContents::Reserved(WriterId::DAEMON));
                        copy_chunk((arena, from), (arena, to), from.stride as usize);
                        arena.set_slot(to, &SlotContents::Entry { name, generation });
                    }
                    arena.set_slot(from, &SlotContents::Free);
                }
                IndexChange::List(digest) => self.directory.insert(digest),
                IndexChange::Unlist(digest) => self.directory.remove(digest),
            }
        }
    }

    /// The entry's parent, if the entry is here.
    pub(super) fn parent(&self, namespace: u32, key: &Key) -> Option<Option<Key>> {
        match self.owned.arena.slot(self.index.slot(self.index.find(namespace, key)?)) {
            SlotContents::Entry { name, .. } => Some(name.parent),
            _ => None,
        }
    }

    /// # Safety
    /// The arena outlives the span's use, and the slot is held or reserved for as long.
    pub(super) unsafe fn chunk(&self, slot: SlotId, format: ChunkFormat) -> ValidSpan {
        let (arena, len) = (&self.owned.arena, format.chunk_bytes);
        assert!(arena.geometry().locate(slot).is_some() && len <= slot.stride as usize);
        // SAFETY: the range is inside the mapping, which no reference points into.
        unsafe { ValidSpan::new(Span { address: arena.chunks() as usize + slot.offset(), len, on_gpu: false }) }
    }

    pub(super) fn clear(&mut self, namespace: Option<&str>) {
        self.was_cleared = true;
        std::mem::take(&mut self.imports).into_iter().for_each(|import| self.retire(import.source));
        self.index.clear(namespace);
        self.apply();
        self.index.changes.shrink_to_fit();
    }

    /// Frees the slots of departed writers that can no longer write.
    pub(super) fn reclaim(&mut self, now_ns: u64) {
        let slots = self.departed.take_gone(&self.owned.files.headers, now_ns);
        slots.into_iter().for_each(|slot| self.index.free_reserved(slot));
        self.apply();
    }

    /// Has [`import_some`](Self::import_some) copy the entries of an arena that came too late, or is of another size.
    pub(super) fn start_import(&mut self, source: OwnedArena) {
        if self.was_cleared || self.imports.len() == MAX_IMPORTS {
            return self.retire(source);
        }
        let mut entries = Vec::from_iter(source.taken_slots().filter_map(|(slot, contents)| match contents {
            SlotContents::Entry { generation, .. } => Some((generation, slot)),
            _ => None,
        }));
        entries.sort_unstable();
        self.imports.push_back(ArenaImport { source, slots: entries.iter().rev().map(|&(_, slot)| slot).collect() });
    }

    pub(super) fn is_importing(&self) -> bool {
        !self.imports.is_empty()
    }

    pub(super) fn import_some(&mut self) {
        let Some(mut import) = self.imports.pop_front() else { return };
        let mut copied_bytes = 0;
        while copied_bytes < IMPORT_STEP_BYTES {
            let Some(slot) = import.slots.pop() else { return self.retire(import.source) };
            self.import_entry(&import.source.arena, slot);
            copied_bytes += slot.stride as usize;
        }
        self.imports.push_front(import);
    }

    fn retire(&mut self, source: OwnedArena) {
        source.retire();
        self.reaper = self.reaper.take().or_else(|| Reaper::get(&CpuMask::current()).ok());
        if let Some(reaper) = &self.reaper {
            reaper.free(source);
        }
    }

    /// An entry that this arena has no room for, or has in another format, is lost.
    fn import_entry(&mut self, source: &Arena, from: SlotId) {
        let SlotContents::Entry { name, .. } = source.slot(from) else { return };
        let Some((namespace, format)) = source.namespace(name.namespace) else { return };
        if source.geometry().stride(format.chunk_bytes) != Ok(from.stride) {
            return;
        }
        let list = KeyList { namespace: &namespace, format, keys: &[name.key] };
        if let Ok(reservation) = self.index.reserve(list, name.parent, WriterId::DAEMON, usize::MAX) {
            self.apply();
            for &(to, _) in &reservation.slots {
                copy_chunk((source, from), (&self.owned.arena, to), format.chunk_bytes);
            }
            self.index.publish(reservation);
        }
        self.apply();
    }

    /// The memory's part of the daemon's status.
    pub(super) fn status(&self) -> Status {
        let (mut status, arena) = (self.index.status(), &self.owned.arena);
        status.huge_pages = arena.header().huge_page_bytes.load(Relaxed) > arena.filled_bytes() as u64 / 2;
        status.memory.unwritten = self.imports.iter().map(|import| import.slots.len() as u64).sum();
        status
    }
}

fn copy_chunk(from: (&Arena, SlotId), to: (&Arena, SlotId), len: usize) {
    let [from, to] = [from, to].map(|(arena, slot)| {
        assert!(arena.geometry().locate(slot).is_some() && len <= slot.stride as usize);
        arena.chunks().wrapping_add(slot.offset())
    });
    // SAFETY: both ranges are inside mappings, which no reference points into.
    unsafe { std::ptr::copy(from, to, len) };
}
