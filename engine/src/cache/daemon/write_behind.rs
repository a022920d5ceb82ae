//! Entries in memory that the disk lacks.
//!
//! An entry that waits holds no slot, so a slow disk loses what memory evicts meanwhile, and delays no store.

use std::collections::{BTreeMap, HashSet, VecDeque};

use super::index::SlotHold;
use super::memory::MemoryTier;
use crate::cache::arena::SlotContents;
use crate::cache::disk::{DiskChunk, DiskTier};
use crate::cache::wire::Key;

/// A batch holds its slots, so it also takes at most an eighth of the memory, unless one entry is larger.
const MAX_BATCH_BYTES: usize = 64 << 20;
const MAX_BATCH_ENTRIES: usize = 1024;

#[derive(Default)]
pub(super) struct WriteBehind {
    /// Keys with their digests, the oldest first, by the number of their namespace. A key says only where to look: what
    /// is written is whatever memory has there when its turn comes.
    queues: BTreeMap<u32, VecDeque<(Key, u64)>>,
    queued: HashSet<u64>,
    /// At this length the queues lose the keys that memory has evicted.
    purge_len: usize,
    /// Namespaces take turns.
    last_namespace: u32,
    batch: Option<SlotHold>,
}

impl WriteBehind {
    pub(super) fn has_queued(&self) -> bool {
        !self.queues.is_empty()
    }

    /// With those that are being written.
    pub(super) fn unwritten_count(&self) -> usize {
        self.queued.len() + self.batch.as_ref().map_or(0, |batch| batch.answers.len())
    }

    pub(super) fn queue(&mut self, memory: &MemoryTier, disk: &DiskTier, number: u32, key: &Key) {
        let Some(namespace) = memory.index.namespaces.get(number).filter(|_| disk.is_open()) else { return };
        let name = &namespace.status.name;
        let (digest, is_on_disk) = (namespace.digester.digest(key), disk.find(name, key).is_some());
        if (is_on_disk && disk.format(name) == namespace.format) || !self.queued.insert(digest) {
            return;
        }
        self.queues.entry(number).or_default().push_back((*key, digest));
        if self.queued.len() > self.purge_len {
            self.queues.retain(|&number, queue| {
                queue.retain(|(key, digest)| memory.index.find(number, key).is_some() || !self.queued.remove(digest));
                !queue.is_empty()
            });
            self.purge_len = MAX_BATCH_ENTRIES.max(2 * self.queued.len());
        }
    }

    /// Queues what memory had before the disk was open, as from an earlier daemon.
    pub(super) fn queue_all(&mut self, memory: &MemoryTier, disk: &DiskTier) {
        let mut entries = Vec::from_iter(memory.owned.taken_slots().filter_map(|(_, contents)| match contents {
            SlotContents::Entry { name, generation } => Some((generation, name.namespace, name.key)),
            _ => None,
        }));
        entries.sort_unstable();
        entries.iter().for_each(|(_, number, key)| self.queue(memory, disk, *number, key));
    }

    pub(super) fn next_namespace(&self) -> Option<u32> {
        self.queues.range(self.last_namespace + 1..).chain(&self.queues).next().map(|(&number, _)| number)
    }

    /// Gives the disk the oldest entries of a namespace. If the disk has that, it has it in the same format.
    pub(super) fn start(&mut self, memory: &mut MemoryTier, disk: &mut DiskTier, number: u32, now_ns: u64) {
        let Some(mut queue) = self.queues.remove(&number) else { return };
        let namespace = memory.index.namespaces.get(number);
        let namespace = namespace.and_then(|namespace| Some((namespace.status.name.clone(), namespace.format?)));
        let max_bytes = MAX_BATCH_BYTES.min(memory.owned.arena.geometry().capacity_bytes() / 8);
        let stride =
            namespace.as_ref().and_then(|(_, format)| memory.owned.arena.geometry().stride(format.chunk_bytes).ok());
        let count = (max_bytes / stride.unwrap_or(1) as usize).clamp(1, MAX_BATCH_ENTRIES).min(queue.len());
        let found = queue.drain(..count).filter_map(|(key, digest)| {
            self.queued.remove(&digest);
            Some((memory.index.find(number, &key)?, (key, memory.parent(number, &key)?)))
        });
        let (ids, names): (Vec<_>, Vec<_>) = found.unzip();
        self.last_namespace = number;
        self.queues.extend((!queue.is_empty()).then_some((number, queue)));
        let Some((name, format)) = namespace.filter(|_| !ids.is_empty()) else { return };

        let hold = memory.index.hold_entries(&ids);
        // SAFETY: the slots are held until the write has ended.
        let chunk = |(slot, (key, parent))| DiskChunk { key, parent, memory: unsafe { memory.chunk(slot, format) } };
        let chunks = Vec::from_iter(hold.slots().zip(names).map(chunk));
        disk.write((&name, format), &chunks, now_ns, &mut memory.directory);
        self.batch = Some(hold);
    }

    pub(super) fn end(&mut self, memory: &mut MemoryTier) {
        self.batch.take().into_iter().for_each(|hold| memory.index.release(hold));
    }
}
