//! Entries on their way from the disk into memory, and the holds that wait for them.

use std::collections::{BTreeSet, HashMap};

use super::index::SlotReservation;
use super::memory::MemoryTier;
use super::tiering::RequestId;
use crate::cache::arena::WriterId;
use crate::cache::disk::{DiskChunk, DiskTier};
use crate::cache::geometry::SlotId;
use crate::cache::limits::MAX_KEYS_PER_MESSAGE;
use crate::cache::wire::{Key, KeyList, NO_ROOM};

/// Entries of about this size in all become visible together, so the head of a long chain does not wait for its tail.
const GROUP_BYTES: usize = 32 << 20;

struct ReadGroup {
    reservation: SlotReservation,
    digests: Vec<u64>,
    unfinished_count: usize,
    failed: BTreeSet<SlotId>,
    waiting: BTreeSet<RequestId>,
}

#[derive(Default)]
pub(super) struct ReadAhead {
    groups: HashMap<u64, ReadGroup>,
    last_group: u64,
    /// The group and the slot of each entry, by its digest, until the whole group has ended.
    entries: HashMap<u64, (u64, SlotId)>,
    reserved_bytes: usize,
}

impl ReadAhead {
    /// Reads those of the keys that the disk has and that are not on their way, in order, while all reads take at most
    /// `max_bytes`. Says whether there was room for all. The namespace has the disk's format in memory too.
    pub(super) fn start(
        &mut self,
        memory: &mut MemoryTier,
        disk: &mut DiskTier,
        namespace: &str,
        keys: &[Key],
        max_bytes: usize,
        now_ns: u64,
    ) -> bool {
        let Some(format) = disk.format(namespace).filter(|_| disk.can_read()) else { return false };
        let (digester, mut seen) = (memory.index.namespaces.digester(namespace), BTreeSet::new());
        let is_wanted = |key: &Key| {
            let digest = digester.digest(key);
            !self.entries.contains_key(&digest) && seen.insert(digest) && disk.find(namespace, key).is_some()
        };
        let wanted = Vec::from_iter(keys.iter().copied().filter(is_wanted));
        for keys in wanted.chunks((GROUP_BYTES / format.chunk_bytes).clamp(1, MAX_KEYS_PER_MESSAGE)) {
            let room_bytes = max_bytes.saturating_sub(self.reserved_bytes);
            if room_bytes < format.chunk_bytes {
                return false;
            }
            // The keys need not be neighbours, so each gets its parent below.
            let list = KeyList { namespace, format, keys };
            let Ok(mut reservation) = memory.index.reserve(list, None, WriterId::DAEMON, room_bytes) else {
                return false;
            };
            memory.apply();
            let has_room = !reservation.answers.contains(&NO_ROOM);
            let chunks = Vec::from_iter(reservation.slots.iter_mut().map(|(slot, name)| {
                name.parent = disk.find(namespace, &name.key).flatten();
                // SAFETY: the slot stays reserved until its read has ended.
                DiskChunk { key: name.key, parent: name.parent, memory: unsafe { memory.chunk(*slot, format) } }
            }));
            if chunks.is_empty() {
                memory.index.abandon(reservation);
            } else {
                disk.read(namespace, &chunks, now_ns);
                self.add_group(chunks.iter().map(|chunk| digester.digest(&chunk.key)).collect(), reservation);
            }
            if !has_room {
                return false;
            }
        }
        true
    }

    /// Says whether any of the entries is on its way. `end` then gives the request back with the last group of those.
    pub(super) fn wait(&mut self, memory: &MemoryTier, request: RequestId, list: KeyList<'_>) -> bool {
        let digester = memory.index.namespaces.digester(list.namespace);
        let last = list.keys.iter().filter_map(|key| self.entries.get(&digester.digest(key))).max();
        last.and_then(|(group, _)| self.groups.get_mut(group)).map(|group| group.waiting.insert(request)).is_some()
    }

    /// Ends one read. The last of a group publishes those that were whole, and gives the requests that waited.
    pub(super) fn end(&mut self, memory: &mut MemoryTier, digest: u64, is_whole: bool) -> BTreeSet<RequestId> {
        let (number, slot) = self.entries[&digest];
        let group = self.groups.get_mut(&number).expect("an entry's group lasts as long");
        group.unfinished_count -= 1;
        group.failed.extend((!is_whole).then_some(slot));
        if group.unfinished_count > 0 {
            return BTreeSet::new();
        }
        let ReadGroup { mut reservation, failed, waiting, digests, .. } =
            self.groups.remove(&number).expect("as above");
        digests.iter().for_each(|digest| _ = self.entries.remove(digest));
        self.reserved_bytes -= reservation.bytes();
        reservation.slots.retain(|(slot, _)| !failed.contains(slot));
        failed.into_iter().for_each(|slot| memory.index.free_reserved(slot));
        memory.index.publish(reservation);
        waiting
    }

    fn add_group(&mut self, digests: Vec<u64>, reservation: SlotReservation) {
        self.last_group += 1;
        self.reserved_bytes += reservation.bytes();
        let places = reservation.slots.iter().map(|&(slot, _)| (self.last_group, slot));
        self.entries.extend(digests.iter().copied().zip(places));
        let (unfinished_count, failed, waiting) = (digests.len(), BTreeSet::new(), BTreeSet::new());
        self.groups.insert(self.last_group, ReadGroup { reservation, digests, unfinished_count, failed, waiting });
    }
}
