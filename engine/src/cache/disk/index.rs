//! Which slot of which file holds each entry, and how room is made. It does no I/O and reads no clock.
//!
//! The capacity bounds the sum of the files' lengths. An evicted entry's slot stays with its namespace, whose next
//! entry overwrites it. Only when the other namespaces have many free slots do their files shrink: the last entry of a
//! file moves into a free slot, and the file is cut. So eviction goes by one order over all sizes of chunk, and the file
//! system needs no holes.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::sync::Arc;

use super::format::{DiskRecord, FileHeader, RECORD_BYTES};
use crate::cache::directory::{DirectoryWriter, KeyDigester};
use crate::cache::eviction::{EntryId, EvictionOrder};
use crate::cache::limits::{MAX_DISK_ENTRIES, MAX_NAMESPACES};
use crate::cache::wire::{ChunkFormat, Key};
use crate::sys::random;

/// Free slots of other namespaces may take this part of the capacity, so that two which are written in turn do not
/// move chunks back and forth.
const SPARE_SHARE: u64 = 64;

#[derive(Clone, Copy, Debug)]
pub(super) struct DiskEntry {
    pub(super) file_id: u64,
    pub(super) slot: u32,
    pub(super) record: DiskRecord,
}

/// What must be done to a namespace's files before anything else is written, in this order.
pub(super) struct Compaction {
    pub(super) header: Arc<FileHeader>,
    pub(super) erased: Vec<u32>,
    /// Each chunk's old slot, its new one, and its record.
    pub(super) moves: Vec<(u32, u32, DiskRecord)>,
    /// The files are cut to this, or deleted if it is zero.
    pub(super) slot_count: u32,
}

struct DiskNamespace {
    header: Arc<FileHeader>,
    digester: KeyDigester,
    /// What a slot takes of the capacity. Its floor bounds the count of entries.
    slot_bytes: u64,
    /// A slot with no entry is free, or is being written.
    slots: Vec<Option<EntryId>>,
    free: BTreeSet<u32>,
    entry_count: usize,
    /// For its next compaction.
    erased: Vec<u32>,
    moves: Vec<(u32, u32, DiskRecord)>,
    /// The last entry that found no room. Its child is refused too, since no look-up would reach it.
    last_refused: Option<Key>,
}

pub(super) struct DiskIndex {
    digester: KeyDigester,
    entries: EvictionOrder<DiskEntry>,
    namespaces: BTreeMap<u64, DiskNamespace>,
    file_ids: BTreeMap<Box<str>, u64>,
    /// The namespaces that have free slots, and those that need a compaction.
    with_free_slots: BTreeSet<u64>,
    changed: BTreeSet<u64>,
    capacity_bytes: u64,
    /// The capacity, or less while the disk is full.
    ceiling_bytes: u64,
    /// Of all slots, and of the free ones.
    taken_bytes: u64,
    free_bytes: u64,
    last_sequence: u64,
    pub(super) evictions: u64,
}

impl DiskIndex {
    pub(super) fn new(capacity_bytes: u64, digester: KeyDigester) -> Self {
        Self {
            digester,
            entries: EvictionOrder::new(capacity_bytes as usize),
            namespaces: BTreeMap::new(),
            file_ids: BTreeMap::new(),
            with_free_slots: BTreeSet::new(),
            changed: BTreeSet::new(),
            capacity_bytes,
            ceiling_bytes: capacity_bytes,
            taken_bytes: 0,
            free_bytes: 0,
            last_sequence: 0,
            evictions: 0,
        }
    }

    pub(super) fn header(&self, namespace: &str) -> Option<&Arc<FileHeader>> {
        Some(&self.namespaces[self.file_ids.get(namespace)?].header)
    }

    /// Each namespace, with its count of entries.
    pub(super) fn namespaces(&self) -> impl Iterator<Item = (&FileHeader, usize)> {
        self.namespaces.values().map(|namespace| (&*namespace.header, namespace.entry_count))
    }

    pub(super) fn find(&self, file_id: u64, key: &Key) -> Option<(EntryId, &DiskEntry)> {
        let id = self.entries.find(self.namespaces.get(&file_id)?.digester.digest(key))?;
        Some((id, self.entries.get(id))).filter(|(_, entry)| entry.file_id == file_id && entry.record.key == *key)
    }

    pub(super) fn touch(&mut self, id: EntryId) {
        self.entries.touch(id);
    }

    /// Enters what was loaded into the directory.
    pub(super) fn list_all(&self, directory: &mut DirectoryWriter) {
        directory.reserve(self.entries.len());
        self.entries.iter().for_each(|(id, _)| directory.insert(self.entries.digest(id)));
    }

    /// Adds a namespace that is not here yet, unless there are too many.
    pub(super) fn create(&mut self, name: &str, format: ChunkFormat) -> Option<Arc<FileHeader>> {
        let header = FileHeader { file_id: random::seed().ok()?, namespace: name.into(), format };
        self.add_namespace(header).map(|namespace| namespace.header.clone())
    }

    /// Forgets a namespace or all, whose files the caller deletes.
    pub(super) fn clear(&mut self, name: Option<&str>, directory: &mut DirectoryWriter) {
        let file_ids = match name {
            Some(name) => Vec::from_iter(self.file_ids.get(name).copied()),
            None => self.namespaces.keys().copied().collect(),
        };
        for file_id in file_ids {
            for id in self.remove_namespace(file_id).slots.into_iter().flatten() {
                directory.remove(self.entries.digest(id));
                self.entries.remove(id);
            }
        }
    }

    /// Gives slots to new entries, by their keys and parents, and evicts for them. An entry that gets none is here
    /// already, or has no room. Each slot must then be given to `commit` or `abandon`, before the next call of this.
    pub(super) fn reserve(
        &mut self,
        file_id: u64,
        wanted: impl Iterator<Item = (Key, Option<Key>)>,
        directory: &mut DirectoryWriter,
    ) -> Vec<Option<DiskEntry>> {
        let digester = self.namespaces[&file_id].digester;
        let (mut digests, mut parents) = (BTreeSet::new(), BTreeSet::new());
        let accepted = Vec::from_iter(wanted.map(|(key, parent)| {
            let digest = digester.digest(&key);
            if self.entries.find(digest).is_some() || digests.contains(&digest) {
                return None;
            }
            let follows_refused = parent.is_some() && parent == self.namespaces[&file_id].last_refused;
            // A chain that grows is its own victim only when nothing else is on probation, and then its head stays.
            if let Some(id) = parent.and_then(|parent| self.entries.find(digester.digest(&parent))) {
                self.entries.refresh(id);
                parents.insert(id);
            }
            if follows_refused || !self.make_room(file_id, digests.len() as u64 + 1, &parents, directory) {
                self.namespace(file_id).last_refused = Some(key);
                return None;
            }
            self.namespace(file_id).last_refused.take_if(|refused| *refused == key);
            digests.insert(digest);
            Some((key, parent))
        }));
        // Slots are taken only now, so that no entry is moved and then evicted.
        let entries = accepted.into_iter().map(|entry| {
            let (key, parent) = entry?;
            self.last_sequence = self.last_sequence.saturating_add(1);
            let record = DiskRecord { key, parent, sequence: self.last_sequence, chunk_checksum: 0 };
            Some(DiskEntry { file_id, slot: self.take_slot(file_id), record })
        });
        entries.collect()
    }

    /// Enters what has been written, unless its namespace was cleared meanwhile.
    pub(super) fn commit(&mut self, entry: DiskEntry, directory: &mut DirectoryWriter) {
        if self.namespaces.contains_key(&entry.file_id) {
            directory.insert(self.insert(entry));
        }
    }

    /// Takes back a slot that could not be written. The file gives up what it has grown by in vain.
    pub(super) fn abandon(&mut self, entry: &DiskEntry) {
        if self.namespaces.contains_key(&entry.file_id) {
            self.free_slot(entry.file_id, entry.slot);
            while self.namespaces[&entry.file_id].ends_in_free_slot() {
                self.shrink(entry.file_id);
            }
        }
    }

    /// Removes an entry that could not be read.
    pub(super) fn remove(&mut self, id: EntryId, directory: &mut DirectoryWriter) {
        directory.remove(self.entries.digest(id));
        let entry = self.entries.remove(id);
        self.vacate(&entry);
    }

    /// While the disk is full, the files do not grow, and new entries replace old ones.
    pub(super) fn set_full(&mut self, is_full: bool) {
        self.ceiling_bytes = if is_full { self.taken_bytes } else { self.capacity_bytes };
    }

    pub(super) fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    /// What the files lack of the changes so far.
    pub(super) fn take_compactions(&mut self) -> Vec<Compaction> {
        let compactions = std::mem::take(&mut self.changed).into_iter().map(|file_id| {
            let namespace = self.namespace(file_id);
            let (header, moves) = (namespace.header.clone(), std::mem::take(&mut namespace.moves));
            let mut erased = std::mem::take(&mut namespace.erased);
            let is_empty = namespace.free.len() == namespace.slots.len();
            let slot_count = if is_empty { 0 } else { namespace.slots.len() as u32 };
            erased.retain(|&slot| slot < slot_count);
            if is_empty {
                self.remove_namespace(file_id);
            }
            Compaction { header, erased, moves, slot_count }
        });
        compactions.collect()
    }

    /// Evicts until the namespace could have `count` more slots, and says whether it could.
    fn make_room(
        &mut self,
        file_id: u64,
        count: u64,
        kept: &BTreeSet<EntryId>,
        directory: &mut DirectoryWriter,
    ) -> bool {
        let fits = self.namespaces[&file_id].slot_bytes <= self.ceiling_bytes;
        while fits && self.room(file_id, self.ceiling_bytes / SPARE_SHARE) < count {
            let Some(victim) = self.entries.victim().filter(|victim| !kept.contains(victim)) else { break };
            directory.remove(self.entries.digest(victim));
            let entry = self.entries.evict(victim);
            self.vacate(&entry);
            self.evictions += 1;
        }
        self.room(file_id, 0) >= count
    }

    /// How many more slots the namespace could have, if the others kept `spare_bytes` of free ones.
    fn room(&self, file_id: u64, spare_bytes: u64) -> u64 {
        let namespace = &self.namespaces[&file_id];
        let free_count = namespace.free.len() as u64;
        let offered_bytes = (self.free_bytes - free_count * namespace.slot_bytes).saturating_sub(spare_bytes);
        free_count + (self.ceiling_bytes - self.taken_bytes + offered_bytes) / namespace.slot_bytes
    }

    fn take_slot(&mut self, file_id: u64) -> u32 {
        if let Some(&slot) = self.namespaces[&file_id].free.first() {
            self.use_slot(file_id, slot);
            return slot;
        }
        let slot_bytes = self.namespaces[&file_id].slot_bytes;
        while self.taken_bytes + slot_bytes > self.ceiling_bytes {
            self.shrink(*self.with_free_slots.first().expect("room was made"));
        }
        self.taken_bytes += slot_bytes;
        let slots = &mut self.namespace(file_id).slots;
        slots.push(None);
        slots.len() as u32 - 1
    }

    /// Cuts one slot from a namespace that has a free one, and whose last is not being written.
    fn shrink(&mut self, file_id: u64) {
        let namespace = self.namespaces.get_mut(&file_id).expect("the namespace is here");
        let moved = namespace.slots.pop().flatten();
        let (last, mut filled) = (namespace.slots.len() as u32, namespace.slots.len() as u32);
        if let Some(id) = moved {
            filled = *namespace.free.first().expect("the namespace has a free slot");
            let entry = self.entries.get_mut(id);
            (entry.slot, namespace.slots[filled as usize]) = (filled, moved);
            namespace.moves.push((last, filled, entry.record));
        }
        self.taken_bytes -= namespace.slot_bytes;
        self.use_slot(file_id, filled);
        self.changed.insert(file_id);
    }

    /// Returns the entry's digest.
    fn insert(&mut self, entry: DiskEntry) -> u64 {
        let namespace = self.namespaces.get_mut(&entry.file_id).expect("the namespace is here");
        let digest = namespace.digester.digest(&entry.record.key);
        let parent = entry.record.parent.map(|parent| namespace.digester.digest(&parent));
        let id = self.entries.insert(digest, parent, namespace.slot_bytes as u32, entry);
        namespace.slots[entry.slot as usize] = Some(id);
        namespace.entry_count += 1;
        digest
    }

    fn vacate(&mut self, entry: &DiskEntry) {
        let namespace = self.namespace(entry.file_id);
        namespace.slots[entry.slot as usize] = None;
        namespace.entry_count -= 1;
        namespace.erased.push(entry.slot);
        self.changed.insert(entry.file_id);
        self.free_slot(entry.file_id, entry.slot);
    }

    fn free_slot(&mut self, file_id: u64, slot: u32) {
        self.namespace(file_id).free.insert(slot);
        self.free_bytes += self.namespaces[&file_id].slot_bytes;
        self.with_free_slots.insert(file_id);
    }

    fn use_slot(&mut self, file_id: u64, slot: u32) {
        self.namespace(file_id).free.remove(&slot);
        self.free_bytes -= self.namespaces[&file_id].slot_bytes;
        if self.namespaces[&file_id].free.is_empty() {
            self.with_free_slots.remove(&file_id);
        }
    }

    /// It counts as changed, so that it goes again if it stays empty.
    fn add_namespace(&mut self, header: FileHeader) -> Option<&mut DiskNamespace> {
        if self.namespaces.len() >= MAX_NAMESPACES || self.file_ids.contains_key(&header.namespace) {
            return None;
        }
        self.file_ids.insert(header.namespace.clone(), header.file_id);
        self.changed.insert(header.file_id);
        let floor_bytes = self.capacity_bytes.div_ceil(MAX_DISK_ENTRIES as u64);
        Some(self.namespaces.entry(header.file_id).or_insert(DiskNamespace {
            digester: self.digester.namespace(&header.namespace),
            slot_bytes: floor_bytes.max(header.stride() + RECORD_BYTES as u64),
            header: Arc::new(header),
            slots: Vec::new(),
            free: BTreeSet::new(),
            entry_count: 0,
            erased: Vec::new(),
            moves: Vec::new(),
            last_refused: None,
        }))
    }

    fn remove_namespace(&mut self, file_id: u64) -> DiskNamespace {
        let namespace = self.namespaces.remove(&file_id).expect("the namespace is here");
        self.file_ids.remove(&namespace.header.namespace);
        self.with_free_slots.remove(&file_id);
        self.changed.remove(&file_id);
        self.taken_bytes -= namespace.slots.len() as u64 * namespace.slot_bytes;
        self.free_bytes -= namespace.free.len() as u64 * namespace.slot_bytes;
        namespace
    }

    fn namespace(&mut self, file_id: u64) -> &mut DiskNamespace {
        self.namespaces.get_mut(&file_id).expect("the namespace is here")
    }
}

impl DiskNamespace {
    fn ends_in_free_slot(&self) -> bool {
        self.free.last().is_some_and(|&slot| slot as usize + 1 == self.slots.len())
    }
}

/// Fills an empty index from the index files.
pub(super) struct IndexLoader {
    index: DiskIndex,
    found: Vec<DiskEntry>,
}

impl IndexLoader {
    pub(super) fn new(index: DiskIndex) -> Self {
        Self { index, found: Vec::new() }
    }

    /// Takes the entries whose chunks lie within `chunks_len` and the capacity, and says whether the files are kept.
    pub(super) fn add(&mut self, header: FileHeader, chunks_len: u64, mut records: impl Read) -> bool {
        let (file_id, stride) = (header.file_id, header.stride());
        let room_bytes = self.index.capacity_bytes - self.index.taken_bytes;
        let Some(namespace) = self.index.add_namespace(header) else { return false };
        let slot_count = (chunks_len / stride).min(room_bytes / namespace.slot_bytes);
        namespace.slots = vec![None; slot_count as usize];
        self.index.taken_bytes += slot_count * namespace.slot_bytes;

        let (found_before, mut bytes, mut has_more) = (self.found.len(), [0; RECORD_BYTES], true);
        for slot in 0..slot_count as u32 {
            has_more = has_more && records.read_exact(&mut bytes).is_ok();
            match has_more.then(|| DiskRecord::decode(&bytes, file_id)).flatten() {
                Some(record) => self.found.push(DiskEntry { file_id, slot, record }),
                None => self.index.free_slot(file_id, slot),
            }
        }
        if self.found.len() > found_before && chunks_len == slot_count * stride {
            self.index.changed.remove(&file_id);
        }
        true
    }

    pub(super) fn finish(self) -> DiskIndex {
        let Self { mut index, found } = self;
        let mut order = Vec::from_iter(found.iter().map(|entry| entry.record.sequence).zip(0..));
        order.sort();
        index.last_sequence = order.last().map_or(0, |&(sequence, _)| sequence);
        index.entries.reserve(found.len());
        for entry in order.into_iter().map(|(_, position): (_, usize)| found[position]) {
            // A kill in the middle of a move leaves an entry in two slots.
            if let Some(id) = index.entries.find(index.namespaces[&entry.file_id].digester.digest(&entry.record.key)) {
                let earlier = index.entries.remove(id);
                index.vacate(&earlier);
            }
            index.insert(entry);
        }
        index
    }
}
